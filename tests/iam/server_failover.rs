//! Credentials servers that stop, die, fall silent and change their keys.

use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use iam::simulation::PodRef;
use serde_json::json;
use testbed::iam::{BASE_ARN, CREDENTIALS, pod_object};
use testbed::{Family, Object, eventually, eventually_eq};

use crate::api_proxy::{ApiProxy, Mode};
use crate::fixture::{Fixture, assert_contains, get, role, run};
use crate::servers::{Servers, reference, runtime};

tests! {
    losing_a_server_under_load_fails_no_request,
    a_call_that_is_under_way_moves_to_another_server,
    cached_keys_are_served_while_no_server_answers,
    an_agent_that_restarts_in_an_api_outage_finds_its_server,
    a_server_whose_role_is_not_trusted_is_passed_over,
    a_changed_default_role_cuts_no_pod_off,
    a_waiting_pod_gets_past_a_busy_server,
    connections_without_a_token_displace_no_agent,
    keys_rotate_with_no_failed_request,
}

/// Sets the flag when dropped, so that a failed test ends its load too.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `test` while eight agents ask the servers without a pause and without a cache. None of their requests may fail.
/// `test` gets a function that waits until each agent has had several more answers.
fn under_load(fixture: &Fixture, servers: &mut Servers, test: impl FnOnce(&mut Servers, &dyn Fn())) {
    let agents = Vec::from_iter((0..8).map(|number| {
        let node = format!("{}-{number}", fixture.node.name());
        let pod = fixture.api.create(pod_object(fixture.node.name(), &node, &node, Some("app")));
        (servers.client(&node, &servers.set_up.add_agent_pod(&node)), reference(&pod), AtomicUsize::new(0))
    }));
    let (is_over, arn) = (AtomicBool::new(false), format!("{BASE_ARN}app"));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(agents.iter().map(|(agent, pod, answers)| {
            let ask = async || {
                while !is_over.load(Relaxed) {
                    assert_eq!(agent.ask_server(pod, &arn).await, Ok(()));
                    answers.fetch_add(1, Relaxed);
                    // The pause keeps an agent within the rate that a server allows one node.
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            scope.spawn(move || fixture.node.run(|| runtime().block_on(ask())))
        }));
        let _end = SetOnDrop(&is_over);
        test(servers, &|| {
            for ((.., answers), thread) in agents.iter().zip(&threads) {
                let goal = answers.load(Relaxed) + 5;
                eventually_eq("it gets answers", true, || {
                    thread.is_finished() || answers.load(Relaxed) >= goal
                });
            }
        });
    });
}

/// The index of the server that has answered the most requests, among the first `count`.
fn busiest(servers: &Servers, count: usize) -> usize {
    let answers = |index: &usize| {
        let page = servers.daemons[*index].get("/metrics").expect("the server answers");
        page.series("kube2iam_http_request_duration_seconds_count")
            .iter()
            .map(|(_, it)| *it as u64)
            .sum::<u64>()
    };
    (0..count).max_by_key(answers).filter(|index| answers(index) > 0).expect("a server has had requests")
}

fn losing_a_server_under_load_fails_no_request(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 4);
    servers.start();
    under_load(fixture, &mut servers, |servers, go_on| {
        for (fault, last) in [("kill", 3), ("silence", 2), ("stop", 1)] {
            go_on();
            let index = busiest(servers, last + 1);
            servers.daemons.swap(index, last);
            servers.nodes.swap(index, last);
            match fault {
                "kill" => servers.daemons[last].daemon().kill(),
                "silence" => servers.nodes[last].filter_input("drop"),
                _ => assert!(servers.daemons[last].daemon().stop().success()),
            }
        }
        go_on();
    });
    assert!(!servers.set_up.directory().contains_key(servers.nodes[1].name()), "one that stops withdraws");
}

fn a_call_that_is_under_way_moves_to_another_server(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 2);
    servers.start();
    fixture.agent.start();
    let first = busiest(&servers, 2);
    fixture.aws.set_sts(&servers.nodes[first], "held");
    let pod = fixture.pod("app");
    eventually_eq("the call has reached STS", 1, || fixture.aws.sts_calls(&servers.nodes[first]).len());
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| fixture.role_of(&pod));
        servers.daemons[first].daemon().kill();
        assert_eq!(waiting.join().expect("the pod is answered"), role("app"));
    });
    fixture.aws.set_sts(&servers.nodes[first], "up");
    assert!(!fixture.log().contains("Cannot get credentials"));
}

fn cached_keys_are_served_while_no_server_answers(fixture: &mut Fixture) {
    let (mut servers, pod) = (Servers::new(fixture, 1), fixture.pod("app"));
    // Keys this short are refreshed within the test.
    fixture.aws.set_lifetime(&servers.nodes[0], Duration::from_secs(40));
    servers.start();
    fixture.agent.start();
    assert_eq!(fixture.role_of(&pod), role("app"));
    servers.daemons[0].daemon().kill();
    fixture.wait_for_log("serving the cached ones meanwhile");
    assert_eq!(fixture.role_of(&pod), role("app"));
    assert_eq!(fixture.agent.get("/readyz").expect("it answers").status, 200);

    let newcomer = fixture.pod("newcomer");
    let answer = get(&newcomer, &format!("{CREDENTIALS}newcomer"));
    assert_eq!(answer.status, 500);
    assert_contains(&answer.body, "no credentials server answers");
    servers.start();
    eventually_eq("the new pod is served", role("newcomer"), || fixture.role_of(&newcomer));
}

fn an_agent_that_restarts_in_an_api_outage_finds_its_server(fixture: &mut Fixture) {
    let (mut servers, pod) = (Servers::new(fixture, 1), fixture.pod("app"));
    let api_proxy = ApiProxy::new(fixture);
    servers.start();
    fixture.agent.start();
    fixture.wait_until_saved(r#""app""#);
    let file = fixture.agent.state_dir().join("iam-servers.json");
    eventually("the servers are saved", || {
        std::fs::read_to_string(&file).unwrap_or_default().find(":8182").ok_or(())
    });
    api_proxy.set(Mode::Closed);
    fixture.agent.launch();
    fixture.unready_with("have not been listed");
    assert_eq!(fixture.role_of(&pod), role("app"));
}

fn a_server_whose_role_is_not_trusted_is_passed_over(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 2);
    let token = servers.set_up.add_agent_pod("elsewhere");
    let pod =
        reference(&fixture.api.create(pod_object(fixture.node.name(), "web", "elsewhere", Some("app"))));
    fixture.aws.revoke_assume_role(&servers.nodes[0]);
    servers.start();
    // A client's name decides which server it asks first.
    let has_asked_the_untrusted = (0..100).any(|number| {
        let (client, arn) = (servers.client(&number.to_string(), &token), format!("{BASE_ARN}app"));
        assert_eq!(fixture.node.run(|| runtime().block_on(client.ask_server(&pod, &arn))), Ok(()));
        !fixture.aws.sts_calls(&servers.nodes[0]).is_empty()
    });
    assert!(has_asked_the_untrusted);
}

fn a_changed_default_role_cuts_no_pod_off(fixture: &mut Fixture) {
    let (mut servers, pod) = (Servers::new(fixture, 1), fixture.pod_with("plain", None, json!({})));
    fixture.aws.set_lifetime(&servers.nodes[0], Duration::from_secs(40));
    servers.set("default-role", "old").start();
    fixture.agent.set("default-role", "old").start();
    assert_eq!(fixture.role_of(&pod), role("old"));
    servers.set("default-role", "new").start();
    fixture.wait_for_log("the same flags");
    assert_eq!(fixture.role_of(&pod), role("old"));
}

fn a_waiting_pod_gets_past_a_busy_server(fixture: &mut Fixture) {
    let (mut servers, node) = (Servers::new(fixture, 2), format!("{}-worker", fixture.node.name()));
    let token = servers.set_up.add_agent_pod(&node);
    // One server queues at most seven of these calls.
    let pods = Vec::from_iter((0..9).map(|number| {
        reference(&fixture.api.create(pod_object(
            fixture.node.name(),
            &format!("web-{number}"),
            &node,
            Some("app"),
        )))
    }));
    servers.set("sts-rate", "1").set("iam-role-session-name", "pod").start();
    let agent = Arc::new(servers.client(&node, &token));
    let ask = |pod: PodRef| {
        let agent = Arc::clone(&agent);
        async move { agent.ask_server(&pod, &format!("{BASE_ARN}app")).await }
    };
    let ask_all = async || tokio::task::JoinSet::from_iter(pods.into_iter().map(ask)).join_all().await;
    assert_eq!(fixture.node.run(|| runtime().block_on(ask_all())), vec![Ok(()); 9]);
}

fn connections_without_a_token_displace_no_agent(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 1);
    servers.start();
    fixture.agent.start();
    let server = SocketAddr::new(servers.nodes[0].ip(Family::V4), 8182);
    let of_agent = || run(&fixture.node, "ss --no-header --tcp --numeric state established dport = :8182");
    let before = of_agent();
    assert_eq!(before.lines().count(), 1, "{before}");
    let connect = |_| TcpStream::connect(server).expect("the server accepts");
    let mut idle = fixture.node.run(|| Vec::from_iter((0..600).map(connect)));
    assert!(idle[500].read(&mut [0]).is_ok_and(|len| len == 0), "the older ones are closed");
    drop(idle);
    assert_eq!(of_agent().split_whitespace().nth(2), before.split_whitespace().nth(2));
}

fn keys_rotate_with_no_failed_request(fixture: &mut Fixture) {
    let mut servers = Servers::new(fixture, 1);
    // An entry that expired long ago, as a node leaves that was terminated.
    let gone = json!({"version": 1, "addresses": [], "certificates": [], "expires": 1});
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"gone": gone.to_string()}});
    fixture.api.apply(map.named("nodegate-iam-server").in_namespace(servers.set_up.namespace()));
    servers.set("key-rotation", "2s").start();
    fixture.agent.start();
    let certificates = || {
        let entries = Vec::from_iter(servers.set_up.directory().into_values());
        assert_eq!(entries.len(), 1, "{entries:?}");
        entries[0].parse::<serde_json::Value>().expect("an entry is JSON")["certificates"].take()
    };
    let (first, mut count) = (certificates(), 0);
    eventually_eq("both keys are replaced", true, || {
        // Each new pod takes a call, and each new entry a new connection.
        let name = format!("app-{count}");
        assert_eq!(fixture.role_of(&fixture.pod(&name)), role(&name));
        count += 1;
        std::thread::sleep(Duration::from_millis(300));
        let now = certificates();
        now[0] != first[0] && now[0] != first[1]
    });
    assert_eq!(fixture.role_of(&fixture.pod("last")), role("last"));
    assert!(!fixture.log().contains("Cannot get credentials"));
}
