//! A plan, and the steps that the commands share in making one.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use model::roles::RoleRules;
use model::{Component, Lossless, Object, ObjectRef};

use crate::daemon_set::DaemonSet;
use crate::error::Error;
use crate::handover::{self, NodeState, Side};
use crate::leftovers::Leftovers;
use crate::nodes::Node;
use crate::record::{Goal, Record, Stage};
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
    RestoreKubeadm {
        before: String,
        after: String,
    },
    Annotate(NamespaceAnnotation),
    /// A ConfigMap that outlasts nodegate.
    Save(Object),
    SetFile(SetFile),
}

/// A new text for one key of a ConfigMap.
#[derive(Debug, PartialEq)]
pub struct SetFile {
    pub config_map: ObjectRef,
    pub key: String,
    pub text: String,
}

impl SetFile {
    pub fn apply_to(&self, map: &mut ConfigMap) {
        map.data.get_or_insert_default().insert(self.key.clone(), self.text.clone());
    }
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
    /// Whether the proxy's default scheduler is `source-hash`.
    pub needs_hash: bool,
    /// The servers of `--api-server` that are not in use yet, which each node must be able to reach.
    pub new_servers: Vec<String>,
    /// Whether the goal is the fallback of an unfinished run, which is then not checked like a new version.
    pub is_abandoning: bool,
    /// The signs of rules that an earlier nodegate left. They are removed along with the rules.
    pub leftovers: Option<Leftovers>,
    /// Whether nodegate is gone already, so that only its rules are to be removed.
    pub is_sweep: bool,
    /// Whether nodegate's rules stay on a node that it leaves.
    pub keeps_rules: bool,
    /// Present if [`Plan::keep_roles`] has yet to be called.
    pub role_change: Option<RoleChange>,
    /// The agent's rules, if pods get a default role today and ServiceAccounts are about to be read for the first time.
    pub first_account_roles: Option<RoleRules>,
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
            needs_hash: false,
            new_servers: Vec::new(),
            is_abandoning: false,
            leftovers: None,
            is_sweep: false,
            keeps_rules: false,
            role_change: None,
            first_account_roles: None,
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

    /// Sets the goal, and lists the changes to nodegate's own objects that lead there.
    pub(super) fn aim_at(&mut self, goal: Goal) {
        self.record.set_goal(&goal);
        if let Some(objects) = goal.objects().filter(|_| !self.record.is_helm_release) {
            self.changes.extend(objects.supporting.iter().cloned().map(Change::Apply));
            let mut daemon_set = objects.daemon_set.object.clone();
            // Between stages the DaemonSet stays paused, and keeps the affinity of a handover.
            if goal.stage().is_some() || self.record.upgrade_stage.is_some() {
                daemon_set
                    .edit(|it| handover::pause(it, self.component, Side::Nodegate, self.record.incumbent));
            }
            self.changes.push(Change::ApplyDaemonSet(daemon_set.into()));
        }
        self.goal = goal;
        self.changes.extend(Vec::from_iter(self.obsolete().cloned().map(Change::Delete)));
    }

    /// nodegate's objects that the goal has no use for. An earlier revision's ConfigMap is not among them while the
    /// DaemonSet stays, and neither is anything that nodes outside a stage still need.
    pub fn obsolete(&self) -> impl Iterator<Item = &ObjectRef> {
        let is_kept = |object: &ObjectRef| {
            let is_config = object.is::<ConfigMap>() && object.name() != iam_config::SERVER_NAME;
            let is_history = is_config && self.goal != Goal::Predecessor;
            self.goal.includes(object) || is_history || self.record.upgrade_stage.is_some()
        };
        self.record.created.iter().rev().filter(move |it| !is_kept(it))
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
            return;
        }
        let is_new_handover = self.found.as_ref().is_none_or(|found| found.incumbent.is_none());
        let is_predecessor_needed = is_new_handover && self.record.incumbent == Some(Side::Predecessor);
        let is_worth_keeping = !is_predecessor_needed || self.nodes.iter().any(Node::has_ready_nodegate_pod);
        let live = snapshot.nodegate.iter().find(|it| it.reference().namespace() == self.record.namespace);
        let Some(mut objects) = live.map(|it| snapshot.live_objects(it)) else {
            self.record.fallback = Some(Goal::Predecessor);
            return;
        };
        if !is_worth_keeping {
            // Helm's DaemonSet must not be deleted, so it is kept off every node instead.
            objects.supporting.clear();
            let without_nodes = Goal::Nodegate { objects, stage: Some(Stage::empty()) };
            self.record.fallback =
                Some(if self.record.is_helm_release { without_nodes } else { Goal::Predecessor });
            return;
        }
        // A fallback with a stage keeps the predecessor, for the nodes that nodegate's DaemonSet does not cover.
        let all_nodes =
            (is_predecessor_needed && self.predecessor().is_some()).then(|| Stage::new([].into(), vec![]));
        let stage = self.found.as_ref().and_then(|found| found.stage.clone()).or(all_nodes);
        self.record.fallback = Some(Goal::Nodegate { objects, stage });
    }
}
