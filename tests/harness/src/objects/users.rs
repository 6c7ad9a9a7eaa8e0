//! Callers with the RBAC that a test chooses.

use std::path::PathBuf;

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::{Cluster, Named, from_json, unique, until};

/// A service account in the test's namespace, with its credentials.
#[derive(Clone)]
pub struct User {
    /// The service account's name.
    pub account: String,
    /// The name that the API server knows it by.
    pub name: String,
    pub token: String,
    pub kubeconfig: PathBuf,
    pub client: Client,
}

impl Cluster {
    /// A user with these cluster-wide RBAC rules, written as in a role. `json!([])` gives none.
    pub async fn user(&self, rules: Value) -> User {
        let name = unique("role");
        let role: ClusterRole = from_json(json!({"metadata": {"name": name}, "rules": rules}));
        Api::all(self.client()).create(&PostParams::default(), &role).await.expect("create a role");
        self.user_with_role(&name).await
    }

    /// A user who is bound to an existing cluster role, such as `lastcall-caller`.
    pub async fn user_with_role(&self, role: &str) -> User {
        let (account, post) = (unique("user"), PostParams::default());
        let metadata = json!({"name": account});
        let created =
            self.accounts().create(&post, &from_json(json!({"metadata": metadata}))).await;
        created.expect("create a service account");
        let binding: ClusterRoleBinding = from_json(json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": self.namespace()}],
        }));
        Api::all(self.client()).create(&post, &binding).await.expect("bind the role");
        let user = self.log_in(&account, None).await;

        let role = Api::<ClusterRole>::all(self.client()).get(role).await.expect("read the role");
        if let Some(rule) = role.rules.iter().flatten().next() {
            let first = |list: &Option<Vec<String>>| list.iter().flatten().next().cloned();
            let action = json!({
                "verb": rule.verbs.first(),
                "group": first(&rule.api_groups),
                "resource": first(&rule.resources),
                "name": first(&rule.resource_names),
            });
            until("the role takes effect", || self.is_allowed(&user.name, action.clone())).await;
        }
        user
    }

    /// The user with the token that a kubelet would mount into this pod, which names the pod.
    pub async fn user_in_pod(&self, user: &User, pod: &Pod) -> User {
        self.log_in(&user.account, Some(pod)).await
    }

    /// Whether RBAC lets a user do something, given as an access review's `resourceAttributes`.
    pub async fn is_allowed(&self, user: &str, action: Value) -> bool {
        let review: SubjectAccessReview =
            from_json(json!({"spec": {"user": user, "resourceAttributes": action}}));
        let review = Api::all(self.client()).create(&PostParams::default(), &review).await;
        review.expect("review access").status.is_some_and(|status| status.allowed)
    }

    fn accounts(&self) -> Api<ServiceAccount> {
        Api::namespaced(self.client(), self.namespace())
    }

    async fn log_in(&self, account: &str, pod: Option<&Pod>) -> User {
        let token = service_account_token(&self.accounts(), account, pod).await.expect("a token");
        let (plane, namespace) = (self.plane(), self.namespace());
        User {
            account: account.to_owned(),
            name: format!("system:serviceaccount:{namespace}:{account}"),
            kubeconfig: plane.kubeconfig(plane.addresses[0], &token, namespace),
            client: plane.client(plane.addresses[0], Some(&token)),
            token,
        }
    }
}

pub async fn service_account_token(
    accounts: &Api<ServiceAccount>,
    account: &str,
    pod: Option<&Pod>,
) -> kube::Result<String> {
    let pod = pod.map(
        |pod| json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()}),
    );
    let request = json!({
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "spec": {"expirationSeconds": 30 * 86_400, "boundObjectRef": pod},
    });
    let granted: TokenRequest =
        accounts.create_subresource("token", account, &PostParams::default(), &request).await?;
    Ok(granted.status.map(|status| status.token).unwrap_or_default())
}
