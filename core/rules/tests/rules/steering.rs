use lastcall_rules::Node;
use lastcall_rules::steering::{Relabel, relabel};
use serde_json::json;

use crate::{AUTOSCALER, KARPENTER, member, node, pod, secs};

fn labelled(value: &str, node: Node) -> Node {
    Node { closed_label: Some(value.into()), ..node }
}

#[test]
fn a_node_gets_a_new_value_each_time_that_it_closes() {
    let (open, closed) = (|| node(&[]), || node(&[AUTOSCALER]));
    let cordoned = || Node { cordoned: true, ..open() };
    for (old, new, cordons, expected) in [
        (Some(open()), closed(), false, Relabel::NewValue),
        (None, labelled("copied", closed()), false, Relabel::NewValue),
        // lastcall was down when it last reopened.
        (Some(labelled("stale", open())), labelled("stale", closed()), false, Relabel::NewValue),
        (
            Some(labelled("a", closed())),
            labelled("a", node(&[AUTOSCALER, KARPENTER])),
            false,
            Relabel::Keep,
        ),
        (Some(labelled("a", closed())), closed(), false, Relabel::Restore("a".into())),
        (Some(labelled("a", closed())), labelled("a", open()), false, Relabel::Remove),
        (Some(open()), cordoned(), false, Relabel::Keep),
        (Some(open()), cordoned(), true, Relabel::NewValue),
        (Some(open()), Node { enforced: false, ..closed() }, false, Relabel::Keep),
    ] {
        assert_eq!(relabel(old.as_ref(), &new, cordons), expected, "{old:?} to {new:?}");
    }
}

#[test]
fn a_pod_avoids_the_closed_nodes_that_it_tolerates_the_newest_first() {
    let mut member = member();
    member.nodes.apply("forgotten", labelled("f", node(&[AUTOSCALER])), secs(0));
    member.nodes.apply("a", labelled("a", node(&[AUTOSCALER])), secs(500));
    member.nodes.apply("k", labelled("k", node(&[KARPENTER])), secs(600));
    member.nodes.apply("audited", Node { enforced: false, ..node(&[KARPENTER]) }, secs(700));
    member.nodes.apply("c", labelled("c", Node { cordoned: true, ..node(&[]) }), secs(800));
    let everything = json!({"operator": "Exists"});
    for (toleration, terms, cordons, expected) in [
        (&everything, 1, false, "ka"),
        (&everything, 1, true, "kac"),
        (&everything, 4000, false, "k"),
        (&everything, 4001, false, ""),
        (&json!({"key": AUTOSCALER, "operator": "Exists"}), 1, true, "a"),
        (&json!({"operator": "Exists", "effect": "NoExecute"}), 1, true, ""),
    ] {
        let pod = pod(json!({"spec": {"tolerations": [toleration]}}));
        assert_eq!(
            member.detour(&pod, terms, cordons, secs(901)).values.concat(),
            expected,
            "{toleration}"
        );
    }
}

#[test]
fn a_taint_closes_past_its_maximum_age_while_the_node_is_being_deleted_or_kept() {
    let mut member = member();
    for (name, deleting) in [("deleting", true), ("kept", false), ("forgotten", false)] {
        member.nodes.apply(name, Node { deleting, ..node(&[KARPENTER]) }, secs(0));
    }
    assert_eq!(member.nodes.reopening_within(secs(40), secs(870)).len(), 2);
    member.nodes.keep_closed("kept", secs(1000));
    member.nodes.apply("kept", node(&[KARPENTER]), secs(950));

    let closed = |second| member.closed_node_count(secs(second));
    assert_eq!([900, 999, 1000, 86_400].map(closed), [3, 2, 1, 1]);
}
