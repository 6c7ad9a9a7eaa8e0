//! Follows one clearance, through broken watches and API server restarts.

use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use kube::Api;
use kube::api::{WatchEvent, WatchParams};
use kube::runtime::watcher::{self, watch_object};

use crate::{Error, NodeClearance};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A starting API server refuses calls until it has loaded its RBAC rules, so one refusal does not
/// show that the caller lacks the right. Nor does one answer that was cut short show an odd object.
const FAILURES_TO_BELIEVE: u32 = 8;

/// Shows `look` every state of the clearance after `version`, or from the present one on, until it
/// answers. `None` means that the clearance was deleted. The caller supplies the deadline.
pub(crate) async fn until<T>(
    api: &Api<NodeClearance>,
    name: &str,
    version: Option<String>,
    mut look: impl FnMut(&NodeClearance) -> Option<T>,
) -> Result<Option<T>, Error> {
    if let Some(version) = version
        && let Some(answer) = watch_from(api, name, &version, &mut look).await
    {
        return Ok(Some(answer));
    }
    let mut failures = 0;
    loop {
        match list_and_watch(api, name, &mut look).await {
            Ok(answer) => return Ok(answer),
            Err(
                watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error),
            ) if may_last(&error) => {
                failures += 1;
                if failures == FAILURES_TO_BELIEVE {
                    return Err(Error::Watch(Box::new(error)));
                }
            }
            Err(_) => failures = 0,
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

fn may_last(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => matches!(status.code, 401 | 403),
        other => matches!(other, kube::Error::SerdeError(_)),
    }
}

/// The usual way to a verdict. kube's watcher always lists first, and a consistent list can take
/// longer than the verdict does. Gives up at the first thing that is not a change.
async fn watch_from<T>(
    api: &Api<NodeClearance>,
    name: &str,
    version: &str,
    look: &mut impl FnMut(&NodeClearance) -> Option<T>,
) -> Option<T> {
    let by_name = WatchParams::default().fields(&format!("metadata.name={name}"));
    let mut events = api.watch(&by_name.disable_bookmarks(), version).await.ok()?.boxed();
    while let Ok(WatchEvent::Modified(clearance)) = events.next().await? {
        if let Some(answer) = look(&clearance) {
            return Some(answer);
        }
    }
    None
}

/// Ends at the first error, since the watcher would go on past a state that it could not decode.
async fn list_and_watch<T>(
    api: &Api<NodeClearance>,
    name: &str,
    look: &mut impl FnMut(&NodeClearance) -> Option<T>,
) -> watcher::Result<Option<T>> {
    let mut states = pin!(watch_object(api.clone(), name));
    while let Some(clearance) = states.try_next().await?.flatten() {
        if let Some(answer) = look(&clearance) {
            return Ok(Some(answer));
        }
    }
    Ok(None)
}
