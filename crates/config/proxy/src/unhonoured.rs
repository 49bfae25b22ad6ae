//! Valid settings that have no effect in nodegate.

use routing::Scheduler;

use crate::draft::{Draft, Origin};
use crate::fields::{Field, Fields};
use crate::report::quoted;
use crate::{WarningKind, address, media_type};

/// Why nodegate makes no use of a field, if it does not.
pub(crate) fn reason(field: Field) -> Option<&'static str> {
    use Field::*;
    Some(match field {
        IpvsStrictArp => "it binds no Service address to an interface, and leaves the ARP sysctls alone",
        IpvsTcpTimeout | IpvsTcpFinTimeout | IpvsUdpTimeout => "the timeouts of the conntrack section apply",
        EnableProfiling => "there is no /debug/pprof",
        Qps | Burst => "it makes only a handful of requests, and has no rate limiter",
        ConfigSyncPeriod => "it works from changes, and never replays its cache",
        ShowHiddenMetrics => "it hides no metrics",
        LogFlush | LogJsonBuffer | LogTextBuffer => "each log line is written at once",
        LogJsonSplit | LogTextSplit => "the whole log goes to standard error",
        _ => return None,
    })
}

impl Fields {
    pub(crate) fn ipvs_scheduler_in_use(&self) -> Option<&str> {
        Some(self.ipvs_scheduler.trim())
            .filter(|name| !name.is_empty() && Field::IpvsScheduler.applies_in(&self.mode))
    }
}

impl Draft {
    pub(crate) fn warn_about_unhonoured(&mut self) {
        for &field in Field::ALL {
            let is_empty_list = self.fields.get(field).to_json().as_array().is_some_and(Vec::is_empty);
            if let Some(reason) = reason(field).or_else(|| self.unknown_media_type(field))
                && field.applies_in(&self.fields.mode)
                && !self.fields.is_default(field)
                && !is_empty_list
            {
                let predicate = format!("is {}, which nodegate cannot honour: {reason}", self.shown(field));
                self.warn_about(WarningKind::Unhonoured, field, predicate);
            }
        }
        self.warn_about_other_section(Field::IptablesMasqueradeAll, Field::NftablesMasqueradeAll);
        self.warn_about_other_section(Field::IptablesMasqueradeBit, Field::NftablesMasqueradeBit);
        self.warn_about_loopback();
        self.warn_about_schedulers();
    }

    fn warn_about_schedulers(&mut self) {
        let Some(name) = self.fields.ipvs_scheduler_in_use() else { return };
        let shown = quoted(name);
        match (Scheduler::of_ipvs(name), self.own_flags.scheduler) {
            (None, flag) => {
                let predicate = format!(
                    "is {shown}, which nodegate cannot honour: it uses {} instead; set it to rr, sh or lc, or remove it",
                    flag.unwrap_or_default()
                );
                self.warn_about(WarningKind::Unhonoured, Field::IpvsScheduler, predicate);
            }
            (Some(used), Some(flag)) if used != flag => {
                let predicate =
                    format!("is ignored because ipvs.scheduler is {shown}; change or remove that instead");
                self.warn(WarningKind::Overridden, Origin::Flag("scheduler"), "", predicate);
            }
            _ => {}
        }
    }

    fn unknown_media_type(&self, field: Field) -> Option<&'static str> {
        let list = match field {
            Field::ContentType => &self.fields.content_type,
            Field::AcceptContentTypes => &self.fields.accept_content_types,
            _ => return None,
        };
        (!list.is_empty() && media_type::first_known(list).is_none())
            .then_some("it reads only protobuf and JSON")
    }

    /// Warns if a masquerade setting is in the section that the mode does not read. That happens when
    /// someone switches the mode and forgets to move the setting, and it changes how traffic is masqueraded.
    fn warn_about_other_section(&mut self, one: Field, other: Field) {
        let (used, unused) = if one.applies_in(&self.fields.mode) { (one, other) } else { (other, one) };
        if !self.fields.is_default(unused) && self.shown(used) != self.shown(unused) {
            let place =
                if matches!(self.origin(unused), Origin::Flag(_)) { " in a --config file" } else { "" };
            let (value, mode, path) = (self.shown(unused), &self.fields.mode, used.path());
            let predicate =
                format!("is {value}, which has no effect in {mode} mode; set {path}{place} instead");
            self.warn_about(WarningKind::Unhonoured, unused, predicate);
        }
    }

    fn warn_about_loopback(&mut self) {
        let field = Field::NodePortAddresses;
        let is_loopback = |item: &&String| {
            *item == "localhost" || address::cidr(item).is_some_and(|net| net.addr().is_loopback())
        };
        if let Some(item) = self.fields.node_port_addresses.iter().flatten().find(is_loopback)
            && self.fields.mode != "iptables"
        {
            let reason = "NodePorts answer on loopback in iptables mode only";
            let predicate = format!("has {}, which nodegate cannot honour: {reason}", quoted(item));
            self.warn(WarningKind::Unhonoured, self.origin_of_item(field, item), field.path(), predicate);
        }
    }
}
