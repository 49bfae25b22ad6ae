//! Confines the right to patch Nodes, which RBAC can only grant for every field of every node.

use serde_json::{Value, json};

/// A pod's token names its node, from Kubernetes 1.30.
const IS_OWN_NODE: &str = "\
has(request.userInfo.extra) &&
'authentication.kubernetes.io/node-name' in request.userInfo.extra &&
request.userInfo.extra['authentication.kubernetes.io/node-name'] == [request.name]";

/// Goes by the fields that are there, so that it also covers those of later releases.
const LEAVES_THE_REST: &str = "\
['metadata', 'spec'].all(part, [dyn(oldObject), dyn(object)].all(node, node[part].all(field,
  field in ['managedFields', 'taints'] ||
  field in dyn(oldObject)[part] && field in dyn(object)[part] &&
  dyn(oldObject)[part][field] == dyn(object)[part][field])))";

/// The ValidatingAdmissionPolicy's `spec`. `key` and `user` are valid names, and so hold no quote.
pub(crate) fn spec(user: &str, key: &str) -> Value {
    let lifts_the_taint = format!(
        "(has(object.spec.taints) ? object.spec.taints : []) ==\n\
         (has(oldObject.spec.taints) ? oldObject.spec.taints : []).filter(taint, taint.key != '{key}')"
    );
    let refusal = |expression: &str, message: &str| json!({"expression": expression, "message": format!("the IAM agent may {message}"), "reason": "Forbidden"});
    json!({
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]}],
        },
        "matchConditions": [{"name": "iam-agent", "expression": format!("request.userInfo.username == '{user}'")}],
        "validations": [
            refusal(IS_OWN_NODE, "change only the node that its pod's token names"),
            refusal(&lifts_the_taint, &format!("only remove the taint {key}")),
            refusal(LEAVES_THE_REST, "change nothing but taints"),
        ],
    })
}
