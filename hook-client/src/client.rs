//! Creates a clearance and waits for its verdict.

use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use lastcall_rules::text::{is_object_name, plain};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::{Error, NodeClearance, NodeClearanceSpec, Outcome, Reason, Verdict, follow};
use lastcall_api::{name_for, seconds};

/// Members count the timeout from when they see the clearance, which is a little later.
const VERDICT_GRACE: Duration = Duration::from_millis(250);
/// How long an answer waits for its unused clearance to be deleted. With [`VERDICT_GRACE`], this
/// keeps within the second that [`Client::clear`] promises.
const CLEANUP_WAIT: Duration = Duration::from_millis(500);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// Asks lastcall for clearances through the Kubernetes API. Cheap to clone.
#[derive(Clone)]
pub struct Client {
    api: Api<NodeClearance>,
}

impl Client {
    /// A client that acts with the credentials of `kube`.
    pub fn new(kube: kube::Client) -> Self {
        Self { api: Api::all(kube) }
    }

    /// Creates a clearance and waits for its verdict.
    ///
    /// It returns within `spec.timeout_seconds` plus one second, whatever the API server does and
    /// whether or not lastcall is running. With no verdict by then the answer is
    /// [`Verdict::Unknown`], and the clearance is deleted. Dropping the future deletes it too.
    ///
    /// [`Verdict::Safe`] stands for `spec.ttl_seconds`, counted from before this call, unless the
    /// clearance is released or the node is neither tainted nor cordoned any more.
    pub async fn clear(&self, spec: NodeClearanceSpec) -> Result<Outcome, Error> {
        let (answer_sender, answer) = oneshot::channel();
        let (receipt, received) = oneshot::channel();
        let client = self.clone();
        // A task outlives a caller that goes away, and so can clean up after it.
        tokio::spawn(async move {
            let received = received.map(|receipt| receipt.is_ok()).shared();
            let result = client.clear_until(spec, |_| {}, received.clone().map(drop)).await;
            let safe = result.as_ref().ok().filter(|outcome| outcome.verdict == Verdict::Safe);
            let standing = safe.and_then(|outcome| outcome.name.clone());
            let _ = answer_sender.send(result);
            if let Some(name) = standing
                && !received.await
            {
                client.discard(name).await;
            }
        });
        let result = answer.await.map_err(|_| Error::Cancelled)?;
        let _ = receipt.send(());
        result
    }

    /// Deletes a clearance, which reopens its node unless a taint or another clearance closes it.
    /// `false` means that there was none. Gives up after 10 s.
    pub async fn release(&self, clearance: &str) -> Result<bool, Error> {
        check_name("clearance", clearance)?;
        let deleted =
            timeout(RELEASE_TIMEOUT, self.api.delete(clearance, &DeleteParams::default()))
                .await
                .map_err(|_| Error::TimedOut)?;
        match deleted {
            // The answer may be the deleted object, which need not be readable.
            Ok(_) | Err(kube::Error::SerdeError(_)) => Ok(true),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
            Err(error) => Err(Error::Release(Box::new(error))),
        }
    }

    /// [`Self::clear`] for the command line, which shows progress and must have cleaned up before
    /// it exits. `stop` gives up with [`Error::Cancelled`]. Not safe to drop.
    #[doc(hidden)]
    pub async fn clear_until(
        &self,
        spec: NodeClearanceSpec,
        mut progress: impl FnMut(&NodeClearance),
        stop: impl Future<Output = ()>,
    ) -> Result<Outcome, Error> {
        check_spec(&spec)?;
        let began = Instant::now();
        let allowed = spec.timeout_seconds;
        let deadline = began + seconds(allowed) + VERDICT_GRACE;
        let mut stop = pin!(stop.shared());
        let name = name_for(&spec.node_name);
        let request = NodeClearance::new(&name, spec);

        // A create that is given up at once could be stored after its own deletion.
        let stopped_a_while_ago = stop.clone().then(|()| tokio::time::sleep(CLEANUP_WAIT));
        let params = PostParams::default();
        let created = tokio::select! {
            created = self.api.create(&params, &request) => match created {
                // Refused, so not stored. A 409 may be a retry meeting its own first attempt.
                Err(kube::Error::Api(status)) if matches!(status.code, 400..=408 | 410..=499) => {
                    return Err(Error::of_create(kube::Error::Api(status)));
                }
                created => created.map_err(Error::of_create),
            },
            () = sleep_until(deadline) => Err(Error::TimedOut),
            () = stopped_a_while_ago => Err(Error::Cancelled),
        };
        let created = match created {
            Ok(created) => created,
            Err(error) => {
                self.discard(name).await;
                let Error::TimedOut = error else { return Err(error) };
                return Ok(Outcome::without_clearance(
                    &request.spec.node_name,
                    Verdict::Unknown,
                    Reason::NoAnswer,
                    format!("the API server did not accept the clearance within {allowed}s"),
                ));
            }
        };

        progress(&created);
        let version = created.metadata.resource_version.clone();
        let verdict = follow::until(&self.api, &name, version, |clearance| {
            progress(clearance);
            let outcome = Outcome::of(clearance, began.elapsed())?;
            Some((outcome, clearance.stands()))
        });
        let unknown = |reason, message| Ok(Outcome::unknown(&created, reason, message));
        let unusable = tokio::select! {
            biased;
            () = &mut stop => Err(Error::Cancelled),
            seen = timeout_at(deadline, verdict) => match seen {
                Ok(Ok(Some((outcome, true)))) if outcome.verdict != Verdict::Safe => Ok(outcome),
                Ok(Ok(Some((outcome, _)))) => return Ok(outcome),
                Ok(Ok(None)) => {
                    return unknown(Reason::Ended, "the clearance was deleted; ask again".into());
                }
                Ok(Err(error)) => Err(error),
                Err(_) => unknown(Reason::NoAnswer, format!(
                    "no verdict from lastcall within {allowed}s; \
                     run `kubectl lastcall doctor` to see why"
                )),
            },
        };
        self.discard(name).await;
        unusable
    }

    /// Returns once the clearance has ended or was deleted. It does not count the TTL.
    #[doc(hidden)]
    pub async fn ended(&self, clearance: &str) -> Result<(), Error> {
        check_name("clearance", clearance)?;
        follow::until(&self.api, clearance, None, |seen| (!seen.stands()).then_some(()))
            .await
            .map(drop)
    }

    /// Deletes a clearance that nobody will use. If that fails, it ends at its timeout or TTL.
    async fn discard(&self, name: String) {
        let client = self.clone();
        let release = tokio::spawn(async move { client.release(&name).await });
        let _ = timeout(CLEANUP_WAIT, release).await;
    }
}

fn check_name(what: &str, name: &str) -> Result<(), Error> {
    if is_object_name(name) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "\"{}\" is not a {what} name: it may have up to 253 lower-case letters, digits, '-' and '.'",
        plain(name, 80)
    )))
}

fn check_spec(spec: &NodeClearanceSpec) -> Result<(), Error> {
    check_name("node", &spec.node_name)?;
    spec.check_durations().map_err(Error::Invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_name_gives_a_valid_clearance_name() {
        let longest = "a".repeat(253);
        let cut_at_a_dash = format!("{}-b", "a".repeat(53));
        for node in ["a", "ip-10-0-1-7.ec2.internal", &longest, &cut_at_a_dash] {
            let name = name_for(node);
            assert!(is_object_name(&name) && name.len() <= 63, "{name}");
            assert_ne!(name, name_for(node));
        }
    }

    #[test]
    fn a_bad_request_names_its_field() {
        let refusal = |edit: fn(&mut NodeClearanceSpec)| {
            let mut spec = NodeClearanceSpec::new("node-a");
            edit(&mut spec);
            check_spec(&spec).unwrap_err().to_string()
        };
        assert!(refusal(|s| s.node_name = "../x\n".into()).starts_with("\"../x?\" is not a node"));
        assert!(refusal(|s| s.timeout_seconds = -1).starts_with("timeoutSeconds must be"));
        assert!(refusal(|s| s.ttl_seconds = 86_401).starts_with("ttlSeconds must be"));
    }
}
