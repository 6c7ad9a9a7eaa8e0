//! Replicas whose reads and writes interleave, that lag and restart, behind API servers that lag,
//! while someone damages the Secret. No API server may ever distrust a ready replica.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::World;
use crate::keeper::{Decision, Keeper};
use crate::plan::Change;
use crate::secret::{CA_KEY, Data, TLS_KEY};
use crate::x509::{Authority, Leaf, trusts};

/// Just under the time that a CA gets to settle.
const API_SERVER_LAG: Duration = Duration::from_secs(29);
const LONGEST_STALL: u64 = 300;

/// Where a replica is in one pass. The numbers are the resource versions that it read.
enum Phase {
    Idle,
    ReadBundles(u32, Vec<Vec<u8>>),
    Decided(u32, u32, Decision),
    WroteBundles(u32, Option<(Change, Data)>),
}

struct Replica {
    keeper: Keeper,
    phase: Phase,
    stalled_until: Instant,
    /// What it serves, and since when it has served anything.
    served: Option<(Leaf, Instant)>,
}

struct Simulation {
    world: World,
    secret_version: u32,
    bundle_version: u32,
    /// Bundles that some API server may still use, and when each was replaced.
    replaced: VecDeque<(Instant, Vec<u8>)>,
    changes: Vec<Change>,
    /// Checking a signature is slow in a debug build. No certificate outlives its CA.
    verified: HashMap<(Vec<u8>, Vec<u8>), bool>,
}

impl Simulation {
    fn start_replica(&self) -> Replica {
        let (keeper, stalled_until) = (self.world.replica(), self.world.now.monotonic);
        Replica { keeper, phase: Phase::Idle, stalled_until, served: None }
    }

    fn step(&mut self, replica: &mut Replica) {
        let (now, world) = (self.world.now.monotonic, &mut self.world);
        replica.phase = match std::mem::replace(&mut replica.phase, Phase::Idle) {
            Phase::Idle => Phase::ReadBundles(self.bundle_version, world.bundles.clone()),
            Phase::ReadBundles(version, bundles) => {
                let decision =
                    replica.keeper.decide(world.secret.as_ref(), Some(&bundles), world.now);
                Phase::Decided(version, self.secret_version, decision.unwrap())
            }
            Phase::Decided(bundle_version, secret_version, decision) => {
                let overtaken = decision.bundles.is_some() && bundle_version != self.bundle_version;
                if let Some(bundles) = decision.bundles.filter(|_| !overtaken) {
                    self.replaced.push_back((now, world.bundles.swap_remove(0)));
                    world.bundles = bundles;
                    self.bundle_version += 1;
                }
                if let Some(leaf) = replica.keeper.serving().filter(|_| !overtaken) {
                    let since = replica.served.take().map_or(now, |(_, since)| since);
                    replica.served = Some((leaf.clone(), since));
                }
                Phase::WroteBundles(secret_version, decision.secret)
            }
            Phase::WroteBundles(version, write) => {
                if let Some((change, data)) = write.filter(|_| version == self.secret_version) {
                    self.changes.push(change);
                    world.secret = Some(data);
                    self.secret_version += 1;
                }
                Phase::Idle
            }
        };
    }

    fn damage_secret(&mut self, random: &mut StdRng) {
        match (random.random_range(0..4), self.world.secret.as_mut()) {
            (0, Some(data)) => drop(data.insert(TLS_KEY.into(), b"rubbish".into())),
            (1, Some(data)) => drop(data.remove(CA_KEY)),
            _ => self.world.secret = None,
        }
        self.secret_version += 1;
    }

    fn distrusts(&mut self, replica: &Replica) -> bool {
        let now = self.world.now;
        self.replaced.retain(|(at, _)| now.monotonic < *at + API_SERVER_LAG);
        let Some((leaf, ready_since)) = &replica.served else { return false };
        // A replica's very first certificate cannot wait for an API server that lags.
        let lagging = self.replaced.iter().filter(|(at, _)| at > ready_since).map(|(_, pem)| pem);
        lagging.chain(&self.world.bundles[..1]).any(|pem| {
            let key = (pem.clone(), leaf.key.cert[0].to_vec());
            let trusted = self.verified.entry(key);
            let trusted =
                trusted.or_insert_with(|| trusts(&Authority::parse_all(pem), leaf, now.wall));
            !(*trusted && leaf.validity.covers(now.wall))
        })
    }
}

#[test]
fn no_api_server_ever_distrusts_a_replica() {
    let mut changes = Vec::new();
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut simulation = Simulation {
            world: World::new("--certificate-validity=1h --ca-validity=2h"),
            secret_version: 0,
            bundle_version: 0,
            replaced: VecDeque::new(),
            changes: Vec::new(),
            verified: HashMap::new(),
        };
        let mut replicas = [(); 3].map(|()| simulation.start_replica());
        let mut quiet_steps = 0;
        for step in 0..1100 {
            let versions = (simulation.secret_version, simulation.bundle_version);
            let now = simulation.world.now.monotonic;
            let replica = &mut replicas[random.random_range(0..3)];
            match random.random_range(0..200) {
                0..3 => *replica = simulation.start_replica(),
                3..6 => {
                    let stall = Duration::from_secs(random.random_range(0..LONGEST_STALL));
                    replica.stalled_until = now + stall;
                }
                // Half the runs leave the Secret alone, so that the CA grows old.
                6..8 if seed % 2 == 1 => simulation.damage_secret(&mut random),
                // A new replica has no copy, and finds the Secret gone before its peers do.
                8 if seed % 2 == 1 => {
                    simulation.damage_secret(&mut random);
                    *replica = simulation.start_replica();
                    (0..8).for_each(|_| simulation.step(replica));
                }
                _ if now >= replica.stalled_until => simulation.step(replica),
                _ => {}
            }
            let distrusted = replicas.iter().any(|replica| simulation.distrusts(replica));
            assert!(!distrusted, "seed {seed}, step {step}, after {:?}", simulation.changes);

            // Replicas react far faster than an API server catches up, so time leaps only when
            // nothing is going on.
            let quiet = versions == (simulation.secret_version, simulation.bundle_version);
            quiet_steps = if quiet { quiet_steps + 1 } else { 0 };
            let millis = match quiet_steps {
                0..25 => 1..200,
                _ if random.random_bool(0.3) => 1_000..30_000,
                _ => 300_000..450_000,
            };
            quiet_steps %= 25;
            simulation.world.wait(Duration::from_millis(random.random_range(millis)));
        }
        changes.extend(simulation.changes);
    }
    for change in [Change::Renew, Change::AddCa, Change::Switch, Change::Retire, Change::Restore] {
        assert!(changes.contains(&change), "no run had a {change:?}");
    }
}
