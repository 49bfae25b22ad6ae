//! Finds certificates and keys in PEM files. As in Go, other text and broken blocks are passed over.

use rustls::pki_types::CertificateDer;

use crate::identity::profile::Source;

/// The certificates of one file, of which there is at least one.
pub struct Bundle {
    pub certificates: Vec<CertificateDer<'static>>,
    /// Whether a block could not be read, as when the file is half-written.
    pub is_damaged: bool,
}

impl Bundle {
    pub fn read(source: &Source) -> Result<Self, String> {
        let blocks = blocks(&source.read()?);
        let is_damaged = blocks.iter().any(Option::is_none);
        let certificates = blocks.into_iter().flatten().filter(|block| block.tag() == "CERTIFICATE");
        let certificates: Vec<_> = certificates.map(|block| block.into_contents().into()).collect();
        if certificates.is_empty() { Err(not_whole(source)) } else { Ok(Self { certificates, is_damaged }) }
    }
}

pub fn not_whole(source: &Source) -> String {
    format!("{source} is not a whole PEM certificate; check that it is the right file")
}

/// The content of the first block that is labelled as any kind of private key.
pub fn private_key(file: &[u8]) -> Option<Vec<u8>> {
    let mut blocks = blocks(file).into_iter().flatten();
    blocks.find(|block| block.tag().ends_with("PRIVATE KEY")).map(pem::Pem::into_contents)
}

/// Each block is parsed alone, so that a broken one does not hide the next.
fn blocks(file: &[u8]) -> Vec<Option<pem::Pem>> {
    let mut texts: Vec<Vec<u8>> = Vec::new();
    for line in file.split_inclusive(|byte| *byte == b'\n') {
        if line.starts_with(b"-----BEGIN ") {
            texts.push(Vec::new());
        }
        if let Some(text) = texts.last_mut() {
            text.extend_from_slice(line);
        }
    }
    texts.into_iter().map(|text| pem::parse(text).ok()).collect()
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
            let bundle = Bundle::read(&Source::Text("ca", text)).unwrap();
            (bundle.certificates.iter().map(|it| it[0]).collect::<Vec<_>>(), bundle.is_damaged)
        };
        assert_eq!(
            read(format!("subject=a\n{one}# {two}{}", three.replace('\n', "\r\n"))),
            (vec![1, 3], false)
        );
        assert_eq!(read(format!("{one}{}\n{three}", &two[..30])), (vec![1, 3], true));
        assert_eq!(read(block("PRIVATE KEY", "AQ==") + two.trim_end()), (vec![2], false));
    }
}
