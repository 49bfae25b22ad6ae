//! The commands that need no cluster.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::fixture::BINARY;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

/// The exit status, standard output and standard error of the binary run under `name`.
fn run(name: &str, arguments: &[&str]) -> (i32, String, String) {
    let output = Command::new(BINARY).arg0(name).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn file(name: &str, content: &str) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, content).unwrap();
    path.display().to_string()
}

#[test]
fn config_check_prints_the_configuration_apart_from_its_warnings() {
    let path = file(
        "usable.yaml",
        &format!("{HEAD}mode: nftables\nclusterCidr: 198.18.0.0/16\nudpIdleTimeout: 1s\n"),
    );
    let (status, output, warnings) = run("nodegate", &["config", "check", &path, "-o", "json"]);
    let config: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (status, &config["nftables"]["minSyncPeriod"], &config["oomScoreAdj"]),
        (0, &"0s".into(), &(-999).into())
    );
    assert!(warnings.lines().count() == 2 && warnings.contains("clusterCIDR"), "{warnings}");

    let yaml = file("printed.yaml", &run("nodegate", &["config", "check", &path]).1);
    assert_eq!(run("nodegate", &["config", "check", &yaml, "-o", "json"]), (0, output, String::new()));
}

#[test]
fn config_check_fails_with_every_error() {
    let path = file("unusable.yaml", &format!("{HEAD}mode: fast\noomScoreAdj: 5000\n"));
    let (status, output, errors) = run("nodegate", &["config", "check", &path]);
    assert_eq!((status, output.as_str()), (1, ""));
    assert!(
        errors.contains("unusable.yaml:3: mode") && errors.contains("unusable.yaml:4: oomScoreAdj"),
        "{errors}"
    );
}

#[test]
fn under_the_name_kube_proxy_it_takes_kube_proxys_flags() {
    let written = file("written.yaml", "");
    let (status, ..) =
        run("/usr/local/bin/kube-proxy", &["--proxy_mode", "ipvs", "--write-config-to", &written]);
    assert!(status == 0 && std::fs::read_to_string(written).unwrap().contains("mode: ipvs"));
}

#[test]
fn under_the_name_kube_proxy_the_version_names_the_kubernetes_release() {
    assert!(run("kube-proxy", &["--version"]).1.contains("Kubernetes v1.34"));
}

#[test]
fn under_the_name_kube_proxy_the_help_is_the_proxys() {
    assert!(run("kube-proxy", &["--help"]).1.contains("--hostname-override"));
}

#[test]
fn a_kubeconfig_given_as_the_configuration_is_recognised() {
    let kubeconfig = file("kubeconfig.yaml", "apiVersion: v1\nkind: Config\nclusters: []\n");
    let (status, _, errors) = run("kube-proxy", &["--config", &kubeconfig, "--write-config-to=/dev/null"]);
    assert!(status == 1 && errors.contains("is a kubeconfig") && errors.contains("--kubeconfig"), "{errors}");
}
