//! `explain --pod`, from files.

use serde_json::{Value, json};
use testbed::Object;
use testbed::iam::{BASE_ARN, POD_AUDIENCE, pod_object};

use crate::{Answer, explain};

/// Explains the pod `shop/web`, whose ServiceAccount names the role `web`, under an agent with these flags.
fn explain_pod(flags: &str, pod: Value, output: &str) -> Answer {
    let command = format!("nodegate iam --namespace-restrictions --base-role-arn={BASE_ARN} {flags}");
    let container = json!({"name": "iam", "command": Vec::from_iter(command.split_whitespace())});
    let template = json!({"spec": {"containers": [container]}})
        .with(json!({"metadata": {"annotations": {"nodegate/restricts-by-default": "true"}}}));
    let annotated =
        |kind, key: &str, value: String| json!({"kind": kind, "metadata": {"annotations": {key: value}}});
    let objects = [
        json!({"kind": "DaemonSet", "spec": {"template": template}})
            .named("agent")
            .in_namespace("kube-system"),
        annotated("Namespace", "iam.amazonaws.com/allowed-roles", r#"["web*"]"#.into()).named("shop"),
        annotated("ServiceAccount", "eks.amazonaws.com/role-arn", format!("{BASE_ARN}web"))
            .named("web")
            .in_namespace("shop"),
        pod_object("shop", "web", "worker-1", None)
            .with(json!({"spec": {"serviceAccountName": "web"}}))
            .with(pod),
    ];
    explain(&json!(objects).to_string(), &format!("--pod shop/web{output}"))
}

fn text(flags: &str, pod: Value) -> Answer {
    explain_pod(flags, pod, "")
}

fn naming(role: &str) -> Value {
    json!({"metadata": {"annotations": {"iam.amazonaws.com/role": role}}})
}

fn of_default_account() -> Value {
    json!({"spec": {"serviceAccountName": "default"}})
}

fn with_token(audience: &str) -> Value {
    let projected = json!({"sources": [{"serviceAccountToken": {"audience": audience, "path": "token"}}]});
    json!({"spec": {"hostNetwork": true, "volumes": [{"name": "eks-pod-identity-token", "projected": projected}]}})
}

cases! {
    a_token: text("--container-credentials --host-ip=203.0.113.5", with_token(POD_AUDIENCE)).is(0, &["role/web"]);
    a_token_that_is_not_served: text("", with_token(POD_AUDIENCE)).is(1, &["only with --container-credentials"]);
    another_audience: text("--container-credentials --host-ip=203.0.113.5", with_token("sts.amazonaws.com")).is(1, &["no token with the audience"]);
    the_accounts_annotation: text("", json!({})).is(0, &["role/web", "role-arn of the ServiceAccount web", "role/NODE-ROLE"]);
    the_pods_annotation: text("", naming("web-2")).is(0, &["role/web-2", "the pod's annotation iam.amazonaws.com/role"]);
    the_default_role: text("--default-role=all", of_default_account()).is(0, &["role/all", "The files lack the ServiceAccount"]);
    no_role: text("", of_default_account()).is(1, &["the pod has no role"]).lacks("trust policy");
    a_role_that_is_not_allowed: text("", naming("admin")).is(1, &["role/admin is not allowed", "of the namespace shop"]);
    forbidden_annotations: text("--pod-roles=false", naming("web-2")).is(1, &["--pod-roles=false forbids"]);
    accounts_that_are_not_read: text("--service-account-roles=false", json!({})).is(1, &["does not read ServiceAccounts"]);
    the_hosts_network: text("", json!({"spec": {"hostNetwork": true}})).is(1, &["bypasses the agent"]);
    an_annotation_stays_text: text("", naming("web\u{1b}[2J")).is(1, &["cannot be used"]).lacks("\u{1b}");
    a_pod_that_is_absent: explain("kind: Pod\nmetadata: {name: a, namespace: shop}", "--pod shop/web").is(2, &["shop/web"]);
}

#[test]
fn json_keeps_its_shape_and_the_trust_policy_fits_the_request() {
    let flags = "--iam-server-namespace=kube-system --hub-role=hub --session-tags=pod --source-identity=pod \
                 --external-id-prefix=prod --iam-role-session-name=pod";
    let mut report = explain_pod(flags, json!({"metadata": {"uid": "7"}}), " -o json").is(0, &[]).json();
    assert_eq!(
        report["notChecked"].take(),
        json!(["AWS was not asked whether the role exists, or what it trusts."])
    );
    let allow =
        |action| json!({"Effect": "Allow", "Principal": {"AWS": format!("{BASE_ARN}hub")}, "Action": action});
    let conditions = json!({
        "sts:ExternalId": "prod/shop/web",
        "aws:RequestTag/kubernetes-namespace": "shop",
        "aws:RequestTag/kubernetes-service-account": "web",
    });
    let statements = [
        allow(json!("sts:AssumeRole")).with(json!({"Condition": {"StringEquals": conditions}})),
        allow(json!(["sts:TagSession", "sts:SetSourceIdentity"])),
    ];
    let role = json!({
        "arn": format!("{BASE_ARN}web"), "source": "serviceAccount",
        "namedBy": "the annotation eks.amazonaws.com/role-arn of the ServiceAccount web",
        "sessionName": "shop@web", "externalId": "prod/shop/web", "sourceIdentity": "shop@web",
        "tags": {"kubernetes-namespace": "shop", "kubernetes-service-account": "web", "kubernetes-pod-name": "web", "kubernetes-pod-uid": "7"},
        "trustPolicy": {"Version": "2012-10-17", "Statement": statements},
    });
    let expected = json!({
        "version": 1, "pod": "shop/web", "node": "worker-1", "serviceAccount": "web", "agent": "DaemonSet kube-system/agent",
        "role": role, "problems": [], "notes": [], "notChecked": null,
    });
    assert_eq!(report, expected);
}
