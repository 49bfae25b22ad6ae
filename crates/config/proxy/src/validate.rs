//! Checks a draft and turns it into precise types.
//!
//! A check that fails records why and gives `None`. Every check runs before any result is unwrapped,
//! so that all problems are reported at once.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use duration::GoDuration;
use ipnet::IpNet;
use logging::Format;

use crate::draft::{Draft, Origin};
use crate::fields::{Field, Fields};
use crate::flags::{Effect, FLAGS};
use crate::report::quoted;
use crate::{Config, Conntrack, LocalDetector, Mode, NodePortAddresses, address, suggest};

/// The kernel's limit on the name of an interface.
const LONGEST_INTERFACE_NAME: usize = 15;
const DETECT_LOCAL_MODES: [&str; 4] = ["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"];

impl Draft {
    pub(crate) fn validate(&mut self) -> Option<Config> {
        let fields = self.fields.clone();
        let modes = [Mode::Iptables, Mode::Ipvs, Mode::Nftables].map(|mode| (mode.name(), mode));
        let mode = self.one_of(Field::Mode, &fields.mode, &modes);
        let periods = self.periods(&fields, mode.unwrap_or(Mode::Iptables));
        // kube-proxy checks the iptables section's bit in every mode.
        let mut masquerade_bit =
            self.within(Field::IptablesMasqueradeBit, fields.iptables_masquerade_bit, 0..=31);
        if mode == Some(Mode::Nftables) {
            masquerade_bit =
                self.within(Field::NftablesMasqueradeBit, fields.nftables_masquerade_bit, 0..=31);
        }
        if mode == Some(Mode::Ipvs) {
            self.check_ipvs(&fields);
        }
        self.check_others(&fields);
        let bind_address =
            address::ip(&fields.bind_address).or_else(|| self.reject(Field::BindAddress, "an IP address"));
        let health_address = self.listener(Field::HealthAddress, &fields.health_address);
        let metrics_address = self.listener(Field::MetricsAddress, &fields.metrics_address);
        let oom_score_adj = self.within(Field::OomScoreAdj, fields.oom_score_adj, -1000..=1000);
        let local_detector = self.local_detector(&fields);
        let node_port_addresses = self.node_port_addresses(&fields);
        let conntrack = self.conntrack(&fields);
        let logging = self.logging(&fields);
        Some(Config {
            mode: mode?,
            masquerade_bit: masquerade_bit?,
            sync_period: periods?.0,
            min_sync_period: periods?.1,
            local_detector: local_detector?,
            node_port_addresses,
            bind_address: bind_address?,
            health_address: health_address?,
            metrics_address: metrics_address?,
            conntrack: conntrack?,
            oom_score_adj: oom_score_adj?,
            logging: logging?,
            own_flags: self.own_flags,
            fields: without_unused_sections(fields),
        })
    }

    fn periods(&mut self, fields: &Fields, mode: Mode) -> Option<(Duration, Duration)> {
        let [sync_field, min_field] = mode.period_fields();
        let (sync, min) = match mode {
            Mode::Iptables => (fields.iptables_sync, fields.iptables_min_sync),
            Mode::Ipvs => (fields.ipvs_sync, fields.ipvs_min_sync),
            Mode::Nftables => (fields.nftables_sync, fields.nftables_min_sync),
        };
        let periods = self.positive(sync_field, sync).zip(self.not_negative(min_field, min))?;
        if min > sync && !self.unreadable.contains(&sync_field) {
            return self.reject(min_field, format!("at most the sync period, which is {sync}"));
        }
        Some(periods)
    }

    fn check_ipvs(&mut self, fields: &Fields) {
        self.not_negative(Field::IpvsTcpTimeout, fields.ipvs_tcp_timeout);
        self.not_negative(Field::IpvsTcpFinTimeout, fields.ipvs_tcp_fin_timeout);
        self.not_negative(Field::IpvsUdpTimeout, fields.ipvs_udp_timeout);
        for item in fields.ipvs_exclude_cidrs.iter().flatten() {
            self.cidr(Field::IpvsExcludeCidrs, item, "");
        }
    }

    fn check_others(&mut self, fields: &Fields) {
        self.positive(Field::ConfigSyncPeriod, fields.config_sync_period);
        self.count(Field::Burst, fields.burst);
        if !fields.hostname_override.is_empty() && fields.hostname_override.trim().is_empty() {
            self.reject::<()>(Field::HostnameOverride, "the name of a Node");
        }
    }

    fn local_detector(&mut self, fields: &Fields) -> Option<LocalDetector> {
        match fields.detect_local_mode.as_str() {
            "ClusterCIDR" => self.cluster_cidrs(fields).map(LocalDetector::ClusterCidr),
            "NodeCIDR" => Some(LocalDetector::NodeCidr),
            "BridgeInterface" => self
                .interface(Field::BridgeInterface, &fields.bridge_interface)
                .map(LocalDetector::BridgeInterface),
            "InterfaceNamePrefix" => self
                .interface(Field::InterfaceNamePrefix, &fields.interface_name_prefix)
                .map(LocalDetector::InterfaceNamePrefix),
            other => self.reject_name(Field::DetectLocalMode, other, &DETECT_LOCAL_MODES),
        }
    }

    fn cluster_cidrs(&mut self, fields: &Fields) -> Option<Vec<IpNet>> {
        if fields.cluster_cidr.is_empty() {
            return Some(Vec::new());
        }
        let cidrs: Option<Vec<_>> = fields.cluster_cidr.split(',').map(address::cidr).collect();
        match cidrs.as_deref() {
            Some([_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)]) => cidrs,
            _ => self
                .reject(Field::ClusterCidr, "one CIDR, or an IPv4 and an IPv6 one with only a comma between"),
        }
    }

    fn interface(&mut self, field: Field, name: &str) -> Option<String> {
        if name.is_empty() && !self.unreadable.contains(&field) {
            let origin = self.origin(Field::DetectLocalMode);
            let needed = match (origin, FLAGS.iter().find(|flag| flag.effect == Effect::Sets(field))) {
                (Origin::Flag(_), Some(flag)) => format!("--{}", flag.name),
                _ => field.path().to_owned(),
            };
            let predicate =
                format!("is {}, which needs {needed}; set it", self.shown(Field::DetectLocalMode));
            self.fail(origin, Field::DetectLocalMode.path(), predicate);
            return None;
        }
        let stem = name.strip_suffix(['+', '*']).unwrap_or(name);
        let is_odd = |c: char| !c.is_ascii_graphic() || "\"\\*/:".contains(c);
        if name.len() > LONGEST_INTERFACE_NAME || stem.contains(is_odd) || stem.is_empty() && !name.is_empty()
        {
            let length = format!("at most {LONGEST_INTERFACE_NAME} bytes long");
            return self.reject(field, format!("an interface's name as `ip link` shows it, {length}"));
        }
        Some(name.to_owned())
    }

    fn node_port_addresses(&mut self, fields: &Fields) -> NodePortAddresses {
        let items = fields.node_port_addresses.as_deref().unwrap_or_default();
        let (mut all, mut primary, mut cidrs) = (items.is_empty(), false, Vec::new());
        for item in items {
            match item.as_str() {
                "all" => all = true,
                "primary" => primary = true,
                "localhost" => cidrs.extend(["127.0.0.0/8", "::1/128"].into_iter().filter_map(address::cidr)),
                _ => cidrs.extend(self.cidr(Field::NodePortAddresses, item, "primary, localhost, all or ")),
            }
        }
        if all { NodePortAddresses::All } else { NodePortAddresses::Only { primary, cidrs } }
    }

    fn conntrack(&mut self, fields: &Fields) -> Option<Conntrack> {
        let max_per_core = self.count(Field::ConntrackMaxPerCore, fields.conntrack_max_per_core);
        let min = self.count(Field::ConntrackMin, fields.conntrack_min);
        let [established, close_wait, udp, udp_stream] = [
            (Field::TcpEstablished, fields.tcp_established),
            (Field::TcpCloseWait, fields.tcp_close_wait),
            (Field::UdpTimeout, fields.udp_timeout),
            (Field::UdpStreamTimeout, fields.udp_stream_timeout),
        ]
        .map(|(field, timeout)| self.not_negative(field, timeout).filter(|timeout| !timeout.is_zero()));
        Some(Conntrack {
            max_per_core: max_per_core?,
            min: min?,
            tcp_established_timeout: established,
            tcp_close_wait_timeout: close_wait,
            udp_timeout: udp,
            udp_stream_timeout: udp_stream,
            tcp_be_liberal: fields.tcp_be_liberal,
        })
    }

    fn logging(&mut self, fields: &Fields) -> Option<logging::Settings> {
        if fields.log_modules.iter().any(|module| module.pattern.is_empty()) {
            self.reject::<()>(Field::LogModules, "a list with no empty pattern");
        }
        let formats = [("text", Format::Text), ("json", Format::Json)];
        let format = self.one_of(Field::LogFormat, &fields.log_format, &formats)?;
        Some(logging::Settings {
            least_severity: None,
            format,
            verbosity: fields.log_verbosity,
            modules: fields.log_modules.clone(),
        })
    }

    fn one_of<T: Copy>(&mut self, field: Field, text: &str, choices: &[(&str, T)]) -> Option<T> {
        let chosen = choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice);
        chosen.or_else(|| self.reject_name(field, text, &Vec::from_iter(choices.iter().map(|it| it.0))))
    }

    fn reject_name<T>(&mut self, field: Field, text: &str, names: &[&str]) -> Option<T> {
        let meant =
            suggest::closest(text, names.iter().copied()).map(|name| format!("; did you mean {name}?"));
        self.reject(field, format!("one of {}{}", names.join(", "), meant.unwrap_or_default()))
    }

    fn within<T: TryFrom<i32>>(&mut self, field: Field, value: i32, range: RangeInclusive<i32>) -> Option<T> {
        let valid = T::try_from(value).ok().filter(|_| range.contains(&value));
        valid.or_else(|| self.reject(field, format!("between {} and {}", range.start(), range.end())))
    }

    fn count(&mut self, field: Field, value: i32) -> Option<u32> {
        value.try_into().ok().or_else(|| self.reject(field, "zero or more"))
    }

    fn not_negative(&mut self, field: Field, value: GoDuration) -> Option<Duration> {
        value.to_std().or_else(|| self.reject(field, "zero or more"))
    }

    fn positive(&mut self, field: Field, value: GoDuration) -> Option<Duration> {
        value.to_std().filter(|duration| !duration.is_zero()).or_else(|| self.reject(field, "more than zero"))
    }

    fn listener(&mut self, field: Field, text: &str) -> Option<SocketAddr> {
        address::socket(text).or_else(|| {
            self.reject(field, "an IP address with an optional port, such as 0.0.0.0:9000 or [::]:9000")
        })
    }

    /// `alternatives` is what else the item may be, ending in "or ".
    fn cidr(&mut self, field: Field, item: &str, alternatives: &str) -> Option<IpNet> {
        let cidr = address::cidr(item);
        if cidr.is_none() {
            let expectation = format!("{alternatives}a CIDR, such as 198.51.100.0/24");
            let predicate = format!("has {}, but each item must be {expectation}", quoted(item));
            self.fail(self.origin_of_item(field, item), field.path(), predicate);
        }
        cidr
    }
}

/// kube-proxy keeps one pair of periods and one `masqueradeAll`, and writes zeros in the other modes' sections.
fn without_unused_sections(mut fields: Fields) -> Fields {
    for (mode, sync, min_sync) in [
        (Mode::Iptables, &mut fields.iptables_sync, &mut fields.iptables_min_sync),
        (Mode::Ipvs, &mut fields.ipvs_sync, &mut fields.ipvs_min_sync),
        (Mode::Nftables, &mut fields.nftables_sync, &mut fields.nftables_min_sync),
    ] {
        if fields.mode != mode.name() {
            (*sync, *min_sync) = (GoDuration::ZERO, GoDuration::ZERO);
        }
    }
    fields.iptables_masquerade_all &= Field::IptablesMasqueradeAll.applies_in(&fields.mode);
    fields.nftables_masquerade_all &= Field::NftablesMasqueradeAll.applies_in(&fields.mode);
    fields
}
