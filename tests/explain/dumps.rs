//! The files that people really save, made by the real kubectl. They hold no EndpointSlices.

use serde_json::json;
use testbed::iam::{add_namespace, pod_object};
use testbed::{Cluster, Object, Service, sealed};

use crate::live::kubectl;
use crate::{Answer, explain};

/// Explains what `kubectl ARGUMENTS` prints of a Service that has one ready pod, and v1 Endpoints that list it.
/// Semicolons separate the arguments of several commands, whose outputs are joined.
fn explain_dump(arguments: &str, check: impl FnOnce(Answer) -> Answer) {
    sealed(|| {
        let cluster = Cluster::start(1);
        let api = cluster.api();
        add_namespace(api, "shop");
        let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": "http"}]});
        api.create(Service::new("web").spec(spec).in_namespace("shop"));
        let container =
            json!({"name": "web", "image": "web", "ports": [{"name": "http", "containerPort": 8080}]});
        let status = json!({"phase": "Running", "podIP": "198.18.1.5", "conditions": [{"type": "Ready", "status": "True"}]});
        let pod = pod_object("shop", "web-a", "a", None).label("app", "web");
        api.create(pod.with(json!({"spec": {"containers": [container]}, "status": status})));
        let address =
            json!({"ip": "198.18.1.5", "nodeName": "a", "targetRef": {"kind": "Pod", "name": "web-a"}});
        let subset = json!({"addresses": [address], "ports": [{"name": "http", "port": 8080}]});
        let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "subsets": [subset]}).named("web");
        api.request("POST", "/api/v1/namespaces/shop/endpoints", Some(&endpoints)).unwrap();

        let dump = String::from_iter(arguments.split("; ").map(|it| kubectl(&cluster, it)));
        check(explain(&dump, "shop/web")).lacks("REJECTED");
    });
}

const ENDPOINT: &str = "to the ready endpoints ├─ 198.18.1.5:8080 web-a on a";

cases! {
    get_all_has_endpoints_from_its_pods:
        explain_dump("get all -n shop -o yaml", |it| it.is(0, &[ENDPOINT, "were worked out from its Pods"]));
    v1_endpoints_are_used: explain_dump("get services,endpoints -n shop -o yaml", |it| {
        it.is(0, &[ENDPOINT, "were worked out from its v1 Endpoints"])
    });
    a_cluster_info_dump_is_read:
        explain_dump("cluster-info dump --namespaces=shop", |it| it.is(0, &[ENDPOINT, "from its Pods"]));
    json_objects_one_after_another_are_read:
        explain_dump("get service web -n shop -o json; get pod web-a -n shop -o json", |it| it.is(0, &[ENDPOINT]));
    services_alone_cannot_tell: explain_dump("get services -n shop -o yaml", |it| it.is(2, &["cannot tell"]));
}
