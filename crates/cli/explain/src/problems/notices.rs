//! The router's notices about the Services, and where kube-proxy is known to differ from the router.

use std::collections::HashMap;

use proxy_config::Mode;
use routing::{Notice, Scheduler, ServiceName};
use service_model::{Service, Slice};
use terminal::short_list;

use crate::nodes::Node;
use crate::report::Severity::{Note, Warning};
use crate::report::{Problem, Report};
use crate::routes::Routes;
use crate::scope::Scope;

pub fn check_routes(scope: &Scope, node: &Node, routes: &Routes, report: &mut Report) {
    for (service, notice) in &routes.notices {
        report.add(of_notice(service, notice, node));
    }
    for url in node.proxy.api_servers.iter().filter(|url| url.address().is_none()) {
        let may_conflict =
            |it: &Service| it.has_port(url.port().into()) && it.external_addresses().next().is_some();
        let server = url.authority();
        let assumption =
            format!("{server}, where the proxy reaches its API servers, is none of these addresses.");
        if scope.asked().iter().any(may_conflict) && !report.assumed.contains(&assumption) {
            report.assumed.push(assumption);
        }
    }
}

pub fn of_notice(service: &ServiceName, notice: &Notice, node: &Node) -> Problem {
    let (id, in_kube_proxy) = match notice {
        Notice::Taken(..) => ("address-conflict", Some("may choose either Service")),
        Notice::CapturesApiServer(_) | Notice::NotAllApiServers(_) => {
            ("address-refused", Some("does take the address"))
        }
        Notice::ExternalIpsDisabled => ("external-ips-disabled", None),
        Notice::UnknownScheduler(_) => ("invalid-scheduler", Some("ignores the annotation")),
        _ => ("over-limit", Some("has no such limit")),
    };
    let mut message = format!("{service}: {notice}.");
    let difference = in_kube_proxy.filter(|_| node.proxy.is_kube_proxy());
    message.extend(difference.map(|it| format!(" That is what nodegate does; kube-proxy {it}.")));
    Problem::new(id, Warning, format!("Service {service}"), message)
}

/// A Service without a ClusterIP has no routes, so the router says nothing about it.
pub fn check_unapplied(service: &Service, report: &mut Report) {
    let scheduler = service.object.metadata.annotations.get(Scheduler::ANNOTATION);
    if let Some(name) = scheduler.filter(|name| Scheduler::named(name).is_none()) {
        let message = format!("{}: {}.", service.name, Notice::UnknownScheduler(format!("{name:.40}")));
        report.add(Problem::of(service, "invalid-scheduler", Warning, message));
    }
}

pub fn check_kube_proxy(scope: &Scope, node: &Node, report: &mut Report) {
    let mut note =
        |message: &str| report.add(Problem::new("kube-proxy-differs", Note, node.proxy.title(), message));
    if node.proxy.config.mode() == Mode::Ipvs {
        note(
            "kube-proxy runs in ipvs mode, which the paths above only approximate: its scheduler chooses the \
             endpoint, and it may reject what is shown as dropped or untouched.",
        );
    }
    for service in scope.asked() {
        if service.object.metadata.annotations.contains_key(Scheduler::ANNOTATION) {
            note(&format!(
                "kube-proxy ignores the annotation {} of {}.",
                Scheduler::ANNOTATION,
                service.name
            ));
        }
        let mut first_seen = HashMap::new();
        let listings = service
            .endpoints()
            .filter_map(|it| Some((Slice::address(it)?, it.conditions.ready != Some(false))));
        let conflicting =
            listings.filter(|(ip, is_ready)| first_seen.entry(*ip).or_insert(*is_ready) != is_ready);
        let (name, addresses) = (&service.name, short_list(conflicting.map(|(ip, _)| ip)));
        if !addresses.is_empty() {
            note(&format!(
                "{name} lists {addresses} both as ready and as not. It is shown as ready, but kube-proxy may go by \
                 either copy."
            ));
        }
    }
}
