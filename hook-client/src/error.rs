//! Why a request could not be made.

/// A request that could not be made. It is never permission to terminate a node.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is malformed. The text names the field.
    #[error("{0}")]
    Invalid(String),
    /// The cluster has no `NodeClearance` resource.
    #[error("lastcall is not installed in this cluster: it has no NodeClearance resource")]
    NotInstalled,
    /// The API server refused the clearance or could not be reached.
    #[error("could not create the clearance")]
    Create(#[source] Box<kube::Error>),
    /// The API server refused to show the clearance.
    #[error("could not watch the clearance")]
    Watch(#[source] Box<kube::Error>),
    /// The API server refused to delete the clearance or could not be reached.
    #[error("could not release the clearance")]
    Release(#[source] Box<kube::Error>),
    /// The API server did not answer in time.
    #[error("the API server did not answer in time")]
    TimedOut,
    /// The Tokio runtime is shutting down.
    #[error("the request was cancelled")]
    Cancelled,
}

impl Error {
    pub(crate) fn of_create(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 404 => Self::NotInstalled,
            kube::Error::Api(status) if status.is_invalid() => Self::Invalid(status.message),
            other => Self::Create(Box::new(other)),
        }
    }
}
