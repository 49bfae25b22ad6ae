//! The Services and slices that the proxies are given, and changes to them.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use serde_json::json;
use testbed::{Api, Cluster, Endpoint, EndpointSlice, Family, Object, Service, ranges};

use crate::allocation;
use crate::progress::progress;
use crate::shape::{Kind, Shape};

/// The part of the pod range above the nodes' own networks. One backend pod answers at all of these addresses.
pub const ENDPOINT_NETWORKS: [&str; 3] = ["198.18.32.0/19", "198.18.64.0/18", "198.18.128.0/17"];
pub const TARGET_PORT: u16 = 8080;
pub const FIRST_POD: u32 = 32 << 8;
const POD_COUNT: u32 = (1 << 16) - FIRST_POD;
/// An offset in the Service range, above the `kubernetes` and DNS Services' addresses.
const FIRST_CLUSTER_IP: u32 = 256;
/// The Service range has room for this many. Further Services take the last two [`ENDPOINT_NETWORKS`], which then
/// hold no endpoints.
const SERVICES_IN_RANGE: u32 = 65_000;
const FIRST_FURTHER_IP: u32 = 64 << 8;
/// Load balancers use the upper half of the Service range, since the test bed's own range for them is too small.
const FIRST_BALANCER_IP: u32 = 1 << 15;
/// The first range contains the client pod.
const SOURCE_RANGES: [&str; 3] = ["198.18.0.0/19", "198.51.100.0/25", "203.0.113.0/24"];
const PORT: u16 = 80;
const DNS_PORT: u16 = 53;
/// Enough requests in flight to keep an API server busy.
const WRITERS: usize = 16;

/// The cluster's EndpointSlices, numbered in the order of their Services' names.
pub struct Workload {
    pub shape: Shape,
    /// For each slice its pods, as offsets in the pod range.
    pods: Vec<Vec<u32>>,
    pods_made: u32,
}

/// A new version of a slice, ready to be written.
pub struct Change(EndpointSlice);

/// Where a Service's traffic should go.
pub struct Expectation {
    pub frontend: SocketAddr,
    pub endpoints: Vec<IpAddr>,
    /// How many connections to try before giving up. More than one if the Service has endpoints in other slices too.
    pub tries: usize,
}

impl Workload {
    pub fn create(cluster: &Cluster, shape: Shape) -> Self {
        let api = cluster.api();
        let mut workload = Self { shape, pods: Vec::new(), pods_made: 0 };
        if shape.services > SERVICES_IN_RANGE {
            for (number, network) in ENDPOINT_NETWORKS.iter().enumerate().skip(1) {
                let (metadata, spec) =
                    (json!({"name": format!("further-{number}")}), json!({"cidrs": [network]}));
                api.create(json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": metadata, "spec": spec}));
            }
        }
        let slices = shape.services as usize * shape.slices_per_service();
        workload.pods = (0..slices).map(|_| workload.new_pods(shape.slice_len(), &[])).collect();
        let services = (0..slices).step_by(shape.slices_per_service()).map(|index| workload.service(index));
        allocation::reserve(cluster, services);
        thread::scope(|scope| {
            for writer in 0..WRITERS {
                let workload = &workload;
                scope.spawn(move || {
                    for index in (writer..workload.len()).step_by(WRITERS) {
                        if index % 2000 == 0 {
                            progress(format_args!("  creating slices: {index} of {slices}"));
                        }
                        if index % shape.slices_per_service() == 0 {
                            api.apply(workload.service(index));
                        }
                        api.create(workload.slice(index));
                    }
                });
            }
        });
        workload
    }

    pub fn len(&self) -> usize {
        self.pods.len()
    }

    pub fn slice_len(&self, index: usize) -> usize {
        self.pods[index].len()
    }

    pub fn expectation(&self, index: usize) -> Expectation {
        let endpoints = self.pods[index].iter().map(|pod| ranges::PODS.nth(*pod).v4).collect();
        let first = if self.shape.kind == Kind::LoadBalancer { FIRST_BALANCER_IP } else { FIRST_CLUSTER_IP };
        let frontend = SocketAddr::new(self.address(first, index), PORT);
        Expectation { frontend, endpoints, tries: self.shape.slices_per_service() }
    }

    /// The Services that a client probes: 21 of them, evenly spaced from the last by name to the first.
    pub fn sample(&self) -> Vec<Expectation> {
        const STEPS: usize = 20;
        let per_service = self.shape.slices_per_service();
        let whole_service = |number: usize| {
            let slices = (0..per_service).map(|nth| self.expectation(number * per_service + nth));
            let endpoints = slices.flat_map(|slice| slice.endpoints).collect();
            Expectation { endpoints, tries: 1, ..self.expectation(number * per_service) }
        };
        (0..=STEPS)
            .rev()
            .map(|step| whole_service((self.shape.services as usize - 1) * step / STEPS))
            .collect()
    }

    /// Gives a slice `count` endpoints that it does not have now, so that any one connection shows the change.
    pub fn replace_all(&mut self, index: usize, count: usize) -> Change {
        let old = std::mem::take(&mut self.pods[index]);
        self.pods[index] = self.new_pods(count, &old);
        Change(self.slice(index))
    }

    /// Replaces a slice's oldest endpoint, as a rolling update does.
    pub fn replace_one(&mut self, index: usize) -> Change {
        let old = std::mem::take(&mut self.pods[index]);
        self.pods[index] = [&old[1..], &self.new_pods(1, &old)].concat();
        Change(self.slice(index))
    }

    /// Picks `count` pod addresses that are not in `unlike`. Once the range runs out, Services share addresses.
    fn new_pods(&mut self, count: usize, unlike: &[u32]) -> Vec<u32> {
        let pod_count =
            if self.shape.services > SERVICES_IN_RANGE { FIRST_FURTHER_IP - FIRST_POD } else { POD_COUNT };
        let next = || {
            self.pods_made += 1;
            FIRST_POD + self.pods_made % pod_count
        };
        std::iter::repeat_with(next).filter(|pod| !unlike.contains(pod)).take(count).collect()
    }

    fn slice(&self, index: usize) -> EndpointSlice {
        let service = self.service(index);
        let endpoint = |pod: &u32| {
            let name = format!("{}-7d4b9c6f58-{pod:05}", service.name());
            let (node, zone) = (format!("worker-{:03}", pod % 500), format!("zone-{}", pod % 500 % 3));
            Endpoint::new(&name, ranges::PODS.nth(*pod), &node, &zone)
        };
        EndpointSlice::new(&service, Family::V4, TARGET_PORT)
            .named(&format!("{}-{:05}", service.name(), index % self.shape.slices_per_service()))
            .endpoints(self.pods[index].iter().map(endpoint))
    }

    fn service(&self, slice: usize) -> Service {
        let name = format!("service-{:05}", slice / self.shape.slices_per_service());
        let spec = json!({"clusterIP": self.address(FIRST_CLUSTER_IP, slice), "selector": {"app": name}});
        let service = Service::new(&name).tcp("http", PORT).spec(spec);
        match self.shape.kind {
            Kind::Plain => service,
            Kind::NodePort => service.node_port(),
            Kind::Affinity => service.affinity(10_800),
            // These Services get no NodePorts, since a cluster has fewer than 3,000.
            Kind::LoadBalancer => service
                .load_balancer([self.address(FIRST_BALANCER_IP, slice)])
                .source_ranges(SOURCE_RANGES)
                .spec(json!({"allocateLoadBalancerNodePorts": false})),
        }
    }

    fn address(&self, first: u32, slice: usize) -> IpAddr {
        match (slice / self.shape.slices_per_service()) as u32 {
            number @ ..SERVICES_IN_RANGE => ranges::SERVICES.nth(first + number).v4,
            number => ranges::PODS.nth(FIRST_FURTHER_IP + number - SERVICES_IN_RANGE).v4,
        }
    }
}

impl Change {
    pub fn write(self, api: &Api) {
        api.apply(self.0);
    }
}

/// Adds the cluster's DNS Service, whose name sorts after all the others.
pub fn create_dns(api: &Api) {
    let service =
        Service::new("kube-dns").in_namespace("kube-system").udp("dns", DNS_PORT).tcp("dns-tcp", DNS_PORT);
    let service = api.create(service.spec(json!({"clusterIP": dns().frontend.ip()})));
    let endpoint = Endpoint::new("coredns", ranges::PODS.nth(FIRST_POD), "worker-000", "zone-0");
    api.create(EndpointSlice::new(&service, Family::V4, TARGET_PORT).endpoints([endpoint]));
}

pub fn dns() -> Expectation {
    let frontend = SocketAddr::new(ranges::SERVICES.nth(10).v4, DNS_PORT);
    Expectation { frontend, endpoints: vec![ranges::PODS.nth(FIRST_POD).v4], tries: 1 }
}
