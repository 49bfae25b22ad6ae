//! Traffic outlives the proxy and the API server.

use testbed::{Flow, Service, Target, Traffic};

use crate::differences::MOST_FLOWS_LOST_TO_RESTARTS;
use crate::harness::Verdict::{Ignored, Served};
use crate::harness::{Scene, dual_stack, exposed};

scenarios![
    no_connection_fails_while_the_api_server_restarts,
    no_connection_fails_while_the_proxy_stops_dies_and_returns,
    changes_made_while_the_proxy_was_down_are_applied,
];

/// New flows from every kind of client to every frontend, and flows that were open from the start.
struct Load {
    traffic: [Traffic; 3],
    established: Vec<(Target, Flow, String)>,
    most_lost: usize,
}

impl Load {
    fn start(scene @ &Scene { a, .. }: &Scene, service: &Service) -> Self {
        scene.settle();
        let establish = |target| {
            let mut flow = a.client.open(target).expect("the frontend is served");
            let backend = flow.ask().expect("the frontend is served").backend;
            (target, flow, backend)
        };
        Self {
            established: a.frontends(service).into_iter().map(establish).collect(),
            traffic: a.clients().map(|client| Traffic::start(client, a.frontends(service))),
            most_lost: scene.outcome(MOST_FLOWS_LOST_TO_RESTARTS),
        }
    }

    #[track_caller]
    fn is_unharmed(&mut self, when: &str) {
        for traffic in &self.traffic {
            traffic.let_run(32);
            let failures = traffic.report().failures;
            assert!(failures.len() <= self.most_lost, "new flows {when}: {failures:?}");
        }
        for (target, flow, backend) in &mut self.established {
            assert_eq!(
                flow.ask().map(|answer| answer.backend).as_ref(),
                Ok(&*backend),
                "an open flow to {target} {when}"
            );
        }
    }
}

fn no_connection_fails_while_the_api_server_restarts(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(exposed(dual_stack("web")), [a.one.endpoint(), b.one.endpoint()]);
    let mut load = Load::start(scene, &web);

    let server = &scene.cluster.servers()[0];
    server.kill();
    load.is_unharmed("without an API server");
    // One proxy rides the outage out. The other starts in it, and must not take it for an empty cluster.
    scene.proxy(a).stop();
    scene.proxy(a).start();
    load.is_unharmed("after a start without an API server");

    server.start();
    let later = scene.deploy(dual_stack("later"), [b.two.endpoint()]);
    for site in [a, b] {
        scene.flows(&site.client, later.cluster_targets()).reach(&[&b.two]);
        scene.flows(&site.client, web.cluster_targets()).reach(&[&a.one, &b.one]);
    }
    load.is_unharmed("once the API server is back");
}

fn no_connection_fails_while_the_proxy_stops_dies_and_returns(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(exposed(dual_stack("web")), [a.one.endpoint(), b.one.endpoint()]);
    let mut load = Load::start(scene, &web);

    scene.proxy(a).stop();
    load.is_unharmed("after SIGTERM");
    scene.proxy(a).start().wait_until_synced();
    load.is_unharmed("after a start");
    scene.proxy(a).kill();
    load.is_unharmed("after SIGKILL");
    scene.proxy(a).start();
    scene.settle();
    load.is_unharmed("after a start that follows a crash");
}

fn changes_made_while_the_proxy_was_down_are_applied(scene @ &Scene { a, b, .. }: &Scene) {
    let changed = scene.deploy(dual_stack("changed"), [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let deleted = scene.deploy(exposed(dual_stack("deleted")).affinity(600), [a.one.endpoint()]);
    scene.flows(&a.outsider, a.external(&deleted)).are(Served);

    scene.proxy(a).kill();
    scene.set_endpoints(&changed, [b.one.endpoint(), b.two.endpoint()]);
    let created = scene.deploy(dual_stack("created"), [a.two.endpoint()]);
    scene.delete(&deleted);
    scene
        .flows(&a.client, changed.cluster_targets())
        .unlike_explain("another endpoint")
        .reach(&[&a.one, &a.two, &b.one]);

    scene.proxy(a).set("nftables.masqueradeAll", true).start();
    scene.flows(&a.client, changed.cluster_targets()).reach(&[&b.one, &b.two]).masqueraded_by(a);
    scene.flows(&a.client, created.cluster_targets()).reach(&[&a.two]);
    scene.flows(&a.outsider, a.external(&deleted)).are(Ignored);
}
