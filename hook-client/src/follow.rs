//! Follows one clearance, through broken watches and API server restarts.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use kube::Api;
use kube::api::{ListParams, WatchEvent, WatchParams};

use crate::{Error, NodeClearance};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A starting API server refuses calls until it has loaded its RBAC rules, so one refusal does not
/// show that the caller lacks the right.
const REFUSALS_TO_BELIEVE: u32 = 8;

/// Shows `look` every state of the clearance after `version`, or from the present one on, until it
/// answers. `None` means that the clearance was deleted. The caller supplies the deadline.
pub(crate) async fn until<T>(
    api: &Api<NodeClearance>,
    name: &str,
    mut version: Option<String>,
    mut look: impl FnMut(&NodeClearance) -> Option<T>,
) -> Result<Option<T>, Error> {
    let mut refusals = 0;
    loop {
        match watch_once(api, name, version.take(), &mut look).await {
            Ok(Watched::Answer(answer)) => return Ok(Some(answer)),
            Ok(Watched::Deleted) => return Ok(None),
            Err(kube::Error::Api(status)) if matches!(status.code, 401 | 403) => {
                refusals += 1;
                if refusals == REFUSALS_TO_BELIEVE {
                    return Err(Error::Watch(Box::new(kube::Error::Api(status))));
                }
            }
            Ok(Watched::Broken) | Err(_) => refusals = 0,
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

enum Watched<T> {
    Answer(T),
    Deleted,
    Broken,
}

async fn watch_once<T>(
    api: &Api<NodeClearance>,
    name: &str,
    version: Option<String>,
    look: &mut impl FnMut(&NodeClearance) -> Option<T>,
) -> Result<Watched<T>, kube::Error> {
    let by_name = format!("metadata.name={name}");
    let version = if let Some(version) = version {
        version
    } else {
        let list = api.list(&ListParams::default().fields(&by_name)).await?;
        let Some(clearance) = list.items.first() else { return Ok(Watched::Deleted) };
        if let Some(answer) = look(clearance) {
            return Ok(Watched::Answer(answer));
        }
        list.metadata.resource_version.unwrap_or_default()
    };
    let mut events = api.watch(&WatchParams::default().fields(&by_name), &version).await?.boxed();
    while let Some(event) = events.try_next().await? {
        match event {
            WatchEvent::Added(clearance) | WatchEvent::Modified(clearance) => {
                if let Some(answer) = look(&clearance) {
                    return Ok(Watched::Answer(answer));
                }
            }
            WatchEvent::Deleted(_) => return Ok(Watched::Deleted),
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        }
    }
    Ok(Watched::Broken)
}
