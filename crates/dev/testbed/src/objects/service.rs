//! Services.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::{Object, items, strings};
use crate::{Family, Protocol, Target};

/// A Service. The copy that [`Api`](crate::Api) returns also knows its ClusterIPs and NodePorts.
#[derive(Clone, Debug)]
pub struct Service(Value);

/// Building.
impl Service {
    /// An IPv4 ClusterIP Service in the namespace `default`, with no ports yet.
    pub fn new(name: &str) -> Self {
        Self(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "default"}}),
        )
    }

    /// Merges `patch` into the `spec`.
    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    /// Adds a TCP port.
    pub fn tcp(self, name: &str, port: u16) -> Self {
        self.port(name, Protocol::Tcp, port)
    }

    /// Adds a UDP port.
    pub fn udp(self, name: &str, port: u16) -> Self {
        self.port(name, Protocol::Udp, port)
    }

    /// Adds an SCTP port.
    pub fn sctp(self, name: &str, port: u16) -> Self {
        self.port(name, Protocol::Sctp, port)
    }

    /// Asks for a ClusterIP in each of `families`, the primary one first.
    pub fn families(self, families: &[Family]) -> Self {
        let policy = if families.len() > 1 { "RequireDualStack" } else { "SingleStack" };
        self.spec(json!({"ipFamilies": strings(families), "ipFamilyPolicy": policy}))
    }

    /// Sets the type to NodePort.
    pub fn node_port(self) -> Self {
        self.spec(json!({"type": "NodePort"}))
    }

    /// Sets the type to LoadBalancer, with these ingress IPs.
    pub fn load_balancer(self, ips: impl IntoIterator<Item = IpAddr>) -> Self {
        let ingress: Value = ips.into_iter().map(|ip| json!({"ip": ip})).collect();
        self.with(json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}}))
    }

    /// Sets `loadBalancerSourceRanges`.
    pub fn source_ranges(self, ranges: impl IntoIterator<Item = impl ToString>) -> Self {
        self.spec(json!({"loadBalancerSourceRanges": strings(ranges)}))
    }

    /// Sets `externalIPs`.
    pub fn external_ips(self, ips: impl IntoIterator<Item = IpAddr>) -> Self {
        self.spec(json!({"externalIPs": strings(ips)}))
    }

    /// Sets `internalTrafficPolicy` to Local.
    pub fn internal_local(self) -> Self {
        self.spec(json!({"internalTrafficPolicy": "Local"}))
    }

    /// Sets `externalTrafficPolicy` to Local.
    pub fn external_local(self) -> Self {
        self.spec(json!({"externalTrafficPolicy": "Local"}))
    }

    /// Turns on ClientIP session affinity.
    pub fn affinity(self, timeout_seconds: u32) -> Self {
        let config = json!({"clientIP": {"timeoutSeconds": timeout_seconds}});
        self.spec(json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": config}))
    }

    fn port(self, name: &str, protocol: Protocol, port: u16) -> Self {
        let mut ports = self.ports().to_vec();
        ports.push(json!({"name": name, "protocol": protocol.to_string(), "port": port}));
        self.spec(json!({"ports": ports}))
    }
}

/// Reading.
impl Service {
    /// The Service's ClusterIPs.
    pub fn cluster_ips(&self) -> Vec<IpAddr> {
        items(&self.0["spec"]["clusterIPs"]).iter().filter_map(|ip| ip.as_str()?.parse().ok()).collect()
    }

    /// The Service's ClusterIP in `family`, which it must have.
    #[track_caller]
    pub fn cluster_ip(&self, family: Family) -> IpAddr {
        let found = self.cluster_ips().into_iter().find(|ip| Family::of(*ip) == family);
        found.expect("the API server has given the Service a ClusterIP of this family")
    }

    /// Each Service port at each of `ips`.
    pub fn targets(&self, ips: impl IntoIterator<Item = IpAddr>) -> Vec<Target> {
        self.targets_by("port", ips)
    }

    /// Each Service port at each ClusterIP.
    pub fn cluster_targets(&self) -> Vec<Target> {
        self.targets(self.cluster_ips())
    }

    /// Each NodePort at each of `ips`.
    pub fn node_port_targets(&self, ips: impl IntoIterator<Item = IpAddr>) -> Vec<Target> {
        self.targets_by("nodePort", ips)
    }

    /// The Service's `healthCheckNodePort`, which it must have.
    #[track_caller]
    pub fn health_check_port(&self) -> u16 {
        number(&self.0["spec"]["healthCheckNodePort"]).expect("a LoadBalancer with policy Local")
    }

    pub(super) fn ports(&self) -> &[Value] {
        items(&self.0["spec"]["ports"])
    }

    fn targets_by(&self, field: &str, ips: impl IntoIterator<Item = IpAddr>) -> Vec<Target> {
        let target = |ip, port: &Value| {
            let protocol = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
                .into_iter()
                .find(|it| port["protocol"] == it.to_string());
            Some(Target { protocol: protocol?, address: SocketAddr::new(ip, number(&port[field])?) })
        };
        ips.into_iter().flat_map(|ip| self.ports().iter().filter_map(move |port| target(ip, port))).collect()
    }
}

fn number(port: &Value) -> Option<u16> {
    port.as_u64()?.try_into().ok()
}

impl Object for Service {
    fn from_json(json: Value) -> Self {
        Self(json)
    }

    fn json(&self) -> &Value {
        &self.0
    }
}
