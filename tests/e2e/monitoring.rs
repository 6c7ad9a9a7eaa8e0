//! The chart's alerts, dashboard and `ServiceMonitor`.

use std::collections::BTreeSet;
use std::fs;

use lastcall_tests::{Cluster, RELEASE, Tool, chart, repository, run};
use serde_json::{Value, json};
use tokio::process::Command;

const ALERT_TESTS: &str = include_str!("../fixtures/alert_tests.yaml");

async fn render(template: &str, settings: &str) -> Value {
    let mut helm = Command::new(Tool::Helm.path());
    helm.args(["template", RELEASE, "--namespace", RELEASE, "--set", settings]).arg(chart());
    let yaml = run(helm.arg(format!("--show-only=templates/{template}.yaml"))).await.success();
    serde_saphyr::from_str(&yaml).unwrap()
}

async fn rule_file() -> Value {
    render("monitoring/alerts", "monitoring.alerts.enabled=true").await["spec"].take()
}

async fn dashboard_queries() -> Vec<String> {
    let map = render("monitoring/dashboard", "monitoring.dashboard.enabled=true").await;
    assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");
    let dashboard: Value =
        serde_json::from_str(map["data"]["lastcall.json"].as_str().unwrap()).unwrap();
    let targets = list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"]));
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn rule_fields(file: &Value, field: &str) -> Vec<String> {
    let rules = list(&file["groups"]).flat_map(|group| list(&group["rules"]));
    rules.map(|rule| rule[field].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn every_alert_fires_when_it_should_and_has_a_runbook_entry() {
    let (directory, rules) = (tempfile::tempdir().unwrap(), rule_file().await);
    fs::write(directory.path().join("alerts.yaml"), rules.to_string()).unwrap();
    fs::write(directory.path().join("tests.yaml"), ALERT_TESTS).unwrap();
    let mut promtool = Command::new(Tool::Promtool.path());

    run(promtool.args(["test", "rules", "tests.yaml"]).current_dir(&directory)).await.success();

    let runbook = fs::read_to_string(repository().join("docs/runbook.md")).unwrap();
    let headings = runbook.lines().filter_map(|line| line.strip_prefix("## "));
    let entries: Vec<_> = headings.filter(|heading| heading.starts_with("Lastcall")).collect();
    assert_eq!(entries, rule_fields(&rules, "alert"));
    for alert in entries {
        assert!(ALERT_TESTS.contains(&format!("alertname=\"{alert}\"")), "{alert} never fires");
    }
}

#[tokio::test]
async fn every_dashboard_query_is_valid() {
    let as_rule = |(index, query): (usize, &String)| {
        let query = query.replace("$__range", "1h").replace("$__rate_interval", "5m");
        json!({"record": format!("query:{index}"), "expr": query})
    };
    let rules: Vec<_> = dashboard_queries().await.iter().enumerate().map(as_rule).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"groups": [{"name": "panels", "rules": rules}]}).to_string()).unwrap();

    let mut promtool = Command::new(Tool::Promtool.path());
    let report = run(promtool.args(["check", "rules"]).arg(file.path())).await.success();

    assert!(report.contains(&format!("{} rules found", rules.len())), "{report}");
}

/// A counter that first appears at 1 has no increase, so each must be there from the start.
#[tokio::test]
async fn a_replica_exports_every_metric_and_label_that_alerts_and_dashboard_name() {
    let mut queries = dashboard_queries().await;
    queries.extend(rule_fields(&rule_file().await, "expr"));
    let metrics = Cluster::shared().await.replicas()[0].metrics().await.text;
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut named = BTreeSet::new();

    for query in &queries {
        let before_metric = |(start, _)| query.split_at(start);
        for (before, rest) in query.match_indices("lastcall_").map(before_metric) {
            let (name, rest) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
            let enclosed = |text: Option<&str>, end| {
                let inside = text.and_then(|text| text.split(end).next()).unwrap_or_default();
                let items = inside.split(',').map(|item| item.trim().replace("!=", "="));
                items.filter(|item| !item.is_empty()).collect::<Vec<_>>()
            };
            let matchers = enclosed(rest.strip_prefix('{'), '}');
            let grouping = enclosed(before.rsplit_once(" by (").map(|(_, labels)| labels), ')');
            let fits = |line: &str| {
                line.split(['{', ' ']).next() == Some(name)
                    && matchers.iter().all(|matcher| line.contains(matcher))
                    && grouping.iter().all(|label| line.contains(&format!("{label}=\"")))
            };
            assert!(metrics.lines().any(fits), "no series fits {query} in:\n{metrics}");
            named.insert(name);
        }
    }
    assert!(named.len() >= 15, "{named:?}");
}

#[tokio::test]
async fn the_service_monitor_finds_the_metrics_port() {
    let settings = "monitoring.serviceMonitor.enabled=true,\
        monitoring.serviceMonitor.labels.team=metrics,extraLabels.team=platform";
    let monitor = render("monitoring/service-monitor", settings).await;
    let service = render("service", settings).await;

    assert_eq!(monitor["metadata"]["labels"]["team"], "metrics");
    assert_eq!(monitor["metadata"]["namespace"], service["metadata"]["namespace"]);
    for (key, value) in monitor["spec"]["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&service["metadata"]["labels"][key], value);
    }
    let name = &monitor["spec"]["endpoints"][0]["port"];
    let port = list(&service["spec"]["ports"]).find(|port| port["name"] == *name);
    assert_eq!(port.unwrap()["targetPort"], "metrics");
}
