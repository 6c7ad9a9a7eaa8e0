//! The arguments of the commands that only read: `scan`, `why` and `audit`.

use std::time::Duration;

use jiff::Timestamp;
use lastcall_rules::nodes::identity::near_matches;
use lastcall_rules::text::is_object_name;

use super::target::Target;
use super::values::{duration, namespace, wait};

#[derive(clap::Args)]
pub struct Scan {
    /// Then follow node removals for this long, or until Ctrl-C
    #[arg(long, value_name = "DURATION", value_parser = wait)]
    pub watch: Option<Duration>,
    /// Only the pods in this namespace
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// The pods in all namespaces, as is the default
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

#[derive(clap::Args)]
pub struct Why {
    /// node/NAME, pod/NAME, deployment/NAME, statefulset/NAME, job/NAME or nodeclaim/NAME, which need not exist any more
    #[arg(value_name = "KIND/NAME")]
    pub what: String,
    /// The name, if it comes as a word of its own
    pub name: Option<String>,
    /// The namespace of the pod or workload [default: the context's]
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// Look for it in all namespaces
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Node(String),
    Pod(String),
    Job(String),
    Deployment(String),
    StatefulSet(String),
    NodeClaim(String),
}

impl Why {
    pub fn subject(&self) -> Result<Subject, String> {
        let words: Vec<&str> =
            [&self.what].into_iter().chain(&self.name).map(|w| w.trim()).collect();
        let text = words.join("/").to_ascii_lowercase();
        let Some((kind, name)) = text.split_once('/') else {
            return Err(format!("say what it is: node/{text} or pod/{text}"));
        };
        if !is_object_name(name) {
            return Err(format!("{name:?} is not a name. Give a pod's namespace with -n"));
        }
        let kinds = ["node", "pod", "job", "deployment", "statefulset", "nodeclaim"];
        // kubectl prints a kind with its group.
        match (kind.split('.').next().unwrap_or_default(), near_matches(kind, kinds).first()) {
            ("node" | "nodes" | "no", _) => Ok(Subject::Node(name.into())),
            ("pod" | "pods" | "po", _) => Ok(Subject::Pod(name.into())),
            ("job" | "jobs", _) => Ok(Subject::Job(name.into())),
            ("deployment" | "deployments" | "deploy", _) => Ok(Subject::Deployment(name.into())),
            ("statefulset" | "statefulsets" | "sts", _) => Ok(Subject::StatefulSet(name.into())),
            ("nodeclaim" | "nodeclaims", _) => Ok(Subject::NodeClaim(name.into())),
            (_, Some(near)) => Err(format!("{kind:?} is no kind; did you mean {near}/{name}?")),
            (_, None) => {
                Err(format!("it cannot explain a {kind:?}, but only a {}", kinds.join(", a ")))
            }
        }
    }
}

#[derive(clap::Args, Default)]
pub struct Audit {
    /// Only what happened in the last DURATION, or after an RFC 3339 time
    #[arg(long, value_name = "DURATION|TIME", value_parser = since)]
    pub since: Option<Timestamp>,
    /// Only this node, which need not exist any more
    #[arg(long, value_name = "NAME", value_parser = Target::parse_name)]
    pub node: Option<String>,
    /// Only this pod, which need not exist any more
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = pod)]
    pub pod: Option<String>,
    /// Only what concerns pods in this namespace
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// All namespaces, as is the default
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

fn pod(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let name = ["pod/", "pods/"].iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(&text);
    name.splitn(2, '/').all(is_object_name).then(|| name.into()).ok_or("that is not a pod's name")
}

pub(super) fn since(text: &str) -> Result<Timestamp, &'static str> {
    if let Ok(ago) = duration(text) {
        return Ok(Timestamp::now().checked_sub(ago).unwrap_or(Timestamp::MIN));
    }
    text.parse().map_err(|_| "write a duration such as 24h, or a time such as 2030-01-31T08:00:00Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_read_as_kubectl_reads_it_and_a_slip_gets_a_hint() {
        for (line, expected) in [
            ("node/a", Ok(Subject::Node("a".into()))),
            ("No A", Ok(Subject::Node("a".into()))),
            ("pods web-0", Ok(Subject::Pod("web-0".into()))),
            ("job.batch/a", Ok(Subject::Job("a".into()))),
            ("nodeclaim.karpenter.sh/a", Ok(Subject::NodeClaim("a".into()))),
            ("nodee/a", Err("did you mean node/a?")),
            ("a", Err("node/a or pod/a")),
            ("deployment.apps/a", Ok(Subject::Deployment("a".into()))),
            ("sts a", Ok(Subject::StatefulSet("a".into()))),
            ("service/a", Err("only a node, a pod, a job")),
            ("pod/shop/web", Err("namespace with -n")),
        ] {
            let mut words = line.split(' ').map(String::from);
            let (what, name) = (words.next().unwrap(), words.next());
            let subject = Why { what, name, namespace: None, all_namespaces: false }.subject();
            match expected {
                Ok(expected) => assert_eq!(subject, Ok(expected)),
                Err(hint) => assert!(subject.unwrap_err().contains(hint), "{line}"),
            }
        }
    }
}
