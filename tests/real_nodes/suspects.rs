//! `status` and `explain` naming a failing endpoint through `pods/exec`. `day_two` calls this, to save starting a cluster.

use testbed::real::RealCluster;
use testbed::{Endpoint, EndpointSlice, Failure, Family, Service, eventually_eq};

use crate::commands::{expect, report};

pub fn a_refusing_endpoint_is_named(cluster: &RealCluster) {
    let (api, worker) = (cluster.api(), cluster.worker());
    let service = api.create(Service::new("deaf").tcp("http", 80));
    let endpoint = Endpoint::new("deaf-0", worker.ips(), worker.name(), "zone");
    let slice = api.create(EndpointSlice::new(&service, Family::V4, 7).endpoints([endpoint]));
    eventually_eq("the worker suspects it", (Err(Failure::Refused), serde_json::json!(1)), || {
        let outcome = worker.probe_once(service.cluster_targets()[0]);
        (outcome, report(cluster, &["status"]).1["components"][0]["nodes"][1]["suspectEndpoints"].take())
    });
    let address = format!("{}:7", worker.ip(Family::V4));
    expect(cluster, "status", 0, &[&format!("Service default/deaf: endpoint {address} refuses connections")]);
    expect(cluster, "explain default/deaf", 1, &[&format!("Endpoint {address} of pod deaf-0 on worker-1")]);
    api.delete(&slice);
    api.delete(&service);
}
