//! kubectl's conventions for choosing a cluster and a user, which all operator commands share.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use testbed::{Object, scratch_file};

use crate::world::{V1, with_world};

#[test]
fn the_cluster_is_chosen_as_kubectl_would() {
    with_world(1, |world| {
        let api = world.cluster.api();
        let account =
            json!({"apiVersion": "v1", "kind": "ServiceAccount"}).named("operator").in_namespace("default");
        api.create(account);
        let bind = |role: &str, subject: Value| {
            let role_ref =
                json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
            let binding = json!({"kind": "ClusterRoleBinding", "roleRef": role_ref, "subjects": [subject]});
            api.create(
                binding
                    .with(json!({"apiVersion": "rbac.authorization.k8s.io/v1"}))
                    .named(&format!("test-{role}")),
            );
        };
        bind("cluster-admin", json!({"kind": "ServiceAccount", "name": "operator", "namespace": "default"}));
        let token = api.token("default", "operator");

        let credential = json!({"kind": "ExecCredential", "status": {"token": token}});
        let plugin = scratch_file(&format!("#!/bin/sh\necho '{credential}'\n"));
        std::fs::set_permissions(&plugin, PermissionsExt::from_mode(0o755)).expect("make it executable");
        let context =
            |name: &str, cluster: &str| json!({"name": name, "context": {"cluster": cluster, "user": name}});
        let first = json!({
            "current-context": "plugin",
            "contexts": [context("plugin", "real"), context("oidc", "real"), context("stale", "real"), context("away", "away")],
            "users": [
                {"name": "plugin", "user": {"exec": {"command": plugin, "apiVersion": "client.authentication.k8s.io/v1"}}},
                {"name": "oidc", "user": {"auth-provider": {"name": "oidc", "config": {"id-token": token}}}},
                {"name": "stale", "user": {"token": "revoked"}},
                {"name": "away", "user": {}},
            ],
        });
        // The CA's path is relative to this second file. Its current context and its user lose to the first file's.
        let cluster = |url: String| json!({"server": url, "certificate-authority": "ca.crt"});
        let url = world.cluster.servers()[0].url();
        let second = json!({
            "current-context": "stale",
            "clusters": [{"name": "real", "cluster": cluster(url.clone())}, {"name": "away", "cluster": cluster(url.replace(":6443", ":1"))}],
            "users": [{"name": "plugin", "user": {"token": "revoked"}}],
        });
        let second_path = world.cluster.authority().folder().join("second.conf");
        std::fs::write(&second_path, second.to_string()).expect("write a file");
        let files = [scratch_file(&first.to_string()), "/absent".into(), scratch_file(""), second_path];
        let list = std::env::join_paths(files).expect("they hold no colon");
        let run = |more: &[&str]| world.finish(world.uninstall_command(more).env("KUBECONFIG", &list), "");

        run(&[]).expect(0, &[&format!("Cluster: real at {url} (context plugin), Kubernetes v1.34.3")]);
        run(&["--context=oidc"]).expect(0, &["(context oidc)"]);
        run(&["--context=stale"]).expect(1, &["does not accept the credentials", "is not accepted"]);
        run(&["--context=away"]).expect(1, &["cannot reach", "Connection refused"]);
        run(&["--context=typo"]).expect(1, &["the context \"typo\"", "\"plugin\""]);
        run(&["--as=ann"]).expect(1, &["User \"ann\" cannot get"]);
        let admin = format!("--kubeconfig={}", world.cluster.admin_kubeconfig().display());
        run(&[&admin]).expect(0, &["Cluster: kubernetes at"]);
        world
            .finish(world.uninstall_command(&[]).env_remove("KUBECONFIG"), "")
            .expect(1, &["no kubeconfig at ~/.kube/config"]);

        // These permissions are enough to start an installation, but not to finish it.
        let rules = json!([
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "update", "bind"]},
            {"apiGroups": ["*"], "resources": ["configmaps", "serviceaccounts", "daemonsets", "clusterrolebindings"], "verbs": ["*"]},
        ]);
        api.create(
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "rules": rules})
                .named("some"),
        );
        bind("some", json!({"kind": "User", "name": "ann"}));
        let before = world.snapshot();
        testbed::eventually("the missing permissions are named", || match world.install(V1, &["--as=ann"]) {
            ending if ending.text.contains("you may not patch nodes, delete pods in kube-system") => Ok(()),
            other => Err(other),
        });
        world.assert_unchanged(&before);
    });
}
