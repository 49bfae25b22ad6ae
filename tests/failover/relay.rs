//! The relay, with the real kubectl as its client.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use testbed::{
    ApiServer, Cluster, Daemon, Host, Response, Service, eventually, eventually_eq, kubeconfig, scratch_file,
    sealed,
};

use crate::harness::{FAILOVERS, NODEGATE, front_proxy, front_url, wait_for_discovery};

const STATUS_PORT: u16 = 7444;

struct Relay {
    host: Host,
    daemon: Daemon,
    /// The administrator's kubeconfig, with the change that `relay --print` recommends.
    kubeconfig: PathBuf,
}

impl Relay {
    fn start(cluster: &Cluster, host: &Host, flags: &[&str]) -> Self {
        let mut command = Command::new(NODEGATE);
        command.args(["relay", "-v=2", &format!("--status-address=127.0.0.1:{STATUS_PORT}")]).args(flags);
        let printed = host.exec(NODEGATE, &[&["relay", "--print=systemd"], flags].concat());
        let change: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("#     ")).collect();
        let admin = fs::read_to_string(cluster.admin_kubeconfig()).expect("kubeadm wrote it");
        let changed =
            admin.replace(&format!("server: {}", cluster.servers()[0].url()), &change.join("\n    "));
        assert_ne!(changed, admin);
        Self {
            host: host.clone(),
            daemon: host.start("relay", &mut command),
            kubeconfig: scratch_file(&changed),
        }
    }

    /// Starts one on a new host, and waits until it is on the cluster's first API server.
    #[track_caller]
    fn on_first_server(cluster: &Cluster) -> Self {
        let url = cluster.servers()[0].url();
        let flags = ["--listen=127.0.0.1:7443", &format!("--api-server={url}")];
        let relay = Self::start(cluster, &cluster.add_host("node"), &flags);
        relay.wait_until_on(&url);
        relay
    }

    fn clients(&self) -> f64 {
        self.status("/metrics").series("nodegate_relay_clients")[0].1
    }

    fn status(&self, path: &str) -> Response {
        eventually("the relay answers", || self.host.http_get((Ipv4Addr::LOCALHOST, STATUS_PORT), path))
    }

    #[track_caller]
    fn wait_until_on(&self, url: &str) {
        eventually_eq("the relay is on its server", Some(url.to_owned()), || {
            self.status("/metrics").api_server()
        });
    }

    fn kubectl(&self, arguments: &[&str]) -> Daemon {
        self.host.start("kubectl", kubectl(&self.kubeconfig).args(arguments))
    }

    /// Runs kubectl once, and returns what it printed. It must succeed.
    #[track_caller]
    fn run(&self, arguments: &[&str]) -> String {
        let mut kubectl = self.kubectl(arguments);
        assert!(kubectl.wait_for_exit().success(), "{}", kubectl.log());
        kubectl.log()
    }

    #[track_caller]
    fn assert_serves(&self) {
        assert!(self.run(&["get", "services", "-o=name"]).contains("service/kubernetes"));
    }

    /// Starts `kubectl get --watch`, and waits until it shows a Service that is created through `server`.
    #[track_caller]
    fn watch(&self, server: &ApiServer, name: &str) -> Daemon {
        let watch = self.kubectl(&["get", "services", "--watch", "-o=name"]);
        watch.wait_for_log("service/kubernetes");
        server.api().create(Service::new(name).tcp("tcp", 80));
        watch.wait_for_log(&format!("service/{name}"));
        watch
    }
}

fn kubectl(kubeconfig: &Path) -> Command {
    let mut command = Command::new("kubectl");
    // Turn off kubectl's HTTP/2 pings. They would detect a dead server, and hide a failure of the relay to do so.
    command.env("KUBECONFIG", kubeconfig).env("HOME", "/run").env("HTTP2_READ_IDLE_TIMEOUT_SECONDS", "0");
    command
}

#[test]
fn kubectl_works_through_the_relay_as_servers_come_and_go() {
    sealed(|| {
        let cluster = Cluster::start(2);
        let [first, second] = cluster.servers() else { panic!("two were asked for") };
        let both = format!("--api-server={},{}", first.url(), second.url());
        let local = Relay::start(&cluster, second.host(), &[&both]);
        let token = cluster.api().token("kube-system", "kube-proxy");
        let only_first = json!({"server": first.url(), "certificate-authority": cluster.authority().folder().join("ca.crt")});
        let own = format!(
            "--kubeconfig={}",
            scratch_file(&kubeconfig(only_first, json!({"token": token}))).display()
        );
        let discovering = Relay::start(&cluster, &cluster.add_host("worker"), &[&own]);
        wait_for_discovery(&discovering.daemon, cluster.servers());
        local.wait_until_on(&second.url());
        local.assert_serves();

        // kubectl does not restart a watch, so it exits when the relay closes its connection.
        first.black_hole();
        discovering.wait_until_on(&second.url());
        let mut watch = discovering.watch(second, "before");
        first.reconnect();
        first.wait_until_ready();
        second.black_hole();
        watch.wait_for_exit();
        discovering.assert_serves();
        assert!(discovering.status("/metrics").series(FAILOVERS)[0].1 > 0.0);
        second.reconnect();

        second.kill();
        local.assert_serves();
        let watch = local.watch(first, "while-away");
        second.start();
        local.wait_until_on(&second.url());
        // Moving back to the local server does not disconnect the clients of a healthy server.
        second.api().create(Service::new("after").tcp("tcp", 80));
        watch.wait_for_log("service/after");

        first.kill();
        local.assert_serves();
        discovering.assert_serves();
        second.kill();
        eventually_eq("it is not ready", 503, || local.status("/readyz").status);
        assert_eq!(local.status("/livez").status, 200);
    });
}

#[test]
fn the_relay_needs_no_answer_to_its_probes_and_prints_a_valid_pod() {
    sealed(|| {
        let cluster = Cluster::start_with(1, |server| {
            server.set_flag("anonymous-auth", false);
        });
        let url = cluster.servers()[0].url();
        let relay = Relay::start(&cluster, &cluster.add_host("worker"), &["--api-server", &url]);
        relay.wait_until_on(&url);
        // The server sends GOAWAY after each anonymous request, which must not cause a failover.
        eventually("it probes again", || relay.daemon.lines_with("code=401").into_iter().nth(1).ok_or(()));
        assert_eq!(relay.daemon.lines_with("closed the connection"), [""; 0]);
        relay.assert_serves();

        let host = cluster.add_host("front");
        let _front = front_proxy(&cluster, &host, "DNS:front", "h2", "http-request return status 403");
        let forbidden =
            Relay::start(&cluster, &cluster.add_host("other"), &["--api-server", &front_url(&host)]);
        forbidden.wait_until_on(&front_url(&host));
        forbidden.daemon.wait_for_log("code=403");
        for relay in [&relay, &forbidden] {
            assert_eq!(relay.daemon.lines_with("the server answered"), [""; 0]);
        }

        // Admission requires the default ServiceAccount for any pod except a mirror pod, and no controller creates
        // it here.
        let metadata = json!({"name": "default", "namespace": "kube-system"});
        cluster.api().create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        for source in [&format!("--api-server={url}"), "--kubeconfig=/etc/kubernetes/relay.conf"] {
            let pod = scratch_file(&host.exec(NODEGATE, &["relay", "--print=static-pod", source]));
            let output =
                relay.run(&["create", "--dry-run=server", "--validate=strict", "-f", pod.to_str().unwrap()]);
            assert_eq!(output, "pod/nodegate-relay created (server dry run)\n");
        }
    });
}

#[test]
fn clients_that_never_close_their_half_do_not_lock_others_out() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let relay = Relay::on_first_server(&cluster);
        let connect = |_| {
            let mut stream = TcpStream::connect("127.0.0.1:7443").expect("connect to the relay");
            // The server answers plain HTTP with an error, and closes its half.
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n").expect("send a request");
            stream
        };
        let _clients = relay.host.run(|| Vec::from_iter((0..480).map(connect)));
        assert_eq!(relay.run(&["get", "--raw=/readyz"]), "ok");
        eventually_eq("their connections end", 0.0, || relay.clients());
    });
}

#[test]
fn the_relay_is_ready_until_it_is_full() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let relay = Relay::on_first_server(&cluster);
        let state = || (relay.clients(), relay.status("/readyz").status);
        let connect = |_| TcpStream::connect("127.0.0.1:7443").expect("connect to the relay");
        let _clients = relay.host.run(|| Vec::from_iter((0..479).map(connect)));
        eventually_eq("there is room for one", (479.0, 200), state);
        let _last = relay.host.run(|| connect(479));
        eventually_eq("it is full", (480.0, 503), state);
    });
}
