//! `--dry-run`: what a run would do with a node if no pod came or went.

use anyhow::Result;

use super::drain::{Drainer, Survey};
use super::hold::{Holder, skipped};
use super::plan::NodeResult;
use super::report::{Report, busy_with};
use crate::args::Remove;
use crate::cluster::nodes::Node;
use crate::cluster::{pods, workload};
use crate::terminal::output::{counted, some_of};

pub async fn rehearse(
    args: &Remove,
    holder: &Holder<'_>,
    drainer: &Drainer<'_>,
    node: &Node,
    report: &mut Report,
) -> Result<()> {
    let name = &node.metadata.name;
    if let Err(standing) = holder.claimant.take(&mut node.clone(), holder.now()) {
        (report.result, report.message) = skipped(node, standing);
        return Ok(());
    }
    report.result = NodeResult::WouldRemove;
    report.message = "no workload".into();
    if !args.drain.drain {
        let pods =
            workload::names(&pods::on_node(holder.cluster, name).await?, drainer.config.workload);
        if !pods.is_empty() {
            (report.result, report.message) = (NodeResult::Busy, busy_with(&pods, pods.len()));
        }
        return Ok(());
    }

    let (survey, obstacles) = drainer.look(node).await?;
    let waiting =
        (!survey.jobs.is_empty()).then(|| format!("would wait for {}", survey.waits_for()));
    let Survey { jobs, to_evict, to_evict_last, refusal, .. } = survey;
    let joined = |parts: [Option<String>; 2]| {
        parts.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
    };
    let obstacle = obstacles.first().map(|obstacle| {
        format!("{obstacle}. A run evicts the other pods, and waits up to --drain-timeout for that to change")
    });
    if let Some(why) = joined([refusal, obstacle]) {
        (report.result, report.message) = (NodeResult::Busy, why);
        return Ok(());
    }
    report.evicted = to_evict.iter().chain(&to_evict_last).map(ToString::to_string).collect();
    report.waits_for = jobs;
    let (count, names) = (report.evicted.len(), some_of(&report.evicted, report.evicted.len()));
    let steps =
        [waiting, (count > 0).then(|| format!("would evict {}: {names}", counted(count, "pod")))];
    report.message = joined(steps).unwrap_or_else(|| "nothing to evict".into());
    Ok(())
}
