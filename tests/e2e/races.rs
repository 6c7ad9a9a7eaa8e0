//! Each race loses a pod without lastcall, and none with it.

use lastcall_client::{Reason, Verdict};
use lastcall_tests::races::{Autoscaler, Race, Story};
use lastcall_tests::{Cluster, Named, PodNames};

/// Checks the loss and its absence, and gives the guarded story.
async fn play(race: Race) -> Story {
    let unguarded = race.play_unguarded(&Cluster::shared_unguarded().await).await;
    assert_eq!(unguarded.lost, [unguarded.pod.name()], "{:#?}", unguarded.timeline);

    let guarded = race.play_guarded(&Cluster::shared().await).await;
    assert!(guarded.lost.is_empty(), "{:#?}", guarded.timeline);
    guarded
}

#[tokio::test]
async fn a_pod_bound_after_the_taint_is_denied_and_the_node_goes() {
    let story = play(Race::Late).await;

    assert_eq!(story.outcome.unwrap().verdict, Verdict::Safe);
    assert!(story.denial.unwrap().contains("lastcall.internal/expendable"));
    assert!(story.terminated);
}

#[tokio::test]
async fn a_pod_bound_just_before_the_taint_is_found_by_the_re_list() {
    let story = play(Race::Early).await;

    let outcome = story.outcome.unwrap();
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Abort, Reason::PodsPresent));
    assert_eq!(outcome.pod_names(), [story.pod.name()]);
}

#[tokio::test]
async fn a_binding_in_flight_is_found_in_the_ledger() {
    let story = play(Race::InFlight).await;

    let outcome = story.outcome.unwrap();
    assert_eq!((outcome.verdict, outcome.reason), (Verdict::Abort, Reason::PlacementInFlight));
    assert_eq!(outcome.pod_names(), [story.pod.name()]);
}

async fn loses_short_pods_only_without_lastcall(autoscaler: Autoscaler) {
    let unguarded = autoscaler.run_under_short_pods(&Cluster::shared_unguarded().await).await;
    assert!(!unguarded.lost.is_empty(), "{unguarded:#?}");

    // Strict, because the default lets a taint through if a loaded machine delays the verdict.
    let guarded = autoscaler.run_under_short_pods(&Cluster::shared_strict().await).await;
    assert!(guarded.lost.is_empty(), "{guarded:#?}");
    assert!(guarded.terminated > 0, "{guarded:#?}");
    assert!(guarded.refusals.iter().any(|refusal| refusal.contains("/pod-")), "{guarded:#?}");
}

#[tokio::test]
async fn a_script_with_cluster_autoscalers_calls_loses_no_short_pod() {
    loses_short_pods_only_without_lastcall(Autoscaler::ClusterAutoscaler).await;
}

#[tokio::test]
async fn a_script_with_karpenters_calls_loses_no_short_pod() {
    loses_short_pods_only_without_lastcall(Autoscaler::Karpenter).await;
}

#[tokio::test]
async fn with_no_pod_arriving_no_empty_nodes_taint_is_refused() {
    let cluster = Cluster::shared().await;
    for autoscaler in Autoscaler::ALL {
        let run = autoscaler.run_idle(&cluster).await;

        assert_eq!((run.terminated, run.refusals), (10, vec![]), "{autoscaler:?}");
    }
}
