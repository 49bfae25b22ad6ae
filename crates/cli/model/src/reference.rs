//! The identity of an object, and its place in the API.

use std::fmt;

use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request, Resource};
use serde::{Deserialize, Serialize};

/// Names one object. Displays as `DaemonSet kube-system/kube-proxy`.
///
/// Its JSON is that of an object with nothing but a name, so any object can be read as one. The install record
/// stores this form.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectRef {
    /// Such as `apps/v1`.
    pub api_version: String,
    /// Such as `DaemonSet`.
    pub kind: String,
    metadata: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
struct Name {
    name: String,
    namespace: String,
}

impl ObjectRef {
    /// Names an object of any kind. `namespace` is empty if the kind has none.
    pub fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        let metadata = Name { name: name.to_owned(), namespace: namespace.to_owned() };
        Self { api_version: api_version.to_owned(), kind: kind.to_owned(), metadata }
    }

    /// Names an object of kind `K`.
    pub fn of<K: k8s_openapi::Resource>(namespace: &str, name: &str) -> Self {
        Self::new(K::API_VERSION, K::KIND, namespace, name)
    }

    /// Names `object`.
    pub fn to<K: k8s_openapi::Resource + Resource>(object: &K) -> Self {
        let [namespace, name] = [&object.meta().namespace, &object.meta().name].map(Option::as_deref);
        Self::of::<K>(namespace.unwrap_or_default(), name.unwrap_or_default())
    }

    /// Whether the object is of kind `K`.
    pub fn is<K: k8s_openapi::Resource>(&self) -> bool {
        self.kind == K::KIND
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The object's namespace. It is empty for a cluster-wide object, and in a manifest that names none.
    pub fn namespace(&self) -> &str {
        &self.metadata.namespace
    }

    /// The API group and the plural name of the object's kind.
    pub fn resource(&self) -> ApiResource {
        let (group, version) = self.api_version.rsplit_once('/').unwrap_or(("", &self.api_version));
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &self.kind))
    }

    /// Builds requests for the collection that holds the object.
    pub(crate) fn collection(&self) -> Request {
        let namespace = Some(self.namespace()).filter(|it| !it.is_empty());
        Request::new(DynamicObject::url_path(&self.resource(), namespace))
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace().is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace(), self.name())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy;
    use k8s_openapi::api::core::v1::{Endpoints, Pod};
    use k8s_openapi::api::networking::v1::ServiceCIDR;
    use kube::core::params::GetParams;

    use super::*;

    fn path(reference: &ObjectRef) -> String {
        reference.collection().get(reference.name(), &GetParams::default()).unwrap().uri().to_string()
    }

    #[test]
    fn each_kind_has_its_path() {
        assert_eq!(path(&ObjectRef::of::<Endpoints>("shop", "web")), "/api/v1/namespaces/shop/endpoints/web");
        assert_eq!(path(&ObjectRef::of::<ServiceCIDR>("", "a")), "/apis/networking.k8s.io/v1/servicecidrs/a");
        assert_eq!(
            path(&ObjectRef::of::<ValidatingAdmissionPolicy>("", "a")),
            "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/a"
        );
    }

    #[test]
    fn a_name_cannot_change_the_path() {
        assert_eq!(path(&ObjectRef::of::<Pod>("a/b?", "c?d")), "/api/v1/namespaces/a%2Fb%3F/pods/c%3Fd");
    }
}
