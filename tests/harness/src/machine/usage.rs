//! What a process has used, as Linux accounts for it.

use std::fs;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Of the threads that are still alive.
    pub cpu: Duration,
    pub resident_mib: f64,
    pub peak_mib: f64,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
        let first_word = |text: &str| text.split_whitespace().next().unwrap_or_default().to_owned();
        let mib = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field));
            first_word(line.expect("a memory figure")).parse::<f64>().expect("a number") / 1024.0
        };
        let threads =
            fs::read_dir(format!("/proc/{pid}/task")).expect("list its threads").flatten();
        let nanos = threads.filter_map(|thread| {
            first_word(&fs::read_to_string(thread.path().join("schedstat")).ok()?)
                .parse::<u64>()
                .ok()
        });
        Self {
            cpu: Duration::from_nanos(nanos.sum()),
            resident_mib: mib("VmRSS:"),
            peak_mib: mib("VmHWM:"),
        }
    }
}
