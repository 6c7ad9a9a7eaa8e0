//! Whoever asks for an eviction, as far as that can be told.

use std::time::Duration;

use super::program::Program;
use super::table::{Deadline, REMOVERS, Remover, TaintKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drainer {
    /// Its row, if it drains only machines that are going anyway.
    pub interrupter: Option<&'static Remover>,
    pub deadline: Option<Deadline>,
}

impl Drainer {
    /// `program` is what the sender's own pod runs, if that is a remover.
    pub fn of(user: &str, program: Option<&Program>) -> Self {
        let by_user =
            || REMOVERS.iter().find(|row| row.user.is_some_and(|it| user.starts_with(it)));
        Self {
            interrupter: program
                .map(|it| it.remover)
                .filter(|it| it.kind == TaintKind::Involuntary),
            deadline: program.map_or_else(|| by_user()?.deadline, Program::deadline),
        }
    }

    /// Whether it goes on asking for longer than this. With zero, whether it asks twice.
    pub fn can_wait(self, time: Duration) -> bool {
        self.interrupter.is_none() && self.deadline.is_none_or(|it| it.after > time)
    }
}
