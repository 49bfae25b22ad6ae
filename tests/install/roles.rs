//! The move to namespace restrictions.

use serde_json::{Value, json};
use testbed::Object;
use testbed::iam::{add_namespace, pod_object};

use crate::world::{V1, V2, World, with_world};

const ALLOWED: &str = "iam.amazonaws.com/allowed-roles";

pub fn agent(name: &str, labels: Value, container: Value) -> Value {
    let pod = json!({"hostNetwork": true, "containers": [container]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": spec})
        .named(name)
        .in_namespace("kube-system")
}

fn allowed(world: &World<'_>, namespace: &str) -> Value {
    world.get(&format!("/api/v1/namespaces/{namespace}"))["metadata"]["annotations"][ALLOWED].take()
}

fn add_pod(world: &World<'_>, namespace: &str, role: &str) {
    world.cluster.api().create(pod_object(namespace, &role.replace('/', "-"), "elsewhere", Some(role)));
}

#[test]
fn roles_in_use_are_allowed_and_one_that_would_be_lost_stops_the_move() {
    with_world(1, |world| {
        let container = json!({"name": "main", "image": "jtblin/kube2iam:0.15.0", "args": ["--iptables", "--auto-discover-base-arn"]});
        world.cluster.api().create(agent("kube2iam", json!({"name": "kube2iam"}), container));
        ["shop", "strict", "later"].iter().for_each(|name| add_namespace(world.cluster.api(), name));
        let allow = |patterns| {
            world
                .patch("/api/v1/namespaces/strict", json!({"metadata": {"annotations": {ALLOWED: patterns}}}))
        };
        allow(r#"["web"]"#);
        for (namespace, role) in
            [("shop", "cart"), ("shop", "team/pay"), ("strict", "web"), ("strict", "admin")]
        {
            add_pod(world, namespace, role);
        }
        let mut template = pod_object("shop", "nightly", "", Some("backup"));
        template["spec"]["restartPolicy"] = "Never".into();
        let template = json!({"metadata": {"annotations": template["metadata"]["annotations"]}, "spec": template["spec"]});
        let spec = json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": {"template": template}}});
        world.cluster.api().create(
            json!({"apiVersion": "batch/v1", "kind": "CronJob", "spec": spec})
                .named("nightly")
                .in_namespace("shop"),
        );

        let (before, iam) = (world.snapshot(), ["--component=iam"]);
        let plan = [
            "Roles in use in shop: backup, cart, team/pay.",
            "change Namespace shop",
            "strict/pod/admin (admin)",
        ];
        world.install(V1, &iam).expect(1, &plan);
        world.assert_unchanged(&before);
        assert_eq!(allowed(world, "shop"), Value::Null);
        world
            .install(V1, &[iam[0], "--dry-run", "--", "--namespace-restrictions=false"])
            .expect(0, &["Dry run"]);

        allow(r#"["web", "admin"]"#);
        let doctors = world.finish(&mut world.command(&["doctor", "-o", "json"]), "");
        world.install(V1, &iam).expect(0, &["iam: done."]);
        assert_eq!(allowed(world, "shop"), r#"["backup","cart","team/pay"]"#);
        doctors
            .expect(1, &["annotate namespace/shop", r#"allowed-roles=[\"backup\",\"cart\",\"team/pay\"]"#]);
        let ours =
            world.get("/apis/apps/v1/namespaces/kube-system/daemonsets/nodegate-iam")["spec"].to_string();
        assert!(!ours.contains("require-imdsv2") && !ours.contains("--namespace-restrictions"), "{ours}");

        // From now on a pod cannot get a role by naming it before an upgrade.
        add_pod(world, "later", "admin");
        world.install(V2, &[iam[0], "--boot-guard=false"]).expect(0, &["iam: done."]);
        assert_eq!(allowed(world, "later"), Value::Null);
        world.install(V2, &iam).expect(0, &["Nothing to do."]);
    });
}

#[test]
fn pods_that_lose_the_default_role_to_their_accounts_are_named_once() {
    with_world(1, |world| {
        let container = json!({"name": "main", "image": "jtblin/kube2iam:0.15.0", "args": ["--iptables", "--auto-discover-base-arn", "--default-role=all"]});
        let api = world.cluster.api();
        api.create(agent("kube2iam", json!({"name": "kube2iam"}), container));
        add_namespace(api, "shop");
        let account = |role: &str| {
            let metadata = json!({"annotations": {"eks.amazonaws.com/role-arn": role}});
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
                .named("default")
                .in_namespace("shop")
        };
        api.apply(account("web"));
        api.create(pod_object("shop", "missed", "elsewhere", None));
        let volumes = json!({"spec": {"volumes": [{"name": "aws-iam-token", "emptyDir": {}}]}});
        api.create(pod_object("shop", "served-by-irsa", "elsewhere", None).with(volumes));
        add_pod(world, "shop", "own");

        world.install(V1, &["--component=iam"]).expect(0, &["for 1 pod: shop/pod/missed (web)."]);
        assert_eq!(
            allowed(world, "shop"),
            r#"["own"]"#,
            "a role that was never given is not allowed unasked"
        );
        let upgrade = world.install(V2, &["--component=iam", "--dry-run"]);
        assert!(upgrade.code == Some(0) && !upgrade.text.contains("shop/pod/missed"), "{}", upgrade.raw);
        world
            .run("nodegate doctor --max-probes=0")
            .expect(1, &["ServiceAccounts name roles", "shop/pod/missed (web)"]);
        api.apply(account("arn:aws:iam::123456789012:role/own"));
        assert!(!world.finds("role-not-allowed"), "the namespace allows that role by its short name");
    });
}

#[test]
fn an_upgrade_from_the_first_release_grants_only_what_that_gave() {
    with_world(1, |world| {
        add_namespace(world.cluster.api(), "shop");
        add_pod(world, "shop", "cart");
        let labels = json!({"app.kubernetes.io/name": "nodegate", "app.kubernetes.io/component": "iam"});
        for (flags, expected) in
            [(&["--namespace-restrictions"][..], Value::Null), (&[], r#"["cart"]"#.into())]
        {
            let arguments =
                [&["iam", "--iptables", "--host-ip=$(HOST_IPS)", "--auto-discover-base-arn"], flags].concat();
            let mut container = json!({"name": "iam", "image": V1, "imagePullPolicy": "IfNotPresent", "command": ["/usr/local/bin/nodegate"], "args": arguments});
            // These nodes enforce SELinux, under which the first release ran only with this added.
            container["securityContext"] = json!({"seLinuxOptions": {"type": "spc_t"}});
            let first = world.cluster.api().create(agent("nodegate-iam", labels.clone(), container));
            let plan = world.install(V2, &["--component=iam", "--dry-run"]);
            plan.expect(0, &["nodegate-boot-guard"]);
            assert_eq!(plan.raw.contains("change Namespace shop"), !expected.is_null(), "{}", plan.raw);
            if expected.is_null() {
                world.cluster.api().delete(&first);
            } else {
                world.install(V2, &["--component=iam"]).expect(0, &["iam: done."]);
            }
            assert_eq!(allowed(world, "shop"), expected);
        }
    });
}
