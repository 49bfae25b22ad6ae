//! Front proxies that terminate TLS. They choose the HTTP version, and may send responses of their own.

use testbed::{Canary, Cluster, Family, Proxy, sealed};

use crate::harness::{front_proxy, front_url, point_at, worker};

const RETRY_AFTER_SECONDS: u64 = 2;

#[test]
fn a_front_proxy_may_speak_only_http_1_send_retry_after_or_deny_readyz() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut canary, host) = (Canary::new(&cluster), cluster.add_host("front"));
        let start_front = |protocols, rules: &str| {
            front_proxy(&cluster, &host, &format!("IP:{}", host.ip(Family::V4)), protocols, rules)
        };
        let start_proxy = |name| -> Proxy {
            let mut proxy = worker(&cluster, name);
            point_at(proxy.flag("--no-api-discovery"), &front_url(&host), None);
            proxy.start();
            proxy
        };

        let plain = start_front("http/1.1", "");
        let proxy = start_proxy("http-1");
        canary.wait_at(proxy.node());
        canary.update(cluster.api());
        canary.wait_at(proxy.node());
        plain.wait_for_log("/api/v1/services 200 HTTP/1.1");
        drop(plain);
        canary.update(cluster.api());
        let plain = start_front("http/1.1", "");
        canary.wait_at(proxy.node());
        drop((proxy, plain));

        let rules = format!(
            "stick-table type ip size 10 store http_req_cnt
             http-request return status 403 if {{ path /readyz }}
             http-request track-sc0 src if {{ path /api/v1/services }}
             http-request return status 429 hdr Retry-After {RETRY_AFTER_SECONDS} if {{ sc_http_req_cnt(0) 1:2 }}"
        );
        let throttling = start_front("h2", &rules);
        let proxy = start_proxy("throttled");
        canary.wait_at(proxy.node());
        let requests = throttling.lines_with(" /api/v1/services ");
        let time = |line: &String| line.split(' ').next().unwrap().parse::<u64>().unwrap();
        for pair in requests[..3].windows(2) {
            // The 5% margin allows for haproxy's coarse clock.
            assert!(
                pair[0].contains(" 429 ") && time(&pair[1]) - time(&pair[0]) > RETRY_AFTER_SECONDS * 950,
                "{requests:#?}"
            );
        }
    });
}
