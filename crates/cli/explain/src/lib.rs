//! Says where a connection to a Service goes, and why.
//!
//! [`explain`] works in these steps, each with a module of its own:
//!
//! 1. Read the Services that the [`Question`] is about (`scope`) and their pods (`pods`). If files have no
//!    EndpointSlices, work the endpoints out from other objects (`derive`).
//! 2. Look for common mistakes in those objects (`problems`).
//! 3. Read the proxies' settings (`proxies`) and the Nodes (`nodes`), find out what really runs there (`running`), and
//!    group the nodes that behave alike (`groups`).
//! 4. For one node of each group, run the proxy's own router (`routes`). Find the route that a connection meets
//!    (`frontends`), and follow it for each kind of client (`path`).
//! 5. Compare the routes with those that are installed on some nodes (`kernel`), and ask which endpoints fail there (`suspects`)
//!    and how many connections they have had (`counts`).
//!
//! [`explain_all`] looks for the same problems in every Service, and follows no paths. [`explain_role`] says which AWS
//! role a pod gets.

mod all;
mod assignment;
mod counts;
mod derive;
mod directory;
mod frontends;
mod groups;
mod kernel;
mod nodes;
pub mod on_node;
mod path;
mod pod_index;
mod pods;
mod problems;
mod proxies;
mod question;
mod report;
mod role;
mod routes;
mod running;
mod sample;
mod scope;
mod suspects;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use model::{FileSet, Query, Source};
use routing::{Frontend, Router, ServiceName};

pub use all::{Overview, OverviewQuestion, explain_all};
pub use kernel::Exec;
pub use question::{Origin, Question, Target};
pub use report::{Outcome, Report};
pub use role::{RoleReport, explain_role};

/// Prepares files for [`explain`]. An object without a namespace is put in `namespace`.
///
/// Fails if a field has the wrong type in an object of a kind that routes depend on.
pub fn source_from_files(files: files::Files, namespace: &str) -> Result<Source> {
    let source = Source::Files(FileSet::new(files, Some(namespace)).sorted_by_name());
    source.for_each(&Query::<Service>::all(), drop)?;
    source.for_each(&Query::<EndpointSlice>::all(), drop)?;
    source.for_each(&Query::<ServiceCIDR>::all(), drop)?;
    source.for_each(&Query::<Node>::all(), drop)?;
    Ok(source)
}

/// Answers `question`, and changes nothing. With `exec`, it also compares the routes with some nodes' kernels.
pub fn explain(source: &Source, question: &Question, exec: Option<&Exec<'_>>) -> Result<Report> {
    if let (Target::Address { ip, .. }, Some(Origin::Address(client))) = (&question.target, question.from)
        && ip.is_ipv6() != client.is_ipv6()
    {
        bail!("{client} cannot connect to {}; give --from an address of the same family", question.target);
    }
    let target = scope::resolve_namespace(source, &question.target, question.namespace.as_deref());
    let mut report = Report::new(&target);
    let mut scope = scope::Scope::read(source, target, &mut report)?;
    let list_pods = |namespace: &str, labels: &_| pods::list(source, namespace, labels);
    let pods = pods::selected(source, &list_pods, &scope, &mut report);
    derive::missing_slices(source, &mut scope, &pods, &mut derive::Facts::default(), &mut report)?;
    problems::check(source, &list_pods, &scope, &pods, &mut report);
    report.is_incomplete |= !scope.has_all_endpoints;
    if scope.has_paths() {
        let (proxies, only) = (
            Vec::from_iter(proxies::read(source, &mut report).into_iter().map(Arc::new)),
            question.node.as_deref(),
        );
        let mut nodes = nodes::read(source, &proxies, only, &scope.services, &mut report)?;
        if source.api().is_some() {
            running::follow_pods(source, &proxies, only, &mut nodes, &mut report);
        }
        let mut asked = Vec::new();
        if let Some(exec) = exec {
            // What the nodes answer may change their groups, so these first ones only serve to choose whom to ask.
            let groups = groups::explain(&scope, &nodes, question, &mut Report::default());
            asked = kernel::choose_nodes(&groups, question.asks_all_nodes, &mut report);
            running::follow_processes(source, exec, &asked, &mut nodes, &mut report);
        }
        groups::explain(&scope, &nodes, question, &mut report);
        if let Some(exec) = exec {
            kernel::compare(source, exec, &scope, &asked, &nodes, &mut report);
            let suspects = suspects::fetch_all(source, exec, &asked, &nodes, &mut report);
            scope.asked().iter().for_each(|service| suspects::check(service, &suspects, &mut report));
            counts::add(source, exec, &scope, &asked, &nodes, &mut report);
        }
    }
    Ok(report)
}

/// The Service that `target` names, and the addresses and ports that it claims. Fails if no proxy sees its connections.
pub fn frontends_of(
    source: &Source,
    target: &Target,
    namespace: Option<&str>,
) -> Result<(ServiceName, Vec<Frontend>)> {
    ensure!(
        matches!(target, Target::Service { .. }),
        "name a Service; `nodegate explain {target}` says which has that address"
    );
    let scope = scope::Scope::read(
        source,
        scope::resolve_namespace(source, target, namespace),
        &mut Report::default(),
    )?;
    let (service, mut router) = (&scope.asked()[0], Router::default());
    router.replace_services(routing::Service::new(&service.object).into_iter().collect());
    let claimed = router.updates().flat_map(|update| update.routes).map(|(frontend, _)| frontend);
    let frontends =
        Vec::from_iter(claimed.filter(|it| matches!(it, Frontend::Port(..)) && scope.includes(*it)));
    let name = &service.name;
    ensure!(
        !frontends.is_empty(),
        "no proxy handles the connections to {name}; `nodegate explain {name}` says why"
    );
    Ok((name.clone(), frontends))
}
