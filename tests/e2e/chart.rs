//! The chart.

use lastcall_tests::{Cluster, chart};
use serde_json::{Value, json};

#[test]
fn the_charts_crd_is_the_one_generated_from_the_rust_type() {
    let file = std::fs::read(chart().join("files/crd.json")).unwrap();
    let in_chart: Value = serde_json::from_slice(&file).unwrap();

    assert!(in_chart == json!(lastcall_client::internal::crd()), "run `make crd`");
}

#[tokio::test]
async fn the_chart_installs() {
    let cluster = Cluster::builder().values(json!({"replicaCount": 0})).start().await;

    assert!(cluster.helm(&["status", "lastcall"]).await.success().contains("STATUS: deployed"));
}
