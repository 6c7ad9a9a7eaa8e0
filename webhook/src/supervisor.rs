//! Notices when a task dies, since a replica that lacks one may look well and protect nothing.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinHandle;

#[derive(Clone, Default)]
pub struct Supervisor {
    dead: watch::Sender<Option<&'static str>>,
}

impl Supervisor {
    /// For a task that ends when its work is done.
    pub fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let dead = self.dead.clone();
        tokio::spawn(AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            if ended.is_err() {
                dead.send_replace(Some(name));
            }
        }))
    }

    /// For a task that lasts as long as the process. Its type keeps it from returning.
    pub fn keep(
        &self,
        name: &'static str,
        task: impl Future<Output = Infallible> + Send + 'static,
    ) {
        self.spawn(name, task.map(drop));
    }

    /// The name of a task that has died, once one has.
    pub async fn death(&self) -> &'static str {
        let mut dead = self.dead.subscribe();
        dead.wait_for(Option::is_some).await.ok().and_then(|name| *name).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_dies_is_named_and_one_that_finishes_is_not() {
        let supervisor = Supervisor::default();
        supervisor.spawn("finishing", async {}).await.unwrap();
        assert_eq!(supervisor.death().now_or_never(), None);

        supervisor.keep("dying", async { panic!("on purpose") });

        assert_eq!(supervisor.death().await, "dying");
    }
}
