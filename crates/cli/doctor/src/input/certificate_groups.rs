//! MODEL: `Identity::User` never has groups, because the model looks for the object class `ORGANIZATION` where a
//! certificate has the attribute `ORGANIZATION_NAME`. Delete this file and its three dependencies once that is fixed.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use model::Source;
use model::daemon::Resolved;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::ORGANIZATION_NAME;

/// The organizations in the client certificate of the daemon's kubeconfig.
pub fn read(resolved: &Resolved, source: &Source) -> Option<Vec<String>> {
    let file = resolved.kubeconfig.as_ref()?.as_ref().ok()?;
    let user = kubeconfig::choose(&file.content, &file.key).ok()?.user;
    let pem = if user.client_certificate_data.is_empty() {
        let in_config = resolved.config().and_then(|config| config.kubeconfig());
        let kubeconfig = in_config.map(Into::into).or(resolved.daemon.flag("kubeconfig").map(Into::into));
        let kubeconfig: std::path::PathBuf = kubeconfig.unwrap_or_default();
        let path = kubeconfig.with_file_name("").join(Path::new(&user.client_certificate));
        resolved.daemon.read_file(&path.to_string_lossy(), &|it| source.require(it)).ok()?.content
    } else {
        BASE64_STANDARD.decode(user.client_certificate_data.replace(char::is_whitespace, "")).ok()?
    };
    let block = pem::parse_many(pem).ok()?.into_iter().find(|it| it.tag() == "CERTIFICATE")?;
    let subject = x509_cert::Certificate::from_der(block.contents()).ok()?.tbs_certificate.subject;
    let attributes = subject.0.iter().flat_map(|it| it.0.iter()).filter(|it| it.oid == ORGANIZATION_NAME);
    Some(attributes.map(|it| String::from_utf8_lossy(it.value.value()).into_owned()).collect())
}
