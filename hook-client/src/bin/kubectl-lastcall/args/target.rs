//! A node as the user wrote it.

use std::fmt;

use lastcall_rules::text::is_object_name;

const MAX_PROVIDER_ID_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// Or an ID that looks like one, such as `i-0123456789abcdef0`.
    Name(String),
    ProviderId(String),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let is_azure_resource = text.to_ascii_lowercase().starts_with("/subscriptions/");
        let is_provider_id = (text.contains("://") || is_azure_resource)
            && text.len() <= MAX_PROVIDER_ID_BYTES
            && text.bytes().all(|byte| byte.is_ascii_graphic());
        if is_provider_id {
            return Ok(Self::ProviderId(text.to_owned()));
        }
        Self::parse_name(text)
            .map(Self::Name)
            .map_err(|_| "that is not a node's name or provider ID")
    }

    /// Takes any case, and the prefix that `kubectl get -o name` prints.
    pub fn parse_name(text: &str) -> Result<String, &'static str> {
        let text = text.trim().to_ascii_lowercase();
        let name = ["node/", "nodes/"].iter().find_map(|p| text.strip_prefix(p)).unwrap_or(&text);
        if is_object_name(name) { Ok(name.to_owned()) } else { Err("that is not a node's name") }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Name(text) | Self::ProviderId(text)) = self;
        f.write_str(text)
    }
}
