//! Settings for verifying servers that change under a running proxy.

use serde_json::{Value, json};
use testbed::{Authority, Canary, Cluster, Family, Object, sealed};

use crate::harness::{CONFIG_DIR, first_server, new_proxy, set_kubeconfig};
use crate::peers::{front_proxy, pod_token};

#[test]
fn a_server_that_is_no_longer_trusted_is_disconnected_without_a_restart() {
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
                proxy.env("SSL_CERT_FILE", format!("{CONFIG_DIR}/other.crt")),
                entry.clone(),
                pod_token(),
            );
            proxy.start();
            proxy
        };

        let untrusted_message = "not from an authority that we trust";
        let mut cut_off = [
            ("gains-authority", &unverified, untrusted.clone(), untrusted_message),
            ("gains-machine-roots", &unverified, by_machine.clone(), untrusted_message),
            (
                "gains-missing-file",
                &unverified,
                entry(json!({"certificate-authority": "gone.crt"})),
                untrusted_message,
            ),
            (
                "gains-new-server",
                &unverified,
                untrusted.clone().with(json!({"server": "https://a"})),
                untrusted_message,
            ),
            ("changes-authority", &verified, untrusted.clone(), untrusted_message),
            ("loses-authority", &verified, by_machine.clone(), untrusted_message),
            ("gains-name", &verified, entry(json!({"tls-server-name": "wrong"})), "is not valid for wrong"),
        ]
        .map(|(name, before, after, reason)| (start(name, before), after, reason));
        let (mut secured, mut loosened) = (start("secured", &unverified), start("loosened", &untrusted));

        // This proxy can reach the server only at a discovered address. Once verification is off, it must stop
        // using that address.
        let address = host.ip(Family::V4);
        let pair = cluster.authority().issue(&host, "/CN=front", &[&format!("IP:{address}")]);
        let (balancer, at_front) =
            (front_proxy(&cluster, &host, &pair, "", ""), json!({"server": format!("https://{address}")}));
        let mut discoverer = start("discoverer", &verified.clone().with(at_front.clone()));
        discoverer.daemon().wait_for_log("The cluster's API servers are");
        canary.wait_at(discoverer.node());
        set_kubeconfig(&mut discoverer, unverified.clone().with(at_front), pod_token());
        drop(balancer);

        canary.wait_at(secured.node());
        loosened.daemon().wait_for_log(untrusted_message);
        set_kubeconfig(&mut secured, verified.clone(), pod_token());
        set_kubeconfig(&mut loosened, unverified.clone(), pod_token());
        for (proxy, after, _) in &mut cut_off {
            canary.wait_at(proxy.node());
            set_kubeconfig(proxy, after.clone(), pod_token());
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
            set_kubeconfig(proxy, verified.clone(), pod_token());
        }
        cut_off.iter().for_each(|(proxy, ..)| canary.wait_at(proxy.node()));
    });
}
