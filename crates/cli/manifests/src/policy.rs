//! An admission policy that limits the IAM agent to removing its startup taint from its own Node. RBAC can only
//! grant `patch` for every field of every Node.

use serde_json::{Value, json};

/// A pod's token names its node, from Kubernetes 1.30.
const IS_OWN_NODE: &str = "\
has(request.userInfo.extra) &&
'authentication.kubernetes.io/node-name' in request.userInfo.extra &&
request.userInfo.extra['authentication.kubernetes.io/node-name'] == [request.name]";

/// Compares whichever fields the Node has, so it also covers fields that later Kubernetes releases add.
const CHANGES_ONLY_TAINTS: &str = "\
['metadata', 'spec'].all(part, [dyn(oldObject), dyn(object)].all(node, node[part].all(field,
  field in ['managedFields', 'taints'] ||
  field in dyn(oldObject)[part] && field in dyn(object)[part] &&
  dyn(oldObject)[part][field] == dyn(object)[part][field])))";

/// The ValidatingAdmissionPolicy's `spec`. `key` and `user` are valid names, and so hold no quote.
pub(crate) fn spec(user: &str, key: &str) -> Value {
    let removes_the_taint = format!(
        "(has(object.spec.taints) ? object.spec.taints : []) ==\n\
         (has(oldObject.spec.taints) ? oldObject.spec.taints : []).filter(taint, taint.key != '{key}')"
    );
    let refusal = |expression: &str, message: &str| {
        let message = format!("the IAM agent may {message}");
        json!({"expression": expression, "message": message, "reason": "Forbidden"})
    };
    json!({
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]}],
        },
        "matchConditions": [{"name": "iam-agent", "expression": format!("request.userInfo.username == '{user}'")}],
        "validations": [
            refusal(IS_OWN_NODE, "change only the node that its pod's token names"),
            refusal(&removes_the_taint, &format!("only remove the taint {key}")),
            refusal(CHANGES_ONLY_TAINTS, "change nothing but taints"),
        ],
    })
}
