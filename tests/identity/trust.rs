//! Settings for verifying servers that change under a running proxy.

use serde_json::{Value, json};
use testbed::{Authority, Canary, Cluster, Family, Object, sealed};

use crate::harness::{FOLDER, first_server, new_proxy, set_kubeconfig};
use crate::peers::{front, own_token};

#[test]
fn a_server_that_is_no_longer_trusted_is_left_without_a_restart() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, host) = (Canary::new(&cluster), cluster.add_host("front"));
        let other = Authority::new(&host).certificate();
        let entry = |changes: Value| first_server(&cluster).with(changes);
        let (verified, untrusted) = (entry(json!({})), entry(json!({"certificate-authority": "other.crt"})));
        let by_machine = entry(json!({"certificate-authority": null}));
        let unverified = by_machine.clone().with(json!({"insecure-skip-tls-verify": true}));
        let start = |name, entry: &Value| {
            let mut proxy = new_proxy(&cluster, name);
            proxy.config_map().write("other.crt", &other);
            set_kubeconfig(
                proxy.env("SSL_CERT_FILE", format!("{FOLDER}/other.crt")),
                entry.clone(),
                own_token(),
            );
            proxy.start();
            proxy
        };

        let distrust = "not from an authority that we trust";
        let mut cut_off = [
            ("gains-authority", &unverified, untrusted.clone(), distrust),
            ("gains-machine-roots", &unverified, by_machine.clone(), distrust),
            (
                "gains-missing-file",
                &unverified,
                entry(json!({"certificate-authority": "gone.crt"})),
                distrust,
            ),
            (
                "gains-new-server",
                &unverified,
                untrusted.clone().with(json!({"server": "https://a"})),
                distrust,
            ),
            ("changes-authority", &verified, untrusted.clone(), distrust),
            ("loses-authority", &verified, by_machine.clone(), distrust),
            ("gains-name", &verified, entry(json!({"tls-server-name": "wrong"})), "is not valid for wrong"),
        ]
        .map(|(name, before, after, reason)| (start(name, before), after, reason));
        let (mut secured, mut loosened) = (start("secured", &unverified), start("loosened", &untrusted));

        // It knows the server by discovery only, which is worth nothing once it verifies nobody.
        let address = host.ip(Family::V4);
        let pair = cluster.authority().issue(&host, "/CN=front", &[&format!("IP:{address}")]);
        let (balancer, at_front) =
            (front(&cluster, &host, &pair, "", ""), json!({"server": format!("https://{address}")}));
        let mut discoverer = start("discoverer", &verified.clone().with(at_front.clone()));
        discoverer.daemon().wait_for_log("The cluster's API servers are");
        canary.wait_at(discoverer.node());
        set_kubeconfig(&mut discoverer, unverified.clone().with(at_front), own_token());
        drop(balancer);

        canary.wait_at(secured.node());
        loosened.daemon().wait_for_log(distrust);
        set_kubeconfig(&mut secured, verified.clone(), own_token());
        set_kubeconfig(&mut loosened, unverified.clone(), own_token());
        for (proxy, after, _) in &mut cut_off {
            canary.wait_at(proxy.node());
            set_kubeconfig(proxy, after.clone(), own_token());
        }
        for (proxy, _, reason) in &mut cut_off {
            proxy.daemon().wait_for_log(reason);
        }
        secured.daemon().wait_for_log("The cluster's API servers are");
        discoverer.daemon().wait_for_log("No API server is ready");

        let before = canary.port();
        canary.update(cluster.api());
        canary.wait_at(secured.node());
        canary.wait_at(loosened.node());
        for proxy in cut_off.iter().map(|(proxy, ..)| proxy).chain([&discoverer]) {
            assert_eq!((proxy.metrics().api_server(), canary.port_at(proxy.node())), (None, Ok(before)));
        }
        for (proxy, ..) in &mut cut_off {
            set_kubeconfig(proxy, verified.clone(), own_token());
        }
        cut_off.iter().for_each(|(proxy, ..)| canary.wait_at(proxy.node()));
    });
}
