//! Reads Services, EndpointSlices and pod templates from a cluster or from files.

use anyhow::{Result, anyhow};
use files::Place;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{FileSet, Query, Source, Typed, Workload};

use crate::service::Service;
use crate::slice::Slice;
use crate::validate;

/// The Services that match `query` and `is_wanted`, without slices. Fails if one from a file is invalid.
pub fn read_services(
    source: &Source,
    query: &Query<core::Service>,
    is_wanted: impl Fn(&Service) -> bool,
) -> Result<Vec<Service>> {
    let services = read(source, query, |object, place| Some(Service::new(object, place)).filter(&is_wanted))?;
    for service in &services {
        let Some(place) = &service.place else { continue };
        validate::service(service).map_err(|error| anyhow!("{place}: Service {}: {error}", service.name))?;
    }
    Ok(services)
}

/// The slices that match `query`. Fails if one from a file is invalid.
pub fn read_slices(source: &Source, query: &Query<EndpointSlice>) -> Result<Vec<Slice>> {
    let mut slices = read(source, query, |object, place| Some(Slice::new(object, place)))?;
    for (index, Slice { object, place, .. }) in slices.iter_mut().enumerate() {
        let Some(place) = place else { continue };
        validate::slice(object).map_err(|error| anyhow!("{place}: EndpointSlice: {error}"))?;
        // A manifest may have only a generateName, and the router tells slices apart by name.
        if object.metadata.name.is_empty() {
            object.metadata.name = format!("#{index}");
        }
    }
    Ok(slices)
}

/// The namespace and the result of parsing for each object in the files that has a pod template. It may be of any
/// kind, such as an Argo Rollout.
pub fn read_templates(files: &FileSet) -> impl Iterator<Item = (&str, Result<Workload, files::Error>)> {
    let has_template = |it: &&files::Object| it.kind != "Pod" && it.json().contains(r#""containers":["#);
    let read = |it: &files::Object| Workload::from_tree(&it.tree()).map_err(|cause| it.error(cause));
    files.objects().filter(has_template).map(move |object| (&*object.namespace, read(object)))
}

/// Like [`Source::filter_map`], but `convert` also gets the place of an object from a file.
fn read<K: Typed, T>(
    source: &Source,
    query: &Query<K>,
    convert: impl Fn(K, Option<Place>) -> Option<T>,
) -> Result<Vec<T>, model::Error> {
    let Some(files) = source.files() else { return source.filter_map(query, |it| convert(it, None)) };
    let converted = files.select(query).map(|(object, it)| Ok(convert(it?, Some(object.place.clone()))));
    converted.filter_map(Result::transpose).collect()
}
