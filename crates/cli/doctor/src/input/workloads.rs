//! One pass over everything that runs pods, which finds the node daemons and summarises the rest.

use std::collections::{HashMap, HashSet};

use anyhow::bail;
use kube::core::{Expression, Selector};
use model::WorkloadKind::{self, *};
use model::daemon::{Daemon, Program};
use model::{Api, KUBE_SYSTEM, ObjectRef, Workload};

use super::pods::DaemonPod;
use super::reader::Input::{Configs, Daemons, Servers, Workloads};
use super::reader::Reader;
use super::summary::{WorkloadSummary, is_same_namespace};
use crate::finding::{Target, reference_to};
use crate::options::Options;

/// Owners come before the kinds that they create, so that an owned object can be dropped as soon as it is read.
const KINDS: [WorkloadKind; 8] =
    [DaemonSet, Deployment, StatefulSet, CronJob, ReplicationController, Job, ReplicaSet, Pod];
/// The labels that controllers give their pods. Nearly all pods have one, and those are not fetched from a cluster.
const CONTROLLER_LABELS: [&str; 3] = ["pod-template-hash", "controller-revision-hash", "job-name"];
/// The annotation in which a DaemonSet counts the changes to its template, and the label that repeats it on a pod.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
const POD_GENERATION: &str = "pod-template-generation";
/// How many variants of one static pod are audited, if its flags differ from node to node.
const MAX_VARIANTS: usize = 8;

/// A DaemonSet that runs a daemon, or the copies of one static pod on all nodes.
pub struct FoundDaemon {
    pub daemon: Daemon,
    pub target: Target,
    /// One of its pods as admitted, with whatever webhooks added.
    pub admitted: Option<Daemon>,
    /// The copies of a static pod.
    pub static_pods: Vec<DaemonPod>,
}

#[derive(Default)]
pub struct WorkloadScan {
    pub daemons: Vec<FoundDaemon>,
    /// Each workload once: not those that another one in the input created, nor those that have finished.
    pub summaries: Vec<WorkloadSummary>,
    /// Every workload so far that is not a Pod. For a DaemonSet in `daemons`, the value is its index there.
    owners: HashMap<ObjectRef, Option<usize>>,
    /// The static pods with more than [`MAX_VARIANTS`].
    with_unread_variants: HashSet<String>,
    /// The values of `--daemonset`.
    requested: Vec<String>,
}

impl WorkloadScan {
    pub fn read(reader: &mut Reader<'_>, options: &Options) -> anyhow::Result<Self> {
        let requested = &options.daemon_sets;
        let mut workloads = Self { requested: requested.to_vec(), ..Self::default() };
        let api = reader.source.api();
        let wanted: &[_] = match api {
            _ if options.reads_only_daemons => &[DaemonSet, Pod],
            Some(_) => &WorkloadKind::COMMON,
            None => &KINDS,
        };
        for kind in KINDS.into_iter().filter(|kind| wanted.contains(kind)) {
            workloads.read_kind(reader, kind)?;
        }
        for found in workloads.daemons.iter_mut().filter(|it| it.admitted.is_none()) {
            found.admitted = api.and_then(|api| fetch_current_pod(api, &found.daemon));
        }
        for name in &workloads.with_unread_variants {
            let reason = format!("its flags differ between nodes; only {MAX_VARIANTS} variants were read");
            reader.skip(&[Configs, Servers], Target::new(name, None), reason);
        }
        // An invalid DaemonSet in a file is reported as a finding, and not as absent.
        let in_files = reader.source.files().into_iter().flat_map(|files| files.objects());
        let mut seen = Vec::from_iter(in_files.filter(|it| it.kind == "DaemonSet").map(reference_to));
        seen.extend(workloads.daemons.iter().map(|it| it.daemon.workload.reference.clone()));
        if let Some(absent) = requested.iter().find(|name| !seen.iter().any(|it| is_daemon_set(it, name))) {
            bail!(
                "--daemonset {absent}: no such DaemonSet can be seen; `kubectl get daemonsets -A` lists them, \
                 to be written as NAMESPACE/NAME"
            );
        }
        workloads.daemons.sort_by_key(|it| it.daemon.program == Program::Other);
        Ok(workloads)
    }

    /// Reads the workloads of every namespace or, without permission for that, those of kube-system.
    fn read_kind(&mut self, reader: &mut Reader<'_>, kind: WorkloadKind) -> anyhow::Result<()> {
        let inputs: &[_] = if matches!(kind, DaemonSet | Pod) { &[Daemons, Workloads] } else { &[Workloads] };
        let excluded = CONTROLLER_LABELS.iter().filter(|_| kind == Pod && reader.source.api().is_some());
        let selector = Selector::from_iter(excluded.map(|key| Expression::DoesNotExist((*key).to_owned())));
        let mut read = |namespace| {
            reader.for_each(&kind.within(namespace).selecting(selector.clone()), inputs, |workload, place| {
                self.add(&Workload { place: place.cloned(), ..workload });
            })
        };
        let Err(error) = read("") else { return Ok(()) };
        let in_kube_system = if error.code() == Some(403) { read(KUBE_SYSTEM) } else { Err(error.clone()) };
        if let (DaemonSet, Err(error)) = (kind, in_kube_system) {
            bail!(
                "cannot list DaemonSets, even in {KUBE_SYSTEM}: {error}. Use an identity that may, or audit \
                 manifests with -f"
            );
        }
        reader.skip(inputs, Target::new(format!("{kind:?}s"), None), error);
        Ok(())
    }

    fn add(&mut self, workload: &Workload) {
        let key = |kind: &str, name: &str| ObjectRef::new("", kind, workload.namespace(), name);
        let mut owners = workload.metadata.owner_references.iter().flatten();
        // The mirror of a static pod is owned by its Node.
        let is_standalone_pod = workload.is_pod() && owners.clone().all(|owner| owner.kind == "Node");
        let owner = owners.find_map(|owner| self.owners.get(&key(&owner.kind, &owner.name)).copied());
        let daemon = Daemon::recognise(workload);
        if owner.is_none() && !workload.has_finished {
            let program = daemon.as_ref().map_or(Program::Other, |daemon| daemon.program);
            self.summaries.push(WorkloadSummary::new(workload, program));
        }
        let daemon = match self.requested.iter().any(|name| is_daemon_set(&workload.reference, name)) {
            true => Some(Daemon::any(workload)),
            false => daemon.filter(|_| !workload.is_terminating()),
        };
        let mut index = None;
        match (daemon, owner.flatten()) {
            (Some(daemon), _) if workload.reference.kind == "DaemonSet" => {
                index = Some(self.daemons.len());
                let target = Target::new(&workload.reference, workload.place.as_ref());
                self.daemons.push(FoundDaemon { daemon, target, admitted: None, static_pods: Vec::new() });
            }
            (Some(pod), _) if is_standalone_pod => self.add_static_pod(pod),
            (Some(pod), Some(owner)) if is_current(&pod, &self.daemons[owner].daemon) => {
                self.daemons[owner].admitted.get_or_insert(pod);
            }
            _ => {}
        }
        if !workload.is_pod() {
            self.owners.insert(key(&workload.reference.kind, workload.name()), index);
        }
    }

    /// The kubelet names a static pod `NAME-NODE`. The copies that have the same flags are audited as one daemon.
    fn add_static_pod(&mut self, daemon: Daemon) {
        let pod = &daemon.workload;
        let mut target = Target::new(&pod.reference, pod.place.as_ref());
        let static_pods = Vec::from_iter(pod.pod_spec.node_name.is_some().then(|| DaemonPod::new(pod)));
        let suffix = pod.pod_spec.node_name.as_ref().map(|node| format!("-{node}"));
        if let Some(stem) = suffix.and_then(|suffix| target.object.strip_suffix(&suffix)) {
            target.object = format!("{stem}-*");
            let mut variants = Vec::from_iter(&mut self.daemons);
            variants.retain(|it| it.target.object == target.object);
            let same = variants.iter().position(|it| shared_flags(&it.daemon).eq(shared_flags(&daemon)));
            if same.is_none() && variants.len() == MAX_VARIANTS {
                self.with_unread_variants.insert(target.object.clone());
            }
            if let Some(variant) = variants.get_mut(same.unwrap_or(MAX_VARIANTS - 1)) {
                return variant.static_pods.extend(static_pods);
            }
        }
        // A pod that has a node has been through admission.
        let admitted = (!static_pods.is_empty()).then(|| daemon.clone());
        self.daemons.push(FoundDaemon { daemon, target, admitted, static_pods });
    }
}

/// Whether `object` is the DaemonSet that `[NAMESPACE/]NAME` names.
fn is_daemon_set(object: &ObjectRef, name: &str) -> bool {
    let (namespace, name) = name.split_once('/').unwrap_or(("", name));
    object.kind == "DaemonSet" && object.name() == name && is_same_namespace(object.namespace(), namespace)
}

/// A static pod's arguments, without those that give its own node's name or address.
fn shared_flags(daemon: &Daemon) -> impl Iterator<Item = &String> {
    let own = [&daemon.workload.pod_spec.node_name, &daemon.workload.status.host_ip].map(Option::as_deref);
    daemon.arguments.iter().filter(move |word| !own.contains(&word.rsplit('=').next()))
}

fn template_generation(daemon_set: &Daemon) -> Option<&String> {
    daemon_set.workload.metadata.annotations.as_ref()?.get(TEMPLATE_GENERATION)
}

/// Whether `pod` was made from the DaemonSet's present template. An older pod says nothing about the next one.
fn is_current(pod: &Daemon, daemon_set: &Daemon) -> bool {
    let generations = pod.workload.pod_labels.get(POD_GENERATION).zip(template_generation(daemon_set));
    pod.program == daemon_set.program && generations.is_none_or(|(pod, template)| pod == template)
}

/// A current pod of the DaemonSet. If none can be fetched, the findings that depend on one say so.
fn fetch_current_pod(api: &Api, daemon_set: &Daemon) -> Option<Daemon> {
    let owner = &daemon_set.workload;
    [template_generation(daemon_set), None].into_iter().find_map(|generation| {
        let query = Pod.within(owner.namespace()).labelled(&owner.match_labels);
        let pod = api.first(&query.labelled(generation.map(|it| (POD_GENERATION, it)))).ok()??;
        Daemon::recognise(&pod).filter(|it| pod.is_owned_by(&owner.reference) && is_current(it, daemon_set))
    })
}
