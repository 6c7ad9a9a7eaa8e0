//! Whether a pod is a job, and whether it has work left.

use jiff::Timestamp;

use super::annotations::{Annotations, DoNotDisrupt, LetFinish};
use super::containers::{ContainerState, ContainerStatus};
use super::kinds::{Duty, Kind, Life, MAIN_CONTAINERS, Supervisor, is_sidecar};
use super::pod::{Pod, PodStatus};

impl Pod {
    /// Whether an eviction throws its work away. A helper is no job unless it is annotated.
    pub fn is_job(&self) -> bool {
        let Annotations { let_finish, do_not_disrupt, .. } = self.metadata.annotations;
        let_finish.is_some_and(|value| value != LetFinish::No)
            || self.runs_to_completion()
                && self.status.duty != Duty::Idle
                && (!self.is_helper() || do_not_disrupt == Some(DoNotDisrupt::Yes))
    }

    pub fn runs_to_completion(&self) -> bool {
        matches!(&*self.spec.restart_policy, "Never" | "OnFailure")
            && self.kind().is_none_or(|kind| !matches!(kind.life, Life::Endless))
    }

    /// The owner that says whether it has any work, if it has such a one and that matters.
    pub fn supervisor(&self) -> Option<Supervisor<'_>> {
        let matters = self.metadata.annotations.let_finish.is_none() && self.is_at_work();
        let owner = self.controller().filter(|_| matters && self.runs_to_completion())?;
        self.kind()?.supervisor(&owner.api_version, &self.metadata.namespace, &owner.name)
    }

    fn kind(&self) -> Option<&'static Kind> {
        let by_controller =
            self.controller().and_then(|it| Kind::controlled_by(&it.api_version, &it.kind));
        by_controller.or(self.metadata.labels.kind)
    }

    pub fn needs_its_owner_read(&self) -> bool {
        self.status.duty == Duty::Unknown && self.supervisor().is_some()
    }

    /// Whether its status says that it stopped because its machine did.
    pub fn went_down_with_its_machine(&self) -> bool {
        let PodStatus { reason, conditions, container_statuses, .. } = &self.status;
        let mut ends = container_statuses.iter().filter_map(|it| it.state.terminated.as_ref());
        matches!(&**reason, "Terminated" | "Shutdown" | "NodeShutdown" | "NodeLost")
            || conditions.iter().any(|it| it.reason == "DeletionByPodGC")
            // A kubelet that has restarted finds its containers gone.
            || ends.any(|it| &*it.reason == "Unknown")
    }

    /// For how many seconds a job has run by then.
    pub fn work_done_at(&self, time: Timestamp) -> Option<u32> {
        let start = self.status.start_time.filter(|_| self.is_job())?;
        Some((time.as_second() - start.as_second()).try_into().unwrap_or(0))
    }

    /// Whether it has started, if only an init container, and has work of its own left.
    pub fn is_at_work(&self) -> bool {
        let PodStatus { phase, init_container_statuses, container_statuses, .. } = &self.status;
        let has_started = phase == "Running"
            || init_container_statuses.iter().any(|init| init.state != ContainerState::default());
        let (containers, inits) = (self.spec.containers, self.spec.init_containers);
        // Then only the pod's phase tells that a container will not run again.
        let has_own_rules = containers.has_policy || containers.has_rules || inits.has_rules;
        let has_ended = |own: &ContainerStatus| {
            own.state.terminated.as_ref().is_some_and(|end| match &*self.spec.restart_policy {
                "Never" => true,
                "OnFailure" => end.exit_code == 0,
                _ => false,
            })
        };
        let is_main = |one: &ContainerStatus| MAIN_CONTAINERS.contains(&&*one.name);
        let has_main = container_statuses.iter().any(is_main);
        let is_own =
            |one: &&ContainerStatus| if has_main { is_main(one) } else { !is_sidecar(&one.name) };
        let own = || container_statuses.iter().filter(is_own);
        let is_done = !has_own_rules && own().next().is_some() && own().all(has_ended);
        has_started && !is_done && !self.is_finished() && !self.is_terminating()
    }
}
