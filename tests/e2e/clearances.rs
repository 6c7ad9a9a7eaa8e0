use lastcall_client::Verdict;
use lastcall_tests::{Cluster, Named, PodNames};

#[tokio::test]
async fn a_pod_bound_just_before_the_cordon_aborts_the_scale_down() {
    let cluster = Cluster::shared().await;
    let node = cluster.add_node().await;
    let pod = cluster.bind_new_pod(&node).await;
    cluster.cordon(&node).await;

    let outcome = cluster.clear(&node).await;

    assert_eq!(outcome.verdict, Verdict::Abort);
    assert_eq!(outcome.pod_names(), [pod.name()]);
    cluster.delete_pod(&pod).await;
    assert_eq!(cluster.clear(&node).await.verdict, Verdict::Safe);
}
