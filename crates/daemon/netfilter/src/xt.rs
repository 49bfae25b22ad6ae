//! x_tables extensions: iptables' matches and targets, which both of its back ends use.

/// A match or target in the kernel's binary form. Each uses the revision that iptables 1.8 writes, because
/// `iptables-legacy-save` cannot print any other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extension {
    pub(crate) name: &'static str,
    pub(crate) revision: u8,
    pub(crate) settings: Vec<u8>,
}

impl Extension {
    /// `len` is the size of the extension's C structure, and `fields` are its non-zero fields, by offset.
    pub(crate) fn new(name: &'static str, revision: u8, len: usize, fields: &[(usize, &[u8])]) -> Self {
        let mut settings = vec![0; len.next_multiple_of(8)];
        for (offset, bytes) in fields {
            settings[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Self { name, revision, settings }
    }

    /// An extension whose structure is a sequence of 32-bit numbers.
    pub(crate) fn of_numbers(name: &'static str, revision: u8, numbers: &[u32]) -> Self {
        let bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_ne_bytes()).collect();
        Self::new(name, revision, bytes.len(), &[(0, &bytes)])
    }
}
