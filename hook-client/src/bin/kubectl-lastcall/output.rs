//! Everything that reaches the terminal goes through here, so other people's text stays text.
//! Results go to standard output; progress and errors go to standard error.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::{Duration, Instant};

use lastcall_rules::text::plain;
use serde::Serialize;

const MAX_LINE_BYTES: usize = 4096;
/// A progress line is overwritten in place, which works only if it does not wrap.
const MAX_PROGRESS_BYTES: usize = 79;
/// In a log, where every update is a new line.
const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(2);
const NAMES_SHOWN: usize = 3;

// Write errors are dropped throughout: a closed pipe must not stop a clean-up or change a verdict.

pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(stdout(), "{}", plain(line.as_ref().trim_end(), MAX_LINE_BYTES));
}

pub fn note(line: impl AsRef<str>) {
    let _ = writeln!(stderr(), "{}", plain(line.as_ref(), MAX_LINE_BYTES));
}

pub fn json(value: &impl Serialize) {
    let _ = serde_json::to_writer_pretty(stdout(), value);
    let _ = writeln!(stdout());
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

/// `text` as one word that can be pasted into a shell.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@=".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// One line that says what is being waited for. On a terminal it is gone once this is dropped.
#[derive(Default)]
pub struct Progress {
    shown: Option<(String, Instant)>,
}

impl Progress {
    pub fn show(&mut self, line: String) {
        let on_terminal = stderr().is_terminal();
        let too_soon = |at: &Instant| !on_terminal && at.elapsed() < LOG_PROGRESS_EVERY;
        if self.shown.as_ref().is_some_and(|(shown, at)| *shown == line || too_soon(at)) {
            return;
        }
        if on_terminal {
            let _ = write!(stderr(), "\r\x1b[K{}", plain(&line, MAX_PROGRESS_BYTES));
        } else {
            note(&line);
        }
        self.shown = Some((line, Instant::now()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown.is_some() && stderr().is_terminal() {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
