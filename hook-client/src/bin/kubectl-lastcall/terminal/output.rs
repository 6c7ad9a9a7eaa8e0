//! Everything that reaches the terminal goes through here, so other people's text stays text.
//! Results go to standard output; progress and errors go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write, stderr, stdout};

use lastcall_rules::text::{is_unprintable, plain};
use serde::Serialize;

use super::board;
use crate::args::Format;

const MAX_LINE_BYTES: usize = 4096;
const NAMES_SHOWN: usize = 3;

// Write errors are dropped throughout: a closed pipe must not stop a clean-up or change a verdict.

pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(stdout(), "{}", plain(line.as_ref().trim_end(), MAX_LINE_BYTES));
}

pub fn note(line: impl AsRef<str>) {
    // In one write, so that a command's output cannot land in the middle.
    let line = plain(line.as_ref(), MAX_LINE_BYTES) + "\n";
    board::above(|| drop(stderr().write_all(line.as_bytes())));
}

/// As YAML if that is the format, and otherwise as JSON.
pub fn data(format: Format, value: &impl Serialize) {
    write_data(BufWriter::new(stdout()), format, value);
}

fn write_data(out: impl Write, format: Format, value: &impl Serialize) {
    let mut out = Escaping(out);
    if format == Format::Yaml {
        let _ = serde_saphyr::to_io_writer(&mut out, value);
    } else {
        let _ = serde_json::to_writer_pretty(&mut out, value);
        let _ = writeln!(out);
    }
}

/// Escapes the characters that JSON and YAML allow in a string, and that a terminal would act on.
/// Both serializers write whole characters.
struct Escaping<W>(W);

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_escaped = |c: char| c > '~' && is_unprintable(c);
        if bytes.iter().all(|byte| *byte <= b'~') {
            return self.0.write(bytes);
        }
        for c in String::from_utf8_lossy(bytes).chars() {
            if is_escaped(c) {
                write!(self.0, "\\u{:04x}", u32::from(c))?;
            } else {
                write!(self.0, "{c}")?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn csv<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut writer = csv::Writer::from_writer(stdout());
    let _ = writer.write_record(header);
    for row in rows {
        let _ = writer.write_record(row.iter().map(|cell| spreadsheet_text(cell)));
    }
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn spreadsheet_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, plain(cell, MAX_LINE_BYTES))
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        widest.unwrap_or_default().min(MAX_LINE_BYTES)
    });
    for row in rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, w)| format!("{cell:w$}")).collect();
        say(cells.join("  "));
    }
}

/// `1 pod`, `2 pods`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `a, b, c and 4 more`, where `total` may count more than `names` holds.
pub fn some_of(names: impl IntoIterator<Item = impl Display>, total: usize) -> String {
    let shown: Vec<_> = names.into_iter().take(NAMES_SHOWN).map(|name| name.to_string()).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_and_yaml_escape_what_a_terminal_would_act_on() {
        for text in ["a\u{9b}2Jé", "a\u{202e}é", "a\u{7f}\u{1b}\u{2066}é"] {
            let [json, yaml] = [Format::Json, Format::Yaml].map(|format| {
                let mut written = Vec::new();
                write_data(&mut written, format, &[text]);
                String::from_utf8(written).unwrap()
            });

            assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [text]);
            for written in [json, yaml] {
                assert!(!written.replace('\n', "").contains(is_unprintable), "{written:?}");
                assert!(written.contains('\\') && written.contains('é'), "{written:?}");
            }
        }
    }
}
