//! Unusual kubeconfigs that client-go accepts.

use serde_json::json;
use testbed::{Cluster, Family, Proxy, sealed};

use crate::harness::{
    CONFIG_DIR, SERVICE_ACCOUNT, first_server, set_kubeconfig, wait_until_authenticated_as,
};
use crate::peers::{Peers, TOKEN_FILE, front_proxy};

fn writing(text: &str) -> impl Fn(&mut Proxy) {
    move |proxy| proxy.config_map().write("kubeconfig.conf", text)
}

#[test]
fn names_may_be_omitted_and_unused_entries_are_ignored() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, entry) = (Peers::new(&cluster), first_server(&cluster));
        let lists = format!(
            "clusters:\n- name: local\n  cluster: {entry}\nusers:\n- name: own\n  user:\n    tokenFile: {TOKEN_FILE}\n"
        );
        let unnamed = "contexts:\n- context:\n    cluster: local\n    user: own\n";
        let unused =
            "- name: other\n  user: {exec: {args: [a]}, client-certificate: gone}\n  cluster: stray\n";

        for (case, text) in [
            ("Typhoon's", format!("apiVersion: v1\nkind: Config\n{lists}{unnamed}")),
            ("an empty name among others", format!("current-context: ''\n{lists}{unnamed}- name: other\n")),
            (
                "no context",
                format!("clusters: [{{cluster: {entry}}}]\nusers: [{{user: {{tokenFile: {TOKEN_FILE}}}}}]"),
            ),
            ("a broken user that is not chosen", format!("{lists}{unused}{unnamed}")),
            (
                "a key twice, and a second document",
                format!("contexts: []\n{lists}{unnamed}---\nkind: Secret\n"),
            ),
        ] {
            let [_, mut nodegate] = peers.serve(case, writing(&text));
            assert_eq!(nodegate.daemon().lines_with("in-cluster"), [""; 0]);
        }

        let token = cluster.api().token("kube-system", "kube-proxy");
        for (case, user) in [
            ("a key with no certificate", json!({"token": token, "client-key": "gone.key"})),
            ("a token beside a missing file", json!({"token": token, "tokenFile": "gone"})),
        ] {
            peers.serve(case, |proxy| set_kubeconfig(proxy, entry.clone(), user.clone()));
        }

        let mut extended = entry.clone();
        extended["extensions"] =
            json!([{"name": "client.authentication.k8s.io/exec", "extension": {"own": token}}]);
        let filter = "env.KUBERNETES_EXEC_INFO | fromjson | {apiVersion, kind, status: {token: .spec.cluster.config.own}}";
        let version = "client.authentication.k8s.io/v1beta1";
        let exec = json!({"apiVersion": version, "command": "jq", "args": ["-n", filter], "provideClusterInfo": true});
        peers.serve("a plugin's settings", |proxy| {
            set_kubeconfig(proxy, extended.clone(), json!({"exec": exec}))
        });

        let gone = format!("current-context: gone\n{lists}{unnamed}");
        peers.refuse(
            "a context that is not defined",
            ["context was not found", "does not define it"],
            writing(&gone),
        );
    });
}

#[test]
fn a_missing_cluster_or_user_is_handled_as_in_client_go() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, server) = (Peers::new(&cluster), &cluster.servers()[0]);
        let in_pod = |proxy: &mut Proxy| {
            proxy.env("KUBERNETES_SERVICE_HOST", server.address().ip()).env("KUBERNETES_SERVICE_PORT", 6443);
        };
        let named = "contexts: [{name: one, context: {cluster: gone, user: gone}}]\n";

        for (text, reason) in [
            ("", "is empty"),
            (named, "has no current-context"),
            (&format!("current-context: one\n{named}"), "refers to the cluster"),
        ] {
            let [_, mut nodegate] = peers.serve(reason, |proxy| {
                in_pod(proxy);
                writing(text)(proxy);
            });
            wait_until_authenticated_as(&mut nodegate, SERVICE_ACCOUNT);
            nodegate.daemon().wait_for_log(&format!(
                "(in-cluster), since the kubeconfig {CONFIG_DIR}/kubeconfig.conf {reason}"
            ));
            drop(nodegate);
            peers.refuse("not in a pod", ["no configuration has been provided", reason], |proxy| {
                writing(text)(proxy.env_remove("KUBERNETES_SERVICE_HOST"));
            });
        }

        peers.serve("a token without ca.crt", |proxy| {
            in_pod(
                proxy
                    .set("clientConnection.kubeconfig", "")
                    .env("SSL_CERT_FILE", format!("{CONFIG_DIR}/ca.crt")),
            );
            std::fs::remove_file(proxy.service_account().path().join("ca.crt")).unwrap();
        });

        // This front proxy adds the token itself, and rejects any request that already has credentials.
        let host = cluster.add_host("front");
        let pair = cluster.authority().issue(&host, "/CN=front", &[&format!("IP:{}", host.ip(Family::V4))]);
        let rules = format!(
            "http-request deny if {{ req.hdr(authorization) -m found }}
             http-request set-header Authorization \"Bearer {}\"",
            cluster.api().token("kube-system", "kube-proxy")
        );
        let _front = front_proxy(&cluster, &host, &pair, "", &rules);
        let [_, mut nodegate] = peers.serve("--master, and neither is defined", |proxy| {
            proxy.flag(format!("--master=https://{}", host.ip(Family::V4)));
            writing(&format!("current-context: one\n{named}"))(
                proxy.env("SSL_CERT_FILE", format!("{CONFIG_DIR}/ca.crt")),
            );
        });
        nodegate.daemon().wait_for_log("with no credentials, since it refers to the user");
    });
}
