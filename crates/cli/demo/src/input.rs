//! Picks the Services that a proxy would carry out of a file, and notes what is skipped.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use api::SERVICE_LABEL;
use files::{Object, Place};
use k8s_openapi::api::core::v1 as core;
use model::{FileSet, Query, Source, Workload, WorkloadKind};
use routing::Exemption;
use service_model::{Service, read_services, read_slices, read_templates};
use terminal::short_list;

/// Bounds the work that is done before the limits on addresses and pods can be checked.
const MAX_OBJECTS: usize = 1000;

#[derive(Default)]
pub struct Input {
    /// The Services that get rules, each with its slices, in the file's order.
    pub services: Vec<Service>,
    /// The Pods and the workloads, whose containers define named ports.
    pub workloads: Vec<Workload>,
    /// What was skipped or assumed.
    pub notes: Vec<String>,
}

pub fn over_limit(limit: usize, what: &str) -> String {
    format!("needs more than the demo's limit of {limit} {what}; use a part of it, such as one namespace")
}

impl Input {
    /// Errors call the input `name`.
    pub fn read(bytes: &[u8], name: &str) -> Result<Self> {
        let files = files::parse(bytes, name)?;
        let mut input = Self::default();
        let (used, skipped): (Vec<_>, Vec<_>) =
            files.objects.iter().partition(|it| is_service(it) || it.kind == "EndpointSlice");
        ensure!(
            used.len() <= MAX_OBJECTS,
            "{name}: {}",
            over_limit(MAX_OBJECTS, "Services and EndpointSlices")
        );
        let skipped = count_kinds(&skipped);
        if !used.iter().any(|it| is_service(it)) {
            let only = skipped.map(|kinds| format!(", only {kinds}")).unwrap_or_default();
            let fix = "add one, or use the output of `kubectl get services,endpointslices -o yaml`";
            bail!("{name}: holds no Service{only}; {fix}");
        }
        input.notes.extend(skipped.map(|kinds| format!("Skipped, as a proxy does not read them: {kinds}.")));
        input.notes.extend(used.into_iter().filter(|it| is_service(it)).flat_map(unknown_fields));

        let files = FileSet::new(files, Some("default"));
        input.notes.extend(files.objects().filter(|it| is_service(it)).flat_map(repeats));
        input.workloads.extend(files.select(&WorkloadKind::Pod.within("")).filter_map(|(_, pod)| pod.ok()));
        input.workloads.extend(read_templates(&files).filter_map(|(_, template)| template.ok()));
        let source = Source::Files(files);
        input.services = read_services(&source, &Query::all(), |_| true)?;
        for service in &input.services {
            refuse_special(&service.place, service.addresses().chain(service.requested_balancer_ip()))?;
        }
        input.attach_slices(&source)?;
        let exempt: Vec<_> = input.services.iter().filter_map(exemption).collect();
        input.services.retain(|service| exemption(service).is_none());
        let reasons = short_list(&exempt);
        ensure!(
            !input.services.is_empty(),
            "{name}: has no Service that needs a proxy ({reasons}); add an ordinary one"
        );
        input.notes.extend(exempt.iter().map(|reason| format!("{reason}: no rules.")));
        Ok(input)
    }

    fn attach_slices(&mut self, source: &Source) -> Result<()> {
        for slice in read_slices(source, &Query::all())? {
            refuse_special(&slice.place, slice.addresses())?;
            let skipped = format!("Skipped EndpointSlice {}", slice.object.metadata.name);
            match self.services.iter_mut().find(|it| slice.service().as_ref() == Some(&it.name)) {
                None => self
                    .notes
                    .push(format!("{skipped}: its label {SERVICE_LABEL} names no Service of its namespace.")),
                Some(_) if slice.object.address_type == "FQDN" => {
                    self.notes.push(format!("{skipped}: it holds names."))
                }
                Some(service) => service.slices.push(slice),
            }
        }
        Ok(())
    }
}

/// Knative, for one, has a kind of the same name.
fn is_service(object: &Object) -> bool {
    object.kind == "Service" && !object.api_version.contains('/')
}

/// Such as "2 Deployment, 1 Ingress".
fn count_kinds(objects: &[&Object]) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for Object { kind, api_version, .. } in objects {
        let label = if kind == "Service" { format!("Service of {api_version}") } else { kind.clone() };
        *counts.entry(label).or_default() += 1;
    }
    (!counts.is_empty())
        .then(|| Vec::from_iter(counts.iter().map(|(kind, n)| format!("{n} {kind}"))).join(", "))
}

/// A note if a Service comes twice, and one for each of its keys that does.
fn repeats(service: &Object) -> impl Iterator<Item = String> {
    let Object { namespace, name, place, .. } = service;
    let whole = format!("Service {namespace}/{name} comes again on line {}; that one is used.", place.line);
    let keys = service.duplicate_keys.iter();
    keys.map(|it| {
        format!("Line {}: ignored {:?}, as line {} sets it again.", it.dropped_line, it.key, it.line)
    })
    .chain(service.is_repeated.then_some(whole))
}

/// A note for each misspelt or misplaced field of a Service.
fn unknown_fields(service: &Object) -> Vec<String> {
    let (mut notes, line) = (Vec::new(), service.place.line);
    // A Service that cannot be parsed is reported when it is read.
    let _: Result<core::Service, _> =
        serde_ignored::deserialize(&mut serde_json::Deserializer::from_str(service.json()), |path| {
            let path = path.to_string().replace("?.", "");
            notes.push(format!(
                "The Service on line {line}: ignored {path}; check its spelling and indentation."
            ));
        });
    notes
}

/// Why a Service gets no rules, if it gets none.
fn exemption(service: &Service) -> Option<String> {
    let reason = match Exemption::of(&service.object)? {
        Exemption::ExternalName => "is an ExternalName, which DNS alone answers",
        Exemption::Headless => "is headless, so clients get its pods' addresses from DNS",
        Exemption::Labelled(_) => "is labelled for another proxy",
    };
    Some(format!("{} {reason}", service.name))
}

/// The demo can neither give a pod such an address nor route to one.
fn refuse_special(place: &Option<Place>, mut addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let is_link_scoped = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let special = addresses
        .find(|ip| is_link_scoped(ip) || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified());
    let Some((place, ip)) = place.as_ref().zip(special) else { return Ok(()) };
    bail!("{place}: {ip} is a loopback, link-local, multicast or other special address; use an ordinary one")
}
