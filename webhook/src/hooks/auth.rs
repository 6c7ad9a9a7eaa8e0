//! Asks the API server who a caller is, and whether it may do the same thing directly.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, header};
use k8s_openapi::api::authentication::v1::{TokenReview, UserInfo};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::Resource;
use lastcall_client::NodeClearance;
use moka::Expiry;
use moka::future::Cache;
use ring::digest::{SHA256, digest};
use serde_json::json;

use crate::cluster::api::{ApiError, Lane, resource};
use crate::http::{Cause, Refusal};

const CAPACITY: u64 = 1000;
const GRANT_TTL: Duration = Duration::from_secs(60);
/// Short, so that someone who has just fixed their RBAC is not left guessing.
const REFUSAL_TTL: Duration = Duration::from_secs(2);

/// The token's hash, so that no token is kept.
type TokenKey = Vec<u8>;
type Access = (TokenKey, &'static str, Option<String>);

pub struct Gatekeeper {
    users: Cache<TokenKey, Result<UserInfo, Refusal>>,
    grants: Cache<Access, Result<(), Refusal>>,
}

struct ByOutcome;

impl<K, T> Expiry<K, Result<T, Refusal>> for ByOutcome {
    fn expire_after_create(
        &self,
        _: &K,
        outcome: &Result<T, Refusal>,
        _: Instant,
    ) -> Option<Duration> {
        Some(if outcome.is_ok() { GRANT_TTL } else { REFUSAL_TTL })
    }
}

impl Gatekeeper {
    pub fn new() -> Self {
        Self {
            users: Cache::builder().max_capacity(CAPACITY).expire_after(ByOutcome).build(),
            grants: Cache::builder().max_capacity(CAPACITY).expire_after(ByOutcome).build(),
        }
    }

    /// The caller's user name, if it may use `verb` on clearances, or on the one named.
    pub async fn admit(
        &self,
        lane: &Lane,
        headers: &HeaderMap,
        verb: &'static str,
        name: Option<&str>,
    ) -> Result<String, Refusal> {
        let token = bearer_token(headers).ok_or_else(|| {
            Refusal::new(
                Cause::Unauthenticated,
                "send a Kubernetes token as `Authorization: Bearer TOKEN`",
            )
        })?;
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let user = self.users.get_with_by_ref(&key, authenticate(lane, token)).await?;
        let access = (key, verb, name.map(str::to_owned));
        self.grants.get_with(access, authorize(lane, &user, verb, name)).await?;
        Ok(user.username.unwrap_or_default())
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}

fn unchecked(error: &ApiError) -> Refusal {
    Refusal::new(Cause::Unavailable, format!("cannot check the caller's access: {error}"))
}

async fn authenticate(lane: &Lane, token: &str) -> Result<UserInfo, Refusal> {
    let review = json!({"spec": {"token": token}});
    let review = lane.create::<TokenReview>(&resource::<TokenReview>(None), &review).await;
    let status = review.map_err(|error| unchecked(&error))?.status.unwrap_or_default();
    status.user.filter(|_| status.authenticated == Some(true)).ok_or_else(|| {
        Refusal::new(Cause::Unauthenticated, "the API server does not accept this token")
    })
}

async fn authorize(
    lane: &Lane,
    user: &UserInfo,
    verb: &str,
    name: Option<&str>,
) -> Result<(), Refusal> {
    let (group, plural) = (NodeClearance::group(&()), NodeClearance::plural(&()));
    let review = json!({"spec": {
        "user": user.username,
        "uid": user.uid,
        "groups": user.groups,
        "extra": user.extra,
        "resourceAttributes": {"group": group, "resource": plural, "verb": verb, "name": name},
    }});
    let reviews = resource::<SubjectAccessReview>(None);
    let review = lane.create::<SubjectAccessReview>(&reviews, &review).await;
    if review.map_err(|error| unchecked(&error))?.status.is_some_and(|status| status.allowed) {
        return Ok(());
    }
    let user = user.username.as_deref().unwrap_or_default();
    let message = format!(
        "{user} may not {verb} {plural}.{group}; bind it to the chart's caller ClusterRole"
    );
    Err(Refusal::new(Cause::Forbidden, message))
}
