//! A short hash for generated names.

/// 32-bit FNV-1a, which kube2iam uses in session names. It is easy to collide, so no access decision may rest on it.
pub fn short_hash(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
