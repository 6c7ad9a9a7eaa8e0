//! End-to-end tests on the local cluster. They are one program, so that they can share clusters.
mod certificates;
mod chart;
mod clearances;
mod client;
mod go_client;
mod grpc_proxy;
mod image;
mod local_cluster;
mod monitoring;
mod races;
mod release;
