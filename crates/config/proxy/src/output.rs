//! The effective configuration as a v1alpha1 file, which kube-proxy can read too.

use serde_json::{Value as Json, json};

use crate::Config;
use crate::fields::{API_VERSION, Field, KIND};

/// The fields that kube-proxy leaves out of its output unless they are set.
const OPTIONAL: &[Field] = &[
    Field::FeatureGates,
    Field::LogJsonSplit,
    Field::LogModules,
    Field::LogTextSplit,
    Field::WindowsRunAsService,
];

impl Config {
    /// The v1alpha1 file in YAML, with sorted keys and a final newline.
    pub fn to_yaml(&self) -> String {
        yaml::to_yaml(&self.v1alpha1())
    }

    /// The v1alpha1 file in indented JSON, with sorted keys and a final newline.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", self.v1alpha1())
    }

    pub(crate) fn v1alpha1(&self) -> Json {
        let mut root = json!({"apiVersion": API_VERSION, "kind": KIND});
        for &field in Field::ALL {
            if !(OPTIONAL.contains(&field) && self.fields.is_default(field)) {
                *field.path().split('.').fold(&mut root, |json, key| &mut json[key]) =
                    self.fields.get(field).to_json();
            }
        }
        root.sort_all_objects();
        root
    }
}
