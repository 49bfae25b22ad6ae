//! The daemons under audit, each with what it will make of its flags and files.

pub mod files;
pub mod identity;
pub mod settings;

use ops::daemons::{Daemon, Program};
use ops::json::{items, text};

use crate::Error;
use crate::inventory::{Entry, Inventory, SYSTEM, same_namespace};
use crate::report::{Id, Label, Report};
use identity::Access;
use settings::Settings;

/// Static pods of one name that differ by more than their node's name and address.
const MOST_VARIANTS: usize = 8;

pub struct Subject<'a> {
    pub daemon: Daemon<'a>,
    pub label: Label,
    /// For a static pod, the nodes that have it.
    pub static_nodes: Vec<&'a str>,
    pub settings: Settings,
    pub access: Access,
}

impl Subject<'_> {
    /// The namespace for all of its mends, which must agree also when its manifest names none.
    pub fn home(&self) -> &str {
        Some(self.daemon.namespace()).filter(|it| !it.is_empty()).unwrap_or(SYSTEM)
    }

    /// The program, for use in a sentence.
    pub fn program(&self) -> &'static str {
        self.daemon.program.name()
    }
}

/// Every known daemon, and the DaemonSets that are `wanted`.
pub fn find<'a>(
    inventory: &'a Inventory,
    wanted: &[String],
    report: &mut Report,
) -> Result<Vec<Subject<'a>>, Error> {
    let is_named = |entry: &Entry, reference: &str| {
        let (namespace, name) = reference.split_once('/').unwrap_or(("", reference));
        entry.kind() == "DaemonSet" && entry.name() == name && same_namespace(entry.namespace(), namespace)
    };
    if let Some(absent) = wanted.iter().find(|name| !inventory.entries.iter().any(|it| is_named(it, name))) {
        return Err(Error(format!(
            "--daemonset {absent}: no such DaemonSet can be seen; `kubectl get daemonsets -A` lists them, \
             to be written as NAMESPACE/NAME"
        )));
    }
    let mut subjects: Vec<Subject<'a>> = Vec::new();
    for entry in &inventory.entries {
        let daemon = match entry.kind() {
            _ if wanted.iter().any(|name| is_named(entry, name)) => Some(Daemon::any(&entry.value)),
            _ if entry.value["metadata"]["deletionTimestamp"].is_string() => None,
            "DaemonSet" => Daemon::recognise(&entry.value),
            "Pod" if is_unmanaged(entry) => Daemon::recognise(&entry.value),
            _ => None,
        };
        let Some(daemon) = daemon else { continue };
        let (mut label, node) = (entry.label(), text(&daemon.pod_spec["nodeName"]));
        let static_nodes = Vec::from_iter((daemon.is_pod() && !node.is_empty()).then_some(node));
        if let Some(stem) =
            label.object.strip_suffix(&format!("-{node}")).filter(|_| !static_nodes.is_empty())
        {
            label.object = format!("{stem}-*");
            let variants = || subjects.iter().enumerate().filter(|(_, it)| it.label.object == label.object);
            let words = common_words(&daemon);
            let mut twin = variants().find(|(_, it)| common_words(&it.daemon) == words);
            if twin.is_none() && variants().count() >= MOST_VARIANTS {
                let reason = format!(
                    "its flags differ from node to node, and only {MOST_VARIANTS} variants were read"
                );
                report.skip(&[Id::ConfigProblem, Id::BorrowedIdentity, Id::SingleApiServer], &label, reason);
                twin = variants().next_back();
            }
            if let Some((index, _)) = twin {
                subjects[index].static_nodes.push(node);
                continue;
            }
        }
        let settings = Settings::of(inventory, &daemon);
        let access = Access::of(inventory, &daemon, &settings);
        subjects.push(Subject { daemon, label, static_nodes, settings, access });
    }
    subjects.sort_by_key(|it| it.daemon.program == Program::Other);
    Ok(subjects)
}

/// A static pod's mirror is owned by its Node.
fn is_unmanaged(pod: &Entry) -> bool {
    items(&pod.value["metadata"]["ownerReferences"]).iter().all(|owner| owner["kind"] == "Node")
}

/// A static pod's arguments, without those that name its own node.
fn common_words<'d>(daemon: &'d Daemon<'_>) -> Vec<&'d String> {
    let own = [text(&daemon.pod_spec["nodeName"]), text(&daemon.object["status"]["hostIP"])];
    let is_own = |word: &str| own.iter().any(|it| !it.is_empty() && word.rsplit('=').next() == Some(it));
    daemon.arguments.iter().filter(|word| !is_own(word)).collect()
}
