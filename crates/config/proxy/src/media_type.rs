//! The encodings that the proxy can ask an API server for.

pub(crate) const JSON: &str = "application/json";
pub(crate) const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// The first media type in a comma-separated list that the proxy can read.
pub(crate) fn first_known(list: &str) -> Option<&'static str> {
    let mut types = list.split(',').filter_map(|item| item.split(';').next());
    types.find_map(|it| [JSON, PROTOBUF].into_iter().find(|known| it.trim().eq_ignore_ascii_case(known)))
}
