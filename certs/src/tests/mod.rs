//! The keeper's decisions, against a Secret and bundles held in memory.

mod external;
mod self_managed;
mod simulation;

use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::Parser;

use crate::keeper::{Decision, Keeper, Now};
use crate::options::{Error, Options, Settings};
use crate::plan::Change;
use crate::secret::Data;
use crate::x509::{Authority, trusts};

const DAY: Duration = Duration::from_hours(24);

fn try_settings(flags: &str) -> Result<Settings, Error> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }
    let flags = Flags::parse_from(["lastcall"].into_iter().chain(flags.split_whitespace()));
    Settings::new(flags.options, "ops")
}

struct World {
    settings: Arc<Settings>,
    now: Now,
    secret: Option<Data>,
    bundles: Vec<Vec<u8>>,
}

impl World {
    fn new(flags: &str) -> Self {
        Self {
            settings: Arc::new(try_settings(flags).unwrap()),
            now: Now { wall: UNIX_EPOCH + 20_000 * DAY, monotonic: Instant::now() },
            secret: None,
            bundles: vec![Vec::new(); 2],
        }
    }

    fn replica(&self) -> Keeper {
        Keeper::new(Arc::clone(&self.settings))
    }

    fn wait(&mut self, duration: Duration) {
        self.now.wall += duration;
        self.now.monotonic += duration;
    }

    /// Runs one replica until it has nothing to write. Returns its changes and its last decision.
    fn run(&mut self, replica: &mut Keeper) -> (Vec<Change>, Decision) {
        let mut changes = Vec::new();
        for _ in 0..10 {
            let decision =
                replica.decide(self.secret.as_ref(), Some(&self.bundles), self.now).unwrap();
            if decision.secret.is_none() && decision.bundles.is_none() {
                return (changes, decision);
            }
            if let Some((change, data)) = decision.secret {
                changes.push(change);
                self.secret = Some(data);
            }
            self.bundles = decision.bundles.unwrap_or(self.bundles.clone());
        }
        panic!("the replica keeps writing: {changes:?}");
    }

    fn started(&mut self) -> Keeper {
        let mut replica = self.replica();
        self.run(&mut replica);
        replica
    }

    fn trusts(&self, replica: &Keeper) -> bool {
        let leaf = replica.serving().expect("the replica serves nothing");
        self.bundles.iter().all(|pem| trusts(&Authority::parse_all(pem), leaf, self.now.wall))
    }

    fn trusted_count(&self) -> usize {
        Authority::parse_all(&self.bundles[0]).len()
    }

    fn data(&mut self) -> &mut Data {
        self.secret.as_mut().unwrap()
    }
}

#[test]
fn a_bad_flag_is_named() {
    for (flag, value) in [
        ("--certificate-validity", "4s"),
        ("--certificate-validity", "1000years"),
        ("--ca-validity", "14s"),
        ("--service-name", "a.b"),
        ("--service-name", "Upper"),
        ("--certificate-secret", ""),
        ("--certificate-secret", "a/b"),
        ("--webhook-configuration", "a,b=c"),
    ] {
        let error = try_settings(&format!("{flag}={value}")).unwrap_err().to_string();
        assert!(error.starts_with(flag) && error.contains(value), "{error}");
    }
    try_settings("--certificate-secret=a.b-c --certificate-validity=5s --ca-validity=15s").unwrap();
}
