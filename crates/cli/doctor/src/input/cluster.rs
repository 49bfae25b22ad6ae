//! Everything that the checks know of a cluster.

use k8s_openapi::api::core::v1::{self as core, ConfigMap, Namespace, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use model::placement::Node;
use model::{Error, Query, Source};

use super::control_plane::ControlPlane;
use super::daemon::NodeDaemon;
use super::reader::{Input, Reader, Unread};
use super::summary::WorkloadSummary;
use super::workloads::WorkloadScan;
use crate::commands::Commands;
use crate::finding::Target;
use crate::options::Options;

/// A live cluster, or the part of one that some files hold. An `Err` says why something cannot be seen.
pub struct Cluster {
    /// For objects that only one check needs.
    pub source: Source,
    pub options: Options,
    pub commands: Commands,
    /// Every proxy and IAM agent, and then the DaemonSets that `--daemonset` names.
    pub daemons: Vec<NodeDaemon>,
    pub workloads: Vec<WorkloadSummary>,
    pub nodes: Result<Vec<Node>, Error>,
    /// They are only read if there is an IAM agent.
    pub namespaces: Result<Vec<Namespace>, Error>,
    pub control_plane: ControlPlane,
    pub unread: Vec<Unread>,
}

impl Cluster {
    pub fn read(source: Source, options: &Options, commands: Commands) -> anyhow::Result<Self> {
        let (mut reader, mut node_reader) = (Reader::new(&source), Reader::new(&source));
        // In a large cluster, each of these takes seconds.
        let (nodes, workloads) = std::thread::scope(|scope| {
            let nodes = scope.spawn(|| node_reader.list::<core::Node, Node>(&[Input::Nodes]));
            let workloads = WorkloadScan::read(&mut reader, options);
            (nodes.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), workloads)
        });
        let WorkloadScan { daemons: found, summaries: workloads, .. } = workloads?;
        let resolve = |found| NodeDaemon::new(found, &source, options, commands.clone());
        let mut daemons = Vec::from_iter(found.into_iter().map(resolve));
        set_nodegate_images(&mut daemons);
        let namespaces =
            match !options.reads_only_daemons && daemons.iter().any(|it| it.program.is_iam_agent()) {
                true => reader.list::<Namespace, _>(&[Input::Namespaces]),
                false => Ok(Vec::new()),
            };
        record_unusable_files(&mut reader);
        if source.files().is_some() && daemons.is_empty() {
            reader.skip(&[Input::Daemons], Target::new("DaemonSets", None), "the files hold no node daemon");
        }
        let unread = reader.unread.into_iter().chain(node_reader.unread).collect();
        let (control_plane, options) = (ControlPlane::read(&source), options.clone());
        Ok(Self { source, options, commands, daemons, workloads, nodes, namespaces, control_plane, unread })
    }

    pub fn is_live(&self) -> bool {
        self.source.api().is_some()
    }
}

fn set_nodegate_images(daemons: &mut [NodeDaemon]) {
    for component in model::Component::ALL.map(Some) {
        let mut peers = Vec::from_iter(daemons.iter_mut().filter(|it| it.program.component() == component));
        let image = peers.iter().find(|it| it.program.is_nodegate()).map(|it| it.image().to_owned());
        peers.iter_mut().for_each(|daemon| daemon.nodegate_image.clone_from(&image));
    }
}

/// Records kustomize patches, and the invalid objects of the kinds that checks look up by name.
fn record_unusable_files(reader: &mut Reader<'_>) {
    reader.validate(&Query::<ConfigMap>::all(), &[Input::Configs]);
    reader.validate(&Query::<Secret>::all(), &[Input::Configs]);
    reader.validate(&Query::<ClusterRole>::all(), &[Input::Rbac]);
    reader.validate(&Query::<ClusterRoleBinding>::all(), &[Input::Rbac]);
    reader.validate(&Query::<Service>::named("default", "kubernetes"), &[Input::Servers]);
    reader.validate(&Query::<EndpointSlice>::named("default", "kubernetes"), &[Input::Servers]);
    for patch in reader.source.files().into_iter().flat_map(|files| &files.skipped_patches) {
        let reason = "kustomize patches were not applied; audit the output of `kubectl kustomize`";
        reader.skip(&[Input::Daemons, Input::Workloads], Target::new(patch, Some(patch)), reason);
    }
}
