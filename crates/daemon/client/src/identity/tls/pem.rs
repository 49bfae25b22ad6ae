//! Reads certificates and keys from PEM files. As in Go, other text and broken blocks are skipped.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::InconsistentKeys;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::provider::KEY_TYPES;
use crate::identity::source::Source;

/// The certificates of one file.
#[derive(Debug, Default)]
pub struct Bundle {
    pub certificates: Vec<CertificateDer<'static>>,
    /// Whether every block could be parsed. In a half-written file, the last one cannot.
    pub is_intact: bool,
}

impl Bundle {
    /// Fails if there is no certificate, or if a block is broken and `must_be_intact` is set.
    pub fn read(source: &Source, must_be_intact: bool) -> Result<Self> {
        let blocks = blocks(&source.read()?);
        let is_intact = blocks.iter().all(Option::is_some);
        let certificates = blocks.into_iter().flatten().filter(|block| block.tag() == "CERTIFICATE");
        let certificates: Vec<_> = certificates.map(|block| block.into_contents().into()).collect();
        ensure!(
            !certificates.is_empty() && (is_intact || !must_be_intact),
            "{source} is not a whole PEM certificate; check that it is the right file"
        );
        Ok(Self { certificates, is_intact })
    }
}

/// Reads a client certificate's chain and its private key.
pub fn read_certificate(chain: &Source, key: &Source) -> Result<Arc<CertifiedKey>> {
    // Tools disagree about a key's label, so like Go this takes the format from the content.
    let block = blocks(&key.read()?).into_iter().flatten().find(|block| block.tag().ends_with("PRIVATE KEY"));
    let signer = block
        .and_then(|block| any_supported_type(&PrivateKeyDer::try_from(block.contents()).ok()?).ok())
        .with_context(|| {
            format!("{key} is not a usable key; it should be unencrypted PEM, and {KEY_TYPES}")
        })?;
    let certificate = CertifiedKey::new(Bundle::read(chain, false)?.certificates, signer);
    // Any other error means that the two cannot be compared, as with an X.509 v1 certificate.
    ensure!(
        certificate.keys_match() != Err(InconsistentKeys::KeyMismatch.into()),
        "{key} is not the key of {chain}; replace the two together"
    );
    Ok(Arc::new(certificate))
}

/// Each block of a file, or `None` if it is broken. Parsing them one by one keeps a broken block from hiding the next.
fn blocks(file: &[u8]) -> Vec<Option<pem::Pem>> {
    let lines: Vec<_> = file.split_inclusive(|byte| *byte == b'\n').collect();
    let is_start = |line: &[u8]| line.starts_with(b"-----BEGIN ");
    let blocks = lines.chunk_by(|_, next| !is_start(next)).filter(|block| is_start(block[0]));
    blocks.map(|block| pem::parse(block.concat()).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(label: &str, base64: &str) -> String {
        format!("-----BEGIN {label}-----\n{base64}\n-----END {label}-----\n")
    }

    #[test]
    fn only_whole_blocks_that_begin_a_line_are_certificates() {
        let [one, two, three] = ["AQ==", "Ag==", "Aw=="].map(|base64| block("CERTIFICATE", base64));
        let read = |text: String| {
            let bundle = Bundle::read(&Source::Text("ca", text), false).unwrap();
            (bundle.certificates.iter().map(|it| it[0]).collect::<Vec<_>>(), !bundle.is_intact)
        };
        assert_eq!(
            read(format!("subject=a\n{one}# {two}{}", three.replace('\n', "\r\n"))),
            (vec![1, 3], false)
        );
        assert_eq!(read(format!("{one}{}\n{three}", &two[..30])), (vec![1, 3], true));
        assert_eq!(read(block("PRIVATE KEY", "AQ==") + two.trim_end()), (vec![2], false));
    }
}
