//! Acknowledging, deciding and ending clearances.

mod ack;
pub mod history;
mod look;
mod status;
mod store;
mod worker;

use std::convert::Infallible;
use std::sync::Arc;

use kube::core::Request;
use lastcall_client::NodeClearance;

pub use self::status::Conclusion;
pub use self::store::{Clearances, Cover};
use crate::app::App;
use crate::cluster::api::resource;
use crate::cluster::watch::Watch;

fn clearances() -> Request {
    resource::<NodeClearance>(None)
}

/// Watches clearances, with a new list for each Lease: a verdict written before that Lease
/// existed did not wait for this member, so it must be known before anything is allowed.
pub async fn follow(app: Arc<App>) -> Infallible {
    let mut lease_names = app.lease_name.subscribe();
    loop {
        let lease_name = lease_names.borrow_and_update().clone();
        let watch = async {
            let Some(lease_name) = lease_name else { return std::future::pending().await };
            let watch =
                Watch { app: &app, resource: clearances(), labels: None, what: "clearances" };
            watch.keep(store::Feed { app: &app, lease_name }).await
        };
        tokio::select! {
            never = watch => return never,
            _ = lease_names.changed() => {}
        }
    }
}
