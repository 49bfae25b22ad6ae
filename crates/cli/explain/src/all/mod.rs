//! `explain --all`: the problems of every Service. Each kind of object is listed once, and the router runs once for each
//! proxy, so the work grows with the cluster and not with Services times nodes.

mod overview;
mod routes;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use model::{Query, Source};
use service_model::{Service, read_services, read_slices};

use crate::kernel::{self, Exec};
use crate::pod_index::PodIndex;
use crate::pods::{self, ListPods, SelectedPods};
use crate::question::Target;
use crate::report::Report;
use crate::scope::{self, Scope};
use crate::{derive, nodes, problems, proxies, running, suspects};
pub use overview::Overview;

/// Which Services to check.
#[derive(Clone, Debug, Default)]
pub struct OverviewQuestion {
    /// Only those of this namespace.
    pub namespace: Option<String>,
    /// Whether every node is asked for failing endpoints, and not just a few.
    pub asks_all_nodes: bool,
}

/// Checks every Service, and changes nothing. With `exec`, it also asks some nodes which endpoints fail.
pub fn explain_all(
    source: &Source,
    question: &OverviewQuestion,
    exec: Option<&Exec<'_>>,
) -> Result<Overview> {
    let namespace = question.namespace.as_deref().unwrap_or_default();
    let mut cluster = Report::default();
    let (services, mut reports) = check_objects(source, namespace, &mut cluster)?;
    if !namespace.is_empty() {
        cluster.assumed.push(format!("No Service outside {namespace} has the same external addresses."));
    }
    let proxies = Vec::from_iter(proxies::read(source, &mut cluster).into_iter().map(Arc::new));
    let mut nodes = nodes::read(source, &proxies, None, &services, &mut cluster)?;
    if source.api().is_some() {
        running::follow_pods(source, &proxies, None, &mut nodes, &mut cluster);
    }
    routes::check(&services, &scope::api_server_slices(source, &mut cluster), &nodes, &mut reports);
    if let Some(exec) = exec {
        let asked =
            kernel::choose_nodes(&[nodes.iter().collect()], question.asks_all_nodes, &mut Report::default());
        if let unasked @ 1.. = nodes
            .iter()
            .filter(|it| it.is_known && it.proxy.is_nodegate())
            .count()
            .saturating_sub(asked.len())
        {
            cluster
                .not_checked
                .push(format!("Whether endpoints fail on {unasked} further nodes: pass --all-nodes"));
        }
        let sightings = suspects::fetch_all(source, exec, &asked, &nodes, &mut cluster);
        services
            .iter()
            .zip(&mut reports)
            .for_each(|(service, report)| suspects::check(service, &sightings, report));
    } else if source.api().is_some() {
        cluster.not_checked.push("Whether endpoints fail their clients: --skip-kernel was given".to_owned());
    }
    Ok(Overview::new(cluster, services.iter().map(|it| it.name.to_string()).zip(reports)))
}

/// The Services with their slices, and a report for each of what is wrong with it or its pods.
fn check_objects(
    source: &Source,
    namespace: &str,
    cluster: &mut Report,
) -> Result<(Vec<Service>, Vec<Report>)> {
    let services = read_services(source, &Query::within(namespace), |_| true)?;
    let place = if namespace.is_empty() { String::new() } else { format!(" in the namespace {namespace}") };
    ensure!(!services.is_empty(), "there is no Service{place}; check the cluster, the files and -n");
    let mut slices = HashMap::<_, Vec<_>>::new();
    for slice in read_slices(source, &Query::within(namespace))? {
        slices.entry(slice.service()).or_default().push(slice);
    }
    // A selector may have been meant for pods in another namespace, which only files show at no cost.
    let within = if source.files().is_some() { "" } else { namespace };
    let all_pods = cluster.check("The pods", pods::list(source, within, &Default::default()));
    let index = PodIndex::new(all_pods.as_deref().unwrap_or_default());
    let list_pods: &ListPods<'_> = &|namespace, labels| Ok(index.list(namespace, labels));
    let (mut checked, mut reports, mut facts) = (Vec::new(), Vec::new(), derive::Facts::default());
    for mut service in services {
        service.slices = slices.remove(&Some(service.name.clone())).unwrap_or_default();
        let (namespace, name) = service.name.parts();
        let target =
            Target::Service { namespace: Some(namespace.to_owned()), name: name.to_owned(), port: None };
        let (mut scope, mut report) = (Scope::new(target, vec![service]), Report::default());
        let pods = if all_pods.is_some() {
            pods::selected(source, list_pods, &scope, &mut report)
        } else {
            SelectedPods::new()
        };
        if scope.services[0].slices.is_empty() {
            derive::missing_slices(source, &mut scope, &pods, &mut facts, &mut report)?;
        }
        problems::check(source, list_pods, &scope, &pods, &mut report);
        report.is_incomplete = !scope.has_all_endpoints;
        checked.extend(scope.services);
        reports.push(report);
    }
    Ok((checked, reports))
}
