//! One node's hold on the plan that all share.

use tokio::sync::watch;

use super::plan::Plan;

pub struct Turn<'a> {
    pub plan: &'a watch::Sender<Plan>,
    pub node: usize,
}

impl Turn<'_> {
    /// Lets another node go ahead while this one only waits.
    pub fn step_aside(&self) {
        if self.plan.borrow().has_turn(self.node) {
            self.plan.send_modify(|plan| plan.step_aside(self.node));
        }
    }

    /// Returns once this node may be worked on.
    pub async fn take(&self) {
        if !self.plan.borrow().has_turn(self.node) {
            self.plan.send_modify(|plan| plan.ask_for_turn(self.node));
            let _ = self.plan.subscribe().wait_for(|plan| plan.has_turn(self.node)).await;
        }
    }

    pub fn run_stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut plan = self.plan.subscribe();
        async move { drop(plan.wait_for(Plan::is_stopped).await) }
    }
}
