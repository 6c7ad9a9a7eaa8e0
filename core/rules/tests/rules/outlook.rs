use lastcall_rules::config::Namespace;
use lastcall_rules::departures::landing::Arrival;
use lastcall_rules::departures::outlook::{Around, Death, Neighbours};
use lastcall_rules::{CORDON_TAINT, Config, Departure, Outlook, Pod, outlook};
use proptest::prelude::*;
use serde_json::json;

use crate::{
    AUTOSCALER, KARPENTER, SPOT, departing, departure, described, letting_jobs_finish, noon, seeded,
};

pub fn told(config: &Config, departure: &Departure, pod: &Pod, around: Around) -> String {
    let left = |until: jiff::Timestamp| until.duration_since(noon()).as_secs();
    match outlook(config, departure, pod, around, noon()) {
        Outlook::WaitedFor(wait) => format!("{:?} {}", wait.rule, left(wait.until)),
        Outlook::Evicted(eviction) => format!(
            "evicted{}{}",
            if eviction.by_lastcall { " by lastcall" } else { "" },
            if eviction.after.is_some() { " at its limit" } else { "" }
        ),
        Outlook::Spared(_, until) => format!("spared {:?}", until.map(left)),
        other => format!("{other:?}"),
    }
}

fn check(config: &Config, rows: &[(&str, &str, &str)]) {
    for (way, pod, expected) in rows {
        let found = told(config, &departure(config, way), &described(pod), Around::default());
        assert_eq!(found, *expected, "{pod} under {way}");
    }
}

#[test]
fn with_default_values_only_what_a_drain_leaves_behind_is_waited_for() {
    check(
        &Config::of_default_values(),
        &[
            (KARPENTER, "job", "evicted"),
            (KARPENTER, "job tolerating", "LeftBehind 3000"),
            (KARPENTER, "job tolerating old", "LeftBehind 3000"),
            (KARPENTER, "job tolerating let-finish=false", "evicted by lastcall"),
            (KARPENTER, "job tolerating pending", "evicted by lastcall"),
            (KARPENTER, "tolerating", "evicted by lastcall"),
            (KARPENTER, "tolerating do-not-disrupt=true", "LeftBehind 3000"),
            (KARPENTER, "tolerating do-not-disrupt=30m", "LeftBehind 900"),
            (KARPENTER, "job tolerating helper", "evicted by lastcall"),
            (KARPENTER, "job tolerating helper let-finish=true", "LeftBehind 3000"),
            (KARPENTER, "job tolerating helper do-not-disrupt=true", "LeftBehind 3000"),
            (KARPENTER, "do-not-disrupt=true", "spared None"),
            (KARPENTER, "do-not-disrupt=30m", "spared Some(900)"),
            (KARPENTER, "do-not-disrupt=30m old", "evicted"),
            (KARPENTER, "do-not-disrupt=yes", "evicted"),
            (KARPENTER, "node-owned", "evicted by lastcall"),
            (KARPENTER, "node-owned job", "LeftBehind 3000"),
            (AUTOSCALER, "node-owned", "evicted"),
            (KARPENTER, "daemon", "NotWorkload"),
            (KARPENTER, "job tolerating terminating", "Terminating"),
            (AUTOSCALER, "job tolerating", "evicted"),
            (AUTOSCALER, "safe-to-evict=false", "spared None"),
            (AUTOSCALER, "do-not-disrupt=true", "evicted"),
            ("cordon", "job let-finish=true do-not-disrupt=true", "evicted"),
            ("deletion", "job", "Dies(NotDrained)"),
            ("node.kubernetes.io/out-of-service", "job", "Dies(Interrupted)"),
        ],
    );
}

#[test]
fn let_finish_waits_for_a_job_up_to_the_limit_and_counts_a_duration_from_its_start() {
    check(
        &letting_jobs_finish(),
        &[
            ("cordon", "job", "Jobs 3000"),
            ("cordon", "job old", "Jobs 3000"),
            ("cordon", "job initialising", "Jobs 3000"),
            ("cordon", "job pending", "evicted"),
            ("cordon", "job only-proxy", "evicted"),
            ("cordon", "job second-step", "Jobs 3000"),
            ("cordon", "job helper", "evicted"),
            ("cordon", "job let-finish=false", "evicted"),
            ("cordon", "", "evicted"),
            ("cordon", "let-finish=true", "Annotation 3000"),
            ("cordon", "let-finish=soon", "Annotation 3000"),
            ("cordon", "let-finish=2h", "Annotation 6300"),
            ("cordon", "let-finish=2h late", "Annotation 6600"),
            ("cordon", "let-finish=5m", "evicted at its limit"),
            (AUTOSCALER, "job", "Jobs 3000"),
            (KARPENTER, "job tolerating", "Jobs 3000"),
            (SPOT, "job let-finish=true", "evicted"),
        ],
    );
    let mut config = letting_jobs_finish();
    config.gates.let_finish_cordon_limit_seconds = Some(600);
    check(&config, &[("cordon", "job", "evicted at its limit"), (KARPENTER, "job", "Jobs 3000")]);
}

#[test]
fn nothing_is_waited_for_where_no_gate_would_hold_it() {
    let config = letting_jobs_finish();
    let (going, job) = (departure(&config, KARPENTER), described("job tolerating"));
    for (departure, expected) in [
        (going.with_enforcement(false), "Dies(LeftBehind)"),
        (departing(&config, KARPENTER, "ungated"), "Dies(LeftBehind)"),
        (departing(&config, KARPENTER, "interrupted"), "evicted by lastcall"),
        (departing(&config, KARPENTER, "let-go"), "evicted by lastcall"),
        (departing(&config, KARPENTER, "deadline=100"), "Jobs 60"),
    ] {
        assert_eq!(told(&config, &departure, &job, Around::default()), expected, "{departure:?}");
    }
    for namespace in [
        Namespace { exempt: true, ..Namespace::default() },
        Namespace { unselected: true, ..Namespace::default() },
    ] {
        let around = Around { namespace, ..Around::default() };
        assert_eq!(told(&config, &going, &described("job"), around), "evicted");
        assert_eq!(told(&config, &going, &job, around), "LeftBehind 3000");
    }
}

#[test]
fn a_job_keeps_its_daemons_and_helpers() {
    let config = letting_jobs_finish();
    let (going, job) = (departure(&config, "cordon"), described("job"));
    let neighbours = Neighbours::of(&config, &going, [(&job, Around::default())], noon());
    for (pod, expected) in [
        ("daemon", "Dependency 3000"),
        ("helper", "Dependency 3000"),
        ("daemon let-finish=false", "NotWorkload"),
        ("", "evicted"),
    ] {
        let around = Around { neighbours, ..Around::default() };
        assert_eq!(told(&config, &going, &described(pod), around), expected, "{pod}");
    }
}

#[test]
fn a_late_pod_is_kept_off_unless_it_asks_for_that_node() {
    use Arrival::{Binding, Companion, Created};
    let config = Config::of_default_values();
    let parked = departing(&config, "cordon", "parked");
    let cleared = departing(&config, "cordon", "parked cleared");
    let by = |way| departure(&config, way);
    for (departure, pod, arrival, beside_workload, expected) in [
        (by("cordon"), "", Binding, false, "KeptOff"),
        (by("cordon"), "pinned", Binding, false, "KeptOff"),
        (by("cordon"), "tolerating", Binding, false, "KeptOff"),
        (by("cordon"), "tolerating pinned", Binding, false, "Dies(Insisted)"),
        (by("cordon"), "names-cordon", Binding, false, "Dies(Insisted)"),
        (by("cordon"), "helper", Created, false, "Dies(Insisted)"),
        (by("cordon").with_enforcement(false), "tolerating", Binding, false, "Dies(Missed)"),
        (parked.clone(), "", Binding, false, "KeptOff"),
        (parked, "tolerating", Binding, false, "evicted"),
        (cleared, "helper", Companion, true, "KeptOff"),
        (by(KARPENTER), "tolerating helper", Created, true, "evicted by lastcall"),
        (by(KARPENTER), "tolerating helper", Created, false, "KeptOff"),
        (by(KARPENTER), "tolerating pinned", Binding, true, "KeptOff"),
        (by(KARPENTER).with_enforcement(false), "", Binding, false, "evicted"),
        (by(AUTOSCALER), "helper", Created, true, "KeptOff"),
        (by(AUTOSCALER), "helper", Companion, true, "Dies(Insisted)"),
        (by(AUTOSCALER), "daemon", Binding, false, "NotWorkload"),
    ] {
        let neighbours = Neighbours { any_workload: beside_workload, waited_until: None };
        let around = Around { arrival: Some(arrival), neighbours, ..Around::default() };
        let found = told(&config, &departure, &described(pod), around);
        assert_eq!(found, expected, "{pod} by {arrival:?} under {departure:?}");
    }
}

#[test]
fn a_pod_is_pinned_only_if_one_node_alone_will_do() {
    let host = |values| json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": values}]});
    let name =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]});
    for (terms, expected) in [
        (json!([host(json!(["a"]))]), true),
        (json!([name, host(json!(["a"]))]), true),
        (json!([host(json!(["a", "b"]))]), false),
        (json!([host(json!(["a"])), host(json!(["b"]))]), false),
        (json!([name, {"matchExpressions": [{"key": CORDON_TAINT, "operator": "Exists"}]}]), false),
        (json!(null), false),
    ] {
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let pod = crate::pod(json!({"spec": {"affinity": {"nodeAffinity": required}}}));
        assert_eq!((pod.is_pinned(), pod.slimmed().is_pinned()), (expected, expected), "{terms}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn with_default_values_no_pod_dies_on_a_drained_node_unless_it_insisted(
        traits in prop::sample::subsequence(
            vec!["job", "tolerating", "helper", "pinned", "old", "pending", "names-cordon", "let-finish=2h", "do-not-disrupt=30m"], 0..9),
        way in prop::sample::select(vec![AUTOSCALER, KARPENTER, "cordon", "medik8s.io/drain"]),
        arrival in prop::option::of(Just(Arrival::Binding)),
        any_workload: bool,
    ) {
        let (config, pod) = (Config::of_default_values(), described(&traits.join(" ")));
        let around = Around { arrival, neighbours: Neighbours { any_workload, waited_until: None }, ..Around::default() };
        let ask = |pod: &Pod| outlook(&config, &departure(&config, way), pod, around, noon());
        if let Outlook::Dies(death) = ask(&pod) {
            prop_assert_eq!(death, Death::Insisted);
            prop_assert!(pod.is_pinned() || pod.names_taint(CORDON_TAINT));
        }
        prop_assert_eq!(ask(&pod), ask(&pod.clone().slimmed()));
    }
}
