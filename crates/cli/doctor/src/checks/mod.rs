//! One module for each kind of fault.

mod boot;
mod config;
mod control_plane;
mod coverage;
mod excess;
mod health;
mod identity;
mod kubeadm;
pub mod machine;
mod node_name;
mod restricting;
mod restrictions;
mod rights;
mod rivals;
mod roles;
mod servers;

use crate::report::{Id, Label};
use crate::{Report, Scene, workloads};
use control_plane::ControlPlane;

/// The checks that a daemon which cannot be seen escapes.
const OF_DAEMONS: [Id; 13] = [
    Id::BorrowedIdentity,
    Id::MissingPermission,
    Id::ExcessPrivilege,
    Id::SingleApiServer,
    Id::BootstrapLoop,
    Id::UncoveredNode,
    Id::RivalProxy,
    Id::ConfigProblem,
    Id::NodeRoleAsDefault,
    Id::LooseRoleRestriction,
    Id::RoleNotAllowed,
    Id::OpenAtBoot,
    Id::StaleNode,
];
const OF_WORKLOADS: [Id; 4] =
    [Id::BorrowedIdentity, Id::NodeRoleAsDefault, Id::HostNetworkRole, Id::MisplacedRole];

pub fn run(scene: &Scene<'_>, report: &mut Report) {
    for (kind, error) in &scene.inventory.unlisted {
        let label = Label::new(&format!("{kind}s"), "", "");
        report.skip(&OF_WORKLOADS, &label, error);
        if ["DaemonSet", "Pod"].contains(kind) {
            report.skip(&OF_DAEMONS, &label, error);
        }
    }
    if scene.inventory.api.is_none() && scene.subjects.is_empty() {
        report.skip(&OF_DAEMONS, &Label::new("DaemonSets", "", ""), "the files hold no node daemon");
    }
    let (workloads, control_plane) = (workloads::all(scene.inventory), ControlPlane::of(scene.inventory));
    let mut rival_sightings = Vec::new();
    for subject in &scene.subjects {
        let is_borrowed = identity::check(scene, subject, &workloads, &control_plane, report);
        rights::check(scene, subject, is_borrowed, report);
        excess::check(scene, subject, is_borrowed, report);
        servers::check(scene, subject, &control_plane, report);
        config::check(scene, subject, report);
        roles::check_default(scene, subject, &workloads, report);
        restrictions::check(scene, subject, &workloads, report);
        let pods = health::list(scene, subject);
        boot::check(scene, subject, pods.as_deref(), report);
        rival_sightings.push(health::check(scene, subject, pods, report));
    }
    config::check_loose_files(scene, report);
    coverage::check(scene, report);
    rivals::check(scene, &rival_sightings, report);
    kubeadm::check(scene, report);
    roles::check_annotations(scene, &workloads, report);
}
