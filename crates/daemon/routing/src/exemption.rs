//! The Services and EndpointSlices that the proxy leaves alone.

/// The proxy ignores objects with either label: they are headless, or belong to another proxy.
pub const SKIPPED_LABELS: [&str; 2] =
    ["service.kubernetes.io/headless", "service.kubernetes.io/service-proxy-name"];

/// The one of [`SKIPPED_LABELS`] that an object has, if any.
pub fn skipping_label(metadata: &api::ObjectMeta) -> Option<&'static str> {
    SKIPPED_LABELS.into_iter().find(|label| metadata.labels.contains_key(*label))
}

/// Why the proxy does not handle a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exemption {
    /// It is of type ExternalName, which only DNS implements.
    ExternalName,
    /// It has `clusterIP: None`.
    Headless,
    /// It has this one of [`SKIPPED_LABELS`].
    Labelled(&'static str),
}

impl Exemption {
    /// The one that applies to `service`, if any does.
    pub fn of(api::Service { metadata, spec, .. }: &api::Service) -> Option<Self> {
        if spec.r#type == "ExternalName" {
            Some(Self::ExternalName)
        } else if spec.cluster_ips.first().unwrap_or(&spec.cluster_ip) == "None" {
            Some(Self::Headless)
        } else {
            skipping_label(metadata).map(Self::Labelled)
        }
    }
}
