//! This process's [`Member`], under the one lock that the protocol needs, and its clock.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use jiff::Timestamp;
use lastcall_rules::{Config, Member, Moment, Now};

use crate::sync::lock;

#[derive(Clone)]
pub struct SharedMember {
    pub config: Arc<Config>,
    member: Arc<Mutex<Member>>,
    started: Instant,
}

impl SharedMember {
    pub fn new(config: Config) -> Self {
        let config = Arc::new(config);
        let member = Arc::new(Mutex::new(Member::new(Arc::clone(&config))));
        Self { config, member, started: Instant::now() }
    }

    pub fn moment(&self) -> Moment {
        self.started.elapsed()
    }

    /// A placement may have gone by that is not in the ledger.
    pub fn missed_a_placement(&self) {
        self.with(|member, now| member.ledger.missed_one(now.moment));
    }

    /// Runs `action` under the lock, with the time at which it got the lock.
    pub fn with<T>(&self, action: impl FnOnce(&mut Member, Now) -> T) -> T {
        let mut member = lock(&self.member);
        action(&mut member, Now { moment: self.moment(), wall: Timestamp::now() })
    }
}
