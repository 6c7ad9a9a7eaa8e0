//! The chart's values.

use std::collections::HashMap;

use lastcall_tests::{Tool, run};
use tokio::process::Command;

use super::{chart_directory, list};

async fn render(settings: &[&str]) -> String {
    let mut helm = Command::new(Tool::Helm.path());
    helm.args(["template", "lastcall", "--namespace=guard", "--kube-version=1.34.0"]);
    helm.arg(chart_directory()).args(settings.iter().map(|value| format!("--set-json={value}")));
    run(&mut helm).await.success()
}

#[tokio::test]
async fn every_released_value_is_accepted_and_changes_what_is_rendered() {
    let mut baselines = HashMap::from([(Vec::new(), render(&[]).await)]);
    assert!(baselines[&Vec::new()] == render(&[]).await, "rendering is not repeatable");

    let lines = list("chart-values.txt");
    for line in &lines {
        let settings: Vec<_> = line.split(' ').collect();
        let (value, needs) = settings.split_last().unwrap();
        if !baselines.contains_key(needs) {
            baselines.insert(needs.to_vec(), render(needs).await);
        }

        assert!(render(&settings).await != baselines[needs], "{value} changes nothing");
    }
}
