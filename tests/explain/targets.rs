//! The ways to name a target.

use crate::{Answer, SHOP, explain, shop_with};

/// The shop, whose Service also has a UDP port and an IPv6 ClusterIP.
fn two_ports(arguments: &str) -> Answer {
    let file = shop_with(
        "ports: [{port: 80,",
        "ports: [{name: dns, port: 53, protocol: UDP}, {name: http, port: 80,",
    );
    explain(&file.replace("clusterIP: 198.19.0.10", "clusterIPs: [198.19.0.10, '2001:db8:3::10']"), arguments)
}

#[track_caller]
fn assert_is_shop_web(arguments: &str) {
    assert_eq!(explain(SHOP, arguments).is(1, &[]).text, explain(SHOP, "shop/web").text);
}

cases! {
    svc_names_the_kind: assert_is_shop_web("svc/web -n shop");
    service_names_the_kind: assert_is_shop_web("service/web -n shop");
    services_names_the_kind: assert_is_shop_web("services/web -n shop");
    a_short_dns_name_is_accepted: assert_is_shop_web("web.shop");
    a_full_dns_name_is_accepted: assert_is_shop_web("web.shop.svc.cluster.local");
    an_absolute_dns_name_is_accepted: assert_is_shop_web("web.shop.svc.cluster.local.");
    svc_applies_to_manifests_without_a_namespace:
        explain(&shop_with(", namespace: shop", ""), "svc/web").is(1, &["Connections to default/web"]);
}

#[test]
fn a_namespace_called_svc_wins_if_it_has_the_service() {
    let file = format!("{SHOP}---\n{}", shop_with("namespace: shop", "namespace: svc"));
    explain(&file, "svc/web -n shop").is(1, &["Connections to svc/web"]);
}

#[test]
fn a_namespace_called_svc_without_the_service_does_not_win() {
    let file = format!("{SHOP}---\nkind: Service\nmetadata: {{name: other, namespace: svc}}");
    explain(&file, "svc/web -n shop").is(1, &["Connections to shop/web"]);
}

cases! {
    a_port_number_selects_its_frontends: two_ports("shop/web:80")
        .is(1, &["Connections to shop/web:80", "ClusterIP 198.19.0.10:80/TCP (http)", "NodePort 30080"]).lacks(":53/");
    a_port_name_selects_its_frontends: two_ports("shop/web:dns").is(1, &["198.19.0.10:53/UDP"]).lacks("30080");
    a_port_needs_no_namespace: two_ports("web:80 -n shop").is(1, &["198.19.0.10:80/TCP"]).lacks(":53/");
    a_dns_name_takes_a_port: two_ports("web.shop.svc:http").is(1, &["198.19.0.10:80/TCP"]).lacks(":53/");
    a_missing_port_lists_the_others:
        two_ports("shop/web:81").is(2, &["shop/web has no port 81; it has 53/UDP (dns) and 80/TCP (http)"]);
    a_bare_ipv4_address_has_every_port:
        two_ports("198.19.0.10").is(1, &["198.19.0.10:53/UDP", "198.19.0.10:80/TCP"]).lacks("2001:").lacks("NodePort");
    a_bare_ipv6_address_has_every_port:
        two_ports("2001:db8:3::10").is(1, &["[2001:db8:3::10]:53/UDP", "[2001:db8:3::10]:80/TCP"]).lacks("198.19.");
    a_bare_address_takes_a_protocol: two_ports("198.19.0.10/udp").is(1, &[":53/UDP"]).lacks(":80/TCP (");
    a_bare_node_address_has_its_node_ports:
        explain(SHOP, "203.0.113.12").is(1, &["On worker-2 (", "NodePort 203.0.113.12:30080/TCP of shop/web"]);
    a_bare_unallocated_address_is_dropped:
        explain(SHOP, "198.19.0.99").is(1, &["every port of 198.19.0.99 └─ from anywhere: DROPPED"]);
    a_bare_unrelated_address_is_untouched: explain(SHOP, "2001:db8::1").is(1, &["UNTOUCHED"]).lacks("NodePort");
}

#[track_caller]
fn assert_refused(arguments: &str, phrase: &str) {
    explain(SHOP, arguments).is(2, &[phrase]);
}

cases! {
    another_namespace_is_suggested: assert_refused("web", "the files hold no Service default/web; did you mean shop/web?");
    a_similar_name_is_suggested: assert_refused("wbe -n shop", "did you mean shop/web?");
    a_path_is_refused: assert_refused("shop/../web", "write NAMESPACE/SERVICE");
    another_domain_is_refused: assert_refused("web.example.com", "write NAMESPACE/SERVICE");
    half_an_address_is_refused: assert_refused("198.19", "write NAMESPACE/SERVICE");
    an_unknown_protocol_is_refused: assert_refused("198.19.0.10:80/icmp", "write TCP, UDP or SCTP");
    port_zero_is_refused: assert_refused("198.19.0.10:0", "a port from 1 to 65535");
    an_unknown_node_is_refused: assert_refused("shop/web --node worker-9", "there is no Node worker-9");
    an_unknown_client_is_refused: assert_refused("shop/web --from mars", "write pod, node, external or");
    a_client_needs_a_family_of_the_service:
        assert_refused("shop/web --from 2001:db8::1", "no address of the family of 2001:db8::1");
    a_client_needs_the_family_of_the_address:
        assert_refused("198.19.0.10:80 --from 2001:db8::1", "an address of the same family");
}

#[test]
fn the_target_may_follow_the_files() {
    let run = |words: &[&str]| {
        let mut command = std::process::Command::new(crate::NODEGATE);
        Answer::of(command.args(["explain", "-f", "tests/explain/shop.yaml"]).args(words).output().unwrap())
    };
    run(&["shop/web"]).is(1, &["Connections to shop/web"]);
    run(&["tests/explain/shop.yaml"]).is(2, &["name a Service or an address"]);
}
