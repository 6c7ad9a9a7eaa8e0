//! What the user sees and does: output, progress, exit codes and interrupts.

mod board;
pub mod exit;
pub mod interrupt;
pub mod output;
pub mod progress;
pub mod waiting;
