//! The endpoints that the proxies find failing. `/state` has no authentication and only counts them, so their names are
//! fetched through `pods/exec`.

use std::collections::BTreeMap;

use routing::{EjectedFor, Suspect, Suspects};
use terminal::{Page, Style, counted, short_list};

use crate::input::{DaemonPod, NodeDaemon};

/// The most pods of one DaemonSet that are asked. When a node dies, all the others tell the same story.
const MAX_ASKED: usize = 20;
const MAX_SHOWN: usize = 5;

/// The suspects of some of the daemon's pods, by node. A pod that does not answer is left out.
pub fn fetch(api: &model::Api, daemon: &NodeDaemon) -> BTreeMap<String, Vec<Suspect>> {
    let Some(config) = daemon.resolved.config() else { return BTreeMap::new() };
    let address = config.local_metrics_address().to_string();
    let has_some = |pod: &&DaemonPod| pod.state.as_ref().is_ok_and(|state| state.suspect_endpoints > 0);
    let pods = Vec::from_iter(daemon.pods.iter().flatten().flatten().filter(has_some).take(MAX_ASKED));
    let answers = model::parallel(&pods, |pod| {
        let command = [model::BINARY, "on-node", "suspects", &address];
        let execution = api.exec(&pod.reference, &daemon.container.name, &command).ok()?;
        Some((pod.node.clone(), serde_json::from_slice::<Suspects>(&execution.output).ok()?.if_current()?))
    });
    answers.into_iter().flatten().collect()
}

/// Writes nothing unless some node has suspects. Each of `nodes` has at least one, and their names if it was asked.
pub fn write(nodes: &[(&str, Option<&[Suspect]>)], page: &mut Page) {
    let mut by_endpoint = BTreeMap::<_, Vec<_>>::new();
    for (node, suspects) in nodes {
        for it in suspects.unwrap_or_default() {
            by_endpoint.entry((&it.service, it.endpoint, it.fault, it.ejected_for)).or_default().push(node);
        }
    }
    for ((service, endpoint, fault, ejected_for), nodes) in by_endpoint.iter().take(MAX_SHOWN) {
        let ejection = if *ejected_for == EjectedFor::Nobody {
            String::new()
        } else {
            format!(", where it is {ejected_for}")
        };
        let text = format_args!(
            "Service {service}: endpoint {endpoint} {fault}. Seen on {}{ejection}.",
            short_list(nodes)
        );
        page.styled(2, Style::Warning, text);
    }
    if let hidden @ 1.. = by_endpoint.len().saturating_sub(MAX_SHOWN) {
        page.styled(2, Style::Faint, format_args!("And {hidden} more; -o json shows each endpoint."));
    }
    let unasked =
        Vec::from_iter(nodes.iter().filter(|(_, suspects)| suspects.is_none()).map(|(node, _)| node));
    if !unasked.is_empty() {
        let (count, names) = (counted(unasked.len(), "node"), short_list(unasked));
        let command = "kubectl get events -A --field-selector reason=EndpointSuspect";
        page.styled(
            2,
            Style::Warning,
            format_args!("Endpoints fail on {count} ({names}). `{command}` names them."),
        );
    }
}

#[cfg(test)]
mod tests {
    use routing::Fault;

    use super::*;

    #[test]
    fn nodes_that_agree_share_a_line_and_those_that_were_not_asked_are_counted() {
        let suspects = [Suspect {
            service: "shop/cart".to_owned(),
            endpoint: ([198, 18, 0, 1], 80).into(),
            fault: Fault::Refuses,
            failed_connections: 1,
            ejected_for: EjectedFor::Nobody,
        }];
        let nodes = [("a", Some(&suspects[..])), ("b", Some(&suspects[..])), ("c", None)];
        let text = Vec::from_iter(
            Page::of(|page| write(&nodes, page)).to_plain().split_whitespace().map(str::to_owned),
        )
        .join(" ");
        assert!(
            text.contains("shop/cart: endpoint 198.18.0.1:80 refuses connections. Seen on a and b."),
            "{text}"
        );
        assert!(text.contains("fail on 1 node (c)"), "{text}");
    }
}
