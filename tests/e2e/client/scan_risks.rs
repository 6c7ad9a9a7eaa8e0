//! What `scan` says of services, budgets and long jobs.

use std::time::Duration;

use futures::future::join_all;
use lastcall_tests::{Cluster, Named, TENANT_LABEL, until};
use serde_json::{Value, json};

use super::assert_exit;
use super::doctor::findings;
use super::scan::add_node_pool;
use super::why::start;
use crate::let_finish::LET_FINISH;
use crate::replace_first::Service;

async fn scan(cluster: &Cluster) -> Value {
    cluster.lastcall(&["scan", "-n", cluster.namespace(), "-ojson"]).await.json()
}

fn row<'a>(rows: &'a Value, field: &str, name: &str) -> Option<&'a Value> {
    rows.as_array().unwrap().iter().find(|row| row[field].as_str().unwrap().ends_with(name))
}

#[tokio::test]
async fn it_names_the_services_that_a_drain_takes_down_and_the_budgets_that_block_it() {
    for (cluster, is_on) in [
        (Cluster::shared_with_controllers().await, false),
        (Cluster::shared_replacing_first().await, true),
    ] {
        cluster.add_node().await;
        let claim = cluster.add_volume(TENANT_LABEL, cluster.namespace()).await;
        let pod = |name: &str| cluster.pod().named(name);
        let specs = [
            (pod("single"), json!({})),
            (pod("together"), json!({"replicas": 2})),
            (pod("recreated"), json!({"strategy": {"type": "Recreate"}})),
            (pod("mounting").mounting(&claim), json!({})),
            (pod("in-turn"), json!({"replicas": 2})),
            (pod("blocked"), json!({})),
            (pod("forbidden"), json!({})),
        ];
        let services = join_all(specs.map(|(pod, spec)| Service::with(&cluster, pod, spec))).await;
        cluster.wait_until_running(&pod("db").stateful_set().await, 1).await;
        for (service, budget) in services[4..].iter().zip([
            json!({"minAvailable": 1}),
            json!({"minAvailable": 1}),
            json!({"maxUnavailable": 0}),
        ]) {
            service.add_budget(budget).await;
        }

        let report = scan(&cluster).await;

        let help = |row: &Value| row["whyNot"].as_str().unwrap_or("helps").to_owned();
        let helped = Some("helps").filter(|_| !is_on);
        for (name, expected) in [
            ("single", helped),
            ("together", helped),
            ("recreated", Some("Recreate")),
            ("mounting", Some("only one node can mount")),
            ("db", Some("no Deployment")),
            ("in-turn", None),
            ("blocked", None),
        ] {
            let found = row(&report["services"], "owner", name).map(help);
            assert!(
                found.is_some() == expected.is_some()
                    && found.zip(expected).is_none_or(|(it, text)| it.contains(text)),
                "{name}: {report:#}"
            );
        }
        let budgets: Vec<_> = report["budgets"].as_array().unwrap().iter().map(help).collect();
        assert_eq!(budgets, ["a disruption budget with maxUnavailable 0 covers it", "helps"]);
        let values =
            cluster.lastcall(&["scan", "-n", cluster.namespace(), "-ovalues"]).await.success();
        assert_eq!(values.contains("replaceFirst:\n"), !is_on, "{values}");
        let text = cluster.lastcall(&["scan", "-n", cluster.namespace()]).await.success();
        let first_screen = text.lines().take(24).collect::<Vec<_>>().join("\n");
        assert!(
            first_screen.contains("2, and replaceFirst would help 1")
                && first_screen.contains("the budget can go"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn only_running_work_that_will_end_counts_and_a_long_job_is_told_its_annotation() {
    let cluster = Cluster::shared_unguarded().await;
    let node = cluster.add_node().await;
    let of = |name| {
        cluster
            .pod()
            .owned_by("Job", name)
            .with(json!({"spec": {"schedulerName": "default-scheduler"}}))
    };
    for (pod, hours) in [
        (of("service").annotated(LET_FINISH, "false"), 9),
        (of("long").of_job().annotated("karpenter.sh/do-not-disrupt", "true"), 5),
        (of("endless").of_job(), 30 * 24),
    ] {
        let pod =
            pod.with(json!({"spec": {"nodeSelector": {"no": "scheduler"}}})).bind(&node).await;
        start(&cluster, &pod, Duration::from_hours(hours)).await;
    }
    for index in 0..22 {
        let pod = of("batch")
            .of_job()
            .with(json!({"spec": {"nodeSelector": {"no": "scheduler"}}}))
            .bind(&node)
            .await;
        cluster.set_phase(&pod, if index < 18 { "Succeeded" } else { "Running" }).await;
    }

    let report = scan(&cluster).await;

    let of = |name| row(&report["atRisk"], "owner", name);
    assert_eq!((of("service"), &of("batch").unwrap()["pods"]), (None, &json!(4)));
    assert_eq!(
        (&of("endless").unwrap()["risks"], &of("endless").unwrap()["workHours"]),
        (&json!(["LooksEndless"]), &json!(0.0))
    );
    assert_eq!(format!("{:.1}", report["workHoursAtRisk"].as_f64().unwrap()), "5.0");
    let said = [
        "would outlast letFinish.limit, so annotate it lastcall.internal/let-finish=10h",
        "looks endless",
    ];
    assert_exit(&cluster.lastcall(&["scan", "-n", cluster.namespace()]).await, 0, &said);
}

#[tokio::test]
async fn the_only_node_that_can_run_lastcall_and_old_node_claims_are_named_with_what_to_do() {
    let cluster =
        Cluster::builder().values(json!({"letFinish": {"enabled": true}})).cold().start().await;
    let karpenter = cluster.karpenter().await;
    let (short, long) = (add_node_pool(&cluster, "20m").await, add_node_pool(&cluster, "2h").await);
    let claim = json!({"metadata": {"labels": {"karpenter.sh/nodepool": long}}, "spec": {"terminationGracePeriod": "10m"}});
    karpenter.adopt_with(&cluster.node().tainted("gpu").create().await, claim).await;
    let only = cluster.add_node().await;
    let doctor = async || cluster.lastcall(&["doctor", "-ojson", "--wait=1m"]).await.json();

    let (report, values) =
        (doctor().await, cluster.lastcall(&["scan", "-ovalues"]).await.success());

    assert!(findings(&report, "deadlines", "warning").contains(&format!("1 NodeClaim from before NodePool {long} was changed, Karpenter stops waiting for a job after 10m")), "{report:#}");
    assert!(
        values
            .lines()
            .any(|it| it.contains(&short) && it.contains("replaces every node of the pool")),
        "{values}"
    );
    assert!(findings(&report, "own-node", "warning").contains(only.name()));
    for fix in ["disruptionBudget.enabled=false", "letFinish.failOpen=true"] {
        assert!(report.to_string().contains(fix), "{report:#}");
    }
    let file = cluster.temp_dir().join("values.yaml");
    std::fs::write(&file, values).unwrap();
    let chart = lastcall_tests::chart();
    cluster
        .helm(&[
            "upgrade",
            "lastcall",
            chart.to_str().unwrap(),
            "--reuse-values",
            "-f",
            file.to_str().unwrap(),
        ])
        .await
        .success();
    until("nothing of lastcall's would hang that drain", || async {
        !doctor().await.to_string().contains("own-node")
    })
    .await;
    assert_eq!(cluster.kubectl(&["get", "pdb", "-A", "-oname"]).await.success(), "");
    cluster.kill_all_replicas().await;
    assert_eq!(
        crate::let_finish::hold_of(&cluster, &cluster.bind_new_pod(&only).await).await,
        None
    );
}
