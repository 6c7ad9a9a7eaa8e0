//! Pods, and the three ways onto a node. No container ever runs.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{TENANT_LABEL, merge};
use crate::{
    Cluster, Named, RUN_SECONDS, START_SECONDS, User, eventually, from_json, unique, until,
};

/// A way onto a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `pods/binding`, which the scheduler uses.
    Binding,
    /// The older `bindings` resource.
    LegacyBinding,
    /// Creating the pod with `spec.nodeName`.
    NodeName,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::Binding, Self::LegacyBinding, Self::NodeName];
}

/// An ordinary workload pod in the test's namespace.
#[must_use]
#[derive(Clone)]
pub struct PodBuilder {
    cluster: Cluster,
    client: Client,
    pod: Value,
}

impl PodBuilder {
    pub fn named(self, name: &str) -> Self {
        self.with(json!({"metadata": {"name": name}}))
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        self.with(json!({"metadata": {"namespace": namespace}}))
    }

    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    /// Controlled by an object of this kind in `apps/v1`, such as `ReplicaSet`.
    pub fn owned_by(self, kind: &str, name: &str) -> Self {
        let owner = json!({
            "apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true,
        });
        self.with(json!({"metadata": {"ownerReferences": [owner]}}))
    }

    pub fn of_daemon_set(self) -> Self {
        self.owned_by("DaemonSet", "agent").tolerating_everything()
    }

    /// With `restartPolicy: Never`, as a Job's pod has.
    pub fn of_job(self) -> Self {
        self.with(json!({"spec": {"restartPolicy": "Never"}}))
    }

    /// Padded with this many bytes.
    pub fn large(self, bytes: usize) -> Self {
        self.annotated("padding", &"x".repeat(bytes))
    }

    pub fn asking_for_cpus(self, cpus: usize) -> Self {
        let resources = json!({"requests": {"cpu": cpus.to_string()}});
        let container = json!({"name": "app", "image": "app", "resources": resources});
        self.with(json!({"spec": {"containers": [container]}}))
    }

    pub fn tolerating_everything(self) -> Self {
        self.with(json!({"spec": {"tolerations": [{"operator": "Exists"}]}}))
    }

    /// By its name, so that a cordon alone does not keep the pod off.
    pub fn tolerating_the_cordon(self) -> Self {
        let toleration = json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"});
        // Otherwise it would be steered whenever another test happens to be removing a node.
        let selector = json!({TENANT_LABEL: self.cluster.namespace()});
        self.with(json!({"spec": {"tolerations": [toleration], "nodeSelector": selector}}))
    }

    /// With [`crate::ClusterBuilder::kubelets`], it succeeds this long after its `startTime`.
    pub fn running_for(self, seconds: u64) -> Self {
        self.annotated(RUN_SECONDS, &seconds.to_string())
    }

    /// With [`crate::ClusterBuilder::kubelets`], it is Ready this long after it has started.
    pub fn starting_for(self, seconds: u64) -> Self {
        self.annotated(START_SECONDS, &seconds.to_string())
    }

    /// Takes a class from [`Cluster::priority_class`].
    pub fn priority_class(self, class: &str) -> Self {
        self.with(json!({"spec": {"priorityClassName": class}}))
    }

    /// Runs with this user's service account, which [`Cluster::user_in_pod`] needs.
    pub fn running_as(self, user: &User) -> Self {
        self.with(json!({"spec": {"serviceAccountName": user.account}}))
    }

    /// Sends the requests as this user.
    pub fn created_by(mut self, user: &User) -> Self {
        self.client = user.client.clone();
        self
    }

    /// Merges any other fields into the pod.
    pub fn with(mut self, fields: Value) -> Self {
        merge(&mut self.pod, fields);
        self
    }

    /// The pod, without storing it.
    pub fn build(&self) -> Pod {
        from_json(self.pod.clone())
    }

    /// Stores the pod without a node. The scheduler leaves it alone.
    pub async fn create(self) -> Pod {
        self.try_create().await.expect("create a pod")
    }

    pub async fn try_create(self) -> kube::Result<Pod> {
        let pod = self.build();
        api_of(self.client, &pod).create(&PostParams::default(), &pod).await
    }

    /// Hands the pod to the real scheduler, which picks among this test's nodes. Does not wait.
    pub async fn schedule(self) -> Pod {
        self.for_scheduler().create().await
    }

    fn for_scheduler(self) -> Self {
        let selector = json!({TENANT_LABEL: self.cluster.namespace()});
        let spec = json!({"schedulerName": "default-scheduler", "nodeSelector": selector});
        self.with(json!({"spec": spec}))
    }

    /// A controller's template for pods like [`PodBuilder::schedule`]'s, labelled `app=NAME`.
    pub fn template(&self) -> Value {
        let app = json!({"metadata": {"labels": {"app": self.build().name()}}});
        let pod = self.clone().for_scheduler().with(app).pod;
        let (labels, annotations) = (&pod["metadata"]["labels"], &pod["metadata"]["annotations"]);
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": pod["spec"]})
    }

    /// Stores a Deployment of such pods, under the pod's name. Does not wait.
    pub async fn deployment(self, replicas: u32) -> Deployment {
        self.deployment_with(json!({"replicas": replicas})).await
    }

    /// The same with these fields in its spec.
    pub async fn deployment_with(self, fields: Value) -> Deployment {
        let selector = json!({"matchLabels": {"app": self.build().name()}});
        let mut spec = json!({"selector": selector, "template": self.template()});
        merge(&mut spec, fields);
        self.create_controller(spec).await
    }

    /// Stores a `StatefulSet` of one such pod, under the pod's name. Does not wait.
    pub async fn stateful_set(self) -> StatefulSet {
        let selector = json!({"matchLabels": {"app": self.build().name()}});
        let spec = json!({"serviceName": "db", "selector": selector, "template": self.template()});
        self.create_controller(spec).await
    }

    /// Stores a Job of one such pod, which is not retried, under the pod's name. Does not wait.
    pub async fn job(self) -> Job {
        let once = self.with(json!({"spec": {"restartPolicy": "Never"}}));
        once.create_controller(json!({"backoffLimit": 0, "template": once.template()})).await
    }

    async fn create_controller<K>(&self, spec: Value) -> K
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
        K: Clone + std::fmt::Debug + serde::Serialize + serde::de::DeserializeOwned,
    {
        let pod = self.build();
        let controller = from_json(json!({"metadata": {"name": pod.name()}, "spec": spec}));
        let api = Api::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        api.create(&PostParams::default(), &controller).await.expect("create a controller")
    }

    /// Like [`PodBuilder::schedule`], with a node selector for this one node.
    pub async fn schedule_on(self, node: &Node) -> Pod {
        let selector = json!({"kubernetes.io/hostname": node.name()});
        self.with(json!({"spec": {"nodeSelector": selector}})).schedule().await
    }

    /// Creates the pod and binds it as the scheduler would. Panics if that is refused.
    pub async fn bind(self, node: &Node) -> Pod {
        self.place(node, Route::Binding).await.expect("bind a pod")
    }

    /// Creates the pod and puts it on the node, by this route.
    pub async fn place(self, node: &Node, route: Route) -> kube::Result<Pod> {
        if route == Route::NodeName {
            return self.with(json!({"spec": {"nodeName": node.name()}})).try_create().await;
        }
        let client = self.client.clone();
        let pod = self.try_create().await?;
        post_binding(&client, &pod, &binding(&pod, node), route, "").await?;
        api_of(client, &pod).get(pod.name()).await
    }
}

/// Whether it is Ready, and is not being deleted.
pub fn serves(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|it| it.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
        && pod.metadata.deletion_timestamp.is_none()
}

impl Cluster {
    /// The pods in this test's namespace.
    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client(), self.namespace())
    }

    pub fn pod(&self) -> PodBuilder {
        let pod = json!({
            "metadata": {"name": unique("pod"), "namespace": self.namespace()},
            "spec": {"schedulerName": "none", "containers": [{"name": "app", "image": "app"}]},
        });
        PodBuilder { cluster: self.clone(), client: self.client(), pod }
    }

    /// Also on a cordoned node.
    pub async fn bind_new_pod(&self, node: &Node) -> Pod {
        self.pod().tolerating_the_cordon().bind(node).await
    }

    /// Binds a stored pod as the scheduler would, naming its UID.
    pub async fn bind(&self, pod: &Pod, node: &Node) -> kube::Result<()> {
        self.bind_with(pod, node, Route::Binding, json!({})).await
    }

    /// Binds a stored pod by either kind of Binding, with these fields merged into the Binding.
    pub async fn bind_with(
        &self,
        pod: &Pod,
        node: &Node,
        route: Route,
        fields: Value,
    ) -> kube::Result<()> {
        let mut binding = binding(pod, node);
        merge(&mut binding, fields);
        post_binding(&self.client(), pod, &binding, route, "").await
    }

    pub async fn bind_dry_run(&self, pod: &Pod, node: &Node) -> kube::Result<()> {
        post_binding(&self.client(), pod, &binding(pod, node), Route::Binding, "?dryRun=All").await
    }

    /// The pod as it is stored now, if it still is.
    pub async fn current_pod(&self, pod: &Pod) -> Option<Pod> {
        api_of(self.client(), pod).get_opt(pod.name()).await.expect("read the pod")
    }

    /// The name of the node that the pod is bound to now.
    pub async fn node_of(&self, pod: &Pod) -> Option<String> {
        self.current_pod(pod).await?.spec?.node_name
    }

    /// Waits until the pod is bound, and gives the node's name.
    pub async fn wait_until_bound(&self, pod: &Pod) -> String {
        eventually(&format!("{} is bound", pod.name()), || self.node_of(pod)).await
    }

    /// Waits until exactly this many pods of a Deployment or Job are running, and gives them.
    pub async fn wait_until_running(&self, controller: &impl Named, count: usize) -> Vec<Pod> {
        let running = ListParams::default()
            .labels(&format!("app={}", controller.name()))
            .fields("status.phase=Running");
        eventually(&format!("{} has {count} running pods", controller.name()), || async {
            let mut pods = self.pods().list(&running).await.expect("list pods").items;
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
            (pods.len() == count).then_some(pods)
        })
        .await
    }

    /// The pods of any namespace that are bound to the node.
    pub async fn pods_on(&self, node: &Node) -> Vec<Pod> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", node.name()));
        Api::all(self.client()).list(&on_node).await.expect("list pods").items
    }

    /// Sets the phase, as a kubelet would: `Running`, `Succeeded` or `Failed`.
    pub async fn set_phase(&self, pod: &Pod, phase: &str) {
        self.patch_pod_status(pod, json!({"phase": phase})).await;
    }

    /// Makes it look as if the pod had been scheduled this long ago.
    pub async fn backdate(&self, pod: &Pod, age: std::time::Duration) {
        let then = (jiff::Timestamp::now() - age).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let scheduled =
            json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": then});
        self.patch_pod_status(pod, json!({"conditions": [scheduled]})).await;
    }

    pub async fn patch_pod_status(&self, pod: &Pod, status: Value) {
        let (pods, patch) = (api_of(self.client(), pod), Patch::Merge(json!({"status": status})));
        pods.patch_status(pod.name(), &PatchParams::default(), &patch).await.expect("set a status");
    }

    /// Starts a graceful deletion. Without kubelets, a bound pod stays until [`Cluster::delete_pod`].
    pub async fn evict(&self, pod: &Pod) {
        let pods = api_of(self.client(), pod);
        pods.delete(pod.name(), &DeleteParams::default()).await.expect("evict the pod");
    }

    /// Removes the pod at once.
    pub async fn delete_pod(&self, pod: &Pod) {
        let (pods, now) = (api_of(self.client(), pod), DeleteParams::default().grace_period(0));
        pods.delete(pod.name(), &now).await.expect("delete the pod");
    }

    /// Makes a priority class with this value, and gives its name.
    pub async fn priority_class(&self, value: i32) -> String {
        let name = unique("priority");
        let class: PriorityClass = from_json(json!({"metadata": {"name": name}, "value": value}));
        let created = Api::all(self.client()).create(&PostParams::default(), &class).await;
        created.expect("create a priority class");
        let probe = self.pod().priority_class(&name).build();
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let known = || async { self.pods().create(&dry_run, &probe).await.is_ok() };
        until("admission knows the priority class", known).await;
        name
    }
}

fn api_of(client: Client, pod: &Pod) -> Api<Pod> {
    Api::namespaced(client, &pod.namespace().expect("the pod has a namespace"))
}

fn binding(pod: &Pod, node: &Node) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name(), "uid": pod.uid()},
        "target": {"kind": "Node", "name": node.name()},
    })
}

async fn post_binding(
    client: &Client,
    pod: &Pod,
    binding: &Value,
    route: Route,
    query: &str,
) -> kube::Result<()> {
    let resource = match route {
        Route::Binding => format!("pods/{}/binding", pod.name()),
        Route::LegacyBinding => "bindings".to_owned(),
        Route::NodeName => panic!("a stored pod can only be bound"),
    };
    let namespace = pod.namespace().expect("the pod has a namespace");
    let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/{resource}{query}"))
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(binding.to_string().into_bytes());
    client.request_text(request.expect("a valid request")).await.map(drop)
}
