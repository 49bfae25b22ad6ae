//! Traffic outlives the proxy and the API server.

use testbed::{Flow, Service, Target, Traffic};

use crate::differences::MOST_FLOWS_LOST_TO_RESTARTS;
use crate::harness::Outcome::{Ignored, Served};
use crate::harness::{Fixture, dual_stack, exposed};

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
    fn start(fixture @ &Fixture { a, .. }: &Fixture, service: &Service) -> Self {
        fixture.wait_for_sync();
        let establish = |target| {
            let mut flow = a.client.open(target).expect("the frontend is served");
            let backend = flow.ask().expect("the frontend is served").backend;
            (target, flow, backend)
        };
        Self {
            established: a.frontends(service).into_iter().map(establish).collect(),
            traffic: a.clients().map(|client| Traffic::start(client, a.frontends(service))),
            most_lost: fixture.expected(MOST_FLOWS_LOST_TO_RESTARTS),
        }
    }

    #[track_caller]
    fn assert_no_failures(&mut self, when: &str) {
        for traffic in &self.traffic {
            // `let_run` returns early at a failure, and kube-proxy is allowed a few.
            let enough = traffic.report().answered() + 32;
            while traffic.report().answered() < enough && traffic.report().failures.len() <= self.most_lost {
                traffic.let_run(32);
            }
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

fn no_connection_fails_while_the_api_server_restarts(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(exposed(dual_stack("web")), [a.one.endpoint(), b.one.endpoint()]);
    let mut load = Load::start(fixture, &web);

    let server = &fixture.cluster.servers()[0];
    server.kill();
    load.assert_no_failures("without an API server");
    // The proxy on `b` runs through the outage. The one on `a` starts during it, and must not treat the cluster as
    // empty.
    fixture.proxy(a).stop();
    fixture.proxy(a).start();
    load.assert_no_failures("after a start without an API server");

    server.start();
    let later = fixture.deploy(dual_stack("later"), [b.two.endpoint()]);
    for test_node in [a, b] {
        fixture.flows(&test_node.client, later.cluster_targets()).reach(&[&b.two]);
        fixture.flows(&test_node.client, web.cluster_targets()).reach(&[&a.one, &b.one]);
    }
    load.assert_no_failures("once the API server is back");
}

fn no_connection_fails_while_the_proxy_stops_dies_and_returns(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(exposed(dual_stack("web")), [a.one.endpoint(), b.one.endpoint()]);
    let mut load = Load::start(fixture, &web);

    fixture.proxy(a).stop();
    load.assert_no_failures("after SIGTERM");
    fixture.proxy(a).start().wait_until_synced();
    load.assert_no_failures("after a start");
    fixture.proxy(a).kill();
    load.assert_no_failures("after SIGKILL");
    fixture.proxy(a).start();
    fixture.wait_for_sync();
    load.assert_no_failures("after a start that follows a crash");
}

fn changes_made_while_the_proxy_was_down_are_applied(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let changed =
        fixture.deploy(dual_stack("changed"), [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let deleted = fixture.deploy(exposed(dual_stack("deleted")).affinity(600), [a.one.endpoint()]);
    fixture.flows(&a.external_client, a.external_frontends(&deleted)).are(Served);

    fixture.proxy(a).kill();
    fixture.set_endpoints(&changed, [b.one.endpoint(), b.two.endpoint()]);
    let created = fixture.deploy(dual_stack("created"), [a.two.endpoint()]);
    fixture.delete(&deleted);
    fixture
        .flows(&a.client, changed.cluster_targets())
        .unlike_explain("another endpoint")
        .reach(&[&a.one, &a.two, &b.one]);

    fixture.proxy(a).set("nftables.masqueradeAll", true).start();
    fixture.flows(&a.client, changed.cluster_targets()).reach(&[&b.one, &b.two]).masqueraded_by(a);
    fixture.flows(&a.client, created.cluster_targets()).reach(&[&a.two]);
    fixture.flows(&a.external_client, a.external_frontends(&deleted)).are(Ignored);
}
