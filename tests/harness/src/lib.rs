//! The local cluster: a real `etcd`, `kube-apiserver`, `kube-scheduler` and `helm install` on
//! loopback, with stand-ins only for the kubelet and kube-proxy.
//!
//! ```no_run
//! use lastcall_client::Verdict;
//! use lastcall_tests::{Cluster, Named, PodNames};
//!
//! # async fn story() {
//! let cluster = Cluster::shared().await;
//! let node = cluster.add_node().await;
//! let pod = cluster.bind_new_pod(&node).await;
//! cluster.cordon(&node).await;
//!
//! let outcome = cluster.clear(&node).await;
//!
//! assert_eq!(outcome.verdict, Verdict::Abort);
//! assert_eq!(outcome.pod_names(), [pod.name()]);
//! # }
//! ```
//!
//! Helpers panic when set-up fails. Those whose failure a test may expect return a `Result`.

mod binding_stream;
mod builder;
mod cluster;
mod commands;
mod connection;
mod control_plane;
pub mod grpc;
mod hold;
mod https;
mod machine;
mod metrics;
mod objects;
pub mod races;
mod release;
mod settings_page;
mod shared;
mod stand_in;
mod survival_table;
mod table;
pub mod timeline;
mod wait;

pub use binding_stream::{BindingStream, BindingTally};
pub use builder::ClusterBuilder;
pub use cluster::Cluster;
pub use commands::{Output, run};
pub use connection::{Connection, Protocol};
pub use control_plane::ApiCall;
pub use hold::Hold;
pub use https::{Endpoint, Response, crypto, get};
pub use machine::tools::Tool;
pub use machine::usage::Usage;
pub use machine::{binary, chart, repository};
pub use metrics::Metrics;
pub use objects::{
    CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT, Karpenter, Machine, Named, NodeBuilder, Pass,
    PodBuilder, PodNames, Route, TENANT_LABEL, User, from_json, refusal, serves, unique,
};
pub use settings_page::settings_page;
pub use shared::Shared;
pub use stand_in::{RUN_SECONDS, Replica, START_SECONDS};
pub use survival_table::readme;
pub use table::markdown_table;
pub use wait::{PATIENCE, eventually, eventually_within, until};

/// The Helm release's name and namespace, and the name of most of its objects.
pub const RELEASE: &str = "lastcall";
/// The name of its mutating webhook configuration.
pub const STEERING: &str = "zzz-lastcall";
