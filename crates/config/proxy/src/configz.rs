//! The body of `/configz`, which has the shape of kube-proxy's internal type rather than of its file.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::json;

use crate::config::Config;
use crate::fields::{Field, GROUP};

impl Config {
    /// The body of `/configz`. As in kube-proxy, `primary` in `nodePortAddresses` is replaced by the
    /// `node_ips` that it stands for, once they are known.
    pub fn configz(&self, node_ips: &[IpAddr]) -> String {
        use Field::*;
        let of = |field| self.fields.get(field).to_json();
        let [sync, min_sync] = self.mode.period_fields();
        let cluster_cidrs = Some(&self.fields.cluster_cidr).filter(|list| !list.is_empty());
        let resolve = |item: &String| match item.as_str() {
            "primary" if !node_ips.is_empty() => {
                self.primary_node_port_addresses(node_ips).map(|ip| IpNet::from(ip).to_string()).collect()
            }
            _ => vec![item.clone()],
        };
        let node_ports = self.fields.node_port_addresses.as_ref();
        let body = json!({
            "Linux": {
                "Conntrack": {
                    "MaxPerCore": of(ConntrackMaxPerCore),
                    "Min": of(ConntrackMin),
                    "TCPEstablishedTimeout": of(TcpEstablished),
                    "TCPCloseWaitTimeout": of(TcpCloseWait),
                    "TCPBeLiberal": of(TcpBeLiberal),
                    "UDPTimeout": of(UdpTimeout),
                    "UDPStreamTimeout": of(UdpStreamTimeout),
                },
                "MasqueradeAll": self.masquerade_all(),
                "OOMScoreAdj": of(OomScoreAdj),
            },
            "Windows": {"RunAsService": of(WindowsRunAsService)},
            "FeatureGates": self.fields.feature_gates,
            "ClientConnection": {
                "Kubeconfig": of(Kubeconfig),
                "AcceptContentTypes": of(AcceptContentTypes),
                "ContentType": of(ContentType),
                "QPS": of(Qps),
                "Burst": of(Burst),
            },
            "Logging": self.v1alpha1().get("logging"),
            "HostnameOverride": of(HostnameOverride),
            "BindAddress": of(BindAddress),
            "HealthzBindAddress": of(HealthAddress),
            "MetricsBindAddress": of(MetricsAddress),
            "BindAddressHardFail": of(BindAddressHardFail),
            "EnableProfiling": of(EnableProfiling),
            "ShowHiddenMetricsForVersion": of(ShowHiddenMetrics),
            "Mode": self.mode.name(),
            "IPTables": {"MasqueradeBit": of(IptablesMasqueradeBit), "LocalhostNodePorts": of(LocalhostNodePorts)},
            "IPVS": {
                "Scheduler": of(IpvsScheduler),
                "ExcludeCIDRs": of(IpvsExcludeCidrs),
                "StrictARP": of(IpvsStrictArp),
                "TCPTimeout": of(IpvsTcpTimeout),
                "TCPFinTimeout": of(IpvsTcpFinTimeout),
                "UDPTimeout": of(IpvsUdpTimeout),
            },
            "Winkernel": {
                "NetworkName": of(WinNetworkName),
                "SourceVip": of(WinSourceVip),
                "EnableDSR": of(WinEnableDsr),
                "RootHnsEndpointName": of(WinRootEndpoint),
                "ForwardHealthCheckVip": of(WinForwardHealthCheck),
            },
            "NFTables": {"MasqueradeBit": of(NftablesMasqueradeBit)},
            "DetectLocalMode": of(DetectLocalMode),
            "DetectLocal": {
                "BridgeInterface": of(BridgeInterface),
                "ClusterCIDRs": cluster_cidrs.map(|list| list.split(',').collect::<Vec<_>>()),
                "InterfaceNamePrefix": of(InterfaceNamePrefix),
            },
            "NodePortAddresses": node_ports.map(|items| items.iter().flat_map(resolve).collect::<Vec<_>>()),
            "SyncPeriod": of(sync),
            "MinSyncPeriod": of(min_sync),
            "ConfigSyncPeriod": of(ConfigSyncPeriod),
        });
        json!({GROUP: body}).to_string()
    }
}
