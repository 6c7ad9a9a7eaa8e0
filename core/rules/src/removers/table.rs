//! The table of removers: whatever takes nodes away, and what each does to their pods.

use std::time::Duration;

use super::node_claim::GROUP;
use super::taint::{Taint, Way};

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
    /// How its image's path ends, if other images of that name have version numbers of their own.
    pub versioned_image: Option<&'static str>,
    /// How the name begins under which it asks for evictions, where it has no pod to be known by.
    pub user: Option<&'static str>,
    /// Its evictions come from pods that it starts, which cannot be told from anyone else's.
    pub delegates: bool,
    /// How the names begin of the environment variables that stand in for its flags.
    pub variables: Option<&'static str>,
    /// The keys of the labels on the nodes that it manages.
    pub node_labels: &'static [&'static str],
    /// What it leaves in a cluster whose cloud runs it out of sight.
    pub trace: Option<Trace>,
    /// Whether it gives a node up, and picks it again later, if its taint is refused.
    pub refusable: bool,
    pub retries: Retries,
    pub second_look: Option<SecondLook>,
    pub drain: Drain,
    /// The annotations with which a pod keeps it away.
    pub opt_outs: &'static [OptOut],
    /// The annotation with which a node does, if it is `true`.
    pub node_opt_out: Option<&'static str>,
    /// From this version, the deletion gate can hold its termination of a machine. Before that, it
    /// can hold only the step before its drain.
    pub held_at_termination: Option<Version>,
    pub deadline: Option<Deadline>,
    /// The switch with which it kills the pods that are left at that deadline.
    pub forced_by: Option<&'static str>,
    /// The reasons of the events with which it says that the cloud is taking a node away.
    pub interruption_events: &'static [&'static str],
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
    /// It evicts until only pods that tolerate its taint or belong to a Node are left.
    AllButTolerating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptOut {
    SafeToEvict,
    DoNotDisrupt,
    LetFinish,
}

impl OptOut {
    pub const fn annotation(self) -> &'static str {
        match self {
            Self::SafeToEvict => crate::pods::hand_over::SAFE_TO_EVICT,
            Self::DoNotDisrupt => crate::pods::hand_over::DO_NOT_DISRUPT,
            Self::LetFinish => crate::pods::annotations::LET_FINISH_ANNOTATION,
        }
    }
}

/// When it stops waiting for a held eviction, unless it is told otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline {
    /// Zero if it never asks twice, and [`Duration::MAX`] if it has none unless that is set.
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
    versioned_image: None,
    user: None,
    delegates: false,
    variables: None,
    node_labels: &[],
    trace: None,
    refusable: false,
    retries: Retries::Never,
    second_look: None,
    drain: Drain::Once,
    opt_outs: &[],
    node_opt_out: None,
    held_at_termination: None,
    deadline: None,
    forced_by: None,
    interruption_events: &[],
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
    // The second is Zalando's.
    images: &["cluster-autoscaler", "kube-cluster-autoscaler"],
    trace: Some(Trace::ConfigMap("cluster-autoscaler-status")),
    retries: Retries::OnConflict,
    second_look: Some(SecondLook {
        since: (1, 26),
        pause: "--node-delete-delay-after-taint",
        no_pause: "--dynamic-node-delete-delay-after-taint-enabled",
    }),
    opt_outs: &[OptOut::SafeToEvict],
    node_opt_out: Some("cluster-autoscaler.kubernetes.io/scale-down-disabled"),
    deadline: Some(after(2, GivingUp::Reopens, "--max-pod-eviction-time")),
    priority_cutoff: Some("--expendable-pods-priority-cutoff"),
    ..DRAINER
};

pub const KARPENTER: Remover = Remover {
    name: "Karpenter",
    taints: &["karpenter.sh/disrupted", "karpenter.sh/disruption"],
    images: &["karpenter"],
    // AWS's and Azure's.
    versioned_image: Some("/karpenter/controller"),
    node_labels: &["karpenter.sh/nodepool"],
    trace: Some(Trace::ApiGroup(GROUP)),
    retries: Retries::WhenTold,
    drain: Drain::AllButTolerating,
    opt_outs: &[OptOut::DoNotDisrupt],
    node_opt_out: Some(OptOut::DoNotDisrupt.annotation()),
    held_at_termination: Some((1, 10)),
    interruption_events: &["SpotInterrupted", "CapacityReservationInstanceInterrupted"],
    ..DRAINER
};

/// It waits for a pod that has any of these annotations, also where no gate would.
pub const REMOVE: Remover = Remover {
    name: "kubectl lastcall remove",
    opt_outs: &[OptOut::LetFinish, OptOut::SafeToEvict, OptOut::DoNotDisrupt],
    ..DRAIN
};

/// It evicts nothing, and deletes a node that has emptied or whose grace period is over.
const ESCALATOR: Remover = Remover {
    name: "Escalator",
    taints: &["atlassian.com/escalator"],
    images: &["escalator"],
    drain: Drain::None,
    ..DRAINER
};

pub const REMOVERS: &[Remover] = &[
    CLUSTER_AUTOSCALER,
    KARPENTER,
    ESCALATOR,
    // Health checkers set this one on broken nodes.
    Remover { taints: &["atlassian.com/escalator-force"], refusable: false, ..ESCALATOR },
    Remover {
        name: "medik8s",
        taints: &["medik8s.io/drain"],
        images: &["node-maintenance"],
        ..DRAIN
    },
    Remover { name: REMOVE.name, taints: &[DRAIN_TAINT], ..DRAIN },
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
        user: Some("eks:node-manager"),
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
        user: Some("system:serviceaccount:kube-system:machine-controller-manager"),
        node_labels: &["worker.gardener.cloud/pool"],
        deadline: Some(after(120, GivingUp::KillsPod, "machineDrainTimeout")),
        ..DRAIN
    },
    Remover {
        name: "Rancher's upgrade controller",
        images: &["system-upgrade-controller"],
        delegates: true,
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
    Remover {
        name: "kured",
        images: &["kured"],
        variables: Some("KURED_"),
        deadline: Some(Deadline {
            after: Duration::MAX,
            ..after(0, GivingUp::Reopens, "--drain-timeout")
        }),
        forced_by: Some("--force-reboot"),
        ..DRAIN
    },
    Remover {
        name: "Flatcar's update agent",
        images: &["flatcar-linux-update-operator"],
        variables: Some("UPDATE_AGENT_"),
        deadline: Some(after(10, GivingUp::KillsPod, "--grace-period")),
        ..DRAIN
    },
    // It stops at the first refusal, and lets the machine reboot.
    Remover {
        name: "fleetlock",
        images: &["fleetlock"],
        deadline: Some(after(0, GivingUp::KillsPod, "")),
        ..DRAIN
    },
    Remover {
        name: "Spot Ocean",
        images: &["spotinst-kubernetes-controller"],
        deadline: Some(after(1, GivingUp::KillsPod, "")),
        ..DRAIN
    },
    // A machine drains itself with its kubelet's identity. A kubelet never asks for an eviction.
    Remover {
        name: "Talos",
        user: Some("system:node:"),
        deadline: Some(after(5, GivingUp::KillsPod, "")),
        ..DRAIN
    },
    Remover {
        name: "OpenShift's machine config operator",
        user: Some("system:serviceaccount:openshift-machine-config-operator:"),
        deadline: Some(after(60, GivingUp::FailsUpgrade, "")),
        ..DRAIN
    },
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
