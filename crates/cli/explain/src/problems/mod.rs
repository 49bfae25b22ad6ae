//! Finds the common mistakes in a Service and its pods. A new check goes in [`check`].

mod notices;
mod ports;
mod readiness;
mod selector;

use model::{Source, StringMap};
use routing::Exemption;
use service_model::Service;
use terminal::Command;

pub use notices::{check_kube_proxy, check_routes, of_notice};

use crate::pods::{ListPods, SelectedPods};
use crate::report::Severity::{Critical, Note, Warning};
use crate::report::{Problem, Report};
use crate::scope::Scope;

pub fn check(
    source: &Source,
    list_pods: &ListPods<'_>,
    scope: &Scope,
    pods: &SelectedPods,
    report: &mut Report,
) {
    // Only a live cluster shows that a slice or an endpoint is really absent.
    let has_all_slices = source.api().is_some() && scope.has_all_endpoints;
    for service in scope.asked() {
        let exemption = Exemption::of(&service.object);
        match exemption {
            Some(exemption) => report.add(not_proxied(service, exemption)),
            None => check_addresses(service, report),
        }
        let has_no_source = service.selector.is_empty() && service.slices.is_empty();
        if has_all_slices && has_no_source && exemption != Some(Exemption::ExternalName) {
            report.add(no_endpoints(service));
        }
        match pods.get(&service.name).map(Vec::as_slice) {
            None => {}
            Some([]) => check_empty_selection(source, list_pods, service, report),
            Some(pods) => {
                let unlisted = readiness::unlisted(service, pods).filter(|_| has_all_slices);
                let found = ports::check(service, pods).chain(readiness::unready(service, pods));
                found.chain(unlisted).for_each(|problem| report.add(problem));
            }
        }
    }
}

fn not_proxied(service: &Service, exemption: Exemption) -> Problem {
    let problem = |severity, text: &str| {
        Problem::of(service, "not-proxied", severity, format!("{} {text}", service.name))
    };
    match exemption {
        Exemption::ExternalName => {
            let alias = service.spec.external_name.as_deref().unwrap_or_default();
            problem(Note, &format!("is an ExternalName: DNS answers with {alias}, and no proxy is involved."))
        }
        Exemption::Headless => problem(
            Note,
            "is headless: DNS answers with its pods' addresses, and clients connect to those on the pods' own \
             ports. No proxy is involved.",
        ),
        Exemption::Labelled(label) => {
            let value = &service.object.metadata.labels[label];
            problem(
                Warning,
                &format!("has the label {label}={value}, so nodegate and kube-proxy leave it alone."),
            )
            .fix("Unless another proxy runs that serves it, remove the label.")
        }
    }
}

fn check_addresses(service: &Service, report: &mut Report) {
    let (name, api::Service { metadata, spec, status }) = (&service.name, &service.object);
    if !service.is_proxied() {
        notices::check_unapplied(service, report);
        return report.not_checked.push(format!(
            "Where connections go: {name} has no ClusterIP until it is applied. `nodegate demo FILE` tries it out"
        ));
    }
    let ingress = &status.load_balancer.ingress;
    if spec.r#type == "LoadBalancer" && ingress.is_empty() {
        let message = format!("{name} has no load balancer's address yet.");
        let describe = Command::new("kubectl -n").arg(&metadata.namespace).arg("describe");
        let problem = Problem::of(service, "load-balancer-pending", Warning, message)
            .fix("Check that a load balancer controller runs, and what it reports:");
        report.add(problem.command(describe.arg(format_args!("service/{}", metadata.name))));
    }
    if ingress.iter().any(|it| it.ip_mode == "Proxy" || it.ip.is_empty()) {
        let message = format!(
            "The load balancer of {name} has a host name or ipMode: Proxy, so nodes do not intercept its address. \
             Its traffic arrives at a NodePort or directly at the pods."
        );
        report.add(Problem::of(service, "load-balancer-not-intercepted", Note, message));
    }
}

fn no_endpoints(service: &Service) -> Problem {
    let message =
        format!("{} has no selector and no EndpointSlice, so nothing gives it endpoints.", service.name);
    let label = format!("{}={}", api::SERVICE_LABEL, service.object.metadata.name);
    let fix = format!("Add spec.selector, or an EndpointSlice labelled {label}.");
    Problem::of(service, "no-endpoints", Critical, message).fix(fix)
}

/// A selector that matches nothing is a mistake, unless the files simply leave the Service's pods out.
fn check_empty_selection(source: &Source, list_pods: &ListPods<'_>, service: &Service, report: &mut Report) {
    // These look-ups only add hints to the message, so it does not matter if they are denied.
    let nearby = list_pods(service.namespace(), &StringMap::new()).unwrap_or_default();
    let elsewhere = list_pods("", &service.selector).unwrap_or_default();
    let has_endpoints = service.endpoints().next().is_some();
    let lacks_pods = nearby.iter().all(|pod| has_endpoints && pod.is_template);
    if source.files().is_some() && lacks_pods && elsewhere.is_empty() {
        let name = &service.name;
        report
            .not_checked
            .push(format!("The pods of {name}: the files do not hold the pods of its namespace"));
    } else {
        report.add(selector::matches_nothing(service, &nearby, elsewhere.first()));
    }
}
