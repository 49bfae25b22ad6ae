//! The faults. Each is shown to have struck, and ends once the proxy follows changes again.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{Api, ApiServer, Canary, Family, Protocol, Proxy, eventually, eventually_eq};

use crate::churn::Churn;
use crate::plan::{Fault, Plan};
use crate::site::{Site, UNCACHED};
use crate::traffic::{Ledger, Path};

const REPAIRS: &str = "nodegate_repairs_total";
/// How many TCP connections are held open through each fault but a flush.
const HELD: usize = 16;

pub struct Faults<'a> {
    site: &'a Site,
    churn: &'a Churn<'a>,
    ledger: &'a Ledger,
    random: Rng,
    proxy: Proxy,
    canary: Canary,
    token: Token,
    /// How many repairs the faults so far explain.
    repairs: f64,
}

impl<'a> Faults<'a> {
    /// Starts the proxy that is to suffer them.
    pub fn start(site: &'a Site, plan: &Plan, churn: &'a Churn<'a>, ledger: &'a Ledger, random: Rng) -> Self {
        let (canary, token) = (Canary::new(&site.cluster), Token::issue(site.cluster.api()));
        let mut proxy = site.cluster.proxy(&site.node, plan.program.clone());
        proxy.service_account().write("token", &token.text);
        proxy.flag("-v=2").start().wait_until_synced();
        let addresses = [0, 1].map(|index| site.server(index).address().to_string());
        proxy.daemon().wait_for_log(&format!("API servers are {}", addresses.join(", ")));
        let repairs = proxy.metric(REPAIRS);
        Self { site, churn, ledger, random, proxy, canary, token, repairs }
    }

    pub fn pid(&mut self) -> u32 {
        assert!(self.proxy.is_running(), "the proxy has ended by itself");
        self.proxy.daemon().pid()
    }

    pub fn inflict(&mut self, fault: Fault, paths: &[Path]) {
        let lasting =
            paths.iter().filter(|it| it.target.protocol == Protocol::Tcp && fault != Fault::FlushRules);
        let open =
            |path: &Path| path.client.open(path.target).unwrap_or_else(|error| panic!("{path}: {error:?}"));
        let held: Vec<_> = lasting.take(HELD).map(|path| (path, open(path))).collect();
        self.assert_no_repair_of_own_work();
        match fault {
            Fault::KillProxy => self.kill_proxy(),
            Fault::FlushRules => self.flush_rules(),
            Fault::KillServer => self.lose_server(ApiServer::kill, ApiServer::start),
            Fault::BlackHoleServer => self.lose_server(ApiServer::black_hole, ApiServer::reconnect),
            Fault::ExpireWatches => self.expire_watches(),
            Fault::RotateToken => self.rotate_token(),
        }
        self.wait_until_current();
        for (path, mut flow) in held {
            assert_eq!(path.judge(flow.ask()), Ok(()), "a connection did not outlast {fault:?}");
        }
        if matches!(fault, Fault::KillProxy | Fault::FlushRules) {
            self.repairs = self.proxy.metric(REPAIRS);
        }
    }

    /// Such a repair would hide a wrong change from the comparison with a rebuild.
    pub fn assert_no_repair_of_own_work(&mut self) {
        assert_eq!(self.proxy.metric(REPAIRS), self.repairs, "the proxy had to repair its own work");
    }

    fn wait_until_current(&mut self) {
        self.canary.update(self.churn.api());
        self.canary.wait_at(&self.site.node);
    }

    /// Once at work, and then a few times while it starts.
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
        let repair = self.ledger.excusing(|| {
            self.site.node.exec("nft", &["flush ruleset"]);
            eventually("the proxy counts a repair", || {
                (self.proxy.metric(REPAIRS) > self.repairs).then_some(()).ok_or(())
            });
        });
        println!("{:11}repaired within {} ms", "", repair.as_millis());
    }

    /// Strikes the server that the proxy uses.
    fn lose_server(&mut self, strike: fn(&ApiServer), revive: fn(&ApiServer)) {
        let victim = eventually("the proxy has a server", || {
            let url = self.proxy.metrics().api_server();
            self.site.cluster.servers().iter().position(|it| Some(it.url()) == url).ok_or(url)
        });
        self.churn.write_through(1 - victim);
        let victim = self.site.server(victim);
        strike(victim);
        self.wait_until_current();
        // A starting server checks all allocations, and on a busy machine may not get through while they change.
        self.churn.resizing_only(|| {
            revive(victim);
            victim.wait_until_ready();
        });
    }

    /// Has etcd forget the changes that the proxy missed while it was shut out.
    fn expire_watches(&mut self) {
        let expiries = |proxy: &mut Proxy| {
            let lines = proxy.daemon().lines_with("is too old");
            lines.iter().filter(|line| line.contains("Listing ")).count()
        };
        let (before, uncached) = (expiries(&mut self.proxy), self.site.server(UNCACHED));
        self.shut_out();
        self.churn.let_run(3);
        let list = uncached.api().get("/api/v1/services?limit=1");
        let (gateway, revision) = (self.site.cluster.gateway(), list["metadata"]["resourceVersion"].as_str());
        let etcd = format!("--endpoints={}:2379", gateway.ip(Family::V4));
        gateway.exec(
            "etcdctl",
            &[&etcd, "--command-timeout=60s", "compact", revision.expect("a list has a version")],
        );
        let_in(uncached);
        eventually("the watches of Services and slices get a 410", || {
            match expiries(&mut self.proxy) - before {
                2.. => Ok(()),
                seen => Err(seen),
            }
        });
        let_in(self.site.server(1 - UNCACHED));
    }

    fn rotate_token(&mut self) {
        let api = self.churn.api();
        let old = std::mem::replace(&mut self.token, Token::issue(api));
        self.proxy.service_account().write("token", &self.token.text);
        api.delete(&old.secret);
        // A server remembers a token for some seconds, and an open watch outlives one.
        for server in self.site.cluster.servers() {
            eventually_eq("the old token is refused", false, || old.is_accepted(server.api()));
            assert!(self.token.is_accepted(server.api()));
        }
        self.shut_out();
        self.site.cluster.servers().iter().for_each(let_in);
    }

    /// Resets the node's connections to every server, until [`let_in`].
    fn shut_out(&self) {
        let rule = format!("ip saddr {} tcp dport 6443 reject with tcp reset", self.site.node.ip(Family::V4));
        self.site.cluster.servers().iter().for_each(|server| server.host().filter_input(&rule));
        eventually_eq("the proxy has no server", None::<String>, || self.proxy.metrics().api_server());
    }
}

fn let_in(server: &ApiServer) {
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
