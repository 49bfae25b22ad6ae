//! Credentials and CA certificates that change under a running proxy.

use std::fs;
use std::process::Command;

use serde_json::json;
use testbed::{Authority, Canary, Cluster, Proxy, eventually, scratch_file, sealed};

use crate::harness::{
    USER, assert_no_secret_logged, certificate, first_server, new_proxy, proxy_with_certificate,
    set_certificate, set_kubeconfig,
};

/// A JWT whose claims are `{"exp":86400}`.
const EXPIRED: &str = "eyJhbGciOiJub25lIn0.eyJleHAiOjg2NDAwfQ.c2lnbmF0dXJl";

/// Keeps the first half of a file, as if a program were still writing it in place.
fn truncate(path: &std::path::Path) {
    let content = fs::read(path).expect("read a file");
    fs::write(path, &content[..content.len() / 2]).expect("write a file");
}

#[test]
fn rotated_tokens_are_picked_up_and_half_written_files_are_not() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, server, api) = (Canary::new(&cluster), &cluster.servers()[0], cluster.api());
        let (old, secret) = api.revocable_token("kube-system", "kube-proxy");
        let new = api.token("kube-system", "kube-proxy");
        let [mut rotated, mut expired, mut inline, mut exec, mut truncated] =
            ["rotated", "expired", "inline", "exec", "truncated"].map(|name| new_proxy(&cluster, name));
        rotated.service_account().write("token", &old);
        expired.service_account().write("token", &old);
        set_kubeconfig(&mut inline, first_server(&cluster), json!({"token": old}));
        let credential = |token: &str| json!({"status": {"token": token}}).to_string();
        let output = scratch_file(&credential(&old));
        let plugin =
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": [output]});
        set_kubeconfig(&mut exec, first_server(&cluster), json!({"exec": plugin}));
        let pair = certificate(&cluster, &format!("/CN={USER}"));
        let mut truncated_key = proxy_with_certificate(&cluster, "truncated-key", &pair);
        for proxy in [&mut rotated, &mut expired, &mut inline, &mut exec, &mut truncated, &mut truncated_key]
        {
            canary.wait_at(proxy.start().node());
        }

        rotated.service_account().write("token", &new);
        expired.service_account().write("token", EXPIRED);
        set_kubeconfig(&mut inline, first_server(&cluster), json!({"token": new}));
        fs::write(output, credential(&new)).unwrap();
        for file in ["token", "ca.crt"] {
            truncate(&truncated.service_account().path().join(file));
        }
        for file in ["client.key", "kubeconfig.conf"] {
            truncate(&truncated_key.config_map().path().join(file));
        }
        api.delete(&secret);
        // Restart the server, because open watches need no credentials and a running server caches accepted tokens.
        server.restart();

        let before = canary.port();
        canary.update(api);
        for proxy in [&mut rotated, &mut inline, &mut exec, &mut truncated, &mut truncated_key] {
            canary.wait_at(proxy.node());
            assert_no_secret_logged(proxy, &[&old, &new, &pair.key]);
        }
        truncated.daemon().wait_for_log("ca.crt is not a whole PEM certificate");
        truncated_key.daemon().wait_for_log("client.key is not a usable key");

        expired.daemon().wait_for_log("token on disk expired at 1970-01-02T00:00:00Z");
        assert_eq!(canary.port_at(expired.node()), Ok(before));
        assert_eq!(["/livez", "/healthz"].map(|route| expired.health(route)), [200; 2]);
        expired.service_account().write("token", &new);
        canary.wait_at(expired.node());
        assert_no_secret_logged(&mut expired, &[&old, &new, EXPIRED]);
    });
}

/// The local addresses of the proxy's connections to API servers.
fn connections(proxy: &Proxy) -> String {
    let output = proxy.node().run(|| Command::new("ss").args(["-Htn", "dport = :6443"]).output());
    let sockets = String::from_utf8_lossy(&output.expect("run ss").stdout).into_owned();
    sockets.lines().filter_map(|line| line.split_whitespace().nth(3)).collect()
}

#[test]
fn a_new_authority_and_a_new_client_certificate_need_no_restart() {
    sealed(|| {
        let cluster = Cluster::start_with(1, testbed::ApiServer::audit);
        let (mut canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let subject = format!("/CN={USER}");
        let mut by_token = new_proxy(&cluster, "token");
        let mut by_certificate =
            proxy_with_certificate(&cluster, "certificate", &certificate(&cluster, &subject));
        canary.wait_at(by_token.start().node());
        canary.wait_at(by_certificate.start().node());

        // The proxy must reconnect by itself, since the old certificate may expire while the connection is open.
        let old_connection = connections(&by_certificate);
        set_certificate(&mut by_certificate, &certificate(&cluster, "/O=renewed/CN=system:kube-proxy"));
        eventually("the watches move to the renewed certificate", || {
            let log = server.log();
            log.lines()
                .any(|line| line.contains("\"renewed\"") && line.contains("watch=true"))
                .then_some(())
                .ok_or(())
        });
        eventually("the old connection ends", || match connections(&by_certificate) {
            open if open.contains(&old_connection) => Err(open),
            _ => Ok(()),
        });

        let next = Authority::new(server.host());
        let both = cluster.authority().certificate() + &next.certificate();
        by_token.service_account().write("ca.crt", &both);
        server.certify_by(&next).set_flag("client-ca-file", next.folder().join("ca.crt").display()).restart();
        canary.update(server.api());
        canary.wait_at(by_token.node());

        by_certificate.daemon().wait_for_log("not from an authority that we trust");
        by_certificate.config_map().write("ca.crt", &both);
        by_certificate.daemon().wait_for_log("client.crt is not accepted");
        set_certificate(&mut by_certificate, &next.issue(server.host(), &subject, &[]));
        canary.wait_at(by_certificate.node());
    });
}
