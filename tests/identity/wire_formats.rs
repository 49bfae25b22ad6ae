//! Requests and responses that a front proxy changes, and objects with invalid UTF-8.

use serde_json::json;
use testbed::iam::{self, Agent, Aws, CREDENTIALS, metadata_address, running_at};
use testbed::{
    Cluster, EndpointSlice, Family, Object, Proxy, Service, Target, eventually, eventually_eq, sealed,
    set_hosts,
};

use crate::harness::{NODEGATE, set_kubeconfig};
use crate::peers::{Peers, front_proxy, pod_token};

const AS_JSON: &str = "http-request set-header Accept application/json";

fn pointing_at(url: &str) -> impl Fn(&mut Proxy) {
    move |proxy| set_kubeconfig(proxy, json!({"server": url, "certificate-authority": "ca.crt"}), pod_token())
}

#[test]
fn a_front_proxy_may_answer_in_json_and_route_by_the_literal_host_header() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, host, api) = (Peers::new(&cluster), cluster.add_host("front"), cluster.api());
        let pair = cluster.authority().issue(&host, "/CN=front", &["DNS:api.example"]);
        set_hosts(&format!("{} api.example\n", host.ip(Family::V4)));

        // In JSON, this Service's EndpointSlice has `"endpoints": null`.
        let idle = api.create(Service::new("idle").tcp("tcp", 80));
        api.create(EndpointSlice::new(&idle, Family::V4, 8080));
        let pod = peers.nodes[1].add_pod("web");
        let _echo = pod.serve(8080);
        for protocol in ["h2", "http/1.1"] {
            let web = api.create(Service::new("web").tcp("tcp", 80));
            api.apply(EndpointSlice::new(&web, Family::V4, 8080).endpoints([pod.endpoint()]));
            let _front = front_proxy(&cluster, &host, &pair, &format!("alpn {protocol}"), AS_JSON);
            let [_, mut nodegate] = peers.serve(protocol, pointing_at("https://api.example"));
            let is_served = || peers.nodes[1].probe_once(Target::tcp(web.cluster_ip(Family::V4), 80)).is_ok();
            eventually_eq("a listed Service is served", true, is_served);
            api.delete(&web);
            eventually_eq("a deleted one is not", false, is_served);
            assert_eq!(
                ["Skipping", "Cannot list", "Cannot watch"].map(|it| nodegate.daemon().lines_with(it).len()),
                [0; 3]
            );
        }

        // haproxy drops `:443` from an HTTP/2 request, so that case uses capitals to show that the host is sent as
        // written.
        for (written, protocol) in
            [("api.example", "http/1.1"), ("api.example:443", "http/1.1"), ("API.example", "h2")]
        {
            let rule =
                format!("http-request deny deny_status 421 unless {{ req.hdr(host) -m str {written} }}");
            let _front = front_proxy(&cluster, &host, &pair, &format!("alpn {protocol}"), &rule);
            peers.serve(written, pointing_at(&format!("https://{written}")));
        }

        let rule = "http-request deny deny_status 502 if { req.fhdr(accept) -m sub protobuf }";
        let json_only = front_proxy(&cluster, &host, &pair, "alpn h2,http/1.1", rule);
        peers.refuse("protobuf is asked for", ["Failed to watch", "502"], pointing_at("https://api.example"));
        for field in ["clientConnection.contentType", "clientConnection.acceptContentTypes"] {
            peers.serve(field, |proxy| {
                pointing_at("https://api.example")(proxy.set(field, "application/json"))
            });
        }
        drop(json_only);

        let _front = front_proxy(
            &cluster,
            &host,
            &pair,
            "alpn h2,http/1.1",
            "http-request reject if { fc_http_major 2 }",
        );
        peers.serve("DISABLE_HTTP2", |proxy| {
            pointing_at("https://api.example")(proxy.env("DISABLE_HTTP2", "1"))
        });
    });
}

#[test]
fn objects_with_strings_that_are_not_utf_8_are_served() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, api) = (Peers::new(&cluster), cluster.api());
        let annotated = || json!({"metadata": {"annotations": {"note": "caf~~~~"}}});
        let pod = peers.nodes[1].add_pod("web");
        let _echo = pod.serve(8080);
        let add_service = |name: &str| {
            let service = api.create(Service::new(name).tcp("tcp", 80).with(annotated()));
            api.put_invalid_utf_8(&format!("/api/v1/namespaces/default/services/{name}"), "~~~~");
            let slice = EndpointSlice::new(&service, Family::V4, 8080).with(annotated());
            let slice = api.create(slice.endpoints([pod.endpoint()]));
            let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
            api.put_invalid_utf_8(&format!("{slices}/{}", slice.name()), "~~~~");
            Target::tcp(service.cluster_ip(Family::V4), 80)
        };
        let listed = add_service("listed");
        for node in &peers.nodes {
            let path = format!("/api/v1/nodes/{}/status", node.name());
            let mut object = api.get(&path).with(annotated());
            object["status"]["addresses"]
                .as_array_mut()
                .unwrap()
                .push(json!({"type": "Hostname", "address": "~~~~"}));
            assert_eq!(api.request("PUT", &path, Some(&object)).unwrap().status, 200);
            api.put_invalid_utf_8(&path, "~~~~");
        }

        let [_go, mut nodegate] = peers.serve("listed", |_| {});
        let watched = add_service("watched");
        // Changes arrive in order, so once this one is served the invalid bytes have been seen.
        let last = api.create(Service::new("last").tcp("tcp", 80));
        api.create(EndpointSlice::new(&last, Family::V4, 8080).endpoints([pod.endpoint()]));
        for node in &peers.nodes {
            for target in [Target::tcp(last.cluster_ip(Family::V4), 80), listed, watched] {
                eventually("the Service answers", || node.probe_once(target));
            }
        }
        assert_eq!(nodegate.daemon().lines_with("Skipping"), [""; 0]);
    });
}

#[test]
fn invalid_utf_8_hides_no_pod_from_the_iam_agent_and_grants_no_role() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (api, aws, node) = (cluster.api(), Aws::start(&cluster), cluster.add_node("worker"));
        let annotated = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
        let namespace = "/api/v1/namespaces/shop";
        iam::grant(api, "stock", &[]);
        iam::add_namespace(api, "shop");
        let allowed = annotated("iam.amazonaws.com/allowed-roles", r#"["app*", "db~~~~"]"#);
        api.apply(api.get(namespace).with(allowed));
        api.put_invalid_utf_8(namespace, "~~~~");
        let pods = [
            ("noted", "app", "note"),
            ("odd-role", "app~~~~", "note"),
            ("odd-id", "app", "iam.amazonaws.com/external-id"),
            ("odd-pattern", "db", "note"),
        ]
        .map(|(name, role, key)| {
            let pod = node.add_pod(name);
            let object = iam::pod_object("shop", name, node.name(), Some(role));
            api.create(object.with(running_at(&pod)).with(annotated(key, "ab~~~~")));
            api.put_invalid_utf_8(&format!("{namespace}/pods/{name}"), "~~~~");
            pod
        });

        let mut agent = Agent::new(&cluster, &aws, &node, NODEGATE.as_ref(), "stock");
        agent.set("default-role", "fallback").set("namespace-restrictions", true).start();
        let roles = pods.each_ref().map(|pod| {
            let answer = pod.http_get(metadata_address(Family::V4), CREDENTIALS).expect("the agent answers");
            if answer.status == 200 { Ok(answer.body) } else { Err(answer.status) }
        });
        assert_eq!(roles, [Ok("app".to_owned()), Err(404), Err(404), Err(404)]);
        assert_eq!(agent.daemon().lines_with("Skipping"), [""; 0]);
    });
}
