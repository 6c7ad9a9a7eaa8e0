//! What waits while lastcall does not answer, and how to break the glass.

use kube::ResourceExt;

use super::finding::{Check, Finding};
use super::gates::{DELETION, LET_FINISH};
use super::installation::{Installation, covers, fails_closed};

const ONE_NAMESPACE: &str =
    "`kubectl label namespace NAME lastcall.internal/ignore=true` frees one namespace";

pub fn blockages(installation: &Installation) -> Vec<Finding> {
    let name: String =
        installation.configuration.iter().flatten().map(ResourceExt::name_any).collect();
    let blockages = [
        (
            Check("strict"),
            "pods/binding",
            "strict mode is blocking pods: none outside criticalNamespaces can be placed",
            ONE_NAMESPACE,
        ),
        (
            LET_FINISH,
            "pods/eviction",
            "evictions are waiting for lastcall: no drain can evict a pod outside criticalNamespaces",
            ONE_NAMESPACE,
        ),
        (
            DELETION,
            "nodeclaims/status",
            "terminations are waiting for lastcall: each NodeClaim's machine stays for up to letFinish.limit",
            "`kubectl annotate nodeclaim NAME lastcall.internal/ungated=true` frees one machine",
        ),
    ];
    let blocks =
        |resource| installation.webhooks().any(|it| covers(it, resource) && fails_closed(it));
    let finding = |(check, _, problem, free_one): (Check, _, _, _)| {
        check.failed(
            format!("{problem} while lastcall does not answer"),
            format!(
                "mend the other failures, or break glass: {free_one}, and `kubectl delete \
                 validatingwebhookconfiguration {name}` frees all"
            ),
        )
    };
    blockages.into_iter().filter(|(_, resource, ..)| blocks(*resource)).map(finding).collect()
}
