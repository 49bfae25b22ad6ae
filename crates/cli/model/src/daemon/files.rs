//! Reads a daemon's files and variables from the ConfigMaps and Secrets that they come from.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::{Daemon, Mounted, has_variable};
use crate::{Error, Object, ObjectRef};

/// Gets a ConfigMap or a Secret, as [`Source::require`](crate::Source::require) does.
pub type Fetch<'a> = &'a dyn Fn(&ObjectRef) -> Result<Object, Error>;

/// A file in a daemon's container. It has no `Debug`, since it may hold a private key.
#[derive(Clone)]
pub struct File {
    /// Its bytes.
    pub content: Vec<u8>,
    /// The ConfigMap or Secret that holds it, or the workload if it is an annotation of its pods.
    pub object: ObjectRef,
    /// Its key in that object.
    pub key: String,
}

/// Why something about a daemon could not be worked out. Displays as a clause, without a full stop.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    /// It is in a file at this path on each node.
    #[error("{0} is a file on the nodes")]
    OnHost(String),
    /// The file does not exist, so the daemon will not find it either.
    #[error("{0}")]
    Missing(String),
    /// The file exists, but the daemon will refuse it.
    #[error("{0}")]
    Invalid(String),
    /// The daemon may well have it, but it cannot be seen from here.
    #[error("{0}")]
    Hidden(String),
}

impl Unresolved {
    pub(super) fn only_in_pod(what: &str) -> Self {
        Self::Hidden(format!("{what} is only known inside the pod"))
    }
}

impl Daemon {
    /// The file at `path` in the daemon's container.
    pub fn read_file(&self, path: &str, fetch: Fetch<'_>) -> Result<File, Unresolved> {
        let namespace = self.workload.namespace();
        let (object, key) = match self.mounted_at(path) {
            _ if has_variable(path) => return Err(Unresolved::only_in_pod(path)),
            Some(Mounted::ConfigMap { name, key }) => (ObjectRef::of::<ConfigMap>(namespace, &name), key),
            Some(Mounted::Secret { name, key }) => (ObjectRef::of::<Secret>(namespace, &name), key),
            Some(Mounted::Annotation(key)) => {
                let content =
                    self.workload.pod_annotations.get(&key).cloned().unwrap_or_default().into_bytes();
                return Ok(File { content, object: self.workload.reference.clone(), key });
            }
            Some(Mounted::Host(path)) => return Err(Unresolved::OnHost(path)),
            Some(Mounted::Unlisted { volume }) => {
                return Err(Unresolved::Missing(format!(
                    "the volume {volume} lists no file that becomes {path}"
                )));
            }
            Some(Mounted::Token | Mounted::Other { .. }) => {
                return Err(Unresolved::Hidden(format!("{path} is in a volume that only the pod can read")));
            }
            None => {
                return Err(Unresolved::Hidden(format!(
                    "{path} is in no volume, so it has to be in the image"
                )));
            }
        };
        let title = format!("{} {}", object.kind, object.name());
        if key.is_empty() {
            return Err(Unresolved::Missing(format!(
                "{path} is the folder of the {title}, not a file in it"
            )));
        }
        let content = read_key(&object, &key, fetch)?;
        let content = content.ok_or_else(|| Unresolved::Missing(format!("the {title} has no key {key}")))?;
        Ok(File { content, object, key })
    }

    /// The value of a variable, from the manifest or from a ConfigMap. `None` if the container does not set it.
    pub fn read_variable(&self, name: &str, fetch: Fetch<'_>) -> Result<Option<String>, Unresolved> {
        let hidden = || Unresolved::only_in_pod(name);
        let from_map = |map: &str, key: &str| match read_key(
            &ObjectRef::of::<ConfigMap>(self.workload.namespace(), map),
            key,
            fetch,
        ) {
            Ok(value) => Ok(value.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())),
            // The reference is optional, or else the pod does not start at all.
            Err(Unresolved::Missing(_)) => Ok(None),
            Err(_) => Err(hidden()),
        };
        if let Some(variable) = self.variable(name) {
            let Some(source) = &variable.value_from else {
                return Ok(Some(variable.value.clone().unwrap_or_default()));
            };
            let reference = source.config_map_key_ref.as_ref().ok_or_else(hidden)?;
            return from_map(&reference.name, &reference.key);
        }
        // A later source overrides an earlier one.
        for source in self.container.env_from.iter().flatten().rev() {
            let Some(key) = name.strip_prefix(source.prefix.as_deref().unwrap_or_default()) else { continue };
            if let Some(value) = from_map(&source.config_map_ref.as_ref().ok_or_else(hidden)?.name, key)? {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }
}

fn read_key(reference: &ObjectRef, key: &str, fetch: Fetch<'_>) -> Result<Option<Vec<u8>>, Unresolved> {
    let title = format!("{} {}", reference.kind, reference.name());
    let object = fetch(reference).map_err(|error| match error {
        Error::NotInCluster(_) => Unresolved::Missing(format!("the {title} does not exist")),
        other => Unresolved::Hidden(other.to_string()),
    })?;
    let data = match reference.is::<Secret>() {
        true => object.cast::<Secret>().map(|it| (it.string_data, it.data)),
        false => object.cast::<ConfigMap>().map(|it| (it.data, it.binary_data)),
    };
    let (text, binary) =
        data.ok_or_else(|| Unresolved::Hidden(format!("the data of the {title} is not valid")))?;
    Ok(text
        .and_then(|mut it| it.remove(key))
        .map(String::into_bytes)
        .or_else(|| Some(binary?.remove(key)?.0)))
}
