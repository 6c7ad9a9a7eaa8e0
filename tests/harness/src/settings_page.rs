//! The settings reference, made from the comments in the chart's values.yaml.

use std::fs;

use serde_json::Value;

use crate::{chart, repository};

const START: &str = "<!-- `make settings` writes the rest of this page from values.yaml. -->\n";

/// docs/settings.md as it should be.
pub fn settings_page() -> String {
    let page = fs::read_to_string(repository().join("docs/settings.md")).expect("read the page");
    let text = fs::read_to_string(chart().join("values.yaml")).expect("read the values");
    let values: Value = serde_saphyr::from_str(&text).expect("parse the values");
    let described = described(&text);
    let rows = described.iter().map(|(path, meaning)| {
        let is_group = described.iter().any(|(other, _)| other.starts_with(&format!("{path}.")));
        let default = path.split('.').fold(&values, |value, key| &value[key]);
        let default = if is_group { String::new() } else { shown(default) };
        format!("| `{path}` | {default} | {meaning} |\n")
    });
    let introduction = page.split(START).next().unwrap_or_default();
    format!(
        "{introduction}{START}\n| Value | Default | Meaning |\n| --- | --- | --- |\n{}",
        rows.collect::<String>()
    )
}

/// Each key that has a comment right above it.
fn described(text: &str) -> Vec<(String, String)> {
    let (mut path, mut comment, mut found) = (Vec::new(), Vec::new(), Vec::new());
    for line in text.lines() {
        let content = line.trim_start();
        if let Some(words) = content.strip_prefix("# ") {
            comment.push(words);
            continue;
        }
        if let Some((key, _)) = content.split_once(':') {
            path.truncate((line.len() - content.len()) / 2);
            path.push(key);
            found.extend((!comment.is_empty()).then(|| (path.join("."), comment.join(" "))));
        }
        comment.clear();
    }
    found
}

fn shown(default: &Value) -> String {
    match default {
        Value::Array(items) => items.iter().map(shown).collect::<Vec<_>>().join(", "),
        Value::Object(fields) if fields.is_empty() => String::new(),
        Value::String(text) if text.is_empty() => String::new(),
        Value::String(text) => format!("`{text}`"),
        other => format!("`{other}`"),
    }
}

#[test]
fn the_settings_page_is_current() {
    let stored = fs::read_to_string(repository().join("docs/settings.md")).unwrap();
    assert!(stored == settings_page(), "run `make settings`");
    assert!(stored.contains("| `letFinish.limit` | `1h` | For how long"), "{stored}");
}
