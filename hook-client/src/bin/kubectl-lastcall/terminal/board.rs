//! The lines that change in place at the foot of a terminal.

use std::fmt::Write as _;
use std::io::{Write, stderr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lastcall_rules::text::plain;
use terminal_size::{Height, Width, terminal_size_of};

static BOARD: Mutex<Board> = Mutex::new(Board { lines: Vec::new(), drawn: 0 });

pub struct Board {
    lines: Vec<String>,
    /// How many rows above the cursor are the board's.
    drawn: usize,
}

impl Board {
    pub fn lock() -> MutexGuard<'static, Self> {
        BOARD.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Erases the board, and draws `lines` in its place.
    fn draw(&mut self, lines: &[String]) {
        if self.drawn == 0 && lines.is_empty() {
            return;
        }
        let mut text = match self.drawn {
            0 => String::new(),
            rows => format!("\r\x1b[{rows}A\x1b[J"),
        };
        let size = terminal_size_of(stderr());
        let (Width(width), Height(height)) = size.unwrap_or((Width(80), Height(24)));
        let rows = fitted(lines, width.into(), height.into());
        for row in &rows {
            let _ = writeln!(text, "{row}");
        }
        self.drawn = rows.len();
        let _ = stderr().write_all(text.as_bytes());
    }

    pub fn replace(&mut self, old: Option<&String>, new: Option<String>) {
        if let Some(index) = self.lines.iter().position(|line| Some(line) == old) {
            self.lines.remove(index);
        }
        self.lines.extend(new);
        // Each starts with its node's name, so they keep their places.
        self.lines.sort();
        self.draw(&self.lines.clone());
    }
}

/// A row that wraps or scrolls away could not be erased.
fn fitted(lines: &[String], width: usize, height: usize) -> Vec<String> {
    let room = height.saturating_sub(2).max(1);
    let shown = if lines.len() > room { room - 1 } else { lines.len() };
    let more = (shown < lines.len()).then(|| format!("and {} more", lines.len() - shown));
    lines[..shown].iter().chain(&more).map(|line| plain(line, width.saturating_sub(1))).collect()
}

/// Lets `print` write lines that stay, above those that change.
pub fn above(print: impl FnOnce()) {
    let mut board = Board::lock();
    board.draw(&[]);
    print();
    let lines = board.lines.clone();
    board.draw(&lines);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_fit_the_terminal_and_stay_text() {
        let lines = ["a: \x1b[2J", "b: waiting for a job", "c", "d"].map(String::from);
        assert_eq!(fitted(&lines, 12, 6), ["a: ?[2J", "b: waiti…", "c", "d"]);
        assert_eq!(fitted(&lines, 12, 4), ["a: ?[2J", "and 3 more"]);
        assert_eq!(fitted(&lines, 0, 0), [""]);
    }
}
