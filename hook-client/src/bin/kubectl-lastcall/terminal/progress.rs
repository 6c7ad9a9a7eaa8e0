//! What is being waited for: lines that change in place at the foot of a terminal, and plain
//! lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use super::board::Board;
use super::output::note;

/// In a log, where every update is a new line.
const LOG_EVERY: Duration = Duration::from_secs(2);

/// One line that says what is being waited for. On a terminal it is gone once this is dropped.
#[derive(Default)]
pub struct Progress {
    shown: Option<(String, Instant)>,
}

impl Progress {
    pub fn show(&mut self, line: String) {
        let on_terminal = stderr().is_terminal();
        let too_soon = |at: &Instant| !on_terminal && at.elapsed() < LOG_EVERY;
        if self.shown.as_ref().is_some_and(|(shown, at)| *shown == line || too_soon(at)) {
            return;
        }
        if on_terminal {
            Board::lock().replace(self.shown.as_ref().map(|(old, _)| old), Some(line.clone()));
        } else {
            note(&line);
        }
        self.shown = Some((line, Instant::now()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((line, _)) = self.shown.as_ref().filter(|_| stderr().is_terminal()) {
            Board::lock().replace(Some(line), None);
        }
    }
}
