//! The table of removers: whatever takes nodes away, and what each does to their pods. No other
//! code names a vendor.

use std::time::Duration;

use serde::Deserialize;

use crate::Taint;
use crate::departure::Way;

/// Closes a node while `kubectl lastcall remove --drain` empties it.
pub const DRAIN_TAINT: &str = "lastcall.internal/draining";

/// What follows a closing taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaintKind {
    /// Its owner may terminate the node without another look.
    Terminating,
    /// Its owner drains what it finds.
    Draining,
    /// The machine is going whatever lastcall says.
    Involuntary,
}

/// A major and a minor version.
pub type Version = (u32, u32);

#[derive(Debug, PartialEq, Eq)]
pub struct Remover {
    /// As it reads in the middle of a sentence.
    pub name: &'static str,
    /// The taints that it closes a node with. With none, it cordons.
    pub taints: &'static [&'static str],
    /// The chart's list that those belong in.
    pub kind: TaintKind,
    /// How a part of its image's path begins.
    pub images: &'static [&'static str],
    /// The keys of the labels on the nodes that it manages.
    pub node_labels: &'static [&'static str],
    /// What it leaves in a cluster whose cloud runs it out of sight.
    pub trace: Option<Trace>,
    /// Whether it gives a node up, and picks it again later, if its taint is refused.
    pub refusable: bool,
    pub retries: Retries,
    pub second_look: Option<SecondLook>,
    pub drain: Drain,
    /// The annotation with which a pod keeps it away.
    pub mark: Option<Mark>,
    /// The annotation with which a node does, if it is `true`.
    pub node_mark: Option<&'static str>,
    /// From this version, the deletion gate can hold its termination of a machine. Before that, it
    /// can hold only the step before its drain.
    pub held_at_termination: Option<Version>,
    pub deadline: Option<Deadline>,
    /// The flag below whose priority it lets pods die with their node.
    pub priority_cutoff: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trace {
    /// By its name, in `kube-system`.
    ConfigMap(&'static str),
    ApiGroup(&'static str),
}

/// Which answer to its taint makes it ask again, at no cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retries {
    Never,
    /// A conflict, for 5 s. The taint's value is the second of its first try.
    OnConflict,
    /// A 429 with `Retry-After`, ten times.
    WhenTold,
}

/// A pause after its taint, and then another look at the node.
#[derive(Debug, PartialEq, Eq)]
pub struct SecondLook {
    pub since: Version,
    /// The flag that sets the pause.
    pub pause: &'static str,
    /// The switch that replaces the pause with a guess.
    pub no_pause: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drain {
    None,
    /// It evicts the pods that it has listed, and misses a later one.
    Once,
    /// It evicts until only pods that tolerate its taint are left, and leaves those behind.
    AllButTolerating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    SafeToEvict,
    DoNotDisrupt,
}

impl Mark {
    pub const fn annotation(self) -> &'static str {
        match self {
            Self::SafeToEvict => "cluster-autoscaler.kubernetes.io/safe-to-evict",
            Self::DoNotDisrupt => "karpenter.sh/do-not-disrupt",
        }
    }
}

/// When it stops waiting for a held eviction, unless it is told otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline {
    pub after: Duration,
    pub then: GivingUp,
    /// What changes it. A flag begins with two hyphens.
    pub setting: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GivingUp {
    /// It reopens the node, whose other pods are evicted by then.
    Reopens,
    FailsUpgrade,
    KillsPod,
}

const fn after(minutes: u64, then: GivingUp, setting: &'static str) -> Deadline {
    let setting = if setting.is_empty() { None } else { Some(setting) };
    Deadline { after: Duration::from_mins(minutes), then, setting }
}

/// Whoever cordons a node, lists its pods and evicts them, as `kubectl drain` does.
pub const DRAIN: Remover = Remover {
    name: "the drain",
    taints: &[],
    kind: TaintKind::Draining,
    images: &[],
    node_labels: &[],
    trace: None,
    refusable: false,
    retries: Retries::Never,
    second_look: None,
    drain: Drain::Once,
    mark: None,
    node_mark: None,
    held_at_termination: None,
    deadline: None,
    priority_cutoff: None,
};
/// Whoever deletes a node that is neither tainted nor cordoned.
pub const DELETER: Remover = Remover { name: "whoever deleted it", drain: Drain::None, ..DRAIN };
const DRAINER: Remover = Remover { name: "the taint's owner", refusable: true, ..DRAIN };
const TERMINATOR: Remover = Remover { kind: TaintKind::Terminating, drain: Drain::None, ..DRAINER };
const INTERRUPTION: Remover =
    Remover { name: "the cloud", kind: TaintKind::Involuntary, drain: Drain::None, ..DRAIN };

pub const CLUSTER_AUTOSCALER: Remover = Remover {
    name: "Cluster Autoscaler",
    taints: &["ToBeDeletedByClusterAutoscaler"],
    kind: TaintKind::Terminating,
    images: &["cluster-autoscaler"],
    trace: Some(Trace::ConfigMap("cluster-autoscaler-status")),
    retries: Retries::OnConflict,
    second_look: Some(SecondLook {
        since: (1, 26),
        pause: "--node-delete-delay-after-taint",
        no_pause: "--dynamic-node-delete-delay-after-taint-enabled",
    }),
    mark: Some(Mark::SafeToEvict),
    node_mark: Some("cluster-autoscaler.kubernetes.io/scale-down-disabled"),
    deadline: Some(after(2, GivingUp::Reopens, "--max-pod-eviction-time")),
    priority_cutoff: Some("--expendable-pods-priority-cutoff"),
    ..DRAINER
};

pub const KARPENTER: Remover = Remover {
    name: "Karpenter",
    taints: &["karpenter.sh/disrupted", "karpenter.sh/disruption"],
    images: &["karpenter"],
    node_labels: &["karpenter.sh/nodepool"],
    trace: Some(Trace::ApiGroup(crate::node_claim::GROUP)),
    retries: Retries::WhenTold,
    drain: Drain::AllButTolerating,
    mark: Some(Mark::DoNotDisrupt),
    node_mark: Some(Mark::DoNotDisrupt.annotation()),
    held_at_termination: Some((1, 10)),
    ..DRAINER
};

pub const REMOVERS: &[Remover] = &[
    CLUSTER_AUTOSCALER,
    KARPENTER,
    Remover {
        name: "Escalator",
        taints: &["atlassian.com/escalator", "atlassian.com/escalator-force"],
        images: &["escalator"],
        ..DRAINER
    },
    Remover {
        name: "medik8s",
        taints: &["medik8s.io/drain"],
        images: &["node-maintenance"],
        ..DRAIN
    },
    Remover { name: "kubectl lastcall remove", taints: &[DRAIN_TAINT], ..DRAIN },
    Remover {
        name: "aws-node-termination-handler",
        taints: &[
            "aws-node-termination-handler/spot-itn",
            "aws-node-termination-handler/scheduled-maintenance",
            "aws-node-termination-handler/asg-lifecycle-termination",
            "aws-node-termination-handler/rebalance-recommendation",
        ],
        images: &["aws-node-termination-handler"],
        drain: Drain::Once,
        ..INTERRUPTION
    },
    Remover {
        taints: &[
            "cloud.google.com/impending-node-termination",
            "node.cloudprovider.kubernetes.io/shutdown",
            "node.kubernetes.io/out-of-service",
        ],
        ..INTERRUPTION
    },
    // It uses the same taint for spot notices.
    Remover {
        name: "CAST AI",
        taints: &["autoscaling.cast.ai/draining"],
        drain: Drain::Once,
        ..INTERRUPTION
    },
    Remover {
        name: "EKS managed node groups",
        node_labels: &["eks.amazonaws.com/nodegroup"],
        deadline: Some(after(15, GivingUp::FailsUpgrade, "")),
        ..DRAIN
    },
    Remover {
        name: "GKE node pools",
        node_labels: &["cloud.google.com/gke-nodepool"],
        deadline: Some(after(60, GivingUp::KillsPod, "")),
        ..DRAIN
    },
    Remover {
        name: "AKS node pools",
        node_labels: &["kubernetes.azure.com/agentpool"],
        deadline: Some(after(30, GivingUp::FailsUpgrade, "the node pool's drain timeout")),
        ..DRAIN
    },
    Remover {
        name: "kOps",
        node_labels: &["kops.k8s.io/instancegroup"],
        deadline: Some(after(15, GivingUp::FailsUpgrade, "--drain-timeout")),
        ..DRAIN
    },
    Remover {
        name: "Gardener",
        node_labels: &["worker.gardener.cloud/pool"],
        deadline: Some(after(120, GivingUp::KillsPod, "machineDrainTimeout")),
        ..DRAIN
    },
    Remover {
        name: "Rancher's upgrade controller",
        images: &["system-upgrade-controller"],
        deadline: Some(after(15, GivingUp::FailsUpgrade, "the upgrade Job's deadline")),
        ..DRAIN
    },
    Remover {
        name: "NVIDIA's GPU operator",
        images: &["gpu-operator"],
        deadline: Some(after(5, GivingUp::FailsUpgrade, "the upgrade policy's drain timeout")),
        ..DRAIN
    },
    Remover { name: "Cluster API", images: &["cluster-api-controller"], ..DRAIN },
    Remover { name: "kured", images: &["kured"], ..DRAIN },
    Remover { name: "Bottlerocket's operator", images: &["bottlerocket-update-operator"], ..DRAIN },
];

impl Remover {
    /// By a part of its image's path, or by the name that it signs its events with.
    pub fn of_program(name: &str) -> Option<&'static Self> {
        REMOVERS.iter().find(|row| row.images.iter().any(|image| name.starts_with(image)))
    }

    /// How it begins to take a node away.
    pub fn way(&self) -> Way {
        self.taints.first().map_or(Way::Cordon, |key| Way::Taint(Taint::no_schedule(key, "")))
    }

    /// The owner of a closing taint. The operator's lists say what follows it, so a key that was
    /// moved to another list loses its row.
    pub(crate) fn of_taint(key: &str, kind: TaintKind) -> &'static Self {
        let row = REMOVERS.iter().find(|row| row.kind == kind && row.taints.contains(&key));
        row.unwrap_or(match kind {
            TaintKind::Terminating => &TERMINATOR,
            TaintKind::Draining => &DRAINER,
            TaintKind::Involuntary => &INTERRUPTION,
        })
    }
}

/// What a container runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub image: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

/// A remover as its own pod shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub remover: &'static Remover,
    pub tag: Option<String>,
    words: Vec<String>,
}

impl Program {
    pub fn among(containers: &[Container]) -> Option<Self> {
        containers.iter().find_map(Self::of)
    }

    fn of(container: &Container) -> Option<Self> {
        let image = container.image.split('@').next()?;
        let (path, tag) = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unzip();
        // The last part first, since a mirror's project may be named after another remover.
        let remover = path.unwrap_or(image).rsplit('/').find_map(Remover::of_program)?;
        // A shell may get the whole command line as one argument.
        let words = container.command.iter().chain(&container.args);
        let words = words.flat_map(|word| word.split_whitespace()).map(str::to_owned).collect();
        Some(Self { remover, tag: tag.map(str::to_owned), words })
    }

    /// `None` for a tag that is not one of the remover's own versions, as a vendor's may not be.
    pub fn version(&self) -> Option<Version> {
        let mut numbers = self.tag.as_ref()?.trim_start_matches('v').split(['.', '-']);
        let version: Version = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
        (version.0 <= 1).then_some(version)
    }

    /// The last value of a flag. A switch with none is `true`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let place = self.words.iter().rposition(|word| word.split('=').next() == Some(name))?;
        let next = self.words.get(place + 1).filter(|word| !word.starts_with('-'));
        let joined = self.words.get(place)?.split_once('=').map(|(_, value)| value);
        Some(joined.or(next.map(String::as_str)).unwrap_or("true").trim_matches(['"', '\'']))
    }

    fn duration(&self, flag: &str) -> Option<Duration> {
        crate::text::go_duration(self.flag(flag)?)
    }

    /// Whether it looks at a node again after its taint. `None` if that cannot be told.
    pub fn looks_again(&self) -> Option<bool> {
        let Some(look) = &self.remover.second_look else { return Some(false) };
        let guesses = self.flag(look.no_pause).is_some_and(|on| on.starts_with(['t', 'T', '1']));
        if guesses || self.duration(look.pause).is_some_and(|pause| pause.is_zero()) {
            return Some(false);
        }
        self.version().map(|version| version >= look.since)
    }

    /// Whether it calls the cloud before the write that the deletion gate would hold.
    pub fn terminates_unasked(&self) -> bool {
        self.version().zip(self.remover.held_at_termination).is_some_and(|(has, needs)| has < needs)
    }

    /// The cutoff that its flags set, if they do.
    pub fn priority_cutoff(&self) -> Option<i32> {
        self.flag(self.remover.priority_cutoff?)?.parse().ok()
    }

    /// The table's deadline, or the one that its flags set.
    pub fn deadline(&self) -> Option<Deadline> {
        let deadline = self.remover.deadline?;
        let set = deadline.setting.and_then(|flag| self.duration(flag));
        Some(Deadline { after: set.unwrap_or(deadline.after), ..deadline })
    }
}
