//! The demo's four steps: the spread of connections, the removal of an endpoint, the counts, and the rules.

use std::cmp::Reverse;
use std::net::SocketAddr;

use anyhow::Result;
use routing::{Action, Frontend, Schedule};
use service_model::Slice;
use terminal::counted;

use crate::network::Network;
use crate::node::Node;
use crate::output::print;
use crate::plan::Plan;
use crate::rules;
use crate::traffic::{CONNECTIONS, Demo, Spread};

pub fn run(plan: Plan, is_users_file: bool, shows_all_rules: bool) -> Result<()> {
    let network = Network::build(&plan)?;
    let (mut node, fixed_rules) = Node::start(&plan, &network)?;
    let service_rules = node.sync(&plan)?;
    print(|page| {
        let (services, pods) = (counted(plan.services.len(), "Service"), counted(plan.pods.len(), "pod"));
        page.line(0, format_args!("Built a node with {services} and {pods}, in private network namespaces."));
        plan.notes.iter().filter(|_| is_users_file).for_each(|note| page.line(2, note));
        for (service, notices) in &node.notices {
            notices.iter().for_each(|notice| page.line(2, format_args!("{service}: {notice}.")));
        }
        page.heading(format_args!(
            "1. The spread: who answers {CONNECTIONS} real connections to each address"
        ));
    })?;
    let mut demo = Demo { plan, network, node };
    let mut spreads = Vec::new();
    for frontend in frontends_in_file_order(&demo) {
        spreads.push((frontend, demo.show_spread(frontend, None)?));
    }

    print(|page| page.heading("2. An endpoint leaves"))?;
    match endpoint_to_remove(&demo, &spreads) {
        Some((frontend, endpoint)) => show_removal(&mut demo, frontend, endpoint)?,
        None => print(|page| page.line(2, "No endpoint answered, so none can leave."))?,
    }

    let counts = demo.node.counts()?;
    print(|page| {
        page.heading("3. What the kernel has counted, as metrics and `nodegate top` show it");
        counts
            .iter()
            .for_each(|(service, counts)| page.line(2, format_args!("{service}: {}", counts.words())));
        if counts.is_empty() {
            page.line(
                2,
                if demo.node.features.can_count { "No connections." } else { "This kernel cannot count." },
            );
        }
    })?;

    print(|page| {
        page.heading("4. The nftables rules, as they were in step 1");
        if shows_all_rules {
            [fixed_rules, service_rules].iter().for_each(|it| rules::show_all(it, 0, page));
        } else {
            rules::summarise(&fixed_rules, &service_rules, page);
        }
        page.blank();
        page.line(0, "This machine's own network was not touched, and nothing is left behind.");
        if !is_users_file {
            page.line(0, "Try your own Services: nodegate demo FILE");
        }
    })
}

fn frontends_in_file_order(demo: &Demo) -> Vec<Frontend> {
    let mut routes = Vec::from_iter(&demo.node.routes);
    routes.sort_by_cached_key(|(frontend, route)| {
        (demo.plan.services.iter().position(|it| it.name == route.service), !demo.is_cluster_ip(**frontend))
    });
    routes.into_iter().map(|(frontend, _)| *frontend).collect()
}

/// An endpoint that got traffic. It prefers a frontend that has other endpoints, and no affinity or scheduler.
fn endpoint_to_remove(demo: &Demo, spreads: &[(Frontend, Spread)]) -> Option<(Frontend, SocketAddr)> {
    let candidates = spreads.iter().filter_map(|(frontend, spread)| {
        let Action::Forward(forward) = &demo.node.routes.get(frontend)?.action else { return None };
        let (endpoint, _) = spread.iter().rfind(|(_, count)| **count > 0)?;
        Some((
            Reverse((spread.len() > 1, forward.affinity.is_none(), forward.schedule == Schedule::Random)),
            (*frontend, *endpoint),
        ))
    });
    candidates.min_by_key(|(preference, _)| *preference).map(|(_, chosen)| chosen)
}

fn show_removal(demo: &mut Demo, frontend: Frontend, endpoint: SocketAddr) -> Result<()> {
    let name = demo.node.routes[&frontend].service.clone();
    for slice in demo.plan.services.iter_mut().filter(|it| it.name == name).flat_map(|it| &mut it.slices) {
        slice.object.endpoints.retain(|it| Slice::address(it) != Some(endpoint.ip()));
    }
    let transaction = demo.node.sync(&demo.plan)?;
    print(|page| {
        let pod = format!("{} {}", endpoint.ip(), demo.pod_name(endpoint));
        page.line(2, format_args!("Pod {} leaves {name}. All that the kernel is told:", pod.trim_end()));
        rules::show_all(&transaction, 4, page);
        page.blank();
    })?;
    demo.show_spread(frontend, Some(endpoint)).map(drop)
}
