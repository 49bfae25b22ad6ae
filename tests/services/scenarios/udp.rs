//! UDP flows that keep their source port, and so their conntrack entry, while their Service changes.
//!
//! A pod that has left its Service keeps answering here, which shows that a flow is still translated to it.

use serde_json::json;
use testbed::{Failure, Family, Flow, Host, Object, Protocol, Service, Target, eventually_eq};

use crate::differences::{
    Entry, UDP_AFTER_A_LOSS_WHILE_DOWN, UDP_AFTER_A_SERVICE_ONLY_CHANGE, UDP_AFTER_THE_LAST_ENDPOINT,
    UDP_AFTER_THE_SERVICE, UDP_ELSEWHERE_ON_A_NODE_PORT,
};
use crate::harness::{EXTERNAL_IP, Fixture, OTHER_PORT, TestNode, exposed};

scenarios![
    flows_move_to_a_replacement_backend,
    flows_move_under_the_local_policies,
    flows_follow_a_new_target_port,
    flows_begun_too_early_recover_once_an_endpoint_is_ready,
    flows_after_the_last_endpoint_goes,
    flows_after_the_service_goes,
    flows_to_an_address_that_a_service_then_claims,
    flows_after_changes_while_the_proxy_was_down,
    only_flows_to_a_departed_endpoint_move,
    a_restart_without_changes_moves_no_flow,
    flows_to_other_hosts_on_a_node_ports_number,
];

fn dns() -> Service {
    Service::new("dns").families(&Family::BOTH).udp("dns", 53)
}

/// Open flows, each with a description.
struct UdpFlows(Vec<(String, Flow)>);

impl UdpFlows {
    fn open(fixture: &Fixture, clients: &[&Host], targets: &[Target]) -> Self {
        assert!(!clients.is_empty() && !targets.is_empty(), "a check without a flow would always pass");
        fixture.wait_for_sync();
        let open = |client: &Host, target| {
            (format!("{} to {target}", client.name()), client.open(target).expect("open a flow"))
        };
        Self(clients.iter().flat_map(|client| targets.iter().map(|target| open(client, *target))).collect())
    }

    /// The backend that answers each flow now.
    #[track_caller]
    fn backends(&mut self) -> Vec<String> {
        let answers = self
            .0
            .iter_mut()
            .map(|(name, flow)| flow.ask().map_err(|failure| format!("{name}: {failure:?}")));
        answers
            .map(|answer| answer.map(|answer| answer.backend))
            .collect::<Result<_, _>>()
            .expect("every flow is answered")
    }

    #[track_caller]
    fn assert_answered_by(&mut self, backend: &Host) {
        assert_eq!(self.backends(), vec![backend.name(); self.0.len()]);
    }

    /// Waits until every flow has this outcome. A proxy deletes conntrack entries some time after it changes the rules.
    #[track_caller]
    fn wait_for(&mut self, expected: Result<&Host, Failure>) {
        for (name, flow) in &mut self.0 {
            eventually_eq(name, expected.map(|host| host.name().to_owned()), || {
                flow.ask_once().map(|answer| answer.backend)
            });
        }
    }

    /// The flows stay at `old` if their entries are kept, and have the outcome `new` if the entries are flushed.
    #[track_caller]
    fn assert_kept_or_flushed(
        &mut self,
        fixture: &Fixture,
        entry: Entry,
        old: &Host,
        new: Result<&Host, Failure>,
    ) {
        fixture.wait_for_sync();
        match entry {
            Entry::Kept => self.assert_answered_by(old),
            Entry::Flushed => self.wait_for(new),
        }
    }
}

/// The conntrack entries on `test_node` for UDP flows to `target`.
fn entries(test_node: &TestNode, target: Target) -> String {
    let (family, ip, port) =
        (target.family().to_string().to_lowercase(), target.address.ip(), target.address.port());
    let query = format!("--dump --family {family} --proto udp --orig-dst {ip} --orig-port-dst {port}");
    test_node.node.exec("conntrack", &query.split(' ').collect::<Vec<_>>())
}

fn is_tracked(test_node: &TestNode, target: Target) -> bool {
    !entries(test_node, target).is_empty()
}

fn flows_move_to_a_replacement_backend(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut flows = UdpFlows::open(fixture, &a.clients(), &a.frontends(&dns));
    flows.assert_answered_by(&a.one);

    fixture.set_endpoints(&dns, [b.one.endpoint()]);
    flows.wait_for(Ok(&b.one));

    fixture.set_endpoints(&dns, [b.one.endpoint().unready(), b.node.endpoint()]);
    flows.wait_for(Ok(&b.node));
}

fn flows_move_under_the_local_policies(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture
        .deploy(exposed(dns()).internal_local().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    let mut internal = UdpFlows::open(fixture, &a.clients(), &dns.cluster_targets());
    let mut external = UdpFlows::open(fixture, &[&a.external_client], &a.external_frontends(&dns));
    internal.assert_answered_by(&a.one);
    external.assert_answered_by(&a.one);

    fixture.set_endpoints(&dns, [a.two.endpoint(), b.one.endpoint()]);
    internal.wait_for(Ok(&a.two));
    external.wait_for(Ok(&a.two));
}

fn flows_follow_a_new_target_port(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(exposed(dns()), [b.one.endpoint()]);
    let mut flows = UdpFlows::open(fixture, &[&a.client], &a.frontends(&dns));
    flows.assert_answered_by(&b.one);

    let ports = json!({"ports": [{"name": "dns", "protocol": "UDP", "port": OTHER_PORT}]});
    fixture.apply_slices(&dns, [b.one.endpoint()], |slice| slice.with(ports.clone()));
    for (name, flow) in &mut flows.0 {
        eventually_eq(name, Ok(OTHER_PORT), || flow.ask_once().map(|answer| answer.port));
    }
}

fn flows_begun_too_early_recover_once_an_endpoint_is_ready(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // These flows get conntrack entries without NAT.
    let mut before_the_service = UdpFlows::open(fixture, &a.clients(), &dns().targets(*EXTERNAL_IP));
    before_the_service.wait_for(Err(Failure::Refused));

    let dns = fixture.deploy(exposed(dns()), [b.one.endpoint().unready()]);
    let mut before_the_pod = UdpFlows::open(fixture, &a.clients(), &a.frontends(&dns));
    before_the_pod.wait_for(Err(Failure::Refused));

    fixture.set_endpoints(&dns, [b.one.endpoint()]);
    before_the_service.wait_for(Ok(&b.one));
    before_the_pod.wait_for(Ok(&b.one));
}

fn flows_after_the_last_endpoint_goes(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut flows = UdpFlows::open(fixture, &a.clients(), &a.frontends(&dns));
    flows.assert_answered_by(&a.one);

    fixture.set_endpoints(&dns, []);
    flows.assert_kept_or_flushed(
        fixture,
        fixture.expected(UDP_AFTER_THE_LAST_ENDPOINT),
        &a.one,
        Err(Failure::Refused),
    );

    fixture.set_endpoints(&dns, [b.one.endpoint()]);
    flows.wait_for(Ok(&b.one));
}

fn flows_after_the_service_goes(fixture @ &Fixture { a, .. }: &Fixture) {
    let dns = fixture.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut internal = UdpFlows::open(fixture, &[&a.client], &dns.cluster_targets());
    let mut external = UdpFlows::open(fixture, &a.clients(), &a.external_frontends(&dns));
    internal.assert_answered_by(&a.one);
    external.assert_answered_by(&a.one);

    fixture.delete(&dns);
    external.assert_kept_or_flushed(
        fixture,
        fixture.expected(UDP_AFTER_THE_SERVICE),
        &a.one,
        Err(Failure::Refused),
    );
    internal.assert_kept_or_flushed(
        fixture,
        fixture.expected(UDP_AFTER_THE_SERVICE),
        &a.one,
        Err(Failure::Dropped),
    );
}

fn flows_to_an_address_that_a_service_then_claims(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(dns(), [b.one.endpoint()]);
    let targets = dns.targets(*EXTERNAL_IP);
    let _servers: Vec<_> = targets.iter().map(|target| fixture.serve_original_destination(*target)).collect();
    let mut flows = UdpFlows::open(fixture, &[&a.client, &a.node], &targets);
    flows.assert_answered_by(fixture.cluster.gateway());

    fixture.apply(dns.external_ips(*EXTERNAL_IP));
    let entry = fixture.expected(UDP_AFTER_A_SERVICE_ONLY_CHANGE);
    // Wait before sending: a reply in flight when its entry is deleted would create a reverse entry without NAT.
    if matches!(entry, Entry::Flushed) {
        eventually_eq("the conntrack entries are deleted", false, || {
            targets.iter().any(|target| is_tracked(a, *target))
        });
    }
    flows.assert_kept_or_flushed(fixture, entry, fixture.cluster.gateway(), Ok(&b.one));
}

fn flows_after_changes_while_the_proxy_was_down(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let services = ["replaced", "emptied", "deleted"]
        .map(|name| fixture.deploy(dns().named(name).node_port(), [a.one.endpoint()]));
    let [mut to_replaced, mut to_emptied, mut to_deleted] = services.each_ref().map(|service| {
        let mut flows = [service.cluster_targets(), a.node_ports(service)]
            .map(|targets| UdpFlows::open(fixture, &[&a.client], &targets));
        flows.iter_mut().for_each(|flows| flows.assert_answered_by(&a.one));
        flows
    });

    fixture.proxy(a).stop();
    let [replaced, emptied, deleted] = &services;
    fixture.set_endpoints(replaced, [b.one.endpoint()]);
    fixture.set_endpoints(emptied, []);
    fixture.delete(deleted);
    // The other node's proxy shows when the API server's cache has the changes.
    fixture.wait_for_sync();
    fixture.proxy(a).start().wait_until_synced();

    let entry = fixture.expected(UDP_AFTER_A_LOSS_WHILE_DOWN);
    to_replaced.iter_mut().for_each(|flows| flows.wait_for(Ok(&b.one)));
    to_emptied
        .iter_mut()
        .for_each(|flows| flows.assert_kept_or_flushed(fixture, entry, &a.one, Err(Failure::Refused)));
    for (flows, failure) in to_deleted.iter_mut().zip([Failure::Dropped, Failure::Refused]) {
        flows.assert_kept_or_flushed(fixture, entry, &a.one, Err(failure));
    }
}

fn only_flows_to_a_departed_endpoint_move(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service = exposed(dns().tcp("tcp", 53));
    let dns = fixture.deploy(service, [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let targets = a.frontends(&dns).repeat(8);
    let mut flows = UdpFlows::open(fixture, &[&a.client], &targets);
    let before = flows.backends();
    let has_stale_entry =
        |target: Target| entries(a, target).contains(&format!(" src={} ", a.one.ip(target.family())));

    // A terminating endpoint gets no new flows but keeps its old ones, and TCP is never flushed.
    fixture.set_endpoints(&dns, [a.two.endpoint().terminating(), b.one.endpoint(), b.two.endpoint()]);
    let is_stale = |index: usize| before[index] == a.one.name() && targets[index].protocol == Protocol::Udp;
    let stale: Vec<_> = (0..targets.len()).filter(|index| is_stale(*index)).collect();
    assert!(!stale.is_empty(), "no UDP flow went to the endpoint that was removed");
    fixture.wait_for_sync();
    // A request whose entry is deleted before the answer arrives is lost, so nothing is sent until then.
    eventually_eq("no entry points at the removed endpoint", None, || {
        a.frontends(&dns).into_iter().find(|it| has_stale_entry(*it))
    });
    let now = flows.backends();
    let moved: Vec<_> = (0..targets.len()).filter(|index| now[*index] != before[*index]).collect();
    assert_eq!(moved, stale);
}

fn a_restart_without_changes_moves_no_flow(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(exposed(dns()), [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let mut flows = UdpFlows::open(fixture, &a.clients(), &a.frontends(&dns).repeat(4));
    let before = flows.backends();
    fixture.restart(a);
    fixture.wait_for_sync();
    assert_eq!(flows.backends(), before);
}

fn flows_to_other_hosts_on_a_node_ports_number(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dns = fixture.deploy(dns().node_port(), [a.one.endpoint()]);
    let elsewhere = dns.node_port_targets(*EXTERNAL_IP);
    let _servers: Vec<_> =
        elsewhere.iter().map(|target| fixture.serve_original_destination(*target)).collect();
    UdpFlows::open(fixture, &[&a.client], &elsewhere).assert_answered_by(fixture.cluster.gateway());
    let mut flows = UdpFlows::open(fixture, &[&a.client], &a.node_ports(&dns));
    flows.assert_answered_by(&a.one);
    assert!(elsewhere.iter().all(|target| is_tracked(a, *target)));

    fixture.set_endpoints(&dns, [b.one.endpoint()]);
    flows.wait_for(Ok(&b.one));
    fixture.wait_for_sync();
    // Such a flow is not translated, so its next packet would hide the loss. The table has to be read.
    for target in elsewhere {
        let entry = if is_tracked(a, target) { Entry::Kept } else { Entry::Flushed };
        assert_eq!(entry, fixture.expected(UDP_ELSEWHERE_ON_A_NODE_PORT), "{target}");
    }
}
