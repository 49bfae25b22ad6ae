//! Objects at the edges of what the API allows.

use serde_json::json;
use testbed::{Family, Object, Service, ranges};

use crate::harness::{BALANCER, Fixture, dual_stack, exposed};

scenarios![
    longest_names_that_differ_only_at_the_end,
    names_that_run_together_or_look_like_syntax,
    extreme_numbers_and_unusual_fields,
];

/// No controller runs to finish deleting a namespace, so namespaces are never deleted.
fn ensure_namespace(fixture: &Fixture, name: &str) {
    fixture.api().apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
}

fn longest_names_that_differ_only_at_the_end(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let longest = |last: char| format!("{}{last}", "n".repeat(62));
    let cases = [('a', 'a', &a.one), ('a', 'b', &a.two), ('b', 'a', &b.one)];
    let services = cases.map(|(namespace, name, pod)| {
        ensure_namespace(fixture, &longest(namespace));
        let service = Service::new(&longest(name)).in_namespace(&longest(namespace)).families(&Family::BOTH);
        let service =
            fixture.apply(service.tcp(&longest('a'), 80).tcp(&longest('b'), 81).node_port().affinity(600));
        fixture.apply_slices(&service, [pod.endpoint()], |slice| {
            let name = format!("{:x<253}", format!("{}.", slice.name()));
            slice.named(&name)
        });
        service
    });
    for (service, (_, _, pod)) in services.iter().zip(cases) {
        fixture.flows(&a.client, [service.cluster_targets(), a.node_ports(service)].concat()).reach(&[pod]);
    }
}

fn names_that_run_together_or_look_like_syntax(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let cases = [
        ("x-y", "z", "p", &a.one),
        ("x", "y-z", "p", &a.two),
        ("x", "y", "z-p", &b.one),
        ("0", "drop", "80", &b.two),
        ("table", "a--b", "0x1f", &a.one),
    ];
    let services = cases.map(|(namespace, name, port, pod)| {
        ensure_namespace(fixture, namespace);
        let service = Service::new(name).in_namespace(namespace).families(&Family::BOTH).tcp(port, 80);
        fixture.deploy(service.affinity(600), [pod.endpoint()])
    });
    for (service, (.., pod)) in services.iter().zip(cases) {
        fixture.flows(&a.client, service.cluster_targets()).reach(&[pod]);
    }
}

fn extreme_numbers_and_unusual_fields(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let ports = json!([
        {"name": "lowest", "protocol": "TCP", "port": 1, "nodePort": 30_000, "targetPort": "by-name"},
        {"name": "highest", "protocol": "UDP", "port": 65_535, "nodePort": 32_767, "appProtocol": "example.org/odd"},
        {"name": "sctp", "protocol": "SCTP", "port": 1, "nodePort": 30_000},
    ]);
    // The same addresses serve as external IPs twice over, and as the balancer's.
    let repeated = BALANCER.into_iter().chain(*BALANCER);
    let service =
        exposed(dual_stack("edges")).spec(json!({"ports": ports})).external_ips(repeated).affinity(86_400);
    let edges = fixture.deploy(service, [b.one.endpoint()]);
    let mut targets = [edges.cluster_targets(), a.node_ports(&edges), edges.targets(*BALANCER)].concat();
    targets.retain(|target| target.protocol != testbed::Protocol::Sctp);
    fixture.flows(&a.external_client, targets).reach(&[&b.one]);

    let balancer = ranges::EXTERNAL.nth(30);
    let whole_families = ["0.0.0.0/0", "::/0"];
    let open = fixture
        .deploy(dual_stack("open").load_balancer(balancer).source_ranges(whole_families), [b.two.endpoint()]);
    fixture.flows(&a.external_client, open.targets(balancer)).reach(&[&b.two]);
}
