//! Whom the API server will take a daemon for, and which servers the daemon is told of.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ops::daemons::{Daemon, Program, Source};
use ops::json::text;
use ops::kubeconfig::{self, Chosen};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use serde_json::Value;

use super::files::{self, Absence, File, decoded};
use super::settings::Settings;
use crate::inventory::Inventory;

/// `/var/run` is a link to `/run`.
const TOKEN_PATH: &str = "/run/secrets/kubernetes.io/serviceaccount/token";
const ANONYMOUS: &str = "system:anonymous";

#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    Account {
        namespace: String,
        name: String,
    },
    User {
        name: String,
        groups: Vec<String>,
    },
    /// Whoever this file on the node says.
    OnHost(String),
    /// The pod has no token, and nothing instead.
    None,
    Unknown(String),
}

impl Identity {
    /// The user and groups that the server sees.
    pub fn user(&self) -> Result<(String, Vec<String>), String> {
        let known = |name, groups: &[String]| (name, [groups, &["system:authenticated".to_owned()]].concat());
        match self {
            Self::Account { namespace, name } => Ok(known(
                format!("system:serviceaccount:{namespace}:{name}"),
                &["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")],
            )),
            Self::User { name, .. } if name == ANONYMOUS => {
                Ok((name.clone(), vec!["system:unauthenticated".into()]))
            }
            Self::User { name, groups } => Ok(known(name.clone(), groups)),
            Self::OnHost(path) => Err(Absence::OnHost(path.clone()).reason()),
            Self::None => Err("the pod has no identity".to_owned()),
            Self::Unknown(reason) => Err(reason.clone()),
        }
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self, Self::User { name, .. } if name == ANONYMOUS)
    }

    fn anonymous() -> Self {
        Self::User { name: ANONYMOUS.to_owned(), groups: Vec::new() }
    }
}

impl From<&Absence> for Identity {
    fn from(absence: &Absence) -> Self {
        if let Absence::OnHost(path) = absence {
            Self::OnHost(path.clone())
        } else {
            Self::Unknown(absence.reason())
        }
    }
}

/// A daemon's way to the API. No `Debug`, since a kubeconfig may hold a key.
pub struct Access {
    pub identity: Identity,
    /// The kubeconfig, if there is one; or why that is unknown.
    pub kubeconfig: Result<Option<Result<File, Absence>>, String>,
    /// The kubeconfig's server, if it gives one; or what is wrong with the file.
    pub server: Option<Result<String, String>>,
}

impl Access {
    pub fn of(inventory: &Inventory, daemon: &Daemon<'_>, settings: &Settings) -> Self {
        let with_file = |path: String| (path.clone(), files::read(inventory, daemon, &path));
        let (kubeconfig, mut server) = (settings.kubeconfig(daemon).map(|path| path.map(with_file)), None);
        let master = daemon.flag("master").filter(|url| !url.is_empty() && daemon.program.is_proxy());
        let token =
            daemon.flag("api-token").filter(|it| !it.is_empty() && daemon.flag("api-server").is_some());
        let identity = match (&kubeconfig, master, token) {
            (Err(reason), ..) => Identity::Unknown(reason.clone()),
            (Ok(Some((_, Err(absence)))), ..) => absence.into(),
            (Ok(Some((path, Ok(file)))), ..) => match kubeconfig::choose(&file.content, &file.key) {
                Ok(Chosen { server: None, .. }) if master.is_none() => own_account(daemon),
                Ok(Chosen { server: url, user }) => {
                    server = url.map(Ok);
                    of_user(inventory, daemon, path, &user)
                }
                Err(problem) => {
                    server = Some(Err(problem));
                    Identity::Unknown(format!("{} cannot be used", file.key))
                }
            },
            (_, Some(url), _) if url.starts_with("https:") => Identity::anonymous(),
            (_, Some(_), _) => {
                Identity::Unknown("--master is plain HTTP, which carries no identity".to_owned())
            }
            (.., Some(token)) if daemon.program.is_iam_agent() => of_token(token),
            _ => own_account(daemon),
        };
        Self { identity, kubeconfig: kubeconfig.map(|named| named.map(|(_, file)| file)), server }
    }
}

fn own_account(daemon: &Daemon<'_>) -> Identity {
    let is_mounted = daemon.source(&format!("/var{TOKEN_PATH}")) == Some(Source::Token);
    // kiam's agent asks only its server.
    let is_withheld = daemon.pod_spec["automountServiceAccountToken"] == false && !is_mounted;
    if daemon.is_static()
        || is_withheld
        || daemon.program == Program::Kiam && daemon.service_account() == "default"
    {
        return Identity::None;
    }
    Identity::Account { namespace: daemon.namespace().to_owned(), name: daemon.service_account().to_owned() }
}

fn of_user(inventory: &Inventory, daemon: &Daemon<'_>, kubeconfig: &str, user: &Value) -> Identity {
    let path = |field: &str| {
        let path = std::path::Path::new(kubeconfig).with_file_name("").join(user[field].as_str()?);
        Some(path.display().to_string())
    };
    let read = |path: &str, judge: fn(&[u8]) -> Identity| {
        files::read(inventory, daemon, path)
            .map_or_else(|absence| (&absence).into(), |file| judge(&file.content))
    };
    // A server tries the certificate before the token.
    if let Some(pem) = decoded(&user["client-certificate-data"]) {
        of_certificate(&pem)
    } else if let Some(path) = path("client-certificate") {
        read(&path, of_certificate)
    } else if let Some(path) = path("tokenFile") {
        match daemon.source(&path) {
            Some(Source::Token) => Identity::Account {
                namespace: daemon.namespace().to_owned(),
                name: daemon.service_account().to_owned(),
            },
            None if path.ends_with(TOKEN_PATH) => own_account(daemon),
            _ => read(&path, |token| of_token(&String::from_utf8_lossy(token))),
        }
    } else if let Some(token) = user["token"].as_str() {
        of_token(token)
    } else if ["exec", "auth-provider", "username"].iter().any(|field| !user[field].is_null()) {
        Identity::Unknown("its kubeconfig logs in by a plugin or a password".to_owned())
    } else {
        Identity::anonymous()
    }
}

/// Only a ServiceAccount's token says whose it is. It is never sent anywhere.
fn of_token(token: &str) -> Identity {
    let account = || {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(token.trim().split('.').nth(1)?).ok()?;
        let claims: Value = serde_json::from_slice(&claims).ok()?;
        let (namespace, name) =
            text(&claims["sub"]).strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Some(Identity::Account { namespace: namespace.to_owned(), name: name.to_owned() })
    };
    account().unwrap_or_else(|| Identity::Unknown("its token does not say whose it is".to_owned()))
}

/// The common name is the user, and the organisations are the groups.
fn of_certificate(pem: &[u8]) -> Identity {
    let user = || {
        let der = CertificateDer::from_pem_slice(pem).ok()?;
        let certificate = webpki::EndEntityCert::try_from(&der).ok()?;
        let subject = certificate.subject();
        // An attribute of the form 2.5.4.N is followed by a string's tag, its length, and its text.
        let values = |number: u8| {
            (0..subject.len()).filter_map(move |start| {
                match subject[start..].strip_prefix(&[6, 3, 85, 4, number])? {
                    [_, 0x81, len, rest @ ..] | [_, len @ ..=0x80, rest @ ..] => {
                        Some(String::from_utf8_lossy(rest.get(..usize::from(*len))?).into_owned())
                    }
                    _ => None,
                }
            })
        };
        Some(Identity::User { name: values(3).next()?, groups: values(10).collect() })
    };
    user().unwrap_or_else(|| Identity::Unknown("its client certificate cannot be read".to_owned()))
}
