//! The ways to check a binding. All are installed at once, each for a namespace of its own.

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::PostParams;
use kube::{Api, Resource};
use lastcall_tests::{
    CLUSTER_AUTOSCALER_TAINT, Cluster, Endpoint, RELEASE, binary, from_json, until,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::process::Child;

use crate::population::Population;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    NoWebhook,
    Null,
    Lastcall,
    LiveRead,
    Policy,
}

impl Contender {
    pub const ALL: [Self; 5] =
        [Self::NoWebhook, Self::Null, Self::Lastcall, Self::LiveRead, Self::Policy];

    pub fn label(self) -> &'static str {
        match self {
            Self::NoWebhook => "no webhook",
            Self::Null => "null webhook",
            Self::Lastcall => "lastcall",
            Self::LiveRead => "live-read webhook",
            Self::Policy => "admission policy",
        }
    }

    pub fn namespace(self) -> String {
        format!("bench-{self:?}").to_lowercase()
    }
}

pub struct Contenders {
    /// The process that serves the null and the live-read webhook.
    pub baseline: Child,
    pub endpoint: Endpoint,
}

async fn create<K>(cluster: &Cluster, object: Value)
where
    K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + std::fmt::Debug,
{
    let created =
        Api::<K>::all(cluster.client()).create(&PostParams::default(), &from_json(object)).await;
    created.expect("set up a contender");
}

fn bindings_in(contender: Contender) -> (Value, Value) {
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}]);
    (rules, json!({"matchLabels": {"kubernetes.io/metadata.name": contender.namespace()}}))
}

impl Contenders {
    pub async fn install(cluster: &Cluster) -> Self {
        for contender in Contender::ALL {
            let exempt = (contender != Contender::Lastcall)
                .then(|| json!({"lastcall.internal/ignore": "true"}));
            create::<Namespace>(
                cluster,
                json!({"metadata": {"name": contender.namespace(), "labels": exempt}}),
            )
            .await;
        }

        let names = [format!("baseline.{RELEASE}.svc"), Endpoint::server_name()];
        let identity = rcgen::generate_simple_self_signed(names).expect("make a certificate");
        let (certificate, pem) = (identity.cert.pem(), cluster.temp_dir().join("baseline.pem"));
        std::fs::write(&pem, certificate.clone() + &identity.signing_key.serialize_pem())
            .expect("write it");
        let address = cluster.free_address();
        let mut command = cluster.command(binary("examples/baseline"));
        let baseline = command.arg(address.to_string()).arg(pem).kill_on_drop(true).spawn();

        // Through a Service, so that the API server reaches it just as it reaches lastcall.
        let port = cluster.add_service_for("baseline", address).await;
        let webhooks = [(Contender::Null, "/null"), (Contender::LiveRead, "/live")].map(|(contender, path)| {
            let (rules, selector) = bindings_in(contender);
            json!({
                "name": format!("{}.tests.lastcall.internal", contender.namespace()),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": "Fail",
                "clientConfig": {
                    "service": {"namespace": RELEASE, "name": "baseline", "port": port, "path": path},
                    "caBundle": ByteString(certificate.clone().into()),
                },
                "rules": rules,
                "namespaceSelector": selector,
            })
        });
        create::<ValidatingWebhookConfiguration>(
            cluster,
            json!({"metadata": {"name": "baseline"}, "webhooks": webhooks}),
        )
        .await;
        install_policy(cluster).await;
        Self {
            baseline: baseline.expect("start the baseline webhooks"),
            endpoint: Endpoint::new(address, certificate.as_bytes()),
        }
    }

    /// A contender that is not in the path would win. Each must deny a tainted node, or not, as it should.
    pub async fn wait_until_called(&self, population: &Population) {
        let cluster = &population.cluster;
        let tainted = cluster.node().tainted(CLUSTER_AUTOSCALER_TAINT).create().await;
        for contender in Contender::ALL {
            let pod = cluster.pod().in_namespace(&contender.namespace()).create().await;
            let denies = !matches!(contender, Contender::NoWebhook | Contender::Null);
            until(&format!("the {} answers", contender.label()), || async {
                match cluster.bind_dry_run(&pod, &tainted).await {
                    Ok(()) => !denies,
                    Err(error) => denies && error.to_string().contains("denied"),
                }
            })
            .await;
            cluster.delete_pod(&pod).await;
        }
        cluster.delete_node(&tainted).await;
        let metrics = cluster.kubectl(&["get", "--raw", "/metrics"]).await.success();
        let null = format!("name=\"{}.tests", Contender::Null.namespace());
        assert!(metrics.contains(&null), "the API server has not called the null webhook");
    }
}

async fn install_policy(cluster: &Cluster) {
    let (rules, selector) = bindings_in(Contender::Policy);
    let open = format!(
        "params.metadata.name != object.target.name || !has(params.spec.taints) || \
         !params.spec.taints.exists(taint, taint.key == '{CLUSTER_AUTOSCALER_TAINT}')"
    );
    let policy = json!({
        "paramKind": {"apiVersion": "v1", "kind": "Node"},
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
        "validations": [{"expression": open}],
    });
    let binding = json!({
        "policyName": "baseline",
        "paramRef": {"selector": {}, "parameterNotFoundAction": "Allow"},
        "validationActions": ["Deny"],
    });
    let named = |spec: Value| json!({"metadata": {"name": "baseline"}, "spec": spec});
    create::<ValidatingAdmissionPolicy>(cluster, named(policy)).await;
    create::<ValidatingAdmissionPolicyBinding>(cluster, named(binding)).await;
}
