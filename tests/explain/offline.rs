//! Verdicts, reasons and settings, from files.

use serde_json::json;

use crate::{Answer, SHOP, explain, items, shop_with};

const POLICY: &str = "    internalTrafficPolicy: Local\n";
const FLAGS: &str = "--proxy-mode=nftables, --cluster-cidr=198.18.0.0/16";

#[test]
fn the_manual_shows_real_output() {
    let manual = include_str!("../../docs/reference/explain.md");
    let examples = manual.split("```console\n$ nodegate explain ").skip(1);
    let mut count = 0;
    for (command, shown) in examples.filter_map(|example| example.split("```").next()?.split_once('\n')) {
        if let Some(arguments) = command.strip_suffix(" -f tests/explain/shop.yaml") {
            assert_eq!(explain(SHOP, arguments).text, shown);
            count += 1;
        }
    }
    assert_eq!(count, 2);
}

#[test]
fn json_keeps_its_shape() {
    let mut report = explain(SHOP, "198.19.0.10:80 --node worker-1 --from pod -o json").is(1, &[]).json();
    assert_eq!(report["problems"].take()[0]["id"], "pods-not-ready");
    let left_out = |host: u8, pod, id, reason| json!({"address": format!("198.18.{host}.5:8080"), "pod": pod, "node": format!("worker-{host}"), "id": id, "reason": reason});
    let path = json!({
        "from": "pod", "verdict": "forward", "field": "spec.internalTrafficPolicy",
        "reason": "the ready endpoints on the node, as internalTrafficPolicy is Local",
        "onlyFrom": null, "affinitySeconds": null, "scheduler": "random",
        "source": {"kept": true, "reason": "the client is in clusterCIDR"},
        "endpoints": [{"address": "198.18.1.5:8080", "pod": "web-a", "node": "worker-1", "sourceKept": true}],
        "leftOut": [left_out(2, "web-b", "other-node", "not on the node"), left_out(3, "web-c", "not-ready", "not ready")],
    });
    let frontend = json!({
        "kind": "ClusterIP", "address": "198.19.0.10", "family": "IPv4", "port": 80, "protocol": "TCP",
        "service": "shop/web", "portName": null, "answersOn": null, "paths": [path], "connections": null,
    });
    let proxy =
        json!({"program": "nodegate", "mode": "nftables", "object": "DaemonSet kube-system/nodegate-proxy"});
    let expected = json!({
        "version": 1, "target": "198.19.0.10:80", "problems": null, "kernels": [], "assumed": [], "notChecked": [],
        "groups": [{"nodes": ["worker-1"], "shownFor": null, "proxy": proxy, "countedOn": [], "frontends": [frontend]}],
    });
    assert_eq!(report, expected);
}

#[test]
fn each_endpoint_that_is_left_out_has_its_reason() {
    let slice = |name: &str, labels: &str, rest: &str| {
        format!(
            "---\nkind: EndpointSlice\nmetadata: {{name: {name}, labels: {{kubernetes.io/service-name: web, {labels}}}}}\n{rest}\n"
        )
    };
    let usual = "addressType: IPv4\nports: [{port: 8080}]\nendpoints:";
    let leaving = "[{addresses: [198.18.9.1], conditions: {ready: false, terminating: true}},
        {addresses: [198.18.9.2], conditions: {ready: false, serving: false, terminating: true}}]";
    let more = [
        slice("a", "", &format!("{usual} {leaving}")),
        slice(
            "b",
            "",
            "addressType: IPv4\nports: [{name: http, port: 80}]\nendpoints: [{addresses: [198.18.9.3]}]",
        ),
        slice("c", "service.kubernetes.io/headless: ''", &format!("{usual} [{{addresses: [198.18.9.4]}}]")),
        slice("d", "", "addressType: FQDN\nendpoints: [{addresses: [example.org]}]"),
    ];
    for (hints, first) in
        [("forZones: [{name: east}]", "zone-hint"), ("forNodes: [{name: worker-1}]", "node-hint")]
    {
        let elsewhere = hints.replace("east", "west").replace("worker-1", "worker-2");
        let file = shop_with(POLICY, "")
            .replace("web-a}}", &format!("web-a}}, hints: {{{hints}}}}}"))
            .replace("web-b}}", &format!("web-b}}, hints: {{{elsewhere}}}}}"));
        let report = explain(&(file.clone() + &more.concat()), "shop/web --node worker-1 -o json").json();
        let left_out = items(&report["groups"][0]["frontends"][0]["paths"][0]["leftOut"]);
        let ids = Vec::from_iter(left_out.iter().map(|it| it["id"].as_str().unwrap()));
        assert_eq!(
            ids,
            [first, "not-ready", "terminating", "stopped", "no-such-port", "skipped-slice", "not-an-address"]
        );
        explain(&file.replace(&elsewhere, ""), "shop/web").is(1, &["hints count only if all have them"]);
    }
}

#[test]
fn many_endpoints_with_one_reason_hide_no_other() {
    let others = (1..=40).map(|host| format!("  - {{addresses: [198.18.0.{host}], nodeName: worker-2}}\n"));
    let file = shop_with("  endpoints:\n", &format!("  endpoints:\n{}", String::from_iter(others)));
    let phrases =
        ["and 38 more: not on the node", "web-c on worker-3: not ready", "and 35 more, which -o json lists"];
    explain(&file, "shop/web --node worker-1").is(1, &phrases);
}

cases! {
    another_port_of_a_cluster_ip_is_rejected:
        explain(SHOP, "198.19.0.10:81").is(1, &["REJECTED: shop/web has this ClusterIP, but only the port 80/TCP"]);
    another_protocol_of_a_cluster_ip_is_rejected: explain(SHOP, "198.19.0.10:80/udp").is(1, &["REJECTED"]);
    an_unallocated_address_is_dropped:
        explain(SHOP, "198.19.0.99:80").is(1, &["DROPPED: it is in the ServiceCIDR 198.19.0.0/16"]);
    an_unrelated_address_is_untouched:
        explain(SHOP, "[2001:db8::1]:80").is(1, &["UNTOUCHED: the proxy serves nothing"]);
    a_node_port_is_shown_on_the_node_that_has_the_address: explain(SHOP, "203.0.113.12:30080")
        .is(1, &["On worker-2 (nodegate, nftables mode) └─ NodePort 203.0.113.12:30080/TCP of shop/web"]);
    a_node_port_does_not_answer_on_a_secondary_address:
        explain(SHOP, "198.51.100.11:30080").is(1, &["those answer only on the node's primary address"]);
    a_node_port_does_not_answer_on_another_nodes_address: explain(SHOP, "203.0.113.12:30080 --node worker-1")
        .is(1, &["203.0.113.12 is not known as this node's address"]);
    nftables_mode_has_no_node_ports_on_loopback:
        explain(SHOP, "127.0.0.1:30080").is(1, &["from the node: UNTOUCHED"]);
    iptables_mode_has_node_ports_on_loopback:
        in_mode("iptables", "127.0.0.1:30080").is(1, &["from the node: to the ready endpoints"]);
}

fn in_mode(mode: &str, address: &str) -> Answer {
    explain(&shop_with("=nftables", &format!("={mode}")), address)
}

cases! {
    ipvs_mode_rejects_other_ports: in_mode("ipvs", "198.19.0.10:81").is(1, &["REJECTED"]);
    ipvs_mode_ignores_unallocated_addresses: in_mode("ipvs", "198.19.0.99:80").is(1, &["UNTOUCHED"]);
    iptables_mode_ignores_other_ports: in_mode("iptables", "198.19.0.10:81").is(1, &["UNTOUCHED"]);
    iptables_mode_ignores_unallocated_addresses: in_mode("iptables", "198.19.0.99:80").is(1, &["UNTOUCHED"]);
}

#[test]
fn nodegate_never_cuts_a_node_off_from_itself_or_its_api_servers() {
    let spared = ["UNTOUCHED", "an API server has it too"];
    for ip in ["198.19.0.10", "198.19.0.99"] {
        let address = format!("{ip}:6443");
        explain(&shop_with("=nftables", &format!("=nftables, --api-server={address}")), &address)
            .is(1, &spared);
        let slice = json!({
            "kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"port": 6443}], "endpoints": [{"addresses": [ip]}],
            "metadata": {"name": "kubernetes", "namespace": "default", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        });
        let listed = format!("{SHOP}---\n{slice}");
        explain(&listed, &format!("{ip}:22")).is(1, &spared);
        for command in ["kube-proxy", "nodegate, proxy, --no-api-discovery"] {
            explain(&listed.replace("nodegate, proxy", command), &address).is(1, &[]).lacks("UNTOUCHED");
        }
    }
    let node_inside = shop_with("203.0.113.11", "198.19.0.99");
    explain(&node_inside, "198.19.0.99:22 --node worker-1").is(1, &["UNTOUCHED"]);
    explain(&node_inside, "198.19.0.99:22 --node worker-2").is(1, &["DROPPED"]);
}

#[test]
fn source_ranges_and_conflicts_are_shown() {
    let balancer = "    loadBalancerSourceRanges: [203.0.113.0/24]\n";
    let status = "nodePort: 30080}]\n  status: {loadBalancer: {ingress: [{ip: 198.51.100.20}]}}\n";
    let file = shop_with(POLICY, balancer).replace("nodePort: 30080}]\n", status)
        + "---\nkind: Service\nmetadata: {name: thief, namespace: shop}\n\
           spec: {clusterIP: 198.19.0.11, externalIPs: [198.51.100.20], ports: [{port: 80}]}";
    let phrases =
        ["from a pod: DROPPED", "only within loadBalancerSourceRanges (198.51.100.20/32 and 203.0.113.0/24)"];
    explain(&file, "198.51.100.20:80").is(1, &phrases);
    explain(&file, "198.51.100.20:80 --from 203.0.113.200").is(1, &["to the ready"]).lacks("DROPPED");
    explain(&file, "shop/thief")
        .is(1, &["198.51.100.20:80/TCP of shop/web", "also claimed by Service shop/web"]);
}

fn ask(file: &str) -> Answer {
    explain(file, "198.19.0.10:80 --node worker-1")
}

fn with_flags(flags: &str) -> Answer {
    ask(&shop_with(FLAGS, flags))
}

cases! {
    a_flag_is_read: with_flags("--masquerade-all").is(1, &["source masqueraded: masqueradeAll is on"]).lacks("Assumed");
    a_variable_among_the_flags_is_an_assumption:
        with_flags("--masquerade-all, $(MORE)").is(1, &["masqueradeAll is on", "$(MORE) of DaemonSet"]);
    without_a_cluster_cidr_the_source_is_kept:
        with_flags("--v=2").is(1, &["source kept: the proxy has no IPv4 clusterCIDR"]);
    a_flag_with_a_variable_is_an_assumption: with_flags("--cluster-cidr, $(RANGE)")
        .is(1, &["--cluster-cidr of DaemonSet kube-system/nodegate-proxy is set on each"]);
    an_unreadable_configuration_gives_the_defaults:
        with_flags("--config=/etc/hosts").is(1, &["/etc/hosts is in no volume", "Assumed", "the client is not a pod"]);
    an_unknown_flag_is_reported:
        with_flags("--nonsense").is(1, &["Not checked The settings of DaemonSet", "unknown flag"]);
    a_missing_proxy_is_an_assumption:
        ask(&shop_with("kind: DaemonSet", "kind: Other")).is(1, &["The files hold no proxy's DaemonSet or configuration"]);
    ipvs_mode_is_only_approximated:
        ask(&shop_with("nodegate, proxy, --proxy-mode=nftables", "kube-proxy, --proxy-mode=ipvs"))
            .is(1, &["(kube-proxy, ipvs mode)", "only approximate"]);
}

#[test]
fn a_bare_configuration_serves_in_place_of_the_daemon_set() {
    let without = shop_with("kind: DaemonSet", "kind: Other");
    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\ndetectLocalMode: NodeCIDR";
    ask(&format!("{without}---\n{config}")).is(1, &["the client is in the Node's podCIDRs"]).lacks("Assumed");
}

#[test]
fn a_node_that_the_daemon_set_does_not_cover_is_a_problem() {
    let tainted = shop_with("[198.18.2.0/24]", "[198.18.2.0/24], taints: [{key: gpu, effect: NoExecute}]");
    explain(&tainted, "shop/web").is(1, &["No proxy's DaemonSet covers 1 node (worker-2)"]);
}

#[test]
fn nodes_outside_the_daemon_set_may_have_another_proxy() {
    let fenced = shop_with("[198.18.2.0/24]", "[198.18.2.0/24], taints: [{key: gpu, effect: NoExecute}]");
    let pod = |node: &str| {
        let container = json!({"name": "it", "command": ["kube-proxy", "--masquerade-all"]});
        let metadata = json!({
            "name": "static", "namespace": "kube-system",
            "labels": {"component": "kube-proxy"}, "annotations": {"kubernetes.io/config.mirror": "x"},
        });
        json!({"kind": "Pod", "metadata": metadata, "spec": {"nodeName": node, "containers": [container]}})
    };
    let ask = |more: serde_json::Value| explain(&format!("{fenced}---\n{more}"), "shop/web");
    ask(pod("worker-2")).is(1, &["On worker-2 (kube-proxy", "masqueradeAll is on"]).lacks("No proxy's");
    ask(pod("worker-1")).is(1, &["No proxy's DaemonSet covers 1 node (worker-2)"]);
    for kind in ["auto", "fargate"] {
        let managed = json!({
            "kind": "Node",
            "metadata": {"name": "worker-2", "labels": {"eks.amazonaws.com/compute-type": kind}},
            "spec": {"taints": [{"key": "gpu", "effect": "NoExecute"}]},
        });
        ask(managed).is(1, &["The cloud provider's own proxy"]).lacks("No proxy's");
    }
}

#[test]
fn nodes_that_the_files_lack_are_inferred() {
    let phrases = ["On worker-1 and worker-2", "On worker-3 and any other node", "With no Nodes to read"];
    explain(&shop_with("kind: Node", "kind: Other"), "shop/web").is(1, &phrases);
}

cases! {
    a_misspelt_policy_is_refused_with_its_line: explain(&shop_with(": Local", ": local"), "shop/web")
        .is(2, &["input:5: Service shop/web: internalTrafficPolicy is \"local\"; use one of"]);
    a_port_out_of_range_is_refused: explain(&shop_with("{port: 80,", "{port: 99999,"), "shop/web")
        .is(2, &["port is 99999; use a port from 1 to 65535"]);
    an_empty_file_is_refused: explain("", "web").is(2, &["standard input: holds no Kubernetes object"]);
    a_quoted_port_is_refused_with_its_line: explain(&shop_with("{port: 80,", "{port: '80',"), "shop/web")
        .is(2, &["line 13: spec.ports[0].port: expected a whole number"]);
    an_invalid_slice_is_refused_with_its_line: explain(&shop_with("[198.18.1.5]", "[198.18.1]"), "shop/web")
        .is(2, &["input:14: EndpointSlice: \"198.18.1\" is not an IP address"]).lacks("REJECTED");
}

/// The shop with these flags for its proxy, and an externalIP for its Service.
fn shop_with_an_external_ip(flags: &str) -> String {
    shop_with(POLICY, "    externalIPs: [198.51.100.7]\n").replace(FLAGS, flags)
}

#[test]
fn the_gate_that_turns_external_ips_off_is_named() {
    let shop = shop_with_an_external_ip("--feature-gates=AllowServiceExternalIPs=false");
    let phrases = [
        "it is an externalIP, and the feature gate AllowServiceExternalIPs is off",
        "use a Service of type LoadBalancer",
    ];
    explain(&shop, "198.51.100.7:80").is(1, &phrases);
    explain(&shop, "shop/web").is(1, &phrases);
}

#[test]
fn the_addresses_that_the_proxy_is_given_for_its_api_servers_count() {
    for flag in ["--master=https://198.51.100.7:80", "--api-server=198.51.100.7:80"] {
        explain(&shop_with_an_external_ip(flag), "198.51.100.7:80")
            .is(1, &["the node reaches its API servers at this address"]);
    }
    explain(&shop_with_an_external_ip("--api-server=api.example:80"), "198.51.100.7:80")
        .is(1, &["api.example:80, where the proxy reaches its API servers, is none of these addresses"]);
}
