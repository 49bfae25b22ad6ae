//! The ConfigMap that holds the record. It also serves as a lock: a run stops once another has written it.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ObjectMeta;
use model::{Api, Component, KUBE_SYSTEM, ObjectRef, Query, Source};

use crate::error::{Error, Result};
use crate::record::Record;

const KEY: &str = "record.json";
/// The API server's limit on a ConfigMap.
const MAX_LEN: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct RecordStore {
    pub reference: ObjectRef,
    /// As last read or written. `None` while there is no such ConfigMap.
    resource_version: Option<String>,
    /// A random name for this run. With it, even an unchanged record is a change that an earlier run notices.
    run: String,
}

impl RecordStore {
    pub fn load(source: &Source, component: Component) -> Result<(Self, Option<Record>)> {
        let reference =
            ObjectRef::of::<ConfigMap>(KUBE_SYSTEM, &format!("{}-install", component.object_name()));
        let map: Option<ConfigMap> = source.first(&Query::new(reference.clone()))?;
        let text =
            map.as_ref().map(|map| map.data.as_ref().and_then(|it| it.get(KEY)).map_or("", String::as_str));
        let record = text.map(Record::from_json).transpose();
        let record = record.map_err(|cause| Error::stopped(format_args!("{reference} {cause}")))?;
        let resource_version = map.and_then(|map| map.metadata.resource_version);
        Ok((Self { reference, resource_version, run: format!("{:08x}", fastrand::u32(..)) }, record))
    }

    pub fn save(&mut self, api: &Api, record: &Record) -> Result<()> {
        let (at, content) = (&self.reference, record.to_json(&self.run));
        if content.len() > MAX_LEN {
            return Err(Error::stopped(
                "the backup would exceed a ConfigMap's 1 MiB; make the old daemon's ConfigMaps smaller",
            ));
        }
        let (name, resource_version) = (Some(at.name().to_owned()), self.resource_version.clone());
        let metadata = ObjectMeta { name, resource_version, ..ObjectMeta::default() };
        let map =
            ConfigMap { metadata, data: Some([(KEY.to_owned(), content)].into()), ..ConfigMap::default() };
        let saved = match if self.resource_version.is_some() {
            api.replace(at, &map)
        } else {
            api.create(at, &map)
        } {
            // A request that is repeated after a broken connection conflicts with its own first attempt.
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                api.get::<ConfigMap>(at)?.filter(|live| live.data == map.data).ok_or(Error::Superseded)?
            }
            outcome => outcome?,
        };
        self.resource_version = saved.metadata.resource_version;
        Ok(())
    }

    /// Fails if another run has written the record since this one did.
    pub fn check_not_superseded(&self, api: &Api) -> Result<()> {
        let live = api.get::<ConfigMap>(&self.reference)?.and_then(|map| map.metadata.resource_version);
        if live == self.resource_version { Ok(()) } else { Err(Error::Superseded) }
    }

    pub fn delete(&mut self, api: &Api) -> Result<()> {
        self.check_not_superseded(api)?;
        api.delete(&self.reference)?;
        self.resource_version = None;
        Ok(())
    }
}
