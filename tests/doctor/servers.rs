//! `single-api-server` and `bootstrap-loop`.

use std::net::TcpListener;

use serde_json::json;
use testbed::{Family, Object, eventually_eq};

use crate::Clinic;
use crate::clinic::object;

const SINGLE: &str = "single-api-server";
const LOOP: &str = "bootstrap-loop";

pub fn a_pinned_proxy_is_told_from_one_that_fails_over(clinic: &Clinic) {
    let api = clinic.cluster.api();
    let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    eventually_eq("both servers are listed", Some(2), || {
        api.get(slice)["endpoints"].as_array().map(Vec::len)
    });
    let first = clinic.cluster.servers()[0].url();
    clinic.audit(&[]).is_quiet(LOOP).has(SINGLE, "warning", &[&first, "one of 2 API servers"]);

    let config = "--config=/var/lib/kube-proxy/config.conf";
    clinic.change_stock(json!({"command": ["nodegate", "proxy", config]}), json!({}));
    clinic.audit(&[]).is_quiet(SINGLE);
    clinic.change_stock(json!({"command": ["nodegate", "proxy", config, "--no-api-discovery"]}), json!({}));
    clinic.mend(SINGLE, "warning", &[&first]);

    clinic.change_stock(json!({}), json!({}));
    let original = api.get("/api/v1/namespaces/kube-system/configmaps/kube-proxy");
    let balancer = clinic.cluster.add_host("balancer");
    let listener = balancer.run(|| TcpListener::bind((balancer.ip(Family::V4), 6443)).unwrap());
    let endpoint = listener.local_addr().unwrap();
    let kubeadm = format!("apiVersion: kubeadm.k8s.io/v1beta4\ncontrolPlaneEndpoint: {}\n", endpoint.ip());
    let map = object("ConfigMap", "kubeadm-config").with(json!({"data": {"ClusterConfiguration": kubeadm}}));
    let kubeadm = api.create(map.clone());
    clinic.mend(SINGLE, "warning", &[&first]);

    api.delete(&kubeadm);
    clinic.audit(&[]).is_quiet(SINGLE);
    drop(listener);
    let gone = format!("https://{endpoint}, where nothing answers");
    clinic.audit(&[]).has(SINGLE, "critical", &[&gone]);

    // kubeadm still names the dead balancer.
    let kubeadm = api.create(map);
    clinic.shell(clinic.audit(&[]).fix(SINGLE, "critical", &[&gone]));
    let after = clinic.audit(&[]);
    after.has(SINGLE, "warning", &["one of 2 API servers"]);
    assert!(!after.0.to_string().contains(&endpoint.to_string()), "{:#}", after.0);
    api.delete(&kubeadm);
    api.apply(original);
}

pub fn a_proxy_behind_its_own_service_is_repointed(clinic: &Clinic) {
    clinic.change_stock(json!({"command": ["kube-proxy"]}), json!({}));
    clinic.mend(LOOP, "critical", &["No kubeconfig"]);
    let service = clinic.cluster.api().get("/api/v1/namespaces/default/services/kubernetes");
    for host in [service["spec"]["clusterIP"].as_str().unwrap(), "kubernetes.default.svc.cluster.local"] {
        let words =
            ["kube-proxy", "--config=/var/lib/kube-proxy/config.conf", &format!("--master=https://{host}")];
        clinic.change_stock(json!({"command": words}), json!({}));
        clinic.mend(LOOP, "critical", &[host]);
    }
}
