//! Splits a list into rows and cells, whichever tool printed or saved it.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use lastcall_rules::text::plain;
use serde_json::Value;

use crate::terminal::exit::Usage;

const MAX_BYTES: usize = 8 << 20;
const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

pub struct Row {
    /// Such as `line 3`.
    pub place: String,
    pub text: String,
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, \"{}\"", self.place, plain(&self.text.trim().replace('\t', " "), 80))
    }
}

pub fn read(source: impl Read) -> Result<Vec<Row>, Usage> {
    let mut bytes = Vec::new();
    // Windows PowerShell redirects output as UTF-16.
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(source);
    let read = decoded.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(|error| Usage(format!("could not read it: {error}")))? > MAX_BYTES {
        return Err(Usage(format!("it is over {} MiB; list names only", MAX_BYTES >> 20)));
    }
    // Chats and wikis keep a table's columns apart with no-break spaces.
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\u{a0}', " ");
    let is_frame = |line: &str| line.starts_with("```") || line.starts_with("sep=");
    let lines: Vec<_> =
        text.split(['\n', '\r']).map(|line| if is_frame(line) { "" } else { line }).collect();
    let text = lines.join("\n");
    if text.trim_start().starts_with(['{', '[']) {
        let values = serde_json::Deserializer::from_str(&text).into_iter();
        return items("JSON", values.collect::<Result<_, _>>());
    }
    if lines.iter().any(|line| line.starts_with("apiVersion: ")) {
        return items("YAML", serde_saphyr::from_multiple(&text));
    }
    let lines = lines.into_iter().zip(1..);
    let lines = lines.filter(|(line, _)| uncommented(line).contains(char::is_alphanumeric));
    Ok(lines.map(|(text, line)| Row { place: format!("line {line}"), text: text.into() }).collect())
}

fn items(format: &str, values: Result<Vec<Value>, impl ToString>) -> Result<Vec<Row>, Usage> {
    let refuse = |why: &str| Usage(format!("it looks like {format}, but {why}"));
    let mut left = values.map_err(|error| {
        let error = error.to_string();
        refuse(&format!("cannot be read: {}", error.lines().next().unwrap_or_default()))
    })?;
    let mut rows = Vec::new();
    left.reverse();
    while let Some(mut value) = left.pop() {
        if value["kind"] == "Node" {
            value = value["metadata"]["name"].clone();
        }
        match value.get_mut("items").map(Value::take).unwrap_or(value) {
            Value::Array(items) => left.extend(items.into_iter().rev()),
            Value::String(text) => {
                rows.push(Row { place: format!("item {}", rows.len() + 1), text });
            }
            _ => return Err(refuse("holds something other than Nodes, or their names or IDs")),
        }
    }
    Ok(rows)
}

pub fn uncommented(text: &str) -> &str {
    text.split('#').next().unwrap_or_default()
}

/// A cell ends at a delimiter outside quotes, or at two spaces, as in kubectl's tables.
pub fn cells(text: &str) -> Vec<&str> {
    let mut is_quoted = false;
    let parts = text.split(|c| {
        is_quoted ^= c == '"';
        !is_quoted && DELIMITERS.contains(&c)
    });
    parts
        .flat_map(|part| part.trim().split("  ").map(str::trim).enumerate())
        .filter(|(place, cell)| *place == 0 || !cell.is_empty())
        .map(|(_, cell)| unwrapped(cell))
        .collect()
}

pub fn words(text: &str) -> Vec<&str> {
    cells(text).into_iter().flat_map(str::split_whitespace).map(unwrapped).collect()
}

fn unwrapped(text: &str) -> &str {
    let text = text.strip_prefix("- ").unwrap_or(text);
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`*\u{feff}\u{200b}".contains(c))
}
