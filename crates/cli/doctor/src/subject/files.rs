//! Reads a file of a daemon's container from the ConfigMap or Secret that it comes from.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ops::daemons::{Daemon, Source, is_unresolved};
use serde_json::Value;

use crate::inventory::{Inventory, Kind};

/// No `Debug`, since it may hold a key.
pub struct File {
    pub content: Vec<u8>,
    /// The ConfigMap or Secret that holds it.
    pub holder: (Kind, String),
    pub key: String,
}

pub enum Absence {
    /// It is at this path on each node.
    OnHost(String),
    /// The daemon will not find it either, for this reason.
    Missing(String),
    /// Only we cannot see it.
    Hidden(String),
}

impl Absence {
    /// Why what depends on the file is not checked.
    pub fn reason(&self) -> String {
        match self {
            Self::OnHost(path) => format!("{path} is a file on the nodes"),
            Self::Missing(reason) | Self::Hidden(reason) => reason.clone(),
        }
    }
}

pub fn read(inventory: &Inventory, daemon: &Daemon<'_>, path: &str) -> Result<File, Absence> {
    let (kind, name, key) = match daemon.source(path) {
        _ if is_unresolved(path) => {
            return Err(Absence::Hidden(format!("only the pod knows what {path} is")));
        }
        Some(Source::ConfigMap { name, key }) => (Kind::CONFIG_MAP, name, key),
        Some(Source::Secret { name, key }) => (Kind::SECRET, name, key),
        Some(Source::Host(path)) => return Err(Absence::OnHost(path)),
        Some(Source::Unlisted { volume }) => {
            return Err(Absence::Missing(format!("the volume {volume} lists no file that becomes {path}")));
        }
        Some(Source::Token | Source::Other { .. }) => {
            return Err(Absence::Hidden(format!("{path} is in a volume that only the pod can read")));
        }
        None => return Err(Absence::Hidden(format!("{path} is in no volume, so it has to be in the image"))),
    };
    let holder = format!("{} {name}", kind.name);
    if key.is_empty() {
        return Err(Absence::Missing(format!("{path} is the folder of the {holder}, not a file in it")));
    }
    let object = inventory.get(kind, daemon.namespace(), &name).map_err(Absence::Hidden)?;
    let object = object.ok_or_else(|| Absence::Missing(format!("the {holder} does not exist")))?;
    let [plain, encoded] = if kind == Kind::SECRET { ["stringData", "data"] } else { ["data", "binaryData"] };
    let content = object[plain][&key].as_str().map(Vec::from).or_else(|| decoded(&object[encoded][&key]));
    let content = content.ok_or_else(|| Absence::Missing(format!("the {holder} has no key {key}")))?;
    Ok(File { content, holder: (kind, name), key })
}

pub fn decoded(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?.replace(char::is_whitespace, "")).ok()
}
