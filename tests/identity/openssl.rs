//! Builds test certificates with the `openssl` command.

use testbed::{Host, KeyPair, scratch_file};

pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
pub const P384: &str = "ec -pkeyopt ec_paramgen_curve:P-384";
pub const P521: &str = "ec -pkeyopt ec_paramgen_curve:P-521";
pub const PAST: &str = "-startdate 20200101000000Z -enddate 20210101000000Z";
pub const FUTURE: &str = "-startdate 20900101000000Z -enddate 20910101000000Z";
pub const CA: &str = "basicConstraints=critical,CA:TRUE";

#[derive(Clone)]
pub struct CertificateBuilder<'a> {
    host: &'a Host,
    name: &'a str,
    key: &'a str,
    signing: Vec<&'a str>,
    extensions: String,
}

impl<'a> CertificateBuilder<'a> {
    /// A certificate with a P-256 key that is valid for a day. Without extensions it is X.509 v1.
    pub fn new(host: &'a Host, name: &'a str) -> Self {
        Self { host, name, key: P256, signing: Vec::new(), extensions: String::new() }
    }

    /// Sets the key type, as the arguments of `openssl req -newkey`.
    pub fn key(&self, key: &'a str) -> Self {
        Self { key, ..self.clone() }
    }

    /// Adds options of `openssl ca`.
    pub fn signing(&self, options: &'a str) -> Self {
        Self { signing: [&self.signing[..], &[options]].concat(), ..self.clone() }
    }

    pub fn with(&self, extension: &str) -> Self {
        Self { extensions: format!("{}{extension}\n", self.extensions), ..self.clone() }
    }

    pub fn self_signed(&self) -> KeyPair {
        self.make("-selfsign -keyfile key")
    }

    pub fn signed_by(&self, issuer: &KeyPair) -> KeyPair {
        let [certificate, key] = [&issuer.certificate, &issuer.key].map(|pem| scratch_file(pem));
        self.make(&format!("-cert {} -keyfile {}", certificate.display(), key.display()))
    }

    fn make(&self, issuer: &str) -> KeyPair {
        let config = scratch_file(&format!(
            "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\ndefault_md=sha256\n\
             default_days=1\npolicy=names\n[names]\ncommonName=supplied\n[added]\n{}",
            self.extensions
        ));
        let directory = config.parent().expect("a scratch file has a directory of its own");
        let extensions = if self.extensions.is_empty() { "" } else { "-extensions added" };
        let script = format!(
            "cd {} && touch index && openssl req -config /dev/null -noenc -newkey {} -keyout key -subj /CN={} \
             -out request && openssl ca -batch -notext -config {} -in request {issuer} {extensions} {}",
            directory.display(),
            self.key,
            self.name,
            config.display(),
            self.signing.join(" ")
        );
        let certificate = self.host.exec("sh", &["-c", &script]);
        KeyPair {
            certificate,
            key: std::fs::read_to_string(directory.join("key")).expect("openssl wrote a key"),
        }
    }
}

/// Appends the issuer's certificate to `pair`'s, as a server sends its chain.
pub fn chained(pair: KeyPair, issuer: &KeyPair) -> KeyPair {
    KeyPair { certificate: pair.certificate + &issuer.certificate, key: pair.key }
}
