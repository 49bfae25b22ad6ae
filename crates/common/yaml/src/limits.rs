//! How much is read, so that a wrong or malicious file cannot exhaust memory or the stack.

use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy, Options};

/// The largest configuration file that is read.
pub const MAX_BYTES: usize = 4 << 20;
/// The deepest nesting of lists and mappings, with aliases expanded.
pub const MAX_DEPTH: usize = 64;
/// The most keys and values that are held as a tree at one time, with aliases expanded.
pub const MAX_NODES: usize = 200_000;

/// The parser's settings for a text of `length` bytes that may hold `max_nodes` keys and values.
pub(crate) fn parser_options(length: usize, max_nodes: usize) -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: max_nodes,
            max_depth: MAX_DEPTH,
            // Escapes add at most half to the length of a scalar, so only aliases can pass this limit.
            max_total_scalar_bytes: MAX_BYTES.max(length + length / 2),
            // The limits above bound all of these, and each would need a message of its own.
            max_events: usize::MAX,
            max_documents: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        with_snippet: false,
        legacy_octal_numbers: true,
        // `Parsed::resolve` handles these three as Kubernetes does.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
    }
}
