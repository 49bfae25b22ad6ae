//! The usual mistakes in a Service and its pods.

mod notices;
mod pods;
mod ports;
mod selector;

use ops::json::text;
use routing::Exemption;
use serde_json::Value;

pub use notices::of_routing;

use crate::Report;
use crate::cluster::{Cluster, Kind};
use crate::report::Problem;
use crate::report::Severity::{Critical, Note, Warning};
use crate::subject::{Service, Subject};

pub fn find(cluster: &dyn Cluster, subject: &Subject, report: &mut Report) {
    for service in subject.asked() {
        let exemption = Exemption::of(&service.object);
        match exemption {
            Some(exemption) => report.add(not_proxied(service, exemption)),
            None => check_addresses(cluster, service, report),
        }
        if exemption != Some(Exemption::ExternalName) {
            check_backends(cluster, service, report);
        }
    }
}

fn about(service: &Service) -> String {
    format!("Service {}", service.name)
}

fn not_proxied(service: &Service, exemption: Exemption) -> Problem {
    let name = &service.name;
    let problem = |severity, message| Problem::new("not-proxied", severity, about(service), message);
    match exemption {
        Exemption::ExternalName => {
            let alias = text(&service.written["spec"]["externalName"]);
            problem(
                Note,
                format!("{name} is an ExternalName: DNS answers with {alias}, and no proxy is involved."),
            )
        }
        Exemption::Headless => problem(
            Note,
            format!(
                "{name} is headless: DNS answers with its pods' addresses, and clients connect to those on the \
                 pods' own ports. No proxy is involved."
            ),
        ),
        Exemption::Labelled(label) => {
            let value = &service.object.metadata.labels[label];
            problem(
                Warning,
                format!("{name} has the label {label}={value}, so nodegate and kube-proxy leave it alone."),
            )
            .fix("Unless another proxy runs that serves it, remove the label.")
        }
    }
}

fn check_addresses(cluster: &dyn Cluster, service: &Service, report: &mut Report) {
    let (name, api::Service { spec, status, .. }) = (&service.name, &service.object);
    if routing::Service::new(&service.object).is_none() {
        report.not_checked.push(format!(
            "Where connections go: {name} has no ClusterIP until it is applied. `nodegate demo FILE` tries it out"
        ));
        return;
    }
    if !cluster.is_live() && service.slices().is_empty() {
        report.assumed.push(format!("{name} has no EndpointSlices, since the files hold none."));
    }
    let ingress = &status.load_balancer.ingress;
    if spec.r#type == "LoadBalancer" && ingress.is_empty() {
        let message = format!("{name} has no load balancer's address yet.");
        let problem = Problem::new("load-balancer-pending", Warning, about(service), message);
        let problem = problem.fix("Check that a load balancer controller runs, and what it reports:");
        report.add(problem.command(pods::describe("service", name.parts().0, name.parts().1)));
    }
    if ingress.iter().any(|it| it.ip_mode == "Proxy" || it.ip.is_empty()) {
        let message = format!(
            "The load balancer of {name} has a host name or ipMode: Proxy, so nodes do not intercept its address. \
             Its traffic arrives at a NodePort or directly at the pods."
        );
        report.add(Problem::new("load-balancer-not-intercepted", Note, about(service), message));
    }
}

fn check_backends(cluster: &dyn Cluster, service: &Service, report: &mut Report) {
    let (name, selector) = (&service.name, service.selector());
    let namespace = name.parts().0;
    if selector.is_empty() {
        if service.has_known_slices() && service.slices().is_empty() && cluster.is_live() {
            let message =
                format!("{name} has no selector and no EndpointSlice, so nothing gives it endpoints.");
            let fix = format!(
                "Add spec.selector, or an EndpointSlice labelled kubernetes.io/service-name={}.",
                name.parts().1
            );
            report.add(Problem::new("no-endpoints", Critical, about(service), message).fix(fix));
        }
        return;
    }
    let subject = format!("The pods of {name}");
    let selected = Kind::Pod.within(namespace).labelled(selector).list(cluster);
    let Some(selected): Option<Vec<Value>> = report.checking(&subject, selected) else { return };
    if selected.is_empty() && !cluster.is_live() && lack_the_pods(cluster, service) {
        return report
            .not_checked
            .push(format!("{subject}: the files do not hold the pods of its namespace"));
    }
    if selected.is_empty() {
        return report.add(selector::matches_nothing(cluster, service));
    }
    let found = ports::check(service, &selected).into_iter().chain(pods::readiness(service, &selected));
    found
        .chain(pods::unlisted(service, &selected).filter(|_| cluster.is_live()))
        .for_each(|it| report.add(it));
}

/// Whether files simply leave a Service's pods out, so that its selector is not to blame.
fn lack_the_pods(files: &dyn Cluster, service: &Service) -> bool {
    let namespace = Kind::Pod.within(service.name.parts().0);
    let are_pods = namespace.filter(files, |it| Some(it["kind"] == "Pod")).unwrap_or_default();
    let has_endpoints = service.slices().iter().any(|slice| !slice.object.endpoints.is_empty());
    (are_pods.is_empty() || has_endpoints && !are_pods.contains(&true))
        && matches!(Kind::Pod.all().labelled(service.selector()).first(files), Ok(None))
}
