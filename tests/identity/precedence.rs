//! Which settings give which identity.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use testbed::{Canary, Cluster, Family, Object, Proxy, kubeconfig, scratch_file, sealed, set_hosts};

use crate::harness::{
    CONFIG_DIR, NODEGATE, SERVICE_ACCOUNT, USER, assert_no_secret_logged, certificate, first_server,
    new_proxy, proxy_with_certificate, set_kubeconfig, wait_until_authenticated_as,
};

#[test]
fn each_source_gives_its_own_identity_and_no_secret_is_logged() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let (token, pair) =
            (cluster.api().token("kube-system", "kube-proxy"), certificate(&cluster, &format!("/CN={USER}")));
        let admin = fs::read_to_string(cluster.admin_kubeconfig()).unwrap();
        let home = scratch_file("").with_file_name("home");
        fs::create_dir_all(home.join(".kube")).unwrap();
        fs::write(home.join(".kube/config"), &admin).unwrap();
        let start = |proxy: &mut Proxy| {
            proxy.env("KUBECONFIG", cluster.admin_kubeconfig().display()).env("HOME", home.display()).start();
        };
        let works_as = |user, mut proxy: Proxy| {
            start(&mut proxy);
            wait_until_authenticated_as(&mut proxy, user);
            canary.wait_at(proxy.node());
            let mounted = proxy.service_account().read("token");
            assert_no_secret_logged(&mut proxy, &[&token, &mounted, &pair.key]);
            proxy.daemon().log()
        };
        let with = |name, changes, user| {
            let mut proxy = new_proxy(&cluster, name);
            proxy.config_map().write("token", &format!("{token}\n"));
            set_kubeconfig(&mut proxy, first_server(&cluster).with(changes), user);
            proxy
        };

        works_as(SERVICE_ACCOUNT, new_proxy(&cluster, "kubeadm"));
        works_as(SERVICE_ACCOUNT, with("inline-token", json!({}), json!({"token": token})));
        works_as(
            SERVICE_ACCOUNT,
            with("token-file", json!({}), json!({"tokenFile": "token", "token": "wrong"})),
        );
        works_as(USER, proxy_with_certificate(&cluster, "certificate", &pair));

        let mut by_flag = proxy_with_certificate(&cluster, "flag", &pair);
        by_flag.without_config().flag(format!("--kubeconfig={CONFIG_DIR}/kubeconfig.conf"));
        works_as(USER, by_flag);

        let mut embedded = new_proxy(&cluster, "embedded");
        embedded.config_map().write("kubeconfig.conf", &admin);
        let log = works_as("kubernetes-super-admin", embedded);
        assert!(log.contains("an administrator's identity"), "{log}");
        assert!(!log.contains(admin.split("client-key-data: ").nth(1).unwrap().trim()), "{log}");

        let issued = [
            (SERVICE_ACCOUNT, "exec-token", json!({"token": token})),
            (
                USER,
                "exec-certificate",
                json!({"clientCertificateData": pair.certificate, "clientKeyData": pair.key}),
            ),
        ];
        for (user, name, status) in issued {
            let version = "client.authentication.k8s.io/v1";
            let output = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
            let environment = json!([{"name": "OUTPUT", "value": output.to_string()}]);
            let exec =
                json!({"apiVersion": version, "command": "./plugin", "args": ["%s"], "env": environment});
            let mut proxy = with(name, json!({}), json!({"exec": exec}));
            proxy.config_map().write("plugin", "#!/bin/sh\nprintf \"$1\" \"$OUTPUT\"\n");
            fs::set_permissions(proxy.config_map().path().join("plugin"), PermissionsExt::from_mode(0o755))
                .unwrap();
            works_as(user, proxy);
        }

        set_hosts(&format!("{} alias.example\n", server.address().ip()));
        let renamed = json!({"server": "https://alias.example:6443", "tls-server-name": "kubernetes"});
        works_as(SERVICE_ACCOUNT, with("server-name", renamed, json!({"token": token})));

        let unverified = json!({"certificate-authority": null, "insecure-skip-tls-verify": true});
        let log = works_as(SERVICE_ACCOUNT, with("unverified", unverified, json!({"token": token})));
        assert!(log.contains("No API servers are discovered"), "{log}");

        let mut redirected =
            with("master", json!({"server": "https://198.51.100.1"}), json!({"token": token}));
        redirected.flag(format!("--master={}", server.url()));
        assert!(!works_as(SERVICE_ACCOUNT, redirected).contains("198.51.100.1"));

        let mut in_cluster = new_proxy(&cluster, "in-cluster");
        in_cluster.set("clientConnection.kubeconfig", "");
        in_cluster.env("KUBERNETES_SERVICE_HOST", server.address().ip()).env("KUBERNETES_SERVICE_PORT", 6443);
        assert!(works_as(SERVICE_ACCOUNT, in_cluster).contains("neither a kubeconfig nor --master is given"));

        // With `--master` alone, the pod's ServiceAccount is not used although it is mounted.
        let mut bare = new_proxy(&cluster, "master-alone");
        bare.without_config()
            .flag(format!("--master={}", server.url()))
            .env("SSL_CERT_FILE", format!("{CONFIG_DIR}/ca.crt"));
        start(&mut bare);
        bare.daemon().wait_for_log("system:anonymous may not");

        // Plain HTTP, as with an old API server's insecure port or with `kubectl proxy`.
        let admin_flag = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
        let gateway = cluster.gateway().ip(Family::V4);
        let listen =
            ["proxy", &admin_flag, &format!("--address={gateway}"), "--port=8443", "--accept-hosts=.*"];
        let _kubectl = cluster.gateway().start("kubectl", Command::new("kubectl").args(listen));
        let mut plain = new_proxy(&cluster, "plain-http");
        plain.without_config().flag(format!("--master=http://{gateway}:8443"));
        works_as("kubernetes-super-admin", plain);
    });
}

/// Runs the proxy, which must exit with status 1, and returns its message. Valid kubeconfigs lie in every place
/// that it must not read.
fn exit_message(flags: &[&str], environment: &[(&str, &str)]) -> String {
    let usable = kubeconfig(json!({"server": "http://127.0.0.1:1"}), json!({}));
    for path in ["/run/home/.kube/config", "/var/lib/kubelet/kubeconfig", "/etc/kubernetes/kubelet.conf"] {
        fs::create_dir_all(Path::new(path).parent().expect("each is in a directory"))
            .expect("create a directory");
        fs::write(path, &usable).expect("write a kubeconfig");
    }
    let mut command = Command::new("timeout");
    command.args(["60", NODEGATE, "proxy", "--conntrack-max-per-core=0"]).args(flags).env_clear();
    command.envs([("HOME", "/run/home"), ("KUBECONFIG", "/run/home/.kube/config")]);
    let output = command.envs(environment.iter().copied()).output().expect("run nodegate");
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{message}");
    message
}

#[test]
fn a_missing_or_mistaken_identity_is_an_error_and_no_other_kubeconfig_is_read() {
    sealed(|| {
        // Hides the machine's /etc. The mount exists only inside the sealed namespaces.
        rustix::mount::mount("tmpfs", "/etc", "tmpfs", rustix::mount::MountFlags::empty(), None).unwrap();
        let output = exit_message(&[], &[]);
        assert!(output.contains("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT"), "{output}");
        let pod = [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "1")];
        assert!(exit_message(&[], &pod).contains("automountServiceAccountToken"));

        let empty = format!("--kubeconfig={}", scratch_file("").display());
        assert!(exit_message(&[&empty], &pod).contains("is empty"));

        let account = Path::new("/run/secrets/kubernetes.io/serviceaccount");
        fs::create_dir_all(account).unwrap();
        fs::write(account.join("token"), "token").unwrap();
        let no_authority = kubeconfig(
            json!({"server": "https://127.0.0.1:1", "certificate-authority": "gone.crt"}),
            json!({}),
        );
        let configuration = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
        for (path, expected) in [
            (scratch_file("current-context: gone\n"), "does not define it"),
            (
                scratch_file(configuration),
                "is a KubeProxyConfiguration, not a kubeconfig: --config takes that file",
            ),
            (account.to_owned(), "is a directory, not a file"),
            (account.join("absent"), "no such file"),
        ] {
            let output = exit_message(&[&format!("--kubeconfig={}", path.display())], &pod);
            assert!(output.contains(expected) && output.contains(path.to_str().unwrap()), "{output}");
        }
        let output =
            exit_message(&[&format!("--kubeconfig={}", scratch_file(&no_authority).display())], &pod);
        assert!(output.contains("gone.crt"), "{output}");
    });
}
