//! Creating, changing and deleting ordinary Services.

use serde_json::json;
use testbed::{Family, Host, Object, Service};

use crate::harness::Outcome::{Dropped, Ignored, Refused};
use crate::harness::{EXTERNAL_IP, Fixture, OTHER_PORT, TARGET_PORT, dual_stack};

scenarios![
    follows_pods_as_they_come_and_go,
    spreads_flows_evenly,
    each_port_has_its_own_target_and_endpoints,
    services_that_share_pods_stay_independent,
    stops_when_deleted_and_works_when_recreated,
    carries_large_requests_from_every_kind_of_client,
    host_network_endpoints_serve,
    single_stack_services_use_only_their_own_family,
    type_changes_take_effect,
    labels_hand_a_service_over_and_take_it_back,
];

fn follows_pods_as_they_come_and_go(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web"), [a.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]).on_port(TARGET_PORT);

    fixture.set_endpoints(&web, [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]);
    for client in [a.clients(), b.clients()].concat() {
        fixture.flows(client, web.cluster_targets()).reach(&[&a.one, &a.two, &b.one]);
    }

    fixture.set_endpoints(&web, [a.two.endpoint(), b.two.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.two, &b.two]);

    fixture.set_endpoints(&web, []);
    fixture.flows(&a.client, web.cluster_targets()).are(Refused);
}

fn spreads_flows_evenly(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let pods = [&a.one, &a.two, &b.one];
    let web = fixture.deploy(dual_stack("web"), pods.map(|pod| pod.endpoint()));
    let backends = fixture.flows(&a.client, web.cluster_targets()).backends(600);
    for pod in pods {
        let share = backends.iter().filter(|name| *name == pod.name()).count();
        // Six and a half standard deviations either way.
        assert!((650..=950).contains(&share), "{} took {share} of 2,400 flows", pod.name());
    }
}

fn each_port_has_its_own_target_and_endpoints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service =
        Service::new("web").families(&Family::BOTH).tcp("http", 80).udp("quic", 80).tcp("admin", 81);
    let web = fixture.apply(service);
    let cases = [
        ("http", "TCP", TARGET_PORT, &a.one),
        ("quic", "UDP", OTHER_PORT, &a.two),
        ("admin", "TCP", OTHER_PORT, &b.one),
    ];
    for (name, protocol, port, pod) in cases {
        fixture.apply_slices(&web, [pod.endpoint()], |slice| {
            let ports = json!({"ports": [{"name": name, "protocol": protocol, "port": port}]});
            let slice_name = format!("{}-{name}", slice.name());
            slice.with(ports).named(&slice_name)
        });
    }
    for ip in web.cluster_ips() {
        for (target, (_, _, port, pod)) in web.targets([ip]).into_iter().zip(cases) {
            fixture.flows(&a.client, [target]).reach(&[pod]).on_port(port);
        }
    }

    let narrowed = fixture.apply(Service::new("web").families(&Family::BOTH).tcp("admin", 82));
    fixture.flows(&a.client, narrowed.cluster_targets()).reach(&[&b.one]);
    fixture.flows(&a.client, web.cluster_targets()).are(Refused);
}

fn services_that_share_pods_stay_independent(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let [first, second, third] = ["first", "second", "third"]
        .map(|name| fixture.deploy(dual_stack(name), [a.one.endpoint(), b.one.endpoint()]));
    fixture.wait_for_sync();
    fixture.delete(&first);
    fixture.set_endpoints(&second, [b.one.endpoint()]);
    fixture.flows(&a.client, second.cluster_targets()).reach(&[&b.one]);
    // The pod is its own client, so whatever the three Services shared for its hairpin must remain.
    fixture.flows(&a.one, third.cluster_targets()).reach(&[&a.one, &b.one]);
}

fn stops_when_deleted_and_works_when_recreated(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.one]);

    fixture.delete(&web);
    fixture.flows(&a.client, web.cluster_targets()).are(Dropped);
    fixture.flows(&a.external_client, a.node_ports(&web)).are(Ignored);

    // The slices were never deleted, so this time they come before the Service.
    let web = fixture.apply(dual_stack("web").node_port());
    fixture.flows(&a.client, [web.cluster_targets(), a.node_ports(&web)].concat()).reach(&[&b.one]);
}

fn carries_large_requests_from_every_kind_of_client(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    fixture.wait_for_sync();
    for client in [&a.client, &a.node, &a.external_client, &b.one] as [&Host; 4] {
        for target in [web.cluster_targets(), a.node_ports(&web)].concat() {
            // As a datagram this is twenty fragments, of which only the first has a port.
            let answer = client.open(target).and_then(|mut flow| flow.ask_large(30_000));
            assert_eq!(
                answer.map(|answer| answer.backend).as_deref(),
                Ok(b.one.name()),
                "{} to {target}",
                client.name()
            );
        }
    }
}

fn host_network_endpoints_serve(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [a.node.endpoint(), b.node.endpoint()]);
    for client in a.clients() {
        fixture
            .flows(client, [web.cluster_targets(), a.node_ports(&web)].concat())
            .reach(&[&a.node, &b.node]);
    }
}

fn single_stack_services_use_only_their_own_family(fixture @ &Fixture { a, b, .. }: &Fixture) {
    for (family, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        // It has slices and external addresses of both families, although it is single-stack.
        let service = dual_stack("web").families(&[family]).node_port().external_ips(*EXTERNAL_IP);
        let web = fixture.deploy(service, [b.one.endpoint()]);
        let external = |family| {
            [web.node_port_targets([a.node.ip(family)]), web.targets([EXTERNAL_IP[family]])].concat()
        };
        fixture
            .flows(&a.external_client, [web.cluster_targets(), external(family)].concat())
            .reach(&[&b.one]);
        fixture.flows(&a.external_client, external(other)).are(Ignored);

        let upgraded = fixture.apply(web.clone().families(&[family, other]));
        fixture
            .flows(&a.external_client, [upgraded.cluster_targets(), external(other)].concat())
            .reach(&[&b.one]);
        fixture.delete(&web);
    }
}

fn type_changes_take_effect(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let alias = || {
        Service::new("web")
            .tcp("tcp", 80)
            .spec(json!({"type": "ExternalName", "externalName": "example.org"}))
    };
    fixture.apply(alias());
    fixture.set_endpoints(&dual_stack("web"), [b.one.endpoint()]);
    fixture.wait_for_sync();

    let internal = fixture.apply(dual_stack("web"));
    fixture.flows(&a.client, internal.cluster_targets()).reach(&[&b.one]);
    let published = fixture.apply(dual_stack("web").node_port());
    fixture.flows(&a.external_client, a.node_ports(&published)).reach(&[&b.one]);
    fixture.apply(dual_stack("web"));
    fixture.flows(&a.external_client, a.node_ports(&published)).are(Ignored);
    fixture.flows(&a.client, internal.cluster_targets()).reach(&[&b.one]);
    fixture.apply(alias());
    fixture.flows(&a.client, internal.cluster_targets()).are(Dropped);

    let published = fixture.apply(dual_stack("web").node_port());
    fixture.flows(&a.external_client, a.node_ports(&published)).reach(&[&b.one]);
    fixture.apply(alias());
    fixture.flows(&a.external_client, a.node_ports(&published)).are(Ignored);
}

fn labels_hand_a_service_over_and_take_it_back(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    fixture.wait_for_sync();
    for (label, value) in
        [("service.kubernetes.io/service-proxy-name", "other"), ("service.kubernetes.io/headless", "")]
    {
        // The slice controller copies a Service's labels to its slices.
        fixture.apply(web.clone().label(label, value));
        fixture.apply_slices(&web, [b.one.endpoint()], |slice| slice.label(label, value));
        fixture.flows(&a.external_client, a.node_ports(&web)).are(Ignored);
        fixture.flows(&a.client, web.cluster_targets()).are(Dropped);

        fixture.deploy(web.clone(), [b.one.endpoint()]);
        fixture.flows(&a.client, [web.cluster_targets(), a.node_ports(&web)].concat()).reach(&[&b.one]);
    }
}
