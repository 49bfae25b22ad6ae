//! Reaching STS: proxies, roots, and readiness.

use testbed::{Family, scratch_file, set_hosts};

use crate::clients::{RustSdk, python};
use crate::scene::{Scene, assert_holds, role};

tests! {
    a_new_daemon_is_not_ready_until_sts_has_answered_once,
    proxies_are_read_as_go_reads_them,
    aws_ca_bundle_names_the_roots_for_sts,
    keys_outlive_what_sdks_are_told_by_a_quarter_of_an_hour,
}

const CLOSED_PORT: &str = "http://127.0.0.1:9";
const ENDPOINT: &str = "AWS_ENDPOINT_URL_STS";

fn a_new_daemon_is_not_ready_until_sts_has_answered_once(scene: &mut Scene) {
    scene.aws.set_sts(&scene.node, "down");
    scene.agent.launch();
    scene.unready_with("STS cannot be used");
    scene.aws.set_sts(&scene.node, "up");
    scene.wait_until_ready();
    scene.aws.set_sts(&scene.node, "down");
    assert_eq!(scene.role_of(&scene.pod("app")), Err(500));
    assert_eq!(scene.agent.get("/readyz").expect("it answers").status, 200);
}

fn proxies_are_read_as_go_reads_them(scene: &mut Scene) {
    let (pod, sts) = (scene.pod("app"), scene.aws.sts_address());
    set_hosts(&format!("127.0.0.1 localhost\n{} sts.example\n", sts.ip()));
    scene
        .agent
        .env(ENDPOINT, format!("http://sts.example:{}", sts.port()))
        .env("ALL_PROXY", CLOSED_PORT)
        .start();
    assert_eq!(scene.role_of(&pod), role("app"));
    for exception in ["*.example".to_owned(), format!("sts.example:{}", sts.port())] {
        scene.agent.env("HTTP_PROXY", CLOSED_PORT).env("NO_PROXY", exception).start();
        assert_eq!(scene.role_of(&pod), role("app"));
    }
    scene.agent.env("NO_PROXY", "sts.example:443").launch();
    scene.unready_with("STS cannot be used");
    scene.wait_for_log("through the proxy 127.0.0.1:9");

    let wants_login = "http-request deny unless { req.hdr(proxy-authorization) -m end dTpw }";
    let _proxy = scene
        .node
        .haproxy(&format!("listen out\n  mode http\n  bind :3128\n  {wants_login}\n  server sts {sts}"));
    scene
        .agent
        .env(ENDPOINT, "http://only-the-proxy-knows.example")
        .env("HTTP_PROXY", "u:p@127.0.0.1:3128")
        .start();
    assert_eq!(scene.role_of(&pod), role("app"));
}

fn aws_ca_bundle_names_the_roots_for_sts(scene: &mut Scene) {
    let (pod, authority, address) = (scene.pod("app"), scene.cluster.authority(), scene.node.ip(Family::V4));
    let pair = authority.issue(&scene.node, "/CN=sts", &[&format!("IP:{address}")]);
    let pem = scratch_file(&(pair.certificate + &pair.key));
    let front = format!(
        "listen sts\n  bind :8443 ssl crt {}\n  server sts {}",
        pem.display(),
        scene.aws.sts_address()
    );
    let _front = scene.node.haproxy(&front);
    scene.agent.env(ENDPOINT, format!("https://{address}:8443")).launch();
    scene.wait_for_log("not from an authority that we trust");

    scene.agent.env("AWS_CA_BUNDLE", scratch_file(&authority.certificate()).display()).start();
    assert_eq!(scene.role_of(&pod), role("app"));
    scene.agent.daemon().kill();
    let (status, log) = scene.agent.env("AWS_CA_BUNDLE", scratch_file("no PEM").display()).run(&[]);
    assert_eq!(status.code(), Some(1));
    assert_holds(&log, "AWS_CA_BUNDLE: ");
}

fn keys_outlive_what_sdks_are_told_by_a_quarter_of_an_hour(scene: &mut Scene) {
    let pod = scene.pod("app");
    scene.agent.start();
    let (name, left) = RustSdk::new(&pod).role(scene).expect("it gets credentials");
    let script = "import boto3; print(int(boto3.Session().get_credentials()._seconds_remaining()))";
    let mut boto3 = python(scene, &pod, script);
    assert!(boto3.wait_for_exit().success());
    assert_eq!(
        (name.as_str(), scene.aws.sts_calls(&scene.node)[0]["DurationSeconds"].as_str()),
        ("app", "3600")
    );
    for seconds in [left.as_secs(), boto3.log().trim().parse().expect("a number")] {
        assert!((40 * 60..=45 * 60).contains(&seconds), "{seconds}");
    }
}
