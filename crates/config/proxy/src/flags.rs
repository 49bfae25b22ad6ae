//! Every flag, what it does and its line in `--help`.

use crate::fields::{Field, Fields};

/// One use of a flag. The value has been checked against the flag's type.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Argument {
    pub(crate) flag: &'static Flag,
    pub(crate) value: String,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Flag {
    pub(crate) name: &'static str,
    pub(crate) effect: Effect,
    /// Empty for a flag that `--help` leaves out.
    pub(crate) help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effect {
    /// Sets a field, unless there is a file.
    Sets(Field),
    /// Sets a field of the iptables section and the same field of the nftables section, unless there is a file.
    SetsBoth(Field, Field),
    /// Sets a field, even if there is a file.
    Overrides(Field),
    /// Gives the port for a listener's address that lacks one.
    Port(Field),
    /// Controls the command itself, and has no field in the file.
    Controls(Control),
    /// kube-proxy accepts the flag and ignores it.
    Unused,
    /// kube-proxy has removed the flag.
    Retired { takes_value: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Control {
    ApiServer,
    Cleanup,
    Config,
    EndpointHealth,
    Help,
    InitOnly,
    Master,
    MaxConnectionSeries,
    NoApiDiscovery,
    NoConnectionCounts,
    ReloadConfig,
    Scheduler,
    StateDir,
    Version,
    WriteConfigTo,
}

impl Flag {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        FLAGS.iter().find(|flag| flag.name == name)
    }

    /// The flags that `--help` shows.
    pub(crate) fn listed() -> impl Iterator<Item = &'static Self> {
        FLAGS.iter().filter(|flag| !flag.help.is_empty())
    }

    /// What stands for the value in `--help`. Empty for a flag that needs none.
    pub(crate) fn placeholder(&self) -> &'static str {
        use Control::*;
        match self.effect {
            Effect::Sets(field) | Effect::SetsBoth(field, _) | Effect::Overrides(field) => {
                Fields::default().get(field).placeholder()
            }
            Effect::Controls(ApiServer | Master) => "URL",
            Effect::Controls(Config | WriteConfigTo) => "FILE",
            Effect::Controls(StateDir) => "DIR",
            Effect::Controls(Scheduler) => "NAME",
            Effect::Controls(EndpointHealth) => "MODE",
            Effect::Controls(MaxConnectionSeries) => "N",
            Effect::Controls(_) | Effect::Retired { takes_value: false } => "",
            Effect::Port(_) | Effect::Unused | Effect::Retired { takes_value: true } => "VALUE",
        }
    }

    /// The fields that the flag sets.
    pub(crate) fn fields(&self) -> Vec<Field> {
        match self.effect {
            Effect::Sets(field) | Effect::Overrides(field) => vec![field],
            Effect::SetsBoth(iptables, nftables) => vec![iptables, nftables],
            _ => Vec::new(),
        }
    }
}

const fn flag(name: &'static str, effect: Effect, help: &'static str) -> Flag {
    Flag { name, effect, help }
}

const RETIRED_SWITCH: Effect = Effect::Retired { takes_value: false };
const RETIRED_VALUE: Effect = Effect::Retired { takes_value: true };

#[rustfmt::skip]
pub(crate) const FLAGS: &[Flag] = {
    use Control::*;
    use Effect::{Controls, Overrides, Port, Sets, SetsBoth, Unused};
    use Field::*;
    &[
        flag("config", Controls(Config), "Read settings from this KubeProxyConfiguration file"),
        flag("reload-config", Controls(ReloadConfig), "Apply a changed file at once, not at the next start"),
        flag("master", Controls(Master), "Use this API server instead of the kubeconfig's"),
        flag("api-server", Controls(ApiServer), "An API server to use; repeat it or separate with commas"),
        flag("no-api-discovery", Controls(NoApiDiscovery), "Do not learn further API servers from the cluster"),
        flag("state-dir", Controls(StateDir), "Where to keep what must survive a restart"),
        flag("scheduler", Controls(Scheduler), "The default choice of endpoint: random, round-robin, source-hash or least-connections"),
        flag("endpoint-health", Controls(EndpointHealth), "What to do about failing endpoints: off, report (the default) or eject"),
        flag("no-connection-counts", Controls(NoConnectionCounts), "Do not count each Service's connections"),
        flag("max-connection-series", Controls(MaxConnectionSeries), "The most series of those counts that name a Service (default 2000)"),
        flag("cleanup", Controls(Cleanup), "Remove the proxy's rules and exit"),
        flag("init-only", Controls(InitOnly), "Do the set-up that needs full privileges and exit"),
        flag("write-config-to", Controls(WriteConfigTo), "Write the effective configuration and exit"),
        flag("version", Controls(Version), "Print the version and exit; --version=raw gives details"),
        flag("help", Controls(Help), "Print this text and exit"),

        flag("hostname-override", Overrides(HostnameOverride), "The name of this Node, if not the host name"),
        flag("v", Overrides(LogVerbosity), "How much to log: 2 adds debug lines, 5 traces"),
        flag("vmodule", Overrides(LogModules), "Higher log levels for single source files"),
        flag("logging-format", Overrides(LogFormat), "text or json"),
        flag("log-flush-frequency", Overrides(LogFlush), "How often to flush the log"),
        flag("log-json-info-buffer-size", Overrides(LogJsonBuffer), "Buffer for JSON lines"),
        flag("log-json-split-stream", Overrides(LogJsonSplit), "Send JSON lines other than errors to stdout"),
        flag("log-text-info-buffer-size", Overrides(LogTextBuffer), "Buffer for text lines"),
        flag("log-text-split-stream", Overrides(LogTextSplit), "Send text lines other than errors to stdout"),

        flag("kubeconfig", Sets(Kubeconfig), "The proxy's identity; also used if the file names none"),
        flag("proxy-mode", Sets(Mode), "Whose behaviour to keep: iptables, ipvs or nftables"),
        flag("bind-address", Sets(BindAddress), "Take this as the node's primary IP; nothing is bound to it"),
        flag("healthz-bind-address", Sets(HealthAddress), "IP and port for /healthz and /livez"),
        flag("metrics-bind-address", Sets(MetricsAddress), "IP and port for /metrics and /configz"),
        flag("bind-address-hard-fail", Sets(BindAddressHardFail), "Exit if either port cannot be opened"),
        flag("nodeport-addresses", Sets(NodePortAddresses), "Where NodePorts answer: CIDRs, primary, localhost, all"),
        flag("iptables-localhost-nodeports", Sets(LocalhostNodePorts), "In iptables mode, answer on 127.0.0.1 too"),
        flag("detect-local-mode", Sets(DetectLocalMode),
            "How to know a pod's traffic: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"),
        flag("cluster-cidr", Sets(ClusterCidr), "The pods' range, or one for each IP family"),
        flag("pod-bridge-interface", Sets(BridgeInterface), "The bridge that pods are attached to"),
        flag("pod-interface-name-prefix", Sets(InterfaceNamePrefix), "How the names of pods' interfaces begin"),
        flag("masquerade-all", SetsBoth(IptablesMasqueradeAll, NftablesMasqueradeAll),
            "Masquerade all traffic to cluster IPs"),
        flag("iptables-masquerade-bit", Sets(IptablesMasqueradeBit),
            "The packet mark's bit that asks for masquerading, except in nftables mode"),
        flag("iptables-sync-period", SetsBoth(IptablesSync, NftablesSync),
            "Half the time a change may wait before the proxy is unhealthy"),
        flag("iptables-min-sync-period", SetsBoth(IptablesMinSync, NftablesMinSync),
            "The least time between two updates of the rules"),
        flag("ipvs-sync-period", Sets(IpvsSync), "Replaces --iptables-sync-period in ipvs mode"),
        flag("ipvs-min-sync-period", Sets(IpvsMinSync), "Replaces --iptables-min-sync-period in ipvs mode"),
        flag("conntrack-max-per-core", Sets(ConntrackMaxPerCore), "Tracked connections per CPU; 0 leaves the limit"),
        flag("conntrack-min", Sets(ConntrackMin), "The lowest limit on tracked connections"),
        flag("conntrack-tcp-be-liberal", Sets(TcpBeLiberal), "Do not take out-of-window TCP segments for invalid"),
        flag("conntrack-tcp-timeout-established", Sets(TcpEstablished), "Life of an idle TCP entry; 0 leaves it"),
        flag("conntrack-tcp-timeout-close-wait", Sets(TcpCloseWait), "Life of a CLOSE_WAIT entry; 0 leaves it"),
        flag("conntrack-udp-timeout", Sets(UdpTimeout), "Life of an unanswered UDP entry; 0 leaves it"),
        flag("conntrack-udp-timeout-stream", Sets(UdpStreamTimeout), "Life of a two-way UDP entry; 0 leaves it"),
        flag("oom-score-adj", Sets(OomScoreAdj), "The process's oom_score_adj, from -1000 to 1000"),
        flag("feature-gates", Sets(FeatureGates), "Kubernetes feature gates, such as PreferSameTrafficDistribution"),

        flag("config-sync-period", Sets(ConfigSyncPeriod), "How often to replay the cached objects"),
        flag("kube-api-burst", Sets(Burst), "API requests allowed in a burst"),
        flag("kube-api-qps", Sets(Qps), "API requests allowed each second"),
        flag("kube-api-content-type", Sets(ContentType), "The API's wire format"),
        flag("ipvs-exclude-cidrs", Sets(IpvsExcludeCidrs), "IPVS services to leave alone"),
        flag("ipvs-scheduler", Sets(IpvsScheduler), "In ipvs mode, the default scheduler: rr, wrr, sh, mh, lc, wlc, sed or nq"),
        flag("ipvs-strict-arp", Sets(IpvsStrictArp), "Keep IPVS addresses out of ARP"),
        flag("ipvs-tcp-timeout", Sets(IpvsTcpTimeout), "Life of an idle IPVS TCP session"),
        flag("ipvs-tcpfin-timeout", Sets(IpvsTcpFinTimeout), "Life of an IPVS TCP session after a FIN"),
        flag("ipvs-udp-timeout", Sets(IpvsUdpTimeout), "Life of an IPVS UDP session"),
        flag("profiling", Sets(EnableProfiling), "Serve Go profiles"),
        flag("show-hidden-metrics-for-version", Sets(ShowHiddenMetrics), "Bring back deprecated metrics"),
        flag("boot-id-file", Unused, "Where to find the boot ID"),
        flag("machine-id-file", Unused, "Where to find the machine ID"),

        flag("healthz-port", Port(HealthAddress), ""),
        flag("metrics-port", Port(MetricsAddress), ""),

        flag("add-dir-header", RETIRED_SWITCH, ""),
        flag("alsologtostderr", RETIRED_SWITCH, ""),
        flag("cleanup-ipvs", RETIRED_SWITCH, ""),
        flag("conntrack-max", RETIRED_VALUE, ""),
        flag("log-backtrace-at", RETIRED_VALUE, ""),
        flag("log-dir", RETIRED_VALUE, ""),
        flag("log-file", RETIRED_VALUE, ""),
        flag("log-file-max-size", RETIRED_VALUE, ""),
        flag("logtostderr", RETIRED_SWITCH, ""),
        flag("one-output", RETIRED_SWITCH, ""),
        flag("proxy-port-range", RETIRED_VALUE, ""),
        flag("resource-container", RETIRED_VALUE, ""),
        flag("skip-headers", RETIRED_SWITCH, ""),
        flag("skip-log-headers", RETIRED_SWITCH, ""),
        flag("stderrthreshold", RETIRED_VALUE, ""),
        flag("udp-timeout", RETIRED_VALUE, ""),
    ]
};
