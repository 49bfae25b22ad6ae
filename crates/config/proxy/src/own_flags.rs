//! nodegate's own settings. kube-proxy's file has no fields for them, so only flags set them.

use routing::Scheduler;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OwnFlags {
    pub scheduler: Option<Scheduler>,
    pub endpoint_health: EndpointHealth,
    pub no_connection_counts: bool,
    pub max_connection_series: Option<u16>,
}

/// What the proxy does about endpoints that fail their clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EndpointHealth {
    /// Nothing.
    Off,
    /// It counts the failures and names the endpoints.
    #[default]
    Report,
    /// It also takes those that do not answer out of use.
    Eject,
}

impl EndpointHealth {
    pub(crate) const CHOICES: &str = "off, report or eject";

    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "off" => Some(Self::Off),
            "report" => Some(Self::Report),
            "eject" => Some(Self::Eject),
            _ => None,
        }
    }
}
