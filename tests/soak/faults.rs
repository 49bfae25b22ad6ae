//! The faults. Each one checks that it took effect, and returns once the proxy applies changes again.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{Api, ApiServer, Canary, Family, Protocol, Proxy, eventually, eventually_eq, scratch_file};

use crate::churn::Churn;
use crate::plan::{Fault, Plan};
use crate::throttle::Throttle;
use crate::topology::{Topology, UNCACHED};
use crate::traffic::{Path, ProbeLog};

const REPAIRS: &str = "nodegate_repairs_total";
/// How many TCP connections stay open through each fault but a flush.
const OPEN_CONNECTIONS: usize = 16;

pub struct Faults<'a> {
    topology: &'a Topology,
    churn: &'a Churn<'a>,
    probes: &'a ProbeLog,
    random: Rng,
    proxy: Proxy,
    canary: Canary,
    token: Token,
    /// How many repairs the faults so far explain.
    repairs: f64,
}

impl<'a> Faults<'a> {
    /// Starts the proxy under test.
    pub fn start(
        topology: &'a Topology,
        plan: &Plan,
        churn: &'a Churn<'a>,
        probes: &'a ProbeLog,
        random: Rng,
    ) -> Self {
        let (canary, token) = (Canary::new(&topology.cluster), Token::issue(topology.cluster.api()));
        let mut proxy = topology.cluster.proxy(&topology.node, plan.program.clone());
        proxy.service_account().write("token", &token.text);
        proxy.pipe_log().flag("-v=2").start().wait_until_synced();
        let addresses = [0, 1].map(|index| topology.server(index).address().to_string());
        proxy.daemon().wait_for_log(&format!("API servers are {}", addresses.join(", ")));
        let repairs = proxy.metric(REPAIRS);
        Self { topology, churn, probes, random, proxy, canary, token, repairs }
    }

    pub fn pid(&mut self) -> u32 {
        assert!(self.proxy.is_running(), "the proxy has ended by itself");
        self.proxy.daemon().pid()
    }

    pub fn inject(&mut self, fault: Fault, paths: &[Path]) {
        let lasting =
            paths.iter().filter(|it| it.target.protocol == Protocol::Tcp && fault != Fault::FlushRules);
        let open =
            |path: &Path| path.client.open(path.target).unwrap_or_else(|error| panic!("{path}: {error:?}"));
        let established: Vec<_> = lasting.take(OPEN_CONNECTIONS).map(|path| (path, open(path))).collect();
        assert_eq!(established.len(), if fault == Fault::FlushRules { 0 } else { OPEN_CONNECTIONS });
        self.assert_no_repair_of_own_work();
        match fault {
            Fault::KillProxy => self.kill_proxy(),
            Fault::FlushRules => self.flush_rules(),
            Fault::KillServer => self.lose_server(ApiServer::kill, ApiServer::start),
            Fault::BlackHoleServer => self.lose_server(ApiServer::black_hole, ApiServer::reconnect),
            Fault::ExpireWatches => self.expire_watches(),
            Fault::RotateToken => self.rotate_token(),
            Fault::StallLog => self.stall_log(),
            Fault::BusyNeighbour => self.run_busy_neighbour(),
            Fault::ThrottleServer => self.throttle_server(),
        }
        self.wait_until_current();
        for (path, mut flow) in established {
            assert_eq!(path.check(flow.ask()), Ok(()), "a connection did not outlast {fault:?}");
        }
        if matches!(fault, Fault::KillProxy | Fault::FlushRules | Fault::StallLog) {
            self.repairs = self.proxy.metric(REPAIRS);
        }
    }

    /// A repair that no fault caused means that the proxy wrote a wrong update. It would also hide that update from
    /// the comparison with a rebuild.
    pub fn assert_no_repair_of_own_work(&mut self) {
        assert_eq!(self.proxy.metric(REPAIRS), self.repairs, "the proxy had to repair its own work");
    }

    fn wait_until_current(&mut self) {
        self.canary.update(self.churn.api());
        self.canary.wait_at(&self.topology.node);
    }

    /// Kills the running proxy, and then kills it three more times at random moments of its start-up.
    fn kill_proxy(&mut self) {
        self.proxy.kill();
        self.churn.let_run(self.random.usize(1..10));
        for _ in 0..3 {
            self.proxy.start();
            thread::sleep(Duration::from_millis(self.random.u64(..400)));
            self.proxy.kill();
        }
        self.proxy.start().wait_until_synced();
    }

    fn flush_rules(&mut self) {
        let repair = self.probes.during_repair(|| {
            self.topology.node.exec("nft", &["flush ruleset"]);
            eventually("the proxy counts a repair", || {
                (self.proxy.metric(REPAIRS) > self.repairs).then_some(()).ok_or(())
            });
        });
        println!("{:11}repaired within {} ms", "", repair.as_millis());
    }

    /// Makes the API server that the proxy uses fail, and then recover.
    fn lose_server(&mut self, fail: fn(&ApiServer), recover: fn(&ApiServer)) {
        let failing = eventually("the proxy has a server", || {
            let url = self.proxy.metrics().api_server();
            self.topology.cluster.servers().iter().position(|it| Some(it.url()) == url).ok_or(url)
        });
        self.churn.write_through(1 - failing);
        let failing = self.topology.server(failing);
        fail(failing);
        self.wait_until_current();
        // A starting server checks all allocations, and on a busy machine may not get through while they change.
        self.churn.resizing_only(|| {
            recover(failing);
            failing.wait_until_ready();
        });
    }

    /// Compacts etcd past the changes that the proxy missed while it was blocked, so that its watches get a 410.
    fn expire_watches(&mut self) {
        let expiries = |proxy: &mut Proxy| {
            let lines = proxy.daemon().lines_with("is too old");
            lines.iter().filter(|line| line.contains("Listing ")).count()
        };
        let (before, uncached) = (expiries(&mut self.proxy), self.topology.server(UNCACHED));
        self.block_proxy();
        self.churn.let_run(3);
        let list = uncached.api().get("/api/v1/services?limit=1");
        let (gateway, revision) =
            (self.topology.cluster.gateway(), list["metadata"]["resourceVersion"].as_str());
        let etcd = format!("--endpoints={}:2379", gateway.ip(Family::V4));
        gateway.exec(
            "etcdctl",
            &[&etcd, "--command-timeout=60s", "compact", revision.expect("a list has a version")],
        );
        unblock_proxy(uncached);
        eventually("the watches of Services and slices get a 410", || {
            match expiries(&mut self.proxy) - before {
                2.. => Ok(()),
                seen => Err(seen),
            }
        });
        unblock_proxy(self.topology.server(1 - UNCACHED));
    }

    fn rotate_token(&mut self) {
        let api = self.churn.api();
        let old = std::mem::replace(&mut self.token, Token::issue(api));
        self.proxy.service_account().write("token", &self.token.text);
        api.delete(&old.secret);
        // An API server caches a token for some seconds, and an open watch outlives its token.
        for server in self.topology.cluster.servers() {
            eventually_eq("the old token is refused", false, || old.is_accepted(server.api()));
            assert!(self.token.is_accepted(server.api()));
        }
        self.block_proxy();
        self.topology.cluster.servers().iter().for_each(unblock_proxy);
    }

    /// Blocks the log while a warning is due.
    fn stall_log(&mut self) {
        let warnings = |proxy: &mut Proxy| proxy.daemon().lines_with("Repaired the rules").len();
        let stalled = self.proxy.daemon().stall_log();
        let before = warnings(&mut self.proxy);
        self.topology.node.exec("nft", &["add chain ip nodegate foreign"]);
        eventually_eq("the proxy counts a repair", self.repairs + 1.0, || self.proxy.metric(REPAIRS));
        self.wait_until_current();
        assert_eq!((self.proxy.health("/readyz"), warnings(&mut self.proxy)), (200, before));
        drop(stalled);
        eventually("the warning arrives", || (warnings(&mut self.proxy) > before).then_some(()).ok_or(()));
    }

    /// Reloads a large set in another table again and again, as a firewall with a block list does.
    fn run_busy_neighbour(&mut self) {
        let marks = Vec::from_iter((1..=100_000).map(|mark: u32| mark.to_string())).join(",");
        let reload = scratch_file(&format!(
            "add table ip neighbour; add set ip neighbour marks {{ type mark; }}
             flush set ip neighbour marks; add element ip neighbour marks {{ {marks} }}\n"
        ));
        for _ in 0..3 {
            self.topology.node.exec("nft", &["-f", &reload.to_string_lossy()]);
            self.wait_until_current();
        }
        self.topology.node.exec("nft", &["delete table ip neighbour"]);
    }

    /// Makes the proxy open its watches again on a server that answers 429 for a while.
    fn throttle_server(&mut self) {
        let refusals = |proxy: &Proxy| proxy.metric("rest_client_requests_total{code=\"429\"");
        let (before, throttled) = (refusals(&self.proxy), self.topology.server(1 - UNCACHED));
        self.block_proxy();
        let throttle = Throttle::start(throttled, &self.token.text);
        unblock_proxy(throttled);
        eventually("requests get a 429", || (refusals(&self.proxy) >= before + 6.0).then_some(()).ok_or(()));
        assert_eq!(self.proxy.health("/livez"), 200);
        drop(throttle);
        self.wait_until_current();
        unblock_proxy(self.topology.server(UNCACHED));
    }

    /// Resets the node's connections to every server, until [`unblock_proxy`].
    fn block_proxy(&self) {
        let rule =
            format!("ip saddr {} tcp dport 6443 reject with tcp reset", self.topology.node.ip(Family::V4));
        self.topology.cluster.servers().iter().for_each(|server| server.host().filter_input(&rule));
        eventually_eq("the proxy has no server", None::<String>, || self.proxy.metrics().api_server());
    }
}

fn unblock_proxy(server: &ApiServer) {
    server.host().exec("nft", &["delete table inet test"]);
}

/// A token of the proxy's ServiceAccount that is revoked when its Secret is deleted.
struct Token {
    text: String,
    secret: Value,
}

impl Token {
    fn issue(api: &Api) -> Self {
        let (text, secret) = api.revocable_token("kube-system", "kube-proxy");
        Self { text, secret }
    }

    fn is_accepted(&self, api: &Api) -> bool {
        let review = json!({"spec": {"token": self.text}});
        let reply = api
            .request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", Some(&review))
            .expect("ask for a review");
        assert_eq!(reply.status, 201, "{}", reply.body);
        reply.json()["status"]["authenticated"] == true
    }
}
