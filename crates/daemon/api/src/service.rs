//! Services and ServiceCIDRs.

use crate::ObjectMeta;

messages! {
    pub struct Service {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(message, required, tag = "2")]
        pub spec: ServiceSpec,
        #[prost(message, required, tag = "3")]
        pub status: ServiceStatus,
    }

    pub struct ServiceSpec {
        #[prost(message, repeated, tag = "1")]
        pub ports: Vec<ServicePort>,
        #[prost(string, tag = "3")]
        #[serde(rename = "clusterIP")]
        pub cluster_ip: String,
        #[prost(string, repeated, tag = "18")]
        #[serde(rename = "clusterIPs")]
        pub cluster_ips: Vec<String>,
        #[prost(string, tag = "4")]
        pub r#type: String,
        #[prost(string, repeated, tag = "5")]
        #[serde(rename = "externalIPs")]
        pub external_ips: Vec<String>,
        #[prost(string, tag = "7")]
        pub session_affinity: String,
        #[prost(string, repeated, tag = "9")]
        pub load_balancer_source_ranges: Vec<String>,
        #[prost(string, tag = "11")]
        pub external_traffic_policy: String,
        #[prost(int32, tag = "12")]
        pub health_check_node_port: i32,
        #[prost(message, required, tag = "14")]
        pub session_affinity_config: SessionAffinityConfig,
        #[prost(string, tag = "22")]
        pub internal_traffic_policy: String,
    }

    pub struct ServicePort {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub protocol: String,
        #[prost(int32, tag = "3")]
        pub port: i32,
        #[prost(int32, tag = "5")]
        pub node_port: i32,
    }

    pub struct SessionAffinityConfig {
        #[prost(message, required, tag = "1")]
        #[serde(rename = "clientIP")]
        pub client_ip: ClientIpConfig,
    }

    pub struct ClientIpConfig {
        #[prost(int32, tag = "1")]
        pub timeout_seconds: i32,
    }

    pub struct ServiceStatus {
        #[prost(message, required, tag = "1")]
        pub load_balancer: LoadBalancerStatus,
    }

    pub struct LoadBalancerStatus {
        #[prost(message, repeated, tag = "1")]
        pub ingress: Vec<LoadBalancerIngress>,
    }

    pub struct LoadBalancerIngress {
        #[prost(string, tag = "1")]
        pub ip: String,
        #[prost(string, tag = "3")]
        pub ip_mode: String,
    }

    pub struct ServiceCidr {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(message, required, tag = "2")]
        pub spec: ServiceCidrSpec,
    }

    pub struct ServiceCidrSpec {
        #[prost(string, repeated, tag = "1")]
        pub cidrs: Vec<String>,
    }
}
