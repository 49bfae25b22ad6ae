//! What the router has to say of the Services, and where a node's proxy is known to differ from it.

use std::collections::HashMap;

use ops::terminal::short_list;
use proxy_config::Mode;
use routing::Notice;

use crate::Report;
use crate::nodes::Node;
use crate::report::Problem;
use crate::report::Severity::{Note, Warning};
use crate::routes::Routes;
use crate::subject::{self, Subject};

pub fn of_routing(subject: &Subject, node: &Node<'_>, routes: &Routes, report: &mut Report) {
    let is_kube_proxy = node.proxy.is_kube_proxy();
    for (service, notice) in &routes.notices {
        let (id, difference) = match notice {
            Notice::Taken(..) => ("address-conflict", Some("kube-proxy may choose either Service")),
            Notice::CapturesApiServer(_) | Notice::NotAllApiServers(_) => {
                ("address-refused", Some("kube-proxy does take the address"))
            }
            Notice::ExternalIpsDisabled => ("external-ips-disabled", None),
            _ => ("over-limit", Some("kube-proxy has no such limit")),
        };
        let aside = difference
            .filter(|_| is_kube_proxy)
            .map(|it| format!(" That is nodegate's way; {it}."))
            .unwrap_or_default();
        report.add(Problem::new(
            id,
            Warning,
            format!("Service {service}"),
            format!("{service}: {notice}.{aside}"),
        ));
    }
    for (name, port) in &node.proxy.api_servers.names {
        let may_be_there =
            |it: &subject::Service| it.has_port((*port).into()) && it.chosen_addresses().next().is_some();
        let assumption =
            format!("{name}:{port}, where the proxy reaches its API servers, is none of these addresses.");
        if subject.asked().iter().any(may_be_there) && !report.assumed.contains(&assumption) {
            report.assumed.push(assumption);
        }
    }
    let differs = |message: String| {
        Problem::new("kube-proxy-differs", Note, node.proxy.object.as_deref().unwrap_or_default(), message)
    };
    if is_kube_proxy && node.proxy.config.mode() == Mode::Ipvs {
        report.add(differs(
            "kube-proxy runs in ipvs mode, which the paths above only approximate: its scheduler chooses the \
             endpoint, and it may reject what is shown as dropped or untouched."
                .into(),
        ));
    }
    for service in subject.asked().iter().filter(|_| is_kube_proxy) {
        let mut readiness = HashMap::new();
        let endpoints = service.slices().iter().flat_map(|slice| &slice.object.endpoints);
        let copies =
            endpoints.filter_map(|it| Some((subject::address(it)?, it.conditions.ready != Some(false))));
        let torn: Vec<_> =
            copies.filter(|(ip, is_ready)| readiness.entry(*ip).or_insert(*is_ready) != is_ready).collect();
        if !torn.is_empty() {
            report.add(differs(format!(
                "{} lists {} both as ready and as not. It is shown as ready, but kube-proxy may go by either copy.",
                service.name,
                short_list(torn.iter().map(|(ip, _)| ip))
            )));
        }
    }
}
