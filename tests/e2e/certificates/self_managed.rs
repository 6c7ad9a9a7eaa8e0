use std::collections::HashSet;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DeleteParams;
use lastcall_tests::{Cluster, RELEASE, Replica, eventually, until};
use serde_json::json;

use super::{
    Ca, SECRET, all_serve, assert_logged, bundles, certificates_in, change_secret, create_secret,
    served, set_bundles, stored, until_guarded,
};

#[tokio::test]
async fn replicas_that_start_together_share_one_certificate_and_repair_any_damage() {
    let cluster = Cluster::builder().values(json!({"replicaCount": 3})).cold().start().await;
    let good = stored(&cluster).await.unwrap();
    let ca = &good["ca.crt"];
    let trusted = || async { bundles(cluster.client()).await.iter().all(|bundle| bundle == ca) };
    assert_eq!(good.keys().collect::<Vec<_>>(), ["ca.crt", "ca.key", "tls.crt", "tls.key"]);
    until("the CA bundle is written", trusted).await;
    assert_logged(&cluster, "issued a CA", 1).await;
    assert!(all_serve(&cluster, &good).await);

    let restored = || async { stored(&cluster).await.as_ref() == Some(&good) };
    cluster.release_api::<Secret>().delete(SECRET, &DeleteParams::default()).await.unwrap();
    until("the deleted Secret is back", restored).await;
    let stranger = Ca::new().issue();
    for key in good.keys() {
        for value in [&ByteString(b"rubbish".into()), stranger.get(key).unwrap_or(ca)] {
            change_secret(&cluster, json!({key: value})).await;
            until("the corrupt Secret is restored", restored).await;
        }
    }
    assert!(trusted().await);
    // One for each start.
    assert_logged(&cluster, "serving a new certificate", 3).await;

    for bundle in [None, Some(&stranger["ca.crt"])] {
        set_bundles(&cluster, bundle).await;
        until("the CA bundle is repaired", trusted).await;
    }
    until_guarded(&cluster).await;

    // With no replica left that knows the old Secret.
    cluster.kill_all_replicas().await;
    cluster.release_api::<Secret>().delete(SECRET, &DeleteParams::default()).await.unwrap();
    futures::future::join_all(cluster.replicas().iter().map(Replica::bring_back)).await;
    let new = eventually("there is a new Secret", || stored(&cluster)).await;
    until("every replica serves it", || all_serve(&cluster, &new)).await;
    until_guarded(&cluster).await;
    assert!(cluster.replicas().iter().all(|replica| replica.starts() == 2));
}

#[tokio::test]
async fn in_strict_mode_no_binding_notices_a_renewal_or_a_ca_rotation() {
    // Renewed at 14 s. The new CA comes at 28 s and signs at 33 s, and the old one goes at 42 s.
    let certificates = json!({"validity": "21s", "caValidity": "42s"});
    let values = json!({"strict": true, "leaseDuration": "20s", "certificates": certificates});
    let cluster = Cluster::builder().values(values).api_servers(2).cold().start().await;
    until_guarded(&cluster).await;
    let stream = cluster.stream_bindings().await;
    let first_ca = stored(&cluster).await.unwrap()["ca.crt"].clone();
    let first = certificates_in(&first_ca).remove(0);
    let (mut of_first_ca, mut of_later_ca) = (HashSet::new(), HashSet::new());

    // An API server keeps its connections, so also try every replica with new ones.
    for round in 0.. {
        let bundles = bundles(cluster.client_of(round % 2)).await;
        let bundle = &bundles[round / 2 % bundles.len()];
        for replica in cluster.replicas() {
            let leaf = served(&replica, bundle).await.expect("the bundle trusts every replica");
            match served(&replica, &first_ca).await {
                Ok(leaf) => of_first_ca.insert(leaf.to_vec()),
                Err(_) => of_later_ca.insert(leaf.to_vec()),
            };
        }
        if !certificates_in(bundle).contains(&first) {
            break;
        }
        assert!(round < 400, "the first CA is still trusted");
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
    }

    stream.stop().await.assert_undisturbed();
    assert!(of_first_ca.len() >= 2 && !of_later_ca.is_empty(), "no renewal, or no rotation");
    assert!(cluster.replicas().iter().all(|replica| replica.starts() == 1));
    until_guarded(&cluster).await;
}

/// The fixture follows docs/dev/certificates.md. Later releases must pass this test as it is.
#[tokio::test]
async fn a_secret_in_the_documented_format_is_used_and_can_be_rotated_by_hand() {
    let values = json!({"replicaCount": 1});
    let cluster = Cluster::builder().values(values).unguarded().audit_log().start().await;
    let ca = Ca::new();
    let mut fixture = ca.issue();
    fixture.insert("ca.key".into(), ByteString(ca.0.key().serialize_pem().into()));
    fixture.insert("from-a-later-release".into(), ByteString(b"kept".into()));
    cluster.create_namespace(RELEASE).await;
    create_secret(&cluster, &fixture).await;

    cluster.install().await;

    assert!(all_serve(&cluster, &fixture).await);
    until_guarded(&cluster).await;
    let calls = || cluster.api_calls().iter().filter(|call| call.resource == "secrets").count();
    let calls_before_idling = calls();
    cluster.wait_until_protecting().await;
    assert!(calls() <= calls_before_idling + 1, "only the end of the settling time wakes it");
    assert_eq!(stored(&cluster).await.as_ref(), Some(&fixture));

    change_secret(&cluster, json!({"ca.key": null})).await;
    until("both CAs are trusted", || async {
        bundles(cluster.client()).await.iter().all(|bundle| certificates_in(bundle).len() == 2)
    })
    .await;
    let rotating = stored(&cluster).await.unwrap();
    assert_ne!(rotating["ca.key"], fixture["ca.key"]);
    assert_eq!(rotating["from-a-later-release"].0, b"kept");
    assert_logged(&cluster, "added a new CA", 1).await;
}
