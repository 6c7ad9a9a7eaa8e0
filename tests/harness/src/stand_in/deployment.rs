//! Keeps the replicas in step with the Deployment.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStatus};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Replica, StandIns, TICK};
use crate::machine::lock;

pub async fn follow(stand_ins: Arc<StandIns>) {
    let deployments = stand_ins.watch::<Deployment>();
    let mut started = 0;
    loop {
        tokio::time::sleep(TICK).await;
        let mut replicas = stand_ins.replicas();
        replicas.retain(|replica| !replica.is_deleted());
        let deployment = deployments.state().pop();
        let Some((deployment, spec)) =
            deployment.as_ref().and_then(|d| Some((d, d.spec.as_ref()?)))
        else {
            replicas.iter().for_each(Replica::delete);
            continue;
        };
        match next_step(spec, &replicas) {
            Step::Add => {
                let replica = Replica::start(&stand_ins, spec.template.clone(), started);
                lock(&stand_ins.replicas).push(replica);
                started += 1;
            }
            Step::Delete(replica) => replica.delete(),
            Step::Wait => report(&stand_ins, deployment, spec, &replicas).await,
        }
    }
}

enum Step<'a> {
    Add,
    Delete(&'a Replica),
    Wait,
}

/// A rolling update that surges by one, and never goes below the wanted number of ready replicas.
fn next_step<'a>(spec: &DeploymentSpec, replicas: &'a [Replica]) -> Step<'a> {
    let wanted = usize::try_from(spec.replicas.unwrap_or(1)).unwrap_or(0);
    let (new, old): (Vec<_>, Vec<_>) =
        replicas.iter().partition(|replica| *replica.template() == spec.template);
    let ready = replicas.iter().filter(|replica| replica.is_ready()).count();
    if let Some(surplus) = new.get(wanted) {
        Step::Delete(surplus)
    } else if new.len() < wanted && replicas.len() <= wanted {
        Step::Add
    } else {
        let spare = old.into_iter().find(|replica| ready > wanted || !replica.is_ready());
        spare.map_or(Step::Wait, Step::Delete)
    }
}

/// Writes the status that `kubectl rollout status` reads.
async fn report(
    stand_ins: &StandIns,
    deployment: &Deployment,
    spec: &DeploymentSpec,
    replicas: &[Replica],
) {
    let count = |counts: &dyn Fn(&Replica) -> bool| {
        let count = replicas.iter().filter(|replica| counts(replica)).count();
        i32::try_from(count).ok().filter(|count| *count > 0)
    };
    let status = DeploymentStatus {
        observed_generation: deployment.metadata.generation,
        replicas: count(&|_| true),
        updated_replicas: count(&|replica| *replica.template() == spec.template),
        ready_replicas: count(&Replica::is_ready),
        available_replicas: count(&Replica::is_ready),
        conditions: deployment.status.as_ref().and_then(|status| status.conditions.clone()),
        ..DeploymentStatus::default()
    };
    if deployment.status.as_ref() != Some(&status) {
        let patch = json!({"status": {
            "observedGeneration": status.observed_generation,
            "replicas": status.replicas,
            "updatedReplicas": status.updated_replicas,
            "readyReplicas": status.ready_replicas,
            "availableReplicas": status.available_replicas,
        }});
        // A failure is tried again on the next tick.
        let _ = stand_ins
            .api::<Deployment>()
            .patch_status(&deployment.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await;
    }
}
