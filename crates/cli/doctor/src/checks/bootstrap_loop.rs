//! `bootstrap-loop`: a proxy that reaches the API only through the `kubernetes` Service, which needs a proxy to work.

use crate::prelude::*;
use crate::shared::servers;

const NO_SERVER: &str = "No kubeconfig names its server, and it does not set KUBERNETES_SERVICE_HOST, so it \
                         uses the ClusterIP of the kubernetes Service.";
const IMPACT: &str = "That address works only once a proxy has programmed it. On a new or rebooted node the proxy \
                      never syncs, and no Service works there.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    if !daemon.program.is_proxy() {
        return;
    }
    let Some(direct) = servers::direct(cluster, daemon, out) else { return };
    let cluster_ips = cluster.control_plane.cluster_ips.as_ref();
    if !direct.is_empty() {
        // Any IP address with port 443 could be an unusual ClusterIP.
        if direct.iter().all(|server| server.url.address().is_some_and(|it| it.port() == 443)) {
            out.require(cluster_ips);
        }
        return;
    }
    let server = daemon.resolved.servers.known.first();
    let found = match server.map(|server| &server.url) {
        Some(url) if url.address().is_some() && cluster_ips.is_err() => {
            format!("Its server is {url}, the usual ClusterIP of the kubernetes Service.")
        }
        Some(url) => format!("Its server is {url}, which is the kubernetes Service."),
        None => NO_SERVER.to_owned(),
    };
    let caveat = if server.is_some() { daemon.hidden_flags() } else { daemon.hidden_settings() };
    out.add(Critical, found, IMPACT, servers::replace(cluster, daemon, server)).unless(caveat);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, daemon_set, pod_of};

    const ID: &str = "bootstrap-loop";
    const PLAIN: &str = "command: [kube-proxy]";

    fn with_host(host: &str) -> String {
        format!("{PLAIN}, env: [{{name: KUBERNETES_SERVICE_HOST, value: {host}}}]")
    }

    /// The DaemonSet and a pod of it have the same container.
    fn check_running(container: &str) -> crate::fixtures::Outcome {
        check(ID, &[&daemon_set("proxy", container, ""), &pod_of("proxy", container, "")])
    }

    #[test]
    fn a_load_balancer_passes() {
        check(ID, &[&daemon_set("proxy", &with_host("lb.example"), "")]).assert_passes();
    }

    #[test]
    fn a_variable_that_names_the_cluster_ip_is_critical() {
        check(ID, &[&daemon_set("proxy", &with_host("10.96.0.1"), "")]).assert_finds(Critical, "10.96.0.1");
    }

    #[test]
    fn a_bare_manifest_with_no_server_is_a_warning() {
        check(ID, &[&daemon_set("proxy", PLAIN, "")]).assert_finds(Warning, "a webhook may add");
    }

    #[test]
    fn a_pod_with_no_server_is_critical() {
        check_running(PLAIN).assert_finds(Critical, "No kubeconfig");
    }

    #[test]
    fn a_server_from_a_webhook_passes() {
        let pod = pod_of("proxy", &with_host("lb.example"), "");
        check(ID, &[&pod, &daemon_set("proxy", PLAIN, "")]).assert_passes();
    }

    #[test]
    fn a_pod_of_an_older_template_is_no_evidence() {
        let pod = pod_of("proxy", &with_host("lb.example"), "")
            .replace("metadata: {", "metadata: {labels: {pod-template-generation: '1'}, ");
        let proxy = daemon_set("proxy", PLAIN, "").replace(
            "metadata: {",
            "metadata: {annotations: {deprecated.daemonset.template.generation: '2'}, ",
        );
        check(ID, &[&proxy, &pod]).assert_finds(Warning, "no current pod");
    }

    #[test]
    fn an_entry_point_may_set_the_server() {
        check_running("image: kube-proxy").assert_finds(Warning, "a script in its image");
    }

    #[test]
    fn an_entry_point_that_is_given_the_program_may_set_the_server() {
        check_running("image: hyperkube, args: [kube-proxy]").assert_finds(Warning, "a script in its image");
    }

    #[test]
    fn a_wrapper_may_set_the_server() {
        check_running("command: [tini, /start.sh, kube-proxy]")
            .assert_finds(Warning, "a script in its image");
    }

    #[test]
    fn a_shell_may_set_the_server() {
        check_running("command: [sh, -c, '. /env; exec kube-proxy']").assert_finds(Warning, "the shell");
    }

    #[test]
    fn an_unknown_ip_on_port_443_is_not_checked_without_the_service() {
        let outcome = check(ID, &[&daemon_set("proxy", &with_host("198.18.0.1"), "")]);
        outcome.assert_no_finding().assert_skips("no Service default/kubernetes");
    }

    #[test]
    fn the_services_name_on_another_port_is_a_load_balancer() {
        let container = "command: [kube-proxy, '--master=https://kubernetes:6443']";
        check(ID, &[&daemon_set("proxy", container, "")]).assert_passes();
    }
}
