//! What the server's tasks share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use jiff::Timestamp;
use lastcall_certs::Certificates;
use lastcall_rules::peers::Peers;
use lastcall_rules::{Member, Moment, Now, Settings};
use tokio::sync::watch;

use crate::audit::Audit;
use crate::clearance::Clearances;
use crate::cluster::Cluster;
use crate::flags::Flags;
use crate::http::Shutdown;

pub struct App {
    pub flags: Flags,
    pub settings: Arc<Settings>,
    pub cluster: Cluster,
    pub certificates: Certificates,
    pub clearances: Clearances,
    pub audit: Audit,
    pub shutdown: Shutdown,
    /// The name of the Lease that this process holds. Clearances are listed anew for each.
    pub lease_name: watch::Sender<Option<String>>,
    pub canary_error: Mutex<Option<String>>,
    pub last_lease_attempt: Mutex<Moment>,
    pub peers: Mutex<Peers>,
    member: Mutex<Member>,
    started: Instant,
}

impl App {
    pub fn new(flags: Flags, client: &kube::Client, certificates: Certificates) -> Self {
        let settings = Arc::new(flags.settings());
        Self {
            cluster: Cluster::new(client),
            certificates,
            clearances: Clearances::new(flags.max_pending_clearances as usize),
            audit: Audit::new(),
            shutdown: Shutdown::default(),
            lease_name: watch::Sender::new(None),
            canary_error: Mutex::default(),
            last_lease_attempt: Mutex::default(),
            peers: Mutex::default(),
            member: Mutex::new(Member::new(Arc::clone(&settings))),
            started: Instant::now(),
            settings,
            flags,
        }
    }

    pub fn moment(&self) -> Moment {
        self.started.elapsed()
    }

    /// Runs `action` under the member's lock, with the time at which it got the lock.
    pub fn with_member<T>(&self, action: impl FnOnce(&mut Member, Now) -> T) -> T {
        let mut member = lock(&self.member);
        action(&mut member, Now { moment: self.moment(), wall: Timestamp::now() })
    }
}

/// Locks a mutex without a way to panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
