//! However a node is written, it is never `Gone` while it is there.

use lastcall_tests::{Cluster, Named, unique};

use super::assert_exit;
use super::pool::Pool;

#[tokio::test]
async fn a_busy_node_is_not_gone_by_any_spelling_of_its_id() {
    let cluster = Cluster::shared().await;
    let id = unique("i");
    let azure = format!("/subscriptions/{id}/resourceGroups/MC_Shop/virtualMachines/77001");
    let oci = format!("ocid1.instance.oc1.phx.{id}");
    for (stored, spellings) in [
        (format!("azure://{azure}"), [format!("azure://{}", azure.to_lowercase()), azure.clone()]),
        (oci.clone(), [format!("oci://{oci}"), oci.clone()]),
        (format!("aws:///zone-a/{id}"), [format!("aws:///{id}"), id.clone()]),
    ] {
        let node = cluster.node().provider_id(&stored).create().await;
        let pod = cluster.bind_new_pod(&node).await;
        cluster.cordon(&node).await;
        for given in &spellings {
            assert_exit(&cluster.lastcall(&["clear", given]).await, 3, &[pod.name()]);
            assert_exit(&cluster.lastcall(&["remove", given, "--dry-run"]).await, 3, &[pod.name()]);
        }
    }
    assert_exit(&cluster.lastcall(&["clear", "77001"]).await, 1, &["does not single out"]);
}

#[tokio::test]
async fn other_tools_lists_give_the_right_nodes_or_name_the_cause() {
    let pool = Pool::of(0).await;
    let (cluster, ids) = (&pool.cluster, [unique("i"), unique("i")]);
    let mut nodes = Vec::new();
    for id in &ids {
        let node = cluster.node().provider_id(&format!("aws:///zone-a/{id}"));
        nodes.push(node.labelled("pool", cluster.namespace()).create().await);
    }
    let (a, b, selector) =
        (nodes[0].name(), nodes[1].name(), format!("pool={}", cluster.namespace()));
    let printed = async |format: &str| {
        cluster.kubectl(&["get", "nodes", "-l", &selector, "-o", format]).await.success()
    };
    let with_list = async |text: &str, rest: &[&str]| {
        let path = pool.directory.join("list");
        std::fs::write(&path, text).unwrap();
        cluster.lastcall(&[&["remove", "-f", path.to_str().unwrap()], rest].concat()).await
    };
    let claims = format!(
        "NAME       TYPE       CAPACITY   NODE              READY\n\
         pool-7x2   m5.large   spot       {a}   True\n\
         pool-9kq                         {b}   True\n"
    );

    for list in [
        &printed("jsonpath={.items[*].metadata.name}").await,
        &printed("jsonpath={.items[*].spec.providerID}").await,
        &printed("custom-columns=NAME:.metadata.uid,CLUSTER:.none,NODENAME:.metadata.name").await,
        &printed("json").await,
        &printed("yaml").await,
        &printed("wide").await,
        &serde_json::to_string(&ids).unwrap(),
        &claims,
        &ids.join("\n"),
        &ids.join("\t"),
    ] {
        assert_exit(&with_list(list, &["--dry-run"]).await, 0, &[a, b, "would remove 2 of 2"]);
    }
    for (list, cause) in [
        ("NAME       PHASE     ZONE\nworker-1   Running   a\n", "no name or provider ID of a node"),
        (&format!("keep {a}"), "but not alone"),
        (&format!("name,replacement\n{a},{b}\n"), "names two nodes"),
        ("10.0.1.1\n10.0.1.2\n", "that is an IP address"),
    ] {
        assert_exit(&with_list(list, &["--", "false"]).await, 2, &[cause]);
    }
    let kops = format!(
        "ID\tNODE-NAME\tSTATUS\tROLES\tSTATE\tINTERNAL-IP\n\
         {}\t{a}\tNeedsUpdate\tnode\t\t10.0.1.1\n\
         {}\t{b}\tUpToDate\tcontrol-plane\t\t10.0.1.2\n\
         i-0aa9\t\tDetached\tnode\t\t10.0.1.9\n",
        ids[0], ids[1]
    );
    let said = [a, b, "leaving out line 4, \"i-0aa9", "Removed 2 of 2"];
    assert_exit(&with_list(&kops, &["--", "true"]).await, 0, &said);
}
