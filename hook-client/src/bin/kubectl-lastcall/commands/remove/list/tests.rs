use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::seeded;

const KOPS: &str = "\
ID\tNODE-NAME\tSTATUS\tROLES\tSTATE\tINTERNAL-IP
i-0aa1\tworker-1\tNeedsUpdate\tnode\t\t10.0.1.1
i-0aa2\tworker-2\tNeedsUpdate\tnode\t\t10.0.1.2
i-0aa3\tcontrol-1\tUpToDate\tcontrol-plane\t\t10.0.1.3
";

/// The listed nodes, and the places of the rows that were left out.
fn read_among(nodes: &[&str], text: &[u8]) -> Result<(Vec<String>, Vec<String>), String> {
    let node = |(number, name): (usize, &&str)| {
        let id = format!("aws:///zone/i-0aa{}", number + 1);
        json!({"metadata": {"name": name}, "spec": {"providerID": id}})
    };
    let nodes: Vec<_> =
        serde_json::from_value(nodes.iter().enumerate().map(node).collect()).unwrap();
    let rows = read(text).map_err(|usage| usage.0)?;
    let list = nodes_in(&rows, &Directory::new(&nodes)).map_err(|usage| usage.0)?;
    let names = list.listed.iter().map(|(_, target)| target.to_string()).collect();
    Ok((names, list.left_out.iter().map(|row| row.place.clone()).collect()))
}

fn names(text: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    read_among(&["a", "b", "spare"], text.as_ref()).map(|(names, _)| names)
}

#[test]
fn the_usual_ways_of_saving_a_list_give_the_same_nodes() {
    let utf16 = "\u{feff}a\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(names(utf16.collect::<Vec<_>>()).unwrap(), ["a", "b"]);
    for text in [
        "\u{feff}a\rb",
        "# old pool\na # rack 1, not spare\n\"b\",\n,,\n",
        "NAME  STATUS  AGE\na  Ready  5d\nNAME  STATUS  AGE\nb  NotReady  5d\n",
        "NAME NOTE\na old\nb very slow\n",
        "a  Ready,SchedulingDisabled  <none>\nb  NotReady  <none>\n",
        "a Ready <none>\nb NotReady <none>\n",
        "note,name\n\"old, slow\",a\n,b\n",
        "note,name\nrack #1,a\nrack #2,b\n",
        "name,role\na,node\nb,node\n",
        "Node name;Zone\na;west\nb;east\n",
        "note, name\n \"old, slow\", a\nx, \"b\"\n",
        "Name,Instance ID\nworkers,i-0aa1\nworkers,i-0aa2\n",
        "a b",
        "```\nname\u{a0}\u{a0}node\nx-1\u{a0} \u{a0}a\nx-2   b\n```\n",
        "sep=;\nname;zone\na;west\nb;east\n",
        "a   Ready   node\nb   Ready   node\n",
        "NAME      TYPE   ZONE   NODE   READY\npool-x1          west   a      True\npool-x2   big    west   b      True\n",
        "NAMESPACE   NAME   CLUSTER   NODE NAME   PHASE\ncapi        m-1    shop      a           Running\n\
         NAMESPACE   NAME     CLUSTER   NODE NAME   PHASE\ncapi        m-1234   shop      b           Running\n",
        "Nodes to replace\n\nServer  Zone\n------  ----\na  west\nb  east\nTotal  2\n",
        "| Node | Zone |\n|---|---|\n| `a` | west |\n| b | east |\n",
        "- a\n- b\n",
        "\u{feff}[\"i-0aa1\", [\"aws:///zone/i-0aa2\"]]",
        r#"{"items": [{"kind": "Node", "metadata": {"name": "a", "labels": {"next": "spare"}}}]} "b""#,
        "apiVersion: v1\nitems:\n- {kind: Node, metadata: {name: a}}\n- {kind: Node, metadata: {name: b}}\n",
    ] {
        assert_eq!(names(text), Ok(vec!["a".into(), "b".into()]), "{text:?}");
    }
}

#[test]
fn kops_table_gives_every_node_and_each_other_row_is_named() {
    let nodes = ["worker-1", "worker-2", "control-1"];
    let (_, body) = KOPS.split_once('\n').unwrap();
    let detached = format!("{KOPS}i-0aa9\t\tDetached\tnode\t\t10.0.1.9\nTotal\t4\n");
    for (text, left_out) in [
        (KOPS, &["line 1"][..]),
        (&KOPS.replace('\t', "   "), &["line 1"]),
        (&KOPS.replace("ID\t", "ID\t\t\t"), &["line 1"]),
        (body, &[]),
        (&detached, &["line 1", "line 5", "line 6"]),
    ] {
        let (listed, places) = read_among(&nodes, text.as_bytes()).unwrap();
        assert_eq!(listed, nodes, "{text}");
        assert_eq!(places, left_out, "{text}");
    }
}

#[test]
fn a_name_that_stands_where_the_nodes_do_is_listed_though_no_node_has_it() {
    for text in ["gone\na\n", "NAME  AGE\ngone  5d\na  5d\n", "zone,name\nwest,gone\neast,a\n"] {
        assert_eq!(names(text).unwrap(), ["gone", "a"], "{text:?}");
    }
}

#[test]
fn a_list_that_could_mean_two_things_or_nothing_is_refused_with_the_cause() {
    for (text, cause) in [
        ("a\n\nb spare\n", "line 3, \"b spare\": it names two nodes, b and spare"),
        ("name,replacement\na,b\n", "line 2, \"a,b\": it names two nodes"),
        ("name,replacement\ngone,b\n", "line 2, \"gone,b\": it mentions node b, but not"),
        ("name,replacement\n,b\n", "line 2, \",b\": it mentions node b, but not"),
        ("a\nworker_1\n", "line 2, \"worker_1\": that is not a node's name"),
        ("keep a", "it mentions node a, but not alone"),
        ("a\nb must stay\n", "line 2, \"b must stay\": it mentions node b"),
        ("name,note\na,\"keep\nb\"\n", "line 2, \"a,\"keep\": its quote is not closed"),
        ("NAME  RESTARTS  NODE\nweb   0         a\n", "this is a table of pods"),
        ("a\n10.0.1.2\n", "line 2, \"10.0.1.2\": that is an IP address"),
        ("spar\n", "(line 1: no node has the name spar; did you mean spare?)"),
        ("pod/b\x1b[2J\r\n", "of a node of this cluster (line 1, \"pod/b?[2J\")"),
        ("[\"a\", ", "it looks like JSON, but cannot be read"),
        ("apiVersion: v1\nkind: Pod\nspec: {nodeName: a}\n", "YAML, but holds something other"),
    ] {
        let refusal = names(text).unwrap_err();
        assert!(refusal.contains(cause), "{text:?}: {refusal}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_pasted_list_reads_like_a_clean_one(
        rows in prop::collection::vec(
            ("[a-z]{2,6}-[0-9]{1,3}(\\.internal)?", "(node/|nodes/)?", any::<bool>(), "[ \t]{0,2}", 1..3_usize),
            1..12,
        ),
        header in "(NAME|Node|node_name|)",
        newline in "\n|\r\n|\r",
    ) {
        let mut text = format!("{header}{newline}");
        for (name, prefix, upper, pad, newlines) in &rows {
            let line = format!("{pad}{prefix}{name}{pad}{}", newline.repeat(*newlines));
            text += &if *upper { line.to_uppercase() } else { line };
        }
        let listed: Vec<_> = rows.iter().map(|row| &*row.0).collect();
        let nodes: std::collections::BTreeSet<_> = listed.iter().copied().collect();
        let (read, _) = read_among(&Vec::from_iter(nodes), text.as_bytes()).unwrap();
        prop_assert_eq!(read, listed);
    }

    #[test]
    fn any_text_gives_nodes_or_a_harmless_message(text in "[ab1,;|\"#\\[\\] \t\n\x1b\u{e9}-]{0,30}") {
        match names(text) {
            Ok(names) => prop_assert!(names.iter().all(|name| Target::parse(name).is_ok())),
            Err(why) => prop_assert!(!why.contains(char::is_control)),
        }
    }
}
