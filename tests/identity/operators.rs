//! Gives the same kubeconfig to the real kubectl and to one of nodegate's operator commands.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use testbed::{Canary, Cluster, Family, Host, KeyPair, Object, kubeconfig, scratch_file, sealed, set_hosts};

use crate::dns::silence_first_name_server;
use crate::harness::{NODEGATE, USER, certificate};
use crate::openssl::{CA, CertificateBuilder, PAST, chained};
use crate::peers::front_proxy;

const EXEC_VERSION: &str = "client.authentication.k8s.io/v1";
const POLICIES: &str = "certificatePolicies=critical,1.3.6.1.4.1.32473.1";

/// Whether a command succeeded, and its output.
type Outcome = (bool, String);

/// An administrator's machine, and a host for a front proxy whose name is `api.example`.
struct Operator<'a> {
    cluster: &'a Cluster,
    host: Host,
    front: Host,
    token: String,
    home: PathBuf,
    _canary: Canary,
}

fn with_operator(test: impl FnOnce(&Operator<'_>) + Send) {
    sealed(|| test(&Operator::new(&Cluster::start(1))));
}

impl<'a> Operator<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let rbac = "rbac.authorization.k8s.io";
        cluster.api().create(json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "operator"},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [
                {"kind": "ServiceAccount", "name": "kube-proxy", "namespace": "kube-system"},
                {"kind": "User", "name": USER},
            ],
        }));
        let (host, front) = (cluster.add_host("operator"), cluster.add_host("front"));
        set_hosts(&format!("{0} api.example a.api.example\n", front.ip(Family::V4)));
        let home = scratch_file("").with_file_name("home");
        fs::create_dir_all(home.join(".kube")).expect("create a directory");
        let token = cluster.api().token("kube-system", "kube-proxy");
        Self { cluster, host, front, token, home, _canary: Canary::new(cluster) }
    }

    /// A kubeconfig's cluster entry for the API server itself.
    fn direct(&self) -> Value {
        let authority = self.cluster.authority().folder().join("ca.crt");
        json!({"server": self.cluster.servers()[0].url(), "certificate-authority": authority})
    }

    fn with_token(&self, cluster: Value) -> String {
        kubeconfig(cluster, json!({"token": self.token}))
    }

    fn run(&self, program: &str, arguments: &[&str], config: &str, variables: &[(&str, &str)]) -> Outcome {
        fs::write(self.home.join(".kube/config"), config).expect("write a kubeconfig");
        let mut command = Command::new(program);
        command.args(arguments).env("HOME", &self.home).env_remove("KUBECONFIG").env_remove("KUBERC");
        let mut process = self.host.start("command", command.envs(variables.iter().copied()));
        (process.wait_for_exit().success(), process.log())
    }

    fn kubectl(&self, config: &str, variables: &[(&str, &str)]) -> Outcome {
        self.run("kubectl", &["get", "service", "canary"], config, variables)
    }

    fn nodegate(&self, config: &str, variables: &[(&str, &str)]) -> Outcome {
        self.run(NODEGATE, &["explain", "default/canary"], config, variables)
    }

    fn both(&self, config: &str, variables: &[(&str, &str)]) -> [Outcome; 2] {
        [self.kubectl(config, variables), self.nodegate(config, variables)]
    }

    /// Runs both commands through a front proxy that presents `presented`, with `trusted` as the CA.
    fn through_front(
        &self,
        name: &str,
        trusted: &KeyPair,
        presented: &KeyPair,
        options: &str,
    ) -> [Outcome; 2] {
        let _front = front_proxy(self.cluster, &self.front, presented, options, "");
        let authority = scratch_file(&trusted.certificate);
        self.both(
            &self
                .with_token(json!({"server": format!("https://{name}"), "certificate-authority": authority})),
            &[],
        )
    }

    fn authority(&self, name: &'static str) -> CertificateBuilder<'_> {
        CertificateBuilder::new(&self.front, name).with(CA)
    }

    fn serving(&self, name: &str) -> CertificateBuilder<'_> {
        CertificateBuilder::new(&self.front, "front").with(&format!("subjectAltName=DNS:{name}"))
    }

    /// Writes an exec plugin into `directory` of the home directory. It saves its input as `~/exec-info`.
    fn plugin(&self, directory: &str) -> PathBuf {
        let output =
            json!({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": {"token": self.token}});
        let path = self.home.join(directory).join("login");
        fs::create_dir_all(self.home.join(directory)).expect("create a directory");
        let script = format!("#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >~/exec-info\necho '{output}'\n");
        fs::write(&path, script).expect("write a plugin");
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).expect("make the plugin executable");
        path
    }

    /// The input of the plugin, if it has run since the last call.
    fn take_exec_info(&self) -> Option<Value> {
        let text = fs::read(self.home.join("exec-info")).ok()?;
        fs::remove_file(self.home.join("exec-info")).expect("remove a file");
        Some(serde_json::from_slice(&text).expect("the input is JSON"))
    }
}

fn exec(command: impl AsRef<Path>) -> Value {
    json!({"apiVersion": EXEC_VERSION, "command": command.as_ref(), "interactiveMode": "Never"})
}

#[track_caller]
fn assert_succeed<const N: usize>(outcomes: [Outcome; N]) {
    assert!(
        outcomes.iter().all(|(succeeded, output)| *succeeded && output.contains("ClusterIP")),
        "{outcomes:#?}"
    );
}

#[track_caller]
fn assert_fail<const N: usize>(outcomes: [Outcome; N], reasons: [&str; N]) {
    for ((succeeded, output), reason) in outcomes.into_iter().zip(reasons) {
        // Long messages are wrapped.
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(!succeeded && output.contains(reason), "expected {reason:?}: {output}");
    }
}

#[test]
fn a_silent_first_name_server_is_skipped() {
    with_operator(|operator| {
        // The resolver's default timeout applies to the search domain, and again to the name itself.
        silence_first_name_server(operator.cluster, "search corp.example\noptions ndots:5");
        let named = json!({"server": "https://dns.example:6443", "tls-server-name": "kubernetes"});
        assert_succeed(operator.both(&operator.with_token(operator.direct().with(named)), &[]));
    });
}

#[test]
fn a_wildcard_before_a_single_label_matches_one_label() {
    with_operator(|operator| {
        let root = operator.authority("root").self_signed();
        let presented = operator.serving("*.Example").signed_by(&root);
        assert_succeed(operator.through_front("api.example", &root, &presented, ""));
        let reasons = ["not a.api.example", "is not valid for a.api.example"];
        assert_fail(operator.through_front("a.api.example", &root, &presented, ""), reasons);
    });
}

#[test]
fn a_wildcard_stays_within_its_name_constraints() {
    with_operator(|operator| {
        for (constraint, reason) in
            [("permitted;DNS:other", "not permitted"), ("excluded;DNS:example", "is excluded")]
        {
            let root = operator
                .authority("root")
                .with(&format!("nameConstraints=critical,{constraint}"))
                .self_signed();
            let presented = operator.serving("*.example").signed_by(&root);
            assert_fail(
                operator.through_front("api.example", &root, &presented, ""),
                [reason, "its certificate"],
            );
        }
    });
}

#[test]
fn critical_certificate_policies_are_accepted() {
    with_operator(|operator| {
        let root = operator.authority("root").with(POLICIES).self_signed();
        let intermediate =
            operator.authority("intermediate").with(POLICIES).with("inhibitAnyPolicy=critical,0");
        let intermediate = intermediate.with("policyConstraints=critical,inhibitPolicyMapping:0");
        let intermediate = intermediate
            .with("policyMappings=critical,1.3.6.1.4.1.32473.1:1.3.6.1.4.1.32473.2")
            .signed_by(&root);
        let presented =
            chained(operator.serving("api.example").with(POLICIES).signed_by(&intermediate), &intermediate);
        assert_succeed(operator.through_front("api.example", &root, &presented, ""));
    });
}

#[test]
fn critical_certificate_policies_skip_no_other_check() {
    with_operator(|operator| {
        let refused = |trusted: &KeyPair, presented: &KeyPair, reasons| {
            assert_fail(operator.through_front("api.example", trusted, presented, ""), reasons);
        };
        let (authority, server) =
            (operator.authority("root"), operator.serving("api.example").with(POLICIES));
        let (root, same_name) = (authority.self_signed(), authority.self_signed());
        let untrusted = ["unknown authority", "not from an authority that we trust"];
        refused(&root, &server.signed_by(&same_name), untrusted);

        let intermediate = operator.authority("intermediate").with(POLICIES).signed_by(&same_name);
        refused(&root, &chained(server.signed_by(&intermediate), &intermediate), untrusted);

        let expired = authority.with(POLICIES).signing(PAST).self_signed();
        refused(&expired, &server.signed_by(&expired), ["has expired", "expired at"]);

        let unknown = server.with("1.3.6.1.4.1.32473.3=critical,ASN1:NULL").signed_by(&root);
        refused(&root, &unknown, ["unhandled critical extension", "critical extension"]);

        let strict =
            operator.authority("intermediate").with("policyConstraints=critical,requireExplicitPolicy:0");
        let strict = strict.signed_by(&root);
        refused(
            &root,
            &chained(server.signed_by(&strict), &strict),
            ["invalid policies", "requireExplicitPolicy"],
        );
    });
}

#[test]
fn an_authority_may_have_an_rsa_key_of_1024_bits() {
    with_operator(|operator| {
        let [root, same_name] = [(); 2].map(|()| operator.authority("root").key("rsa:1024").self_signed());
        let presented = operator.serving("api.example").signed_by(&root);
        assert_succeed(operator.through_front("api.example", &root, &presented, ""));
        let untrusted = ["unknown authority", "not from an authority that we trust"];
        assert_fail(operator.through_front("api.example", &same_name, &presented, ""), untrusted);
    });
}

#[test]
fn a_server_key_of_1024_bits_is_refused_with_the_fix() {
    sealed(|| {
        let mut trusted = PathBuf::new();
        // OpenSSL would not serve this key, but an API server does.
        let cluster = Cluster::start_with(1, |server| {
            let weak = CertificateBuilder::new(server.host(), "weak").with("subjectAltName=DNS:weak.example");
            let weak = weak.key("rsa:1024").self_signed();
            let [certificate, key] = [&weak.certificate, &weak.key].map(|pem| scratch_file(pem));
            server.set_flag("tls-sni-cert-key", format!("{},{}", certificate.display(), key.display()));
            trusted = certificate;
        });
        let operator = Operator::new(&cluster);
        let entry = operator
            .direct()
            .with(json!({"tls-server-name": "weak.example", "certificate-authority": trusted}));
        let [kubectl, nodegate] = operator.both(&operator.with_token(entry), &[]);
        assert_succeed([kubectl]);
        assert_fail([nodegate], ["RSA of 2048 to 8192 bits"]);
    });
}

#[test]
fn a_server_with_only_cbc_cipher_suites_is_refused_with_the_fix() {
    with_operator(|operator| {
        let pinned = operator.serving("api.example").self_signed();
        let options = "ssl-max-ver TLSv1.2 ciphers ECDHE-ECDSA-AES128-SHA";
        let [kubectl, nodegate] = operator.through_front("api.example", &pinned, &pinned, options);
        assert_succeed([kubectl]);
        assert_fail([nodegate], ["CBC cipher suites are not supported"]);
    });
}

#[test]
fn an_empty_ca_file_is_refused_and_does_not_mean_the_system_roots() {
    with_operator(|operator| {
        let config =
            operator.with_token(operator.direct().with(json!({"certificate-authority": scratch_file("")})));
        let own = operator.cluster.authority().folder().join("ca.crt");
        let [kubectl, nodegate] = operator.both(&config, &[("SSL_CERT_FILE", own.to_str().unwrap())]);
        assert_succeed([kubectl]);
        assert_fail([nodegate], ["is not a whole PEM certificate"]);
    });
}

#[test]
fn a_user_name_in_the_server_url_does_not_hinder_a_client_certificate() {
    with_operator(|operator| {
        let pair = certificate(operator.cluster, &format!("/CN={USER}"));
        let user = json!({"client-certificate": scratch_file(&pair.certificate), "client-key": scratch_file(&pair.key)});
        let server = operator.cluster.servers()[0].url().replace("://", "://me@");
        assert_succeed(
            operator.both(&kubeconfig(operator.direct().with(json!({"server": server})), user), &[]),
        );
    });
}

#[test]
fn a_password_in_the_server_url_is_sent_instead_of_the_token_and_never_shown() {
    with_operator(|operator| {
        let pinned = operator.serving("api.example").self_signed();
        // The base64 is `me:hunter2/`.
        let rules = format!(
            "http-request deny unless {{ req.fhdr(authorization) -m str \"Basic bWU6aHVudGVyMi8=\" }}
             http-request set-header Authorization \"Bearer {}\"",
            operator.token
        );
        let _front = front_proxy(operator.cluster, &operator.front, &pinned, "", &rules);
        let authority = scratch_file(&pinned.certificate);
        let config =
            |server| operator.with_token(json!({"server": server, "certificate-authority": authority}));
        assert_succeed(operator.both(&config("https://me:hunter2%2F@api.example"), &[]));
        for server in ["https://me:hunter2@api.example", "https://me:hunter2/@api.example"] {
            let (succeeded, output) = operator.nodegate(&config(server), &[]);
            assert!(!succeeded && !output.contains("hunter2"), "{output}");
        }
    });
}

#[test]
fn an_exec_plugin_gets_the_same_input_as_from_kubectl() {
    with_operator(|operator| {
        let plugin = exec(operator.plugin("bin"));
        let informed = plugin.clone().with(json!({"provideClusterInfo": true}));
        let settings = json!({"audience": "one", "nested": {"list": [1, true, null]}});
        let every_field = operator.direct().with(json!({
            "tls-server-name": "kubernetes",
            "disable-compression": true,
            "extensions": [
                {"name": "other", "extension": {"audience": "two"}},
                {"name": "client.authentication.k8s.io/exec", "extension": settings},
            ],
        }));
        let unverified = json!({"server": operator.direct()["server"], "insecure-skip-tls-verify": true});
        for (cluster, plugin) in
            [(&every_field, &plugin), (&unverified, &informed), (&every_field, &informed)]
        {
            let config = kubeconfig(cluster.clone(), json!({"exec": plugin}));
            assert_succeed([operator.kubectl(&config, &[])]);
            let expected = operator.take_exec_info().expect("kubectl ran the plugin");
            assert_succeed([operator.nodegate(&config, &[])]);
            assert_eq!(operator.take_exec_info(), Some(expected));
        }
    });
}

// kuberc has had a credential plugin policy since kubectl 1.35. The test bed's kubectl is older, so the tests below
// run nodegate alone.

fn kuberc(policy: &str) -> String {
    format!("apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\ncredentialPluginPolicy: {policy}\n")
}

#[test]
fn a_plugin_that_kuberc_denies_is_not_run() {
    with_operator(|operator| {
        let config = kubeconfig(operator.direct(), json!({"exec": exec(operator.plugin("bin"))}));
        let named = scratch_file(&kuberc("DenyAll"));
        assert_fail([operator.nodegate(&config, &[("KUBERC", named.to_str().unwrap())])], ["DenyAll"]);
        assert_fail([operator.nodegate(&config, &[("KUBERC", "/absent")])], ["/absent"]);
        fs::write(operator.home.join(".kube/kuberc"), kuberc("DenyAll")).unwrap();
        assert_fail([operator.nodegate(&config, &[])], ["DenyAll"]);
        assert_eq!(operator.take_exec_info(), None);
    });
}

#[test]
fn kuberc_can_be_turned_off_and_concerns_only_plugins() {
    with_operator(|operator| {
        let plugin = json!({"exec": exec(operator.plugin("bin"))});
        fs::write(operator.home.join(".kube/kuberc"), kuberc("DenyAll")).unwrap();
        for variable in [("KUBERC", "off"), ("KUBECTL_KUBERC", "False")] {
            assert_succeed([operator.nodegate(&kubeconfig(operator.direct(), plugin.clone()), &[variable])]);
        }
        let with_token = kubeconfig(operator.direct(), plugin.with(json!({"token": operator.token})));
        assert_succeed([operator.nodegate(&with_token, &[])]);
    });
}

#[test]
fn only_the_program_on_the_kuberc_allowlist_is_run() {
    with_operator(|operator| {
        let (allowed, other) = (operator.plugin("bin"), operator.plugin("other"));
        let allowlist = kuberc("Allowlist") + "credentialPluginAllowlist:\n- name: login\n";
        fs::write(operator.home.join(".kube/kuberc"), allowlist).unwrap();
        let path = operator.home.join("bin");
        let run = |plugin: Value| {
            let config = kubeconfig(operator.direct(), json!({"exec": plugin}));
            [operator.nodegate(&config, &[("PATH", path.to_str().unwrap())])]
        };
        assert_fail(run(exec(&other)), ["credentialPluginAllowlist"]);
        assert_eq!(operator.take_exec_info(), None);
        for command in [allowed.to_str().unwrap(), "login", "../bin/login"] {
            assert_succeed(run(exec(command)));
        }

        // The kubeconfig's PATH is for the plugin's own children, and does not choose the plugin.
        fs::write(&other, "#!/bin/sh\nexit 1\n").unwrap();
        assert_succeed(run(exec("login").with(json!({"env": [{"name": "PATH", "value": other.parent()}]}))));
    });
}
