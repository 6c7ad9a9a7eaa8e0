//! List, then watch. Unlike kube's watcher, every list has a deadline, a silent watch is noticed
//! within seconds, objects need not carry full metadata, and one that cannot be read stops nothing.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use lastcall_api::list::{Item, Odd, Page};
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{ApiError, Lane, MAX_ANSWER_BYTES, Outage, within};

/// A page is held in memory whole, and a node is about 10 KB.
pub const PAGE_SIZE: u32 = 100;
/// The API server ends each watch on time. One that outlasts it by this much is dead.
const OVERDUE: Duration = Duration::from_secs(2);
const LONG_WATCH_SECONDS: u32 = 330;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

/// What a watch keeps up to date.
pub trait Store {
    type Object: Clone + DeserializeOwned;
    /// The objects, for the log.
    const WHAT: &'static str;
    /// With this, a list only finds the version to watch from, and shows no object.
    const ONLY_CHANGES: bool = false;

    fn version(object: &Self::Object) -> &str;
    /// A consistent list begins. It is newer than anything applied so far.
    fn begin_list(&mut self) {}
    fn apply(&mut self, object: Self::Object);
    /// Whatever was not applied since the list began is gone.
    fn end_list(&mut self) {}
    fn delete(&mut self, object: Self::Object);

    /// In place of `apply`, for an object that cannot be read.
    fn apply_odd(&mut self, odd: &Odd) {
        tracing::warn!("skipping one of {}: {odd}", Self::WHAT);
    }

    fn delete_odd(&mut self, _: &Odd) {}

    /// Asked after each list. With a time, there is no watch, and another list follows then.
    fn list_again_after(&mut self) -> Option<Duration> {
        None
    }

    /// Told of each failure, and of each watch or list that ends well.
    fn ended(&mut self, _error: Option<&ApiError>) {}
}

#[derive(Clone)]
pub struct Watcher {
    lane: Lane,
    /// How long each watch lasts.
    seconds: u32,
}

impl Watcher {
    pub fn new(lane: Lane, lease_duration: Duration) -> Self {
        let seconds = u32::try_from(2 * lease_duration.as_secs()).unwrap_or(u32::MAX);
        Self { lane, seconds: seconds.clamp(4, 60) }
    }

    /// For watches that are many or costly. One that falls silent is noticed only that much later.
    pub fn seldom_reopened(&self) -> Self {
        Self { seconds: LONG_WATCH_SECONDS, ..self.clone() }
    }

    /// Keeps the store up to date with the objects that `params` selects. With
    /// [`ListParams::match_any`] it starts from the API server's cache, which may be old.
    pub async fn keep<S: Store>(
        &self,
        of: &Request,
        params: ListParams,
        mut store: S,
    ) -> Infallible {
        let mut version = None;
        let mut outage = Outage::of(format!("watch {}", S::WHAT));
        let mut has_listed = false;
        let mut retry = FIRST_RETRY;
        loop {
            let began = Instant::now();
            let listing = version.is_none();
            let result = if listing {
                self.list(of, &params, &mut store).await.map(|listed| version = Some(listed))
            } else {
                self.watch(of, &params, &mut store, &mut version).await
            };
            store.ended(result.as_ref().err());
            match result {
                Ok(()) if listing => {
                    outage.worked();
                    if let Some(pause) = store.list_again_after() {
                        version = None;
                        sleep(pause).await;
                    } else if std::mem::replace(&mut has_listed, true) {
                        tracing::info!("listed {} again, as the watch had expired", S::WHAT);
                    }
                }
                Ok(()) => {
                    outage.worked();
                    retry = FIRST_RETRY;
                    sleep_until(began + FIRST_RETRY).await;
                }
                Err(error) => {
                    outage.failed(&error);
                    sleep(retry.mul_f64(rand::random_range(0.5..1.0))).await;
                    retry = (retry * 2).min(LONGEST_RETRY);
                }
            }
        }
    }

    async fn list<S: Store>(
        &self,
        of: &Request,
        params: &ListParams,
        store: &mut S,
    ) -> Result<String, ApiError> {
        if S::ONLY_CHANGES {
            let page: Page<IgnoredAny> = self.lane.call(of.list(&params.clone().limit(1))).await?;
            store.end_list();
            return Ok(page.metadata.resource_version);
        }
        store.begin_list();
        let each = |item: Result<S::Object, Box<Odd>>| {
            match item {
                Ok(object) => store.apply(object),
                Err(odd) => store.apply_odd(&odd),
            }
            Ok(())
        };
        // The cache has no pages, so a limit would send the list to etcd.
        let limit = params.resource_version.is_none().then_some(PAGE_SIZE);
        let params = ListParams { limit, ..params.clone() };
        let version = self.lane.list_items(of, params, MAX_ANSWER_BYTES, each).await?;
        store.end_list();
        Ok(version)
    }

    /// Clears `version` when the watch cannot be resumed from it.
    async fn watch<S: Store>(
        &self,
        of: &Request,
        params: &ListParams,
        store: &mut S,
        version: &mut Option<String>,
    ) -> Result<(), ApiError> {
        let params = WatchParams {
            label_selector: params.label_selector.clone(),
            field_selector: params.field_selector.clone(),
            ..WatchParams::default().timeout(self.seconds)
        };
        let request = of.watch(&params, version.as_deref().unwrap_or_default());
        let request = request.map_err(ApiError::broken)?;
        let client = &self.lane.client;

        within(Duration::from_secs(self.seconds.into()) + OVERDUE, async {
            let events = client.request_events::<Item<S::Object>>(request).await;
            let mut events = pin!(events.map_err(ApiError::broken)?);
            loop {
                let status = match events.try_next().await {
                    Ok(None) => return Ok(()),
                    Ok(Some(WatchEvent::Added(item) | WatchEvent::Modified(item))) => {
                        *version = Some(version_of::<S>(&item));
                        match item.0 {
                            Ok(object) => store.apply(object),
                            Err(odd) => store.apply_odd(&odd),
                        }
                        continue;
                    }
                    Ok(Some(WatchEvent::Deleted(item))) => {
                        *version = Some(version_of::<S>(&item));
                        match item.0 {
                            Ok(object) => store.delete(object),
                            Err(odd) => store.delete_odd(&odd),
                        }
                        continue;
                    }
                    Ok(Some(WatchEvent::Bookmark(bookmark))) => {
                        *version = Some(bookmark.metadata.resource_version);
                        continue;
                    }
                    Ok(Some(WatchEvent::Error(status))) | Err(kube::Error::Api(status)) => status,
                    Err(error) => return Err(ApiError::broken(error)),
                };
                // The version is too old for the API server, or newer than a restored etcd's.
                if matches!(status.code, 410 | 504) {
                    *version = None;
                    return Ok(());
                }
                // The resource itself is gone. If it comes back, its objects may not.
                version.take_if(|_| status.code == 404);
                return Err(ApiError::Refused(status));
            }
        })
        .await
    }
}

fn version_of<S: Store>(item: &Item<S::Object>) -> String {
    item.0.as_ref().map_or_else(
        |odd| odd.metadata.resource_version.clone(),
        |object| S::version(object).to_owned(),
    )
}
