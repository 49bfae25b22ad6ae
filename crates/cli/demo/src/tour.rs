//! The demo's three steps: the spread, an endpoint leaving, and the rules.

use std::cmp::Reverse;
use std::net::SocketAddr;

use ops::terminal::{Page, counted};
use routing::{Action, Frontend, ServiceName};

use crate::manifest::owner;
use crate::network::Network;
use crate::node::Node;
use crate::plan::Plan;
use crate::spread::{CONNECTIONS, Spread, Stage};
use crate::{Error, rules};

pub fn give(
    plan: Plan,
    is_users_file: bool,
    shows_all_rules: bool,
    page: &mut Page<'_>,
) -> Result<(), Error> {
    let network = Network::build(&plan)?;
    let (mut node, fixed) = Node::start(&plan, &network)?;
    let loaded = node.sync(&plan)?;
    let (services, pods) = (counted(plan.services.len(), "Service"), counted(plan.pods.len(), "pod"));
    page.line(0, format_args!("Built a node with {services} and {pods}, in private network namespaces."));
    plan.notes.iter().filter(|_| is_users_file).for_each(|note| page.line(2, note));
    for (service, notices) in &node.notices {
        notices.iter().for_each(|notice| page.line(2, format_args!("{service}: {notice}.")));
    }
    let mut stage = Stage { plan, network, node };

    page.heading(format_args!("1. The spread: who answers {CONNECTIONS} real connections to each address"));
    let mut spreads = Vec::new();
    for frontend in frontends_in_file_order(&stage) {
        spreads.push((frontend, stage.show_spread(frontend, &[], page)?));
    }

    page.heading("2. An endpoint leaves");
    match choose_leaver(&stage, &spreads) {
        Some((frontend, service, endpoint)) => show_leaving(&mut stage, frontend, &service, endpoint, page)?,
        None => page.line(2, "No endpoint answered, so none can leave."),
    }

    page.heading("3. The nftables rules, as they were in step 1");
    if shows_all_rules {
        rules::show_all(&fixed, page);
        rules::show_all(&loaded, page);
    } else {
        rules::summarise(&fixed, &loaded, page);
    }

    page.blank();
    page.line(0, "This machine's own network was not touched, and nothing is left behind.");
    if !is_users_file {
        page.line(0, "Try your own Services: nodegate demo FILE");
    }
    Ok(())
}

fn frontends_in_file_order(stage: &Stage) -> Vec<Frontend> {
    let routes = &stage.node.routes;
    let mut frontends: Vec<_> =
        routes.keys().copied().filter(|it| matches!(it, Frontend::Port(..))).collect();
    frontends.sort_by_cached_key(|frontend| {
        let is_owner = |service: &api::Service| routes[frontend].service == (&service.metadata).into();
        (stage.plan.services.iter().position(is_owner), !stage.is_cluster_ip(*frontend))
    });
    frontends
}

/// An endpoint that got traffic: if possible one that leaves others behind, and has no affinity chain to rewrite.
fn choose_leaver(
    stage: &Stage,
    spreads: &[(Frontend, Spread)],
) -> Option<(Frontend, ServiceName, SocketAddr)> {
    let candidates = spreads.iter().filter_map(|(frontend, spread)| {
        let route = stage.node.routes.get(frontend)?;
        let Action::Forward(forward) = &route.action else { return None };
        let (endpoint, _) = spread.iter().rfind(|(_, count)| **count > 0)?;
        let merit = (spread.len() > 1, forward.affinity.is_none());
        Some((Reverse(merit), (*frontend, route.service.clone(), *endpoint)))
    });
    candidates.min_by_key(|(merit, _)| *merit).map(|(_, leaver)| leaver)
}

fn show_leaving(
    stage: &mut Stage,
    frontend: Frontend,
    service: &ServiceName,
    leaver: SocketAddr,
    page: &mut Page<'_>,
) -> Result<(), Error> {
    for slice in stage.plan.slices.iter_mut().filter(|slice| owner(slice).as_ref() == Some(service)) {
        slice.endpoints.retain(|endpoint| {
            endpoint.addresses.first().and_then(|text| api::parse_address(text)) != Some(leaver.ip())
        });
    }
    let change = stage.node.sync(&stage.plan)?;
    let pod = format!("{} {}", leaver.ip(), stage.pod_name(leaver));
    page.line(2, format_args!("Pod {} leaves {service}. All that the kernel is told:", pod.trim_end()));
    change.to_string().lines().for_each(|line| page.statement(4, line));
    page.blank();
    stage.show_spread(frontend, &[leaver], page).map(drop)
}
