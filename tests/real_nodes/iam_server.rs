//! Credentials servers, with unmodified SDKs in the pods of a worker whose own role STS refuses.

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::provider::ProvideCredentials;
use serde_json::{Value, json};
use testbed::iam::{Aws, BASE_ARN, POD_AUDIENCE, container_credentials_address, pod_object};
use testbed::real::{BUSYBOX, Mode, RealCluster};
use testbed::{Family, Object, sealed};

use crate::commands::{expect, findings, with_full_worker};
use crate::iam_agent::{own_manifests, variables};
use crate::start_cluster;

const TEST: &str = "iam_server::sdks_get_their_roles_by_both_protocols_on_a_worker_that_sts_refuses";
/// With this variable, the test's program is the Rust SDK's application in a pod.
const IS_IN_POD: &str = "PRINT_ACCESS_KEY";
const BOTO3: &str =
    "import boto3; keys = boto3.Session().get_credentials(); print(keys.method, 'key:', keys.access_key)";
/// Each pod, with the port of its container-credentials URI. It has a ServiceAccount and a role of its own name.
const PODS: [(&str, Option<u16>); 3] =
    [("by-address", None), ("by-token", Some(8000)), ("on-host", Some(8181))];

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn sdks_get_their_roles_by_both_protocols_on_a_worker_that_sts_refuses() {
    if std::env::var_os(IS_IN_POD).is_some() {
        return print_access_key();
    }
    sealed(|| {
        let cluster = start_cluster();
        let (aws, worker) = (Aws::start(&cluster), cluster.worker());
        cluster.install_kube_proxy(Mode::Nftables);
        cluster.kubectl(&[
            "annotate",
            "namespace",
            "default",
            r#"iam.amazonaws.com/allowed-roles=["by-*", "on-*"]"#,
        ]);
        cluster.apply(own_manifests(&cluster, &aws));
        cluster.wait_for_rollout("nodegate-iam");
        add_pod(&cluster, &aws, PODS[0]);
        cluster.wait_for_pods("app=sdk", 1);

        let address = container_credentials_address(Family::V4).ip();
        let tokens = format!("--set=container-credentials=true --set=container-credentials-addr={address}");
        let install = format!("install --component=iam --canary=worker-1 --iam-server {tokens}");
        expect(&cluster, &install, 0, &["still get"]);
        let is_open = || findings(&cluster, &[]).contains(&"worker-can-assume".to_owned());
        assert!(is_open());
        aws.revoke_assume_role(worker);
        assert!(!is_open());

        // From here on, nothing that was fetched before is left on the worker.
        cluster.kubectl(&["-n", "kube-system", "rollout", "restart", "ds/nodegate-iam"]);
        cluster.wait_for_rollout("nodegate-iam");
        let calls = aws.sts_calls(worker).len();
        PODS[1..].iter().for_each(|pod| add_pod(&cluster, &aws, *pod));
        cluster.wait_for_pods("app=sdk", PODS.len());
        assert_sdks_get_roles(&cluster, &aws);
        assert_eq!(aws.sts_calls(worker).len(), calls);

        let script = format!(
            "import boto3; boto3.client('sts', 'eu-west-2').assume_role(RoleArn='{BASE_ARN}on-host', RoleSessionName='me')"
        );
        let intruder =
            worker.run(|| aws.command("python3").args(["-c", &script]).output()).expect("run boto3");
        let refusal = String::from_utf8_lossy(&intruder.stderr);
        assert!(refusal.contains("assumed-role/worker/") && refusal.contains("not authorized"), "{refusal}");

        let principal = format!(r#""AWS": "{BASE_ARN}node""#);
        expect(&cluster, "explain --pod default/on-host", 0, &["of the ServiceAccount on-host", &principal]);
        let back = "install --component=iam --canary=worker-1 --iam-server=false";
        with_full_worker(&cluster, || expect(&cluster, back, 1, &["has no room", "--canary", "rolled back"]));
        expect(&cluster, back, 1, &["it now gets none", "rolled back"]);
        let label = "node-restriction.kubernetes.io/iam-server=true";
        cluster.kubectl(&["label", "node", worker.name(), label]);
        let onto_worker = format!("install --component=iam --iam-server-nodes={label}");
        expect(&cluster, &onto_worker, 1, &["it now gets none", "rolled back"]);
        assert_sdks_get_roles(&cluster, &aws);
    });
}

/// A pod that has the node's programs under `/host`. SDKs send a token only to EKS's own addresses and to loopback. So a
/// pod on the host's network asks the agent's port, and another a forwarder to the test bed's address.
fn add_pod(cluster: &RealCluster, aws: &Aws, (name, port): (&str, Option<u16>)) {
    let metadata = json!({"annotations": {"eks.amazonaws.com/role-arn": format!("{BASE_ARN}{name}")}});
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
    cluster.api().create(account.named(name).in_namespace("default"));
    let mut env = variables(aws);
    let path = std::env::var("PATH").expect("there is a PATH");
    let fixed = [
        ("PATH", &*path),
        ("HOME", "/run"),
        ("AWS_REGION", "eu-west-2"),
        ("AWS_METADATA_SERVICE_TIMEOUT", "30"),
    ];
    env.extend(fixed.into_iter().chain([(IS_IN_POD, "1")]).map(|(name, value)| (name.into(), value.into())));
    let mut volumes = vec![json!({"name": "host", "hostPath": {"path": "/"}})];
    let mut mounts = vec![json!({"name": "host", "mountPath": "/host", "readOnly": true})];
    if let Some(port) = port {
        env.push((
            "AWS_CONTAINER_CREDENTIALS_FULL_URI".into(),
            format!("http://127.0.0.1:{port}/v1/credentials"),
        ));
        env.push(("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE".into(), "/mnt/token".into()));
        let token = json!({"serviceAccountToken": {"audience": POD_AUDIENCE, "path": "token"}});
        volumes.push(json!({"name": "eks-pod-identity-token", "projected": {"sources": [token]}}));
        mounts.push(json!({"name": "eks-pod-identity-token", "mountPath": "/host/mnt"}));
    }
    let (is_on_host, address) = (name == "on-host", container_credentials_address(Family::V4).ip());
    let command = if is_on_host {
        "/bin/sleep infinity".into()
    } else {
        format!("/bin/nc -ll -p 8000 -e /bin/nc {address} 80")
    };
    let env = Vec::from_iter(env.iter().map(|(name, value)| json!({"name": name, "value": value})));
    let command = Vec::from_iter(command.split(' '));
    let container =
        json!({"name": "main", "image": BUSYBOX, "command": command, "env": env, "volumeMounts": mounts});
    let spec: Value = json!({"serviceAccountName": name, "hostNetwork": is_on_host, "containers": [container], "volumes": volumes});
    cluster.api().create(
        pod_object("default", name, cluster.worker().name(), None)
            .label("app", "sdk")
            .with(json!({"spec": spec})),
    );
}

fn assert_sdks_get_roles(cluster: &RealCluster, aws: &Aws) {
    let program = std::env::current_exe().expect("the test has a path").display().to_string();
    for (pod, port) in PODS {
        let run = |command: &[&str]| {
            cluster.kubectl(&[&["exec", pod, "--", "/bin/chroot", "/host"], command].concat())
        };
        let outputs =
            [run(&["python3", "-c", BOTO3]), run(&[&program, "--ignored", "--exact", "--nocapture", TEST])];
        assert!(
            outputs[0].starts_with(if port.is_some() { "container-role" } else { "iam-role" }),
            "{outputs:?}"
        );
        for output in outputs {
            let key = output
                .split_whitespace()
                .skip_while(|word| *word != "key:")
                .nth(1)
                .expect("a key is printed");
            assert_eq!(aws.owner(key), format!("{BASE_ARN}{pod}"));
        }
    }
}

/// The SDK's default chain, which reads the pod's variables.
fn print_access_key() {
    let configuration = ProviderConfig::without_region()
        .with_behavior_version(Some(aws_config::BehaviorVersion::latest()))
        .with_http_client(aws_smithy_http_client::Builder::new().build_http());
    assert!(
        std::env::var_os("AWS_EC2_METADATA_SERVICE_ENDPOINT").is_some(),
        "it must not ask the real service"
    );
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start a runtime");
    let keys = runtime.block_on(async {
        let chain = DefaultCredentialsChain::builder()
            .configure(configuration)
            .region(aws_config::Region::new("eu-west-2"));
        chain.build().await.provide_credentials().await
    });
    println!("key: {}", keys.expect("the SDK gets credentials").access_key_id());
}
