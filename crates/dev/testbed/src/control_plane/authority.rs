//! Certificates made by kubeadm.

use std::fs;
use std::path::{Path, PathBuf};

use super::kubeadm;
use crate::Host;
use crate::seal::scratch_folder;

/// A certificate authority.
#[derive(Debug)]
pub struct Authority {
    folder: PathBuf,
}

/// A certificate and its key.
#[derive(Clone, Debug)]
pub struct KeyPair {
    /// The certificate, as PEM.
    pub certificate: String,
    /// The key, as PEM.
    pub key: String,
}

impl Authority {
    /// Creates a CA by running kubeadm on `host`.
    pub fn new(host: &Host) -> Self {
        let folder = scratch_folder("authority");
        kubeadm::init_phase(host, &folder, &["certs", "ca"]);
        Self { folder }
    }

    /// The CA whose `ca.crt` and `ca.key` are in `folder`.
    pub(crate) fn from_folder(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The folder that holds `ca.crt` and `ca.key`.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The CA's certificate, as PEM.
    pub fn certificate(&self) -> String {
        fs::read_to_string(self.folder.join("ca.crt")).expect("kubeadm wrote ca.crt")
    }

    /// Issues a key and a certificate by running openssl on `host`. `subject` is like `/O=group/CN=user`,
    /// and `names` are subject alternative names, like `IP:203.0.113.9` and `DNS:kubernetes`.
    pub fn issue(&self, host: &Host, subject: &str, names: &[&str]) -> KeyPair {
        let (own, folder) = (self.folder.display(), scratch_folder("key-pair"));
        let mut arguments = format!(
            "req -x509 -config /dev/null -CA {own}/ca.crt -CAkey {own}/ca.key -noenc -newkey ec \
             -pkeyopt ec_paramgen_curve:P-256 -keyout {0}/key -out {0}/certificate \
             -addext extendedKeyUsage=clientAuth,serverAuth",
            folder.display()
        );
        if !names.is_empty() {
            arguments += &format!(" -addext subjectAltName={}", names.join(","));
        }
        host.exec("openssl", &arguments.split(' ').chain(["-subj", subject]).collect::<Vec<_>>());
        let read = |name| fs::read_to_string(folder.join(name)).expect("openssl wrote both files");
        KeyPair { certificate: read("certificate"), key: read("key") }
    }

    /// Returns a folder with `apiserver.crt` and `apiserver.key`. As in a real cluster, the certificate
    /// names `host` and the `kubernetes` Service, but no other server and not loopback.
    pub(super) fn certify_api_server(&self, host: &Host) -> PathBuf {
        let folder = scratch_folder("certificate");
        for file in ["ca.crt", "ca.key"] {
            fs::copy(self.folder.join(file), folder.join(file)).expect("copy the authority");
        }
        kubeadm::init_phase(host, &folder, &["certs", "apiserver"]);
        folder
    }
}
