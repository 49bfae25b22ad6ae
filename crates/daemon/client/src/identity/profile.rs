//! What a kubeconfig or a ServiceAccount says about reaching a server, before any key is read.

use std::io::Read;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::exec::Plugin;

/// The largest token, certificate bundle or key that is read.
pub const MAX_SECRET_LEN: u64 = 1 << 20;

#[derive(Clone, Default)]
pub struct Profile {
    pub server: Option<String>,
    pub server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub skips_verification: bool,
    /// Whether a flag asked for that, so that it outlasts each new reading of the kubeconfig.
    pub is_verification_waived: bool,
    /// Absent for the machine's own roots.
    pub authority: Option<Source>,
    /// The certificate chain and its key.
    pub certificate: Option<(Source, Source)>,
    pub token: Option<Source>,
    /// Used until `token`, which is then a file, can be read.
    pub spare_token: Option<Source>,
    /// `user:password`.
    pub basic: Option<String>,
    pub plugin: Option<Plugin>,
    /// The headers with which to act as someone else.
    pub impersonation: http::HeaderMap,
}

impl Profile {
    pub fn waiving_verification(self, is_waived: bool) -> Self {
        match is_waived {
            true => Self { authority: None, skips_verification: true, is_verification_waived: true, ..self },
            false => self,
        }
    }

    /// Whether it has the same server and kind of identity. A kubeconfig that is caught half-written has not.
    pub fn resembles(&self, other: &Self) -> bool {
        let parts = |it: &Self| [it.has_credentials(), it.impersonation.is_empty()];
        self.server == other.server && parts(self) == parts(other)
    }

    pub fn has_credentials(&self) -> bool {
        self.certificate.is_some() || self.token.is_some() || self.basic.is_some() || self.plugin.is_some()
    }
}

/// Where a token, certificate or key comes from.
#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    /// A field of the kubeconfig, by name, and its text.
    Text(&'static str, String),
    /// Likewise, in base64.
    Base64(&'static str, String),
}

impl Source {
    pub fn read(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Text(_, text) => Ok(text.clone().into_bytes()),
            Self::Base64(_, text) => BASE64_STANDARD
                .decode(text.split_ascii_whitespace().collect::<String>())
                .map_err(|_| format!("{self} is not base64; encode the PEM file with `base64 -w0`")),
            Self::File(path) => {
                let mut bytes = Vec::new();
                std::fs::File::open(path)
                    .and_then(|file| file.take(MAX_SECRET_LEN + 1).read_to_end(&mut bytes))
                    .map_err(|error| {
                        format!("cannot read {self}: {error}; check that it is mounted and readable")
                    })?;
                if bytes.len() as u64 > MAX_SECRET_LEN {
                    return Err(format!(
                        "{self} is larger than {MAX_SECRET_LEN} bytes; check that it is the right file"
                    ));
                }
                Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
            }
        }
    }
}

/// Names the source, never its content.
impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Text(field, _) | Self::Base64(field, _) => write!(f, "the field {field}"),
        }
    }
}
