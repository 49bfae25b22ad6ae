//! What STS is told about a pod. moto checks neither tags nor a source identity, so these tests read the requests.

use serde_json::json;
use testbed::iam::{BASE_ARN, StsCall};

use crate::fixture::{Fixture, annotations, assert_contains, role};

tests! {
    by_default_a_request_has_nothing_that_a_trust_policy_must_allow,
    tags_have_the_keys_of_eks_and_pods_with_other_tags_get_other_keys,
    a_pod_cannot_choose_its_external_id,
    kiams_annotation_names_the_session,
    a_hub_role_makes_the_call,
}

/// Each tag as `KEY=VALUE`. All must be transitive.
fn tags(call: &StsCall) -> Vec<String> {
    let tag = |number| {
        let key = call.get(&format!("Tags.member.{number}.Key"))?;
        assert_eq!(*key, call[&format!("TransitiveTagKeys.member.{number}")]);
        Some(format!("{key}={}", call[&format!("Tags.member.{number}.Value")]))
    };
    (1..).map_while(tag).collect()
}

fn by_default_a_request_has_nothing_that_a_trust_policy_must_allow(fixture: &mut Fixture) {
    let pod = fixture.pod("app");
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    assert_eq!(
        Vec::from_iter(fixture.aws.sts_calls(&fixture.node)[0].keys()),
        ["Action", "DurationSeconds", "Region", "RoleArn", "RoleSessionName", "Version"]
    );
}

fn tags_have_the_keys_of_eks_and_pods_with_other_tags_get_other_keys(fixture: &mut Fixture) {
    ["web", "db"].into_iter().for_each(|name| fixture.put_account(name, None));
    let pods = [("web", "web-1"), ("web", "web-2"), ("db", "db-1")]
        .map(|(account, name)| fixture.pod_of(account, name, Some("shared")));
    let (namespace, uid) = (fixture.node.name().to_owned(), fixture.stored("db-1")["metadata"]["uid"].take());
    let all = [
        "eks-cluster-arn=arn:aws:eks:eu-west-2:123456789012:cluster/prod".to_owned(),
        "eks-cluster-name=prod".to_owned(),
        format!("kubernetes-namespace={namespace}"),
        "kubernetes-service-account=db".to_owned(),
        "kubernetes-pod-name=db-1".to_owned(),
        format!("kubernetes-pod-uid={}", uid.as_str().expect("it is text")),
    ];
    fixture.agent.set("cluster-name", "prod").set("cluster-arn", &all[0]["eks-cluster-arn=".len()..]);
    for (scope, call_count, identity, tag_count) in [("service-account", 2, "db", 4), ("pod", 3, "db-1", 6)] {
        let earlier = fixture.aws.sts_calls(&fixture.node).len();
        fixture.agent.set("session-tags", scope).set("source-identity", scope).start();
        pods.iter().for_each(|pod| assert_eq!(fixture.role_of(pod), role("shared")));
        let calls = fixture.aws.sts_calls(&fixture.node).split_off(earlier);
        let of_db = calls.iter().find(|call| call["SourceIdentity"] == format!("{namespace}@{identity}"));
        assert_eq!((calls.len(), of_db.map(tags)), (call_count, Some(all[..tag_count].to_vec())));
    }
}

fn a_pod_cannot_choose_its_external_id(fixture: &mut Fixture) {
    let (name, id) = (format!("{}-app", fixture.node.name()), format!("prod/{}/web", fixture.node.name()));
    fixture.aws.put_role(&name, true, Some(&id));
    fixture.put_account("web", None);
    let pods = [
        fixture.pod_of("web", "rightful", Some(&name)),
        fixture.pod_with("other", Some(&name), json!({})),
        fixture.pod_with("claiming", Some(&name), annotations(json!({"iam.amazonaws.com/external-id": id}))),
    ];
    fixture.extend_permissions();
    fixture.agent.set("external-id-prefix", "prod").start();
    assert_eq!(pods.each_ref().map(|pod| fixture.role_of(pod)), [role(&name), Err(500), Err(404)]);
    assert_contains(&fixture.event("claiming", "InvalidAnnotation"), "--external-id-prefix forbids");
}

fn kiams_annotation_names_the_session(fixture: &mut Fixture) {
    let named = annotations(json!({"iam.amazonaws.com/session-name": "nightly job"}));
    let pods = [fixture.pod_with("named", Some("app"), named), fixture.pod("app")];
    fixture.agent.set("iam-role-session-name", "kiam-kiam").start();
    pods.iter().for_each(|pod| assert_eq!(fixture.role_of(pod), role("app")));
    let mut names =
        Vec::from_iter(fixture.aws.sts_calls(&fixture.node).iter().map(|it| it["RoleSessionName"].clone()));
    names.sort();
    assert_eq!(names, ["kiam-kiam", "kiam-nightly-job"]);
}

fn a_hub_role_makes_the_call(fixture: &mut Fixture) {
    let [name, hub] = ["app", "hub"].map(|it| format!("{}-{it}", fixture.node.name()));
    fixture.aws.put_role_behind_hub(&name, &hub);
    let pod = fixture.pod(&name);
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), Err(500), "the role does not trust the node");
    fixture.agent.set("hub-role", &hub).start();
    assert_eq!(fixture.role_of(&pod), role(&name));
    assert_eq!(
        fixture.agent.get("/state").expect("it answers").json()["principal"],
        format!("{BASE_ARN}{hub}")
    );

    fixture.aws.put_role(&hub, false, None);
    fixture.agent.launch();
    fixture.unready_with(&format!("the hub role {BASE_ARN}{hub} cannot be assumed"));
}
