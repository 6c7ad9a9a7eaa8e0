//! What has been released keeps working, and additions pass.
//!
//! Most tests here observe facts, and check that those in `tests/fixtures/released/` are among
//! them. With [`PIN`] set they observe a release, and add its facts to those files.

mod chart_values;
mod flags;
mod outputs;
mod rust_names;
mod server;
mod stored;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use lastcall_tests::{Cluster, ClusterBuilder, binary, chart, repository};
use serde_json::Value;

/// Names a directory with a release's `lastcall`, `kubectl-lastcall` and `chart/`.
const PIN: &str = "LASTCALL_TEST_PIN";

fn release_to_pin() -> Option<PathBuf> {
    std::env::var_os(PIN).map(PathBuf::from)
}

fn program(name: &str) -> PathBuf {
    release_to_pin().map_or_else(|| binary(name), |release| release.join(name))
}

fn chart_directory() -> PathBuf {
    release_to_pin().map_or_else(chart, |release| release.join("chart"))
}

fn builder() -> ClusterBuilder {
    Cluster::builder().binaries(program("lastcall").with_file_name("")).chart(chart_directory())
}

async fn cluster() -> Cluster {
    if release_to_pin().is_some() { builder().start().await } else { Cluster::shared().await }
}

fn fixture(name: &str) -> PathBuf {
    repository().join("tests/fixtures/released").join(name)
}

/// A list's lines, without comments.
fn list(name: &str) -> Vec<String> {
    let text = fs::read_to_string(fixture(name)).unwrap();
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines: Vec<_> = lines.map(str::to_owned).collect();
    assert!(!lines.is_empty(), "{name} lists nothing");
    lines
}

#[track_caller]
fn assert_kept(name: &str, mut observed: BTreeSet<String>) {
    if release_to_pin().is_some() {
        observed.extend(fixture(name).exists().then(|| list(name)).into_iter().flatten());
        fs::write(fixture(name), Vec::from_iter(observed).join("\n") + "\n").unwrap();
        return;
    }
    let lost: Vec<_> = list(name).into_iter().filter(|fact| !observed.contains(fact)).collect();
    assert!(lost.is_empty(), "released, as {name} shows, and now gone: {lost:#?}");
}

/// Each leaf with its path. A list's items all have the same path.
fn leaves<'a>(path: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, value)| leaves(&format!("{path}.{key}"), value)).collect()
        }
        Value::Array(items) => {
            items.iter().flat_map(|item| leaves(&format!("{path}[]"), item)).collect()
        }
        leaf => vec![(path.to_owned(), leaf)],
    }
}

/// Facts such as `clear Abort: .pods[].name is a string`. A field that is null shows nothing.
fn shape(of: &str, json: &Value) -> Vec<String> {
    let fact = |(path, leaf): (String, &Value)| {
        let kind = match leaf {
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            _ => return None,
        };
        Some(format!("{of}: {path} is a {kind}"))
    };
    leaves("", json).into_iter().filter_map(fact).collect()
}
