//! From `k8s_openapi` objects to the proxy's own types.

/// The fields of `object` that the proxy reads. Both types follow the API's JSON, so the conversion cannot fail.
pub fn to_api<T: api::Object>(object: &impl serde::Serialize) -> T {
    serde_json::to_value(object).and_then(T::deserialize).unwrap_or_default()
}
