//! The usual mistakes, each beside a case in which it is rightly not reported.

use crate::{Answer, SHOP, explain, shop_with};

const DEPLOYMENT: &str = "
kind: Deployment
metadata: {name: web}
spec:
  template:
    metadata: {labels: {app.kubernetes.io/name: web, tier: front}}
    spec:
      initContainers: [{name: mesh, restartPolicy: Always, ports: [{name: admin, containerPort: 9901}]}]
      containers: [{name: web, ports: [{name: http, containerPort: 8080}]}]
";

fn of_manifest(spec: &str) -> Answer {
    explain(&format!("kind: Service\nmetadata: {{name: web}}\nspec: {{{spec}}}\n---{DEPLOYMENT}"), "shop/web")
}

fn of_port(port: &str) -> Answer {
    of_manifest(&format!("selector: {{tier: front}}, ports: [{{{port}}}]"))
}

fn of_selector(selector: &str) -> Answer {
    of_manifest(&format!("selector: {{{selector}}}, ports: [{{port: 8080}}]"))
}

cases! {
    a_selector_that_matches_a_template_is_fine:
        of_selector("tier: front").is(0, &["has no ClusterIP until it is applied"]).lacks("Problems");
    a_misspelt_scheduler_is_found_before_the_service_is_applied:
        explain("kind: Service\nmetadata: {name: web, annotations: {nodegate/scheduler: rr}}\nspec: {ports: [{port: 80}]}", "shop/web")
            .is(1, &["nodegate/scheduler is 'rr'"]);
    a_similar_value_is_the_nearest_miss: of_selector("tier: frontend")
        .is(1, &["tier=frontend of shop/web matches no pod", "Deployment web, which has tier=front."]);
    a_similar_key_is_the_nearest_miss: of_selector("app: web").is(1, &["which has app.kubernetes.io/name=web."]);
    a_missing_label_is_named: of_selector("tier: front, track: stable").is(1, &["which has no label track."]);
    an_unrelated_pod_is_no_near_miss: of_selector("app: ledger").is(1, &["matches no pod"]).lacks("nearest");
    a_match_in_another_namespace_is_named:
        explain(&shop_with("namespace: shop, labels: {app", "namespace: staging, labels: {app"), "shop/web")
            .is(1, &["It matches web-a in the namespace staging"]);
    files_without_pods_do_not_blame_the_selector:
        explain(&shop_with("kind: Pod", "kind: Other"), "shop/web").is(1, &["do not hold the pods"]).lacks("selector");
}

fn shop_without_container_ports() -> String {
    shop_with(", ports: [{name: http, containerPort: 8080}]", "")
}

cases! {
    a_declared_port_name_is_fine: of_port("port: 80, targetPort: http").is(0, &[]).lacks("Problems");
    a_declared_port_number_is_fine: of_port("port: 8080").is(0, &[]).lacks("Problems");
    a_sidecars_port_is_fine: of_port("port: 80, targetPort: admin").is(0, &[]).lacks("Problems");
    an_undeclared_port_name_is_critical:
        of_port("port: 80, targetPort: https").is(1, &["critical", "targetPort \"https\"", "8080/TCP (http)"]);
    an_undeclared_port_number_is_a_warning:
        of_port("port: 80").is(1, &["warning", "targetPort 80,", "Unless something listens"]);
    a_port_name_needs_the_same_protocol:
        of_port("port: 80, targetPort: http, protocol: UDP").is(1, &["critical Port 80/UDP"]);
    a_port_name_is_missing_where_no_port_is_declared:
        explain(&shop_without_container_ports(), "shop/web").is(1, &["they declare no port"]);
    a_port_number_is_fine_where_no_port_is_declared:
        explain(&shop_without_container_ports().replace("targetPort: http", "targetPort: 8080"), "shop/web")
            .is(1, &[]).lacks("targetPort");
}

cases! {
    an_unready_pod_is_named_with_the_cause: explain(SHOP, "shop/web").is(1, &[
        "warning 1 of 3 pods", "web-c (container web: CrashLoopBackOff)", "kubectl -n shop describe pod/web-c"
    ]);
    no_ready_pod_is_critical: explain(&shop_with("\"True\"", "\"False\""), "shop/web").is(1, &["critical 3 of 3 pods"]);
    an_unscheduled_pod_is_named: explain(&shop_with("{nodeName: worker-3, containers", "{containers"), "shop/web")
        .is(1, &["web-c (not scheduled)"]);
    an_evicted_pod_beside_ready_ones_is_fine:
        explain(&shop_with("    phase: Running\n", "    phase: Failed\n"), "shop/web --node worker-1")
            .is(0, &[]).lacks("Problems");
}

fn shop_for_another_proxy() -> String {
    let labelled = "metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: mesh},";
    shop_with("metadata: {name: web,", labelled)
}

cases! {
    a_headless_service_is_noted: of_manifest("clusterIP: None, selector: {tier: front}").is(0, &["shop/web is headless"]);
    a_headless_services_selector_is_checked:
        of_manifest("clusterIP: None, selector: {tier: back}").is(1, &["is headless", "matches no pod"]);
    an_external_name_is_noted:
        of_manifest("type: ExternalName, externalName: example.org").is(0, &["DNS answers with example.org"]);
    another_proxys_service_has_no_paths:
        explain(&shop_for_another_proxy(), "shop/web").is(1, &["service-proxy-name=mesh"]).lacks("ClusterIP");
    another_proxys_cluster_ip_is_dropped:
        explain(&shop_for_another_proxy(), "198.19.0.10:80").is(1, &["DROPPED", "service-proxy-name=mesh"]);
    a_pending_load_balancer_is_a_warning: explain(&shop_with("type: NodePort", "type: LoadBalancer"), "shop/web")
        .is(1, &["has no load balancer's address yet"]);
}

#[test]
fn a_load_balancer_with_only_a_host_name_is_not_intercepted() {
    let status = "30080}]\n  status: {loadBalancer: {ingress: [{hostname: example.org}]}}";
    let file = shop_with("type: NodePort", "type: LoadBalancer").replace("30080}]", status);
    explain(&file, "shop/web").is(1, &["do not intercept"]).lacks("yet");
}
