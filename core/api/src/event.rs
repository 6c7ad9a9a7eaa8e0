//! How lastcall's events are marked.

/// Every event that lastcall writes has this label, with the value `true`.
pub const EVENT_LABEL: &str = "lastcall.internal/event";
/// The event annotation that names the node, also on events about a pod.
pub const EVENT_NODE_ANNOTATION: &str = "lastcall.internal/node";
/// The event annotation that names the clearance, on events about a verdict.
pub const EVENT_CLEARANCE_ANNOTATION: &str = "lastcall.internal/clearance";
/// The event annotation that is `true` when audit mode only recorded the decision.
pub const EVENT_ADVISORY_ANNOTATION: &str = "lastcall.internal/advisory";
/// The event annotation that says until when an eviction is held, in RFC 3339.
pub const EVENT_UNTIL_ANNOTATION: &str = "lastcall.internal/until";
