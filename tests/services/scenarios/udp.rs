//! UDP flows that keep their source port, and so their conntrack entry, while their Service changes.
//!
//! A pod that has left its Service goes on answering here, which shows that a flow still leads to it.

use serde_json::json;
use testbed::{Failure, Family, Flow, Host, Object, Protocol, Service, Target, eventually_eq};

use crate::differences::{
    Entry, UDP_AFTER_A_LOSS_WHILE_DOWN, UDP_AFTER_A_SERVICE_ONLY_CHANGE, UDP_AFTER_THE_LAST_ENDPOINT,
    UDP_AFTER_THE_SERVICE, UDP_ELSEWHERE_ON_A_NODE_PORT,
};
use crate::harness::{EXTERNAL_IP, OTHER_PORT, Scene, Site, exposed};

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
struct Senders(Vec<(String, Flow)>);

impl Senders {
    fn open(scene: &Scene, clients: &[&Host], targets: &[Target]) -> Self {
        scene.settle();
        let open = |client: &Host, target| {
            (format!("{} to {target}", client.name()), client.open(target).expect("open a flow"))
        };
        Self(clients.iter().flat_map(|client| targets.iter().map(|target| open(client, *target))).collect())
    }

    /// Who answers each flow right now.
    #[track_caller]
    fn answerers(&mut self) -> Vec<String> {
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
    fn are_at(&mut self, backend: &Host) {
        assert_eq!(self.answerers(), vec![backend.name(); self.0.len()]);
    }

    /// Entries are flushed after the rules change, and nothing says how soon after.
    #[track_caller]
    fn come_to(&mut self, expected: Result<&Host, Failure>) {
        for (name, flow) in &mut self.0 {
            eventually_eq(name, expected.map(|host| host.name().to_owned()), || {
                flow.ask_once().map(|answer| answer.backend)
            });
        }
    }

    /// The flows stay at `old` if their entries are kept, and meet with `new` if they are flushed.
    #[track_caller]
    fn fare(&mut self, scene: &Scene, entry: Entry, old: &Host, new: Result<&Host, Failure>) {
        scene.settle();
        match entry {
            Entry::Kept => self.are_at(old),
            Entry::Flushed => self.come_to(new),
        }
    }
}

/// The conntrack entries on the node of `site` for UDP flows to `target`.
fn entries(site: &Site, target: Target) -> String {
    let (family, ip, port) =
        (target.family().to_string().to_lowercase(), target.address.ip(), target.address.port());
    let query = format!("--dump --family {family} --proto udp --orig-dst {ip} --orig-port-dst {port}");
    site.node.exec("conntrack", &query.split(' ').collect::<Vec<_>>())
}

fn is_tracked(site: &Site, target: Target) -> bool {
    !entries(site, target).is_empty()
}

fn flows_move_to_a_replacement_backend(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut senders = Senders::open(scene, &a.clients(), &a.frontends(&dns));
    senders.are_at(&a.one);

    scene.set_endpoints(&dns, [b.one.endpoint()]);
    senders.come_to(Ok(&b.one));

    scene.set_endpoints(&dns, [b.one.endpoint().unready(), b.node.endpoint()]);
    senders.come_to(Ok(&b.node));
}

fn flows_move_under_the_local_policies(scene @ &Scene { a, b, .. }: &Scene) {
    let dns =
        scene.deploy(exposed(dns()).internal_local().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    let mut internal = Senders::open(scene, &a.clients(), &dns.cluster_targets());
    let mut external = Senders::open(scene, &[&a.outsider], &a.external(&dns));
    internal.are_at(&a.one);
    external.are_at(&a.one);

    scene.set_endpoints(&dns, [a.two.endpoint(), b.one.endpoint()]);
    internal.come_to(Ok(&a.two));
    external.come_to(Ok(&a.two));
}

fn flows_follow_a_new_target_port(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(exposed(dns()), [b.one.endpoint()]);
    let mut senders = Senders::open(scene, &[&a.client], &a.frontends(&dns));
    senders.are_at(&b.one);

    let ports = json!({"ports": [{"name": "dns", "protocol": "UDP", "port": OTHER_PORT}]});
    scene.apply_slices(&dns, [b.one.endpoint()], |slice| slice.with(ports.clone()));
    for (name, flow) in &mut senders.0 {
        eventually_eq(name, Ok(OTHER_PORT), || flow.ask_once().map(|answer| answer.port));
    }
}

fn flows_begun_too_early_recover_once_an_endpoint_is_ready(scene @ &Scene { a, b, .. }: &Scene) {
    // These get entries that translate nothing.
    let mut before_the_service = Senders::open(scene, &a.clients(), &dns().targets(*EXTERNAL_IP));
    before_the_service.come_to(Err(Failure::Refused));

    let dns = scene.deploy(exposed(dns()), [b.one.endpoint().unready()]);
    let mut before_the_pod = Senders::open(scene, &a.clients(), &a.frontends(&dns));
    before_the_pod.come_to(Err(Failure::Refused));

    scene.set_endpoints(&dns, [b.one.endpoint()]);
    before_the_service.come_to(Ok(&b.one));
    before_the_pod.come_to(Ok(&b.one));
}

fn flows_after_the_last_endpoint_goes(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut senders = Senders::open(scene, &a.clients(), &a.frontends(&dns));
    senders.are_at(&a.one);

    scene.set_endpoints(&dns, []);
    senders.fare(scene, scene.outcome(UDP_AFTER_THE_LAST_ENDPOINT), &a.one, Err(Failure::Refused));

    scene.set_endpoints(&dns, [b.one.endpoint()]);
    senders.come_to(Ok(&b.one));
}

fn flows_after_the_service_goes(scene @ &Scene { a, .. }: &Scene) {
    let dns = scene.deploy(exposed(dns()), [a.one.endpoint()]);
    let mut internal = Senders::open(scene, &[&a.client], &dns.cluster_targets());
    let mut external = Senders::open(scene, &a.clients(), &a.external(&dns));
    internal.are_at(&a.one);
    external.are_at(&a.one);

    scene.delete(&dns);
    external.fare(scene, scene.outcome(UDP_AFTER_THE_SERVICE), &a.one, Err(Failure::Refused));
    internal.fare(scene, scene.outcome(UDP_AFTER_THE_SERVICE), &a.one, Err(Failure::Dropped));
}

fn flows_to_an_address_that_a_service_then_claims(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(dns(), [b.one.endpoint()]);
    let targets = dns.targets(*EXTERNAL_IP);
    let _decoys: Vec<_> = targets.iter().map(|target| scene.decoy(*target)).collect();
    let mut senders = Senders::open(scene, &[&a.client, &a.node], &targets);
    senders.are_at(scene.cluster.gateway());

    scene.apply(dns.external_ips(*EXTERNAL_IP));
    let entry = scene.outcome(UDP_AFTER_A_SERVICE_ONLY_CHANGE);
    // An answer that is under way as its entry goes would start a new one, in reverse, which nothing translates.
    if matches!(entry, Entry::Flushed) {
        eventually_eq("the flows are forgotten", false, || {
            targets.iter().any(|target| is_tracked(a, *target))
        });
    }
    senders.fare(scene, entry, scene.cluster.gateway(), Ok(&b.one));
}

fn flows_after_changes_while_the_proxy_was_down(scene @ &Scene { a, b, .. }: &Scene) {
    let services = ["replaced", "emptied", "deleted"]
        .map(|name| scene.deploy(dns().named(name).node_port(), [a.one.endpoint()]));
    let [mut to_replaced, mut to_emptied, mut to_deleted] = services.each_ref().map(|service| {
        let mut senders = [service.cluster_targets(), a.node_ports(service)]
            .map(|targets| Senders::open(scene, &[&a.client], &targets));
        senders.iter_mut().for_each(|senders| senders.are_at(&a.one));
        senders
    });

    scene.proxy(a).stop();
    let [replaced, emptied, deleted] = &services;
    scene.set_endpoints(replaced, [b.one.endpoint()]);
    scene.set_endpoints(emptied, []);
    scene.delete(deleted);
    // The other node's proxy shows when the API server's cache has the changes.
    scene.settle();
    scene.proxy(a).start().wait_until_synced();

    let entry = scene.outcome(UDP_AFTER_A_LOSS_WHILE_DOWN);
    to_replaced.iter_mut().for_each(|senders| senders.come_to(Ok(&b.one)));
    to_emptied.iter_mut().for_each(|senders| senders.fare(scene, entry, &a.one, Err(Failure::Refused)));
    for (senders, failure) in to_deleted.iter_mut().zip([Failure::Dropped, Failure::Refused]) {
        senders.fare(scene, entry, &a.one, Err(failure));
    }
}

fn only_flows_to_a_departed_endpoint_move(scene @ &Scene { a, b, .. }: &Scene) {
    let service = exposed(dns().tcp("tcp", 53));
    let dns = scene.deploy(service, [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let targets = a.frontends(&dns).repeat(8);
    let mut senders = Senders::open(scene, &[&a.client], &targets);
    let before = senders.answerers();
    let leads_there =
        |target: Target| entries(a, target).contains(&format!(" src={} ", a.one.ip(target.family())));

    // A terminating endpoint gets no new flows but keeps its old ones, and TCP is never flushed.
    scene.set_endpoints(&dns, [a.two.endpoint().terminating(), b.one.endpoint(), b.two.endpoint()]);
    let is_stale = |index: usize| before[index] == a.one.name() && targets[index].protocol == Protocol::Udp;
    let stale: Vec<_> = (0..targets.len()).filter(|index| is_stale(*index)).collect();
    scene.settle();
    // A request whose entry is deleted before the answer arrives is lost, so nothing is sent until then.
    eventually_eq("no entry leads to the departed endpoint", None, || {
        a.frontends(&dns).into_iter().find(|it| leads_there(*it))
    });
    let now = senders.answerers();
    let moved: Vec<_> = (0..targets.len()).filter(|index| now[*index] != before[*index]).collect();
    assert_eq!(moved, stale);
}

fn a_restart_without_changes_moves_no_flow(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(exposed(dns()), [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    let mut senders = Senders::open(scene, &a.clients(), &a.frontends(&dns).repeat(4));
    let before = senders.answerers();
    scene.restart(a);
    scene.settle();
    assert_eq!(senders.answerers(), before);
}

fn flows_to_other_hosts_on_a_node_ports_number(scene @ &Scene { a, b, .. }: &Scene) {
    let dns = scene.deploy(dns().node_port(), [a.one.endpoint()]);
    let elsewhere = dns.node_port_targets(*EXTERNAL_IP);
    let _decoys: Vec<_> = elsewhere.iter().map(|target| scene.decoy(*target)).collect();
    Senders::open(scene, &[&a.client], &elsewhere).are_at(scene.cluster.gateway());
    let mut senders = Senders::open(scene, &[&a.client], &a.node_ports(&dns));
    senders.are_at(&a.one);
    assert!(elsewhere.iter().all(|target| is_tracked(a, *target)));

    scene.set_endpoints(&dns, [b.one.endpoint()]);
    senders.come_to(Ok(&b.one));
    scene.settle();
    // Such a flow is not translated, so its next packet would hide the loss. The table has to be read.
    for target in elsewhere {
        let entry = if is_tracked(a, target) { Entry::Kept } else { Entry::Flushed };
        assert_eq!(entry, scene.outcome(UDP_ELSEWHERE_ON_A_NODE_PORT), "{target}");
    }
}
