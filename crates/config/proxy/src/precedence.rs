//! Decides between flags and the file, then fills in the defaults that depend on other settings.

use routing::Scheduler;

use crate::draft::{Draft, Origin};
use crate::fields::{Field, HEALTH_PORT, METRICS_PORT};
use crate::flags::{Argument, Control, Effect, Flag};
use crate::value::FieldType;
use crate::{EndpointHealth, WarningKind, address};

/// The fields that keep their value when their flag is empty, as in `--proxy-mode=`.
const IGNORES_EMPTY: &[Field] = &[
    Field::BindAddress,
    Field::DetectLocalMode,
    Field::HealthAddress,
    Field::HostnameOverride,
    Field::MetricsAddress,
    Field::Mode,
];

impl Draft {
    pub(crate) fn apply_flags(&mut self, arguments: &[Argument]) {
        let file_names_kubeconfig = !self.fields.kubeconfig.is_empty();
        // The first `vmodule` pattern that matches applies, so the flags' patterns go before the file's.
        let file_modules = std::mem::take(&mut self.fields.log_modules);
        for argument @ Argument { flag, value } in arguments {
            match flag.effect {
                Effect::Controls(Control::Scheduler) => self.own_flags.scheduler = Scheduler::named(value),
                Effect::Controls(Control::EndpointHealth) => {
                    self.own_flags.endpoint_health = EndpointHealth::named(value).unwrap_or_default();
                }
                Effect::Controls(Control::NoConnectionCounts) => {
                    self.own_flags.no_connection_counts = bool::from_flag(value) == Some(true);
                }
                Effect::Controls(Control::MaxConnectionSeries) => {
                    self.own_flags.max_connection_series = value.parse().ok();
                }
                Effect::Controls(_) | Effect::Unused => {}
                Effect::Retired { .. } => {
                    let predicate = "was retired from kube-proxy and is ignored; remove it";
                    self.warn(WarningKind::Retired, Origin::Flag(flag.name), "", predicate);
                }
                Effect::Overrides(_) => self.assign(argument),
                // kube-proxy ignores this flag whenever there is a file, which would run the proxy under another identity.
                Effect::Sets(Field::Kubeconfig) if !file_names_kubeconfig => self.assign(argument),
                Effect::Sets(Field::Kubeconfig) if *value == self.fields.kubeconfig => {}
                _ if self.file.is_some() => self.warn_overridden(flag),
                _ => self.assign(argument),
            }
        }
        self.fields.log_modules.extend(file_modules);
    }

    fn assign(&mut self, Argument { flag, value }: &Argument) {
        for field in flag.fields() {
            let is_ignored = value.is_empty() && IGNORES_EMPTY.contains(&field);
            if !is_ignored && self.fields.get_mut(field).read_flag(value) {
                self.origins.insert(field, Origin::Flag(flag.name));
            }
        }
    }

    fn warn_overridden(&mut self, flag: &'static Flag) {
        let field = match flag.effect {
            Effect::SetsBoth(_, nftables) if nftables.applies_in(&self.fields.mode) => nftables,
            Effect::Sets(field) | Effect::SetsBoth(field, _) | Effect::Port(field) => field,
            _ => return,
        };
        let file = self.file.as_deref().unwrap_or_default();
        let predicate = format!("is ignored because of --config; set {} in {file} instead", field.path());
        self.warn(WarningKind::Overridden, Origin::Flag(flag.name), "", predicate);
    }

    /// Fills in the values that depend on other settings, and drops the retired ones.
    pub(crate) fn complete(&mut self, arguments: &[Argument]) {
        self.complete_listener(Field::HealthAddress, "::", HEALTH_PORT, arguments);
        self.complete_listener(Field::MetricsAddress, "::1", METRICS_PORT, arguments);
        if self.fields.mode == "userspace" {
            let predicate = "is 'userspace', which was retired from kube-proxy; iptables is used instead";
            self.warn_about(WarningKind::Retired, Field::Mode, predicate);
            self.fields.reset(Field::Mode);
        }
        if !self.fields.port_range.is_empty() {
            let predicate = "was retired with the userspace mode and is ignored; remove it";
            self.warn_about(WarningKind::Retired, Field::PortRange, predicate);
            self.fields.reset(Field::PortRange);
        }
        if self.fields.mode == "nftables"
            && self.fields.node_port_addresses.as_ref().is_none_or(Vec::is_empty)
        {
            self.fields.node_port_addresses = Some(vec!["primary".to_owned()]);
        }
        let name = self.fields.hostname_override.trim().to_lowercase();
        if matches!(self.origin(Field::HostnameOverride), Origin::Flag(_)) && !name.is_empty() {
            self.fields.hostname_override = name;
        }
    }

    /// Adds a port to a listener that is a bare IP address. `ipv6` is its default on an IPv6 node.
    fn complete_listener(&mut self, field: Field, ipv6: &str, default_port: i32, arguments: &[Argument]) {
        // Only a file's bindAddress moves the listeners to IPv6; the flag does not.
        let is_ipv6 =
            self.file.is_some() && address::ip(&self.fields.bind_address).is_some_and(|ip| ip.is_ipv6());
        let is_unset = self.origin(field) == Origin::Default;
        let port_flag = arguments
            .iter()
            .rfind(|argument| self.file.is_none() && argument.flag.effect == Effect::Port(field));
        let port = port_flag.and_then(|argument| i32::from_flag(&argument.value)).unwrap_or(default_port);
        let listener = match field {
            Field::HealthAddress => &mut self.fields.health_address,
            _ => &mut self.fields.metrics_address,
        };
        match (address::with_port(if is_ipv6 && is_unset { ipv6 } else { listener }, port), port_flag) {
            (Some(complete), _) => *listener = complete,
            (None, Some(Argument { flag, .. })) => {
                let instead = flag.name.replace("port", "bind-address");
                let predicate =
                    format!("was retired from kube-proxy and is ignored; put the port in --{instead}");
                self.warn(WarningKind::Retired, Origin::Flag(flag.name), "", predicate);
            }
            (None, None) => {}
        }
    }
}
