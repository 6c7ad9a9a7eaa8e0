//! Lists, a page at a time and object by object, so that one odd object stops nothing.

use std::fmt;

use kube::api::ListParams;
use lastcall_rules::text::plain;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// An object that the API server accepted and that does not fit the type that was asked for.
#[derive(Clone, Debug)]
pub struct Odd {
    pub metadata: OddMeta,
    pub error: String,
    json: Box<RawValue>,
}

/// The API server checks these fields itself, so they can always be read.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OddMeta {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

impl Odd {
    /// The object as a type that asks less of it.
    pub fn outline<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.json.get()).ok()
    }
}

impl fmt::Display for Odd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let OddMeta { namespace, name, .. } = &self.metadata;
        let slash = if namespace.is_empty() { "" } else { "/" };
        write!(f, "{namespace}{slash}{name} cannot be read: {}", self.error)
    }
}

impl std::error::Error for Odd {}

/// One object of a list or a watch. Decoding it never fails.
#[derive(Clone, Debug)]
pub struct Item<T>(pub Result<T, Box<Odd>>);

impl<'de, T: DeserializeOwned> Deserialize<'de> for Item<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        struct Named {
            metadata: OddMeta,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self(serde_json::from_str(json.get()).map_err(|error| {
            let Named { metadata } = serde_json::from_str(json.get()).unwrap_or_default();
            Box::new(Odd { metadata, error: plain(&error.to_string(), 256), json })
        })))
    }
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
pub struct Page<T> {
    pub metadata: PageMeta,
    pub items: Option<Vec<Item<T>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    pub resource_version: String,
    #[serde(rename = "continue")]
    next: String,
}

/// Fetches every page and shows `each` every object, until either fails. Returns the list's
/// resource version.
pub async fn each<T, E, F: Future<Output = Result<Page<T>, E>>>(
    mut params: ListParams,
    fetch: impl Fn(&ListParams) -> F,
    mut each: impl FnMut(Result<T, Box<Odd>>) -> Result<(), E>,
) -> Result<String, E> {
    loop {
        let Page { metadata, items } = fetch(&params).await?;
        items.into_iter().flatten().try_for_each(|Item(item)| each(item))?;
        if metadata.next.is_empty() {
            return Ok(metadata.resource_version);
        }
        params.continue_token = Some(metadata.next);
    }
}
