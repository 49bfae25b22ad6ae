//! Names that all the pods of the `iam` part have in common.

use testbed::Pod;
use testbed::iam::CREDENTIALS;

pub const NAMESPACE: &str = "bench";

/// The metadata path at which `pod` asks for its credentials. Each pod's role is named after the pod.
pub fn credentials_path(pod: &Pod) -> String {
    format!("{CREDENTIALS}{}", pod.name())
}
