//! Every field of `KubeProxyConfiguration` v1alpha1, with its type and default.

use duration::GoDuration;
use logging::Module;

use crate::value::{FieldValue, Gates, List, Nanoseconds, Quantity};

pub(crate) const KIND: &str = "KubeProxyConfiguration";
pub(crate) const GROUP: &str = "kubeproxy.config.k8s.io";
pub(crate) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(crate) const HEALTH_PORT: i32 = 10256;
pub(crate) const METRICS_PORT: i32 = 10249;

/// Makes `Fields`, a struct with every value, and `Field`, an enum that names each member of the struct.
/// A row is the variant, the path in the file, the member, its type, and its default unless that is the zero value.
macro_rules! fields {
    ($($variant:ident $path:literal $name:ident: $type:ty $(= $default:expr)?;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Fields {
            $(pub(crate) $name: $type,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Field {
            $($variant,)*
        }

        impl Default for Fields {
            fn default() -> Self {
                Self { $($name: fields!(@default $($default)?),)* }
            }
        }

        impl Field {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn path(self) -> &'static str {
                match self { $(Self::$variant => $path,)* }
            }
        }

        impl Fields {
            pub(crate) fn get(&self, field: Field) -> &dyn FieldValue {
                match field { $(Field::$variant => &self.$name,)* }
            }

            pub(crate) fn get_mut(&mut self, field: Field) -> &mut dyn FieldValue {
                match field { $(Field::$variant => &mut self.$name,)* }
            }

            pub(crate) fn reset(&mut self, field: Field) {
                match field { $(Field::$variant => self.$name = fields!(@default $($default)?),)* }
            }
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}

fields! {
    BindAddress "bindAddress" bind_address: String = "0.0.0.0".into();
    BindAddressHardFail "bindAddressHardFail" bind_address_hard_fail: bool;
    AcceptContentTypes "clientConnection.acceptContentTypes" accept_content_types: String;
    Burst "clientConnection.burst" burst: i32 = 10;
    ContentType "clientConnection.contentType" content_type: String = "application/vnd.kubernetes.protobuf".into();
    Kubeconfig "clientConnection.kubeconfig" kubeconfig: String;
    Qps "clientConnection.qps" qps: f32 = 5.0;
    ClusterCidr "clusterCIDR" cluster_cidr: String;
    ConfigSyncPeriod "configSyncPeriod" config_sync_period: GoDuration = GoDuration::seconds(15 * 60);
    ConntrackMaxPerCore "conntrack.maxPerCore" conntrack_max_per_core: i32 = 32768;
    ConntrackMin "conntrack.min" conntrack_min: i32 = 131_072;
    TcpBeLiberal "conntrack.tcpBeLiberal" tcp_be_liberal: bool;
    TcpCloseWait "conntrack.tcpCloseWaitTimeout" tcp_close_wait: GoDuration = GoDuration::seconds(3600);
    TcpEstablished "conntrack.tcpEstablishedTimeout" tcp_established: GoDuration = GoDuration::seconds(24 * 3600);
    UdpStreamTimeout "conntrack.udpStreamTimeout" udp_stream_timeout: GoDuration;
    UdpTimeout "conntrack.udpTimeout" udp_timeout: GoDuration;
    BridgeInterface "detectLocal.bridgeInterface" bridge_interface: String;
    InterfaceNamePrefix "detectLocal.interfaceNamePrefix" interface_name_prefix: String;
    DetectLocalMode "detectLocalMode" detect_local_mode: String = "ClusterCIDR".into();
    EnableProfiling "enableProfiling" enable_profiling: bool;
    FeatureGates "featureGates" feature_gates: Gates;
    HealthAddress "healthzBindAddress" health_address: String = format!("0.0.0.0:{HEALTH_PORT}");
    HostnameOverride "hostnameOverride" hostname_override: String;
    LocalhostNodePorts "iptables.localhostNodePorts" localhost_node_ports: bool = true;
    IptablesMasqueradeAll "iptables.masqueradeAll" iptables_masquerade_all: bool;
    IptablesMasqueradeBit "iptables.masqueradeBit" iptables_masquerade_bit: i32 = 14;
    IptablesMinSync "iptables.minSyncPeriod" iptables_min_sync: GoDuration;
    IptablesSync "iptables.syncPeriod" iptables_sync: GoDuration = GoDuration::seconds(30);
    IpvsExcludeCidrs "ipvs.excludeCIDRs" ipvs_exclude_cidrs: List;
    IpvsMinSync "ipvs.minSyncPeriod" ipvs_min_sync: GoDuration;
    IpvsScheduler "ipvs.scheduler" ipvs_scheduler: String;
    IpvsStrictArp "ipvs.strictARP" ipvs_strict_arp: bool;
    IpvsSync "ipvs.syncPeriod" ipvs_sync: GoDuration = GoDuration::seconds(30);
    IpvsTcpFinTimeout "ipvs.tcpFinTimeout" ipvs_tcp_fin_timeout: GoDuration;
    IpvsTcpTimeout "ipvs.tcpTimeout" ipvs_tcp_timeout: GoDuration;
    IpvsUdpTimeout "ipvs.udpTimeout" ipvs_udp_timeout: GoDuration;
    LogFlush "logging.flushFrequency" log_flush: Nanoseconds = Nanoseconds(GoDuration::seconds(5));
    LogFormat "logging.format" log_format: String = "text".into();
    LogJsonBuffer "logging.options.json.infoBufferSize" log_json_buffer: Quantity = Quantity("0".into());
    LogJsonSplit "logging.options.json.splitStream" log_json_split: bool;
    LogTextBuffer "logging.options.text.infoBufferSize" log_text_buffer: Quantity = Quantity("0".into());
    LogTextSplit "logging.options.text.splitStream" log_text_split: bool;
    LogVerbosity "logging.verbosity" log_verbosity: u32;
    LogModules "logging.vmodule" log_modules: Vec<Module>;
    MetricsAddress "metricsBindAddress" metrics_address: String = format!("127.0.0.1:{METRICS_PORT}");
    Mode "mode" mode: String = "iptables".into();
    NftablesMasqueradeAll "nftables.masqueradeAll" nftables_masquerade_all: bool;
    NftablesMasqueradeBit "nftables.masqueradeBit" nftables_masquerade_bit: i32 = 14;
    NftablesMinSync "nftables.minSyncPeriod" nftables_min_sync: GoDuration;
    NftablesSync "nftables.syncPeriod" nftables_sync: GoDuration = GoDuration::seconds(30);
    NodePortAddresses "nodePortAddresses" node_port_addresses: List;
    OomScoreAdj "oomScoreAdj" oom_score_adj: i32 = -999;
    PortRange "portRange" port_range: String;
    ShowHiddenMetrics "showHiddenMetricsForVersion" show_hidden_metrics: String;
    WindowsRunAsService "windowsRunAsService" windows_run_as_service: bool;
    WinEnableDsr "winkernel.enableDSR" win_enable_dsr: bool;
    WinForwardHealthCheck "winkernel.forwardHealthCheckVip" win_forward_health_check: bool;
    WinNetworkName "winkernel.networkName" win_network_name: String;
    WinRootEndpoint "winkernel.rootHnsEndpointName" win_root_endpoint: String;
    WinSourceVip "winkernel.sourceVip" win_source_vip: String;
}

impl Field {
    pub(crate) fn at(path: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|field| field.path() == path)
    }

    /// Whether zero in a file means zero. For all other fields it means the default, as in kube-proxy.
    pub(crate) fn keeps_zero(self) -> bool {
        matches!(
            self,
            Self::ConntrackMaxPerCore
                | Self::ConntrackMin
                | Self::TcpCloseWait
                | Self::TcpEstablished
                | Self::LocalhostNodePorts
                | Self::IptablesMasqueradeBit
                | Self::NftablesMasqueradeBit
                | Self::OomScoreAdj
        )
    }

    /// Whether the field is used in the proxy mode `mode`. The `iptables`, `ipvs` and `nftables` sections
    /// repeat some fields, and each mode reads only one copy.
    pub(crate) fn applies_in(self, mode: &str) -> bool {
        match self {
            Self::IptablesMasqueradeAll | Self::IptablesMasqueradeBit => mode != "nftables",
            _ => match self.path().split_once('.') {
                Some((section @ ("iptables" | "ipvs" | "nftables"), _)) => section == mode,
                _ => true,
            },
        }
    }
}

impl Fields {
    pub(crate) fn is_default(&self, field: Field) -> bool {
        self.get(field).to_json() == Self::default().get(field).to_json()
    }
}

/// Whether `path` names a mapping of fields, such as `logging.options`.
pub(crate) fn is_section(path: &str) -> bool {
    Field::ALL.iter().any(|field| field.path().strip_prefix(path).is_some_and(|rest| rest.starts_with('.')))
}
