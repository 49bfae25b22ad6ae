//! A plan, and the steps that `install` and `uninstall` share in making one.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::Namespace;
use model::roles::RoleRules;
use model::{Component, Lossless, Object, ObjectRef};

use crate::daemon_set::DaemonSet;
use crate::error::Error;
use crate::handover::{NodeState, Side};
use crate::nodes::Node;
use crate::record::{Goal, Objects, Record, Stage};
use crate::record_store::RecordStore;
use crate::snapshot::Snapshot;

/// On which nodes a `FORWARD` chain that drops packets stops the run.
///
/// This matters only in nftables mode. In the other modes the proxy adds accept rules to that chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardCheck {
    Nowhere,
    /// On the nodes that are new to the proxy.
    OnTakeover,
    /// The proxy is changing to nftables mode, and will remove its accept rules.
    Everywhere,
}

/// A change to one object, as it will be once the rollout is done.
#[derive(Debug, PartialEq)]
pub enum Change {
    Apply(Object),
    ApplyDaemonSet(Box<Lossless<apps::DaemonSet>>),
    CreateIfAbsent(Object),
    Delete(ObjectRef),
    DisableKubeadmProxy,
    RestoreKubeadm { before: String, after: String },
    Annotate(NamespaceAnnotation),
}

/// An annotation that allows a namespace's pods the roles that they use.
#[derive(Debug, PartialEq)]
pub struct NamespaceAnnotation {
    pub namespace: ObjectRef,
    pub key: String,
    pub value: String,
}

impl NamespaceAnnotation {
    /// If someone has set the annotation since the plan was made, their value stays.
    pub fn add_to(&self, namespace: &mut Namespace) {
        namespace
            .metadata
            .annotations
            .get_or_insert_default()
            .entry(self.key.clone())
            .or_insert(self.value.clone());
    }
}

/// The IAM agent's rules for roles, today and after the rollout.
pub struct RoleChange {
    pub before: RoleRules,
    pub after: RoleRules,
}

/// What is to become of one component.
pub struct Plan {
    pub component: Component,
    pub store: RecordStore,
    /// The record as it was found in the cluster.
    pub found: Option<Record>,
    /// The record that the rollout starts with.
    pub record: Record,
    pub goal: Goal,
    pub nodes: Vec<Node>,
    pub changes: Vec<Change>,
    pub forward_check: ForwardCheck,
    /// Whether nodegate's rules stay on a node that it leaves.
    pub keeps_rules: bool,
    /// Present if [`Plan::keep_roles`] has yet to be called.
    pub role_change: Option<RoleChange>,
    /// Why the plan must not be carried out. It is still shown.
    pub blocker: Option<Error>,
    pub headline: String,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub(super) fn new(snapshot: &Snapshot) -> Self {
        Self {
            component: snapshot.component,
            store: snapshot.store.clone(),
            found: snapshot.record.clone(),
            record: snapshot.record.clone().unwrap_or_default(),
            goal: Goal::Predecessor,
            nodes: snapshot.nodes.clone(),
            changes: Vec::new(),
            forward_check: ForwardCheck::Nowhere,
            keeps_rules: false,
            role_change: None,
            blocker: None,
            headline: String::new(),
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// The predecessor's DaemonSet, from the backup.
    pub fn predecessor(&self) -> Option<&DaemonSet> {
        self.record.predecessor()
    }

    /// The annotations that namespaces are to get.
    pub fn namespace_annotations(&self) -> impl Iterator<Item = &NamespaceAnnotation> {
        self.changes
            .iter()
            .filter_map(|change| if let Change::Annotate(it) = change { Some(it) } else { None })
    }

    /// Starts a handover, unless one is under way. Each node is labelled so that it keeps the daemon that it has.
    pub(super) fn start_handover(&mut self) {
        if self.record.incumbent.is_some() {
            return;
        }
        let is_nodegate_everywhere = self.nodes.iter().any(Node::has_ready_nodegate_pod)
            && self.nodes.iter().all(|node| node.nodegate_pod.is_some() || !node.has_predecessor_pod);
        self.record.incumbent = Some(if is_nodegate_everywhere { Side::Nodegate } else { Side::Predecessor });
        for node in &mut self.nodes {
            // Where both daemons run, the affinity stops one of them, whose rules must then be cleared.
            node.label = match (node.nodegate_pod.is_some(), node.has_predecessor_pod) {
                (true, true) if is_nodegate_everywhere || node.has_ready_nodegate_pod() => {
                    Some(NodeState::MovingTo(Side::Nodegate))
                }
                (true, true) => Some(NodeState::MovingTo(Side::Predecessor)),
                (true, false) if !is_nodegate_everywhere => Some(NodeState::On(Side::Nodegate)),
                _ => None,
            };
        }
    }

    /// Records what to roll back to, unless an unfinished run already has.
    pub(super) fn record_fallback(&mut self, snapshot: &Snapshot) {
        if self.record.fallback.is_some() {
            self.notes
                .push("An earlier run did not finish. This one carries on from where that stopped.".into());
            return;
        }
        let is_new_handover = self.found.as_ref().is_none_or(|found| found.incumbent.is_none());
        let is_predecessor_needed = is_new_handover && self.record.incumbent == Some(Side::Predecessor);
        let is_worth_keeping = !is_predecessor_needed || self.nodes.iter().any(Node::has_ready_nodegate_pod);
        let live = snapshot.nodegate.iter().find(|it| it.reference().namespace() == self.record.namespace);
        let Some(live) = live.filter(|_| is_worth_keeping) else {
            self.record.fallback = Some(Goal::Predecessor);
            return;
        };
        let supporting = self.record.created.iter().filter(|it| !it.is::<apps::DaemonSet>());
        let supporting = supporting.filter_map(|it| snapshot.object(it).cloned()).collect();
        let objects = Objects { supporting, daemon_set: live.as_authored(self.component).into() };
        // A fallback with a stage keeps the predecessor, for the nodes that nodegate's DaemonSet does not cover.
        let all_nodes =
            (is_predecessor_needed && self.predecessor().is_some()).then(|| Stage::new([].into(), vec![]));
        let stage = self.found.as_ref().and_then(|found| found.stage.clone()).or(all_nodes);
        self.record.fallback = Some(Goal::Nodegate { objects, stage });
    }
}
