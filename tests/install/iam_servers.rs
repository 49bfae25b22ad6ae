//! Credentials servers: turning them on and off, and the move from kiam.

use serde_json::{Value, json};
use testbed::iam::{add_namespace, pod_object};
use testbed::{Object, eventually_eq};

use crate::kubelets::text;
use crate::roles::agent;
use crate::world::{CONFIG_MAPS, DAEMON_SETS, V1, V2, World, with_world};

const KIAM: &str = "quay.io/uswitch/kiam:v4.2";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const IAM: &str = "--component=iam";

fn label(world: &World<'_>, node: &str, key: &str) {
    world.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": {key: ""}}}));
}

/// `NAME on NODE: IMAGE` for each daemon's pod but kube-proxy's.
fn daemons(world: &World<'_>) -> Vec<String> {
    let describe = |pod: &Value| {
        let (owner, spec) = (text(&pod["metadata"]["ownerReferences"][0]["name"]), &pod["spec"]);
        let line =
            format!("{owner} on {}: {}", text(&spec["nodeName"]), text(&spec["containers"][0]["image"]));
        (spec["restartPolicy"] == "Always" && owner != "kube-proxy").then_some(line)
    };
    let mut lines =
        Vec::from_iter(world.items("/api/v1/namespaces/kube-system/pods").iter().filter_map(describe));
    lines.sort();
    lines
}

fn container(world: &World<'_>, daemon_set: &str) -> String {
    world.get(&format!("{DAEMON_SETS}/{daemon_set}"))["spec"]["template"]["spec"]["containers"][0].to_string()
}

#[test]
fn servers_are_added_upgraded_rolled_back_and_removed() {
    with_world(2, |world| {
        let running = |image: &str, has_server: bool| {
            let lines = ["nodegate-iam on n1", "nodegate-iam on n2", "nodegate-iam-server on n1"];
            let expected = Vec::from_iter(
                lines[..2 + usize::from(has_server)].iter().map(|it| format!("{it}: {image}")),
            );
            eventually_eq("the daemons run", expected, || daemons(world));
        };
        world.install(V1, &[IAM]).expect(0, &["iam: done."]);
        let plain = world.snapshot();
        world.install(V1, &[IAM, "--iam-server"]).expect(1, &["no node has the labels", CONTROL_PLANE]);
        world.assert_unchanged(&plain);

        label(world, "n1", CONTROL_PLANE);
        let plain = world.snapshot();
        let plan = [
            "Only the credentials servers will call STS, from 1 node: n1",
            "there is one credentials server",
        ];
        world.install(V1, &[IAM, "--iam-server", "--set=sts-rate=9"]).expect(0, &plan);
        running(V1, true);
        eventually_eq("status counts it", true, || {
            world.run("nodegate status").text.contains("servers: 1 of 1 ready")
        });
        let directory = format!("{CONFIG_MAPS}/nodegate-iam-server");
        world.patch(&directory, json!({"data": {"n1": "an entry"}}));
        world.install(V1, &[IAM]).expect(0, &["Nothing to do."]);

        world.machine("n1", |machine| machine.crashing_image = Some(V2));
        world.take_histories();
        world.install(V2, &[IAM]).expect(1, &["nodegate-iam-server", "rolled back"]);
        running(V1, true);
        assert!(!world.take_histories()[1].contains(&V2.to_owned()), "no agent was touched");
        world.machine("n1", |machine| machine.crashing_image = None);
        world.install(V2, &[IAM]).expect(0, &["iam: done."]);
        running(V2, true);
        assert!(container(world, "nodegate-iam-server").contains("--sts-rate=9"));
        assert!(!container(world, "nodegate-iam").contains("--sts-rate"));
        world.change("rollback --component=iam").expect(0, &[]);
        running(V1, true);
        assert_eq!(world.get(&directory)["data"], json!({"n1": "an entry"}));

        add_namespace(world.cluster.api(), "shop");
        world.cluster.api().create(pod_object("shop", "web", "n2", None));
        world.patch("/api/v1/nodes/n1", json!({"metadata": {"labels": {CONTROL_PLANE: null}}}));
        eventually_eq("status finds none", true, || {
            world.run("nodegate status").text.contains("servers: 0 of 0 ready")
        });
        world.run("nodegate status").expect(1, &["Something is wrong"]);
        world.run("nodegate explain --pod shop/web").expect(1, &["no credentials server is ready"]);
        world.run("nodegate doctor --max-probes=0").expect(1, &["iam-server-down", CONTROL_PLANE]);
        world.run("kubectl delete -n shop pod/web --force").expect(0, &[]);
        label(world, "n1", CONTROL_PLANE);
        running(V1, true);

        world.install(V1, &[IAM, "--iam-server=false"]).expect(0, &["iam: done."]);
        running(V1, false);
        assert_eq!(world.changes_since(&plain), [format!("{CONFIG_MAPS}/nodegate-iam-install")]);
    });
}

#[test]
fn kiams_agent_and_server_are_replaced_and_restored() {
    with_world(3, |world| {
        let api = world.cluster.api();
        label(world, "n1", CONTROL_PLANE);
        ["n2", "n3"].into_iter().for_each(|node| label(world, node, "node-role.kubernetes.io/node"));
        let kiam = |name: &str, arguments: Value, env: Value, nodes: &str| {
            let container =
                json!({"name": "kiam", "image": KIAM, "command": ["/kiam"], "args": arguments, "env": env});
            let placement = json!({"spec": {"template": {"spec": {"nodeSelector": {nodes: ""}, "hostNetwork": name == "kiam-agent"}}}});
            api.create(agent(name, json!({"app": "kiam", "role": name}), container).with(placement));
        };
        let secret =
            json!({"name": "HTTPS_PROXY", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}});
        let flags =
            json!(["server", "--role-base-arn-autodetect", "--assume-role-arn=hub", "--region=eu-west-2"]);
        kiam("kiam-server", flags, json!([secret]), CONTROL_PLANE);
        let flags = json!([
            "agent",
            "--iptables",
            "--host-interface=cali+",
            "--port=8181",
            "--server-address=kiam:443"
        ]);
        kiam("kiam-agent", flags, json!([]), "node-role.kubernetes.io/node");
        let with_kiam =
            ["kiam-agent on n2", "kiam-agent on n3", "kiam-server on n1"].map(|it| format!("{it}: {KIAM}"));
        eventually_eq("kiam runs", with_kiam.clone(), || daemons(world));
        add_namespace(api, "shop");
        world.patch(
            "/api/v1/namespaces/shop",
            json!({"metadata": {"annotations": {"iam.amazonaws.com/permitted": "web.*"}}}),
        );
        api.create(pod_object("shop", "web", "elsewhere", Some("web-1")));
        let before = world.snapshot();

        let stage = format!("--node-selector={CONTROL_PLANE}=");
        world.install(V1, &[IAM, &stage]).expect(1, &["this stage includes n1"]);
        let ending = world.install(V1, &[IAM]);
        let plan = ["replace DaemonSet kube-system/kiam-agent", "delete DaemonSet kube-system/kiam-server"];
        ending.expect(
            0,
            &[
                plan[0],
                plan[1],
                "HTTPS_PROXY of kiam's server is not carried over",
                "--hub-role=hub",
                "iam: done.",
            ],
        );
        let names =
            ["nodegate-iam on n1", "nodegate-iam on n2", "nodegate-iam on n3", "nodegate-iam-server on n1"];
        eventually_eq("only nodegate runs", names.map(|it| format!("{it}: {V1}")), || daemons(world));
        let position = |text: &str, node: &str| text.rfind(&format!(" {node}")).expect("the node is named");
        assert!(position(&ending.text, "n1") > position(&ending.text, "n3"), "{}", ending.raw);
        let [ours, server] = ["nodegate-iam", "nodegate-iam-server"].map(|name| container(world, name));
        for (container, part) in [
            (&ours, "--host-interface=cali+"),
            (&server, "--hub-role=hub"),
            (&server, "--iam-role-session-name=kiam-kiam"),
            (&server, r#"{"name":"AWS_REGION","value":"eu-west-2"}"#),
        ] {
            assert!(container.contains(part), "{part} is not in {container}");
        }
        assert!(!ours.contains("HTTPS_PROXY"), "{ours}");

        let ending = world.uninstall(&[IAM]);
        ending.expect(0, &["iam: done."]);
        assert!(position(&ending.text, "n1") < position(&ending.text, "n2"), "{}", ending.raw);
        eventually_eq("only kiam runs", with_kiam, || daemons(world));
        world.assert_unchanged(&before);
    });
}
