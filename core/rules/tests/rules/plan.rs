use lastcall_rules::config::Namespace;
use lastcall_rules::departures::plan::{Plan, Resident, plan};
use lastcall_rules::{Checks, Config, Pod};

use crate::{KARPENTER, departing, described, in_seconds, letting_jobs_finish, noon, secs};

const JOB: &str = "job tolerating";
const WEB: &str = "tolerating";
const MOUNT: &str = "job tolerating helper";
const AGENT: &str = "names-karpenter";
const OVERDUE: &str = "since=-3600";

/// Each pod as [`described`] takes it, and may be `exempt`, or `refused` for the last 10 s.
fn with_plan<T>(config: &Config, words: &str, pods: &[&str], read: impl Fn(Plan<'_>) -> T) -> T {
    let stored: Vec<Pod> =
        pods.iter().map(|it| described(&it.replace("exempt", "").replace("refused", ""))).collect();
    let residents = stored.iter().zip(pods).map(|(pod, words)| Resident {
        pod,
        namespace: Namespace { exempt: words.contains("exempt"), ..Namespace::default() },
        asked: None,
        tried: words.contains("refused").then(|| in_seconds(-10)),
    });
    let departure = departing(config, KARPENTER, &format!("deleting {words}"));
    read(plan(config, &departure, &residents.collect::<Vec<_>>(), noon()))
}

/// Each row ends with the termination, and with an `x` for each pod that is evicted now.
fn check(config: &Config, rows: &[(&str, &[&str], &str, &str)]) {
    for (words, pods, termination, evicted) in rows {
        let found = with_plan(config, words, pods, |plan| {
            let each = plan.pods.iter().map(|it| if it.evict { 'x' } else { '-' });
            (format!("{:?}", plan.termination), each.collect::<String>())
        });
        assert_eq!((&*found.0, &*found.1), (*termination, *evicted), "{words} {pods:?}");
    }
}

#[test]
fn the_gate_waits_for_jobs_and_evicts_the_rest_with_helpers_last() {
    let (leaving, refused) = ("tolerating terminating", "tolerating refused");
    let (until_the_limit, begun) = ("JobsRunning(2026-01-01T12:50:00Z)", "evicting=-2");
    let late = "since=-3600 evicting=-2";
    check(
        &Config::of_default_values(),
        &[
            ("", &["daemon"], "Empty", "-"),
            ("", &["node-owned"], "Draining", "x"),
            (begun, &[JOB, WEB, MOUNT], until_the_limit, "-x-"),
            (begun, &["job", MOUNT, AGENT], "Draining", "---"),
            (begun, &[leaving, MOUNT], "Draining", "--"),
            (begun, &[refused, MOUNT], "Draining", "x-"),
            (begun, &[MOUNT, AGENT], "Draining", "xx"),
            (late, &[JOB, MOUNT], "Draining", "x-"),
            (late, &[leaving, MOUNT], "Draining", "--"),
            (late, &[refused, MOUNT], "Draining", "xx"),
            (OVERDUE, &[refused], "Overdue", "x"),
            (OVERDUE, &["do-not-disrupt=true"], "Overdue", "-"),
            ("", &["do-not-disrupt=true", AGENT], "Draining", "--"),
            (OVERDUE, &["do-not-disrupt=true", AGENT], "Draining", "-x"),
            (OVERDUE, &["tolerating let-finish=2h"], "JobsRunning(2026-01-01T13:00:00Z)", "-"),
            ("interrupted evicting=-2", &[JOB, MOUNT], "Interrupted", "xx"),
            ("deadline=41", &[JOB, AGENT], "JobsRunning(2026-01-01T12:00:01Z)", "--"),
            ("deadline=40 evicting=-2", &[JOB, AGENT, MOUNT], "Draining", "xxx"),
            ("deadline=0", &[JOB], "Forced", "x"),
            ("let-go", &[JOB], "Draining", "x"),
        ],
    );
    check(&letting_jobs_finish(), &[(late, &["job", MOUNT], "Draining", "--")]);
}

#[test]
fn a_pod_that_came_back_is_not_evicted_again_and_holds_only_as_a_job_within_the_limit() {
    let (config, since) = (Config::of_default_values(), "evicting=-60");
    check(
        &config,
        &[
            ("", &["tolerating exempt", WEB], "Draining", "-x"),
            ("evicting=-1", &["tolerating exempt"], "Draining", "-"),
            ("evicting=-2", &["tolerating exempt new"], "Draining", "x"),
            (since, &["tolerating exempt new"], "Insisting", "-"),
            (since, &["tolerating exempt new do-not-disrupt=true"], "Insisting", "-"),
            (since, &["job tolerating helper new"], "Insisting", "-"),
            (since, &["tolerating pinned new", AGENT], "Draining", "-x"),
            (since, &["tolerating new"], "Draining", "x"),
            (
                since,
                &["job tolerating exempt new let-finish=6h"],
                "JobsRunning(2026-01-01T12:50:00Z)",
                "-",
            ),
            ("since=-3600 evicting=-60", &["job tolerating exempt new"], "Insisting", "-"),
        ],
    );
    for (pods, expected) in
        [(&["tolerating exempt"][..], true), (&[WEB], false), (&[JOB, MOUNT], false)]
    {
        assert_eq!(with_plan(&config, "", pods, |plan| plan.begins_evicting), expected, "{pods:?}");
    }
}

#[test]
fn a_hold_says_when_it_ends_and_when_to_look_again() {
    let second = |time: jiff::Timestamp| time.duration_since(noon()).as_secs();
    for (words, pods, ends, held_until, look_again) in [
        ("", &[JOB][..], 3050, None, 3000),
        ("", &[JOB, MOUNT], 3100, None, 3000),
        ("", &["tolerating let-finish=2h"], 6350, Some(6350), 6300),
        ("deadline=100", &[JOB], 100, None, 60),
        (OVERDUE, &["tolerating terminating"], 50, None, 35),
    ] {
        let found = with_plan(&Config::of_default_values(), words, pods, |plan| {
            (second(plan.hold_ends), plan.held_until.map(second), plan.look_again.map(second))
        });
        assert_eq!(found, (ends, held_until, Some(look_again)), "{words} {pods:?}");
    }
}

#[test]
fn checks_are_failing_while_most_recent_scale_downs_got_no_verdict() {
    for (history, second, failing) in [
        ("xx", 0, false),
        ("xxx", 599, true),
        ("xxx", 600, false),
        ("....xxx", 0, false),
        ("xxxx.", 0, true),
        ("xxxx..", 0, false),
    ] {
        let mut checks = Checks::default();
        history.chars().for_each(|outcome| checks.note(outcome == '.', secs(0)));
        assert_eq!(checks.are_failing(secs(second)), failing, "{history} at {second}");
    }
}
