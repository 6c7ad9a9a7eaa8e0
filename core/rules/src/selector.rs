//! Label selectors as `kubectl --selector` takes them.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use kube::core::{Expression, SelectorExt};
use serde::{Deserialize, Serialize};

use crate::text::is_object_name;

pub type Labels = BTreeMap<String, String>;

/// It is stored as it was typed. The empty one selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector {
    text: String,
    terms: kube::core::Selector,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.terms.matches(labels)
    }

    pub fn selects_all(&self) -> bool {
        self.text.is_empty()
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let terms = terms.map(str::trim).map(term).collect::<Result<_, _>>()?;
        Ok(Self { text: text.to_owned(), terms })
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.text
    }
}

impl Hash for Selector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

fn term(term: &str) -> Result<Expression, String> {
    if let Some((head, set)) = term.split_once('(') {
        let set =
            set.strip_suffix(')').ok_or_else(|| format!("{term:?} lacks a closing bracket"))?;
        let values = set.split(',').map(value).collect::<Result<_, _>>()?;
        return match *head.split_whitespace().collect::<Vec<_>>() {
            [name, "in"] => Ok(Expression::In(key(name)?, values)),
            [name, "notin"] => Ok(Expression::NotIn(key(name)?, values)),
            _ => Err(format!("{term:?} should read like \"pool in (a,b)\"")),
        };
    }
    if let Some((name, text)) = term.split_once("!=") {
        return Ok(Expression::NotEqual(key(name)?, value(text)?));
    }
    if let Some((name, text)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Ok(Expression::Equal(key(name)?, value(text)?));
    }
    match term.strip_prefix('!') {
        Some(name) => Ok(Expression::DoesNotExist(key(name)?)),
        None => Ok(Expression::Exists(key(term)?)),
    }
}

/// A label's or a taint's key.
pub fn key(key: &str) -> Result<String, String> {
    let key = key.trim();
    let (prefix, name) = key.split_once('/').map_or((None, key), |(p, name)| (Some(p), name));
    let valid = prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_text(name);
    valid.then(|| key.to_owned()).ok_or_else(|| format!("{key:?} is not a valid key"))
}

fn value(value: &str) -> Result<String, String> {
    let value = value.trim();
    let valid = is_label_text(value).then(|| value.to_owned());
    valid.ok_or_else(|| format!("{value:?} is not a valid label value"))
}

fn is_label_text(text: &str) -> bool {
    const PUNCTUATION: [char; 3] = ['-', '_', '.'];
    text.len() <= 63
        && text.chars().all(|c| c.is_ascii_alphanumeric() || PUNCTUATION.contains(&c))
        && text.trim_matches(PUNCTUATION) == text
}
