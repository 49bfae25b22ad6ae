//! Services that ask for an address which is not theirs to take.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    Cluster, Daemon, Endpoint, EndpointSlice, Failure, Family, Host, Object, Program, Proxy, Service, Target,
    eventually_eq, ranges,
};

use crate::site::{BINARY, Site, await_backend, on_site};

#[test]
fn an_external_ip_takes_one_port_of_a_node_but_never_an_api_server() {
    on_site(|site| {
        let (api, server) = (site.cluster.api(), site.cluster.servers()[0].address());
        let _proxy = site.started();
        let (node_ip, outsider) =
            (site.node.ip(Family::V4), site.cluster.add_outsider("outsider", &site.node));
        let _own = [80, 81].map(|port| site.node.serve(port));
        let ingress = api.create(Service::new("ingress").tcp("http", 80).external_ips([node_ip]));
        site.point(&ingress, &site.servers[..1]);
        await_backend(&outsider, Target::tcp(node_ip, 80), "first");
        await_backend(&outsider, Target::tcp(node_ip, 81), site.node.name());

        let thief = api.create(
            Service::new("thief").tcp("api", server.port()).tcp("other", 80).external_ips([server.ip()]),
        );
        site.point(&thief, &site.servers[1..]);
        await_backend(&site.node, Target::tcp(server.ip(), 80), "second");
        // Plain HTTP gets the API server's complaint, not an echo or a refusal.
        assert_eq!(site.node.http_get(server, "/").map(|reply| reply.status), Ok(400));
        let event = site.await_event("AddressRefused");
        assert_eq!(event["regarding"]["uid"], thief.json()["metadata"]["uid"]);
        assert!(event["note"].as_str().unwrap().contains(&server.to_string()), "{event}");
    });
}

#[test]
fn of_two_services_with_one_address_the_older_keeps_it_until_it_goes() {
    on_site(|site| {
        let (api, shared) = (site.cluster.api(), ranges::EXTERNAL.nth(1).v4);
        let mut proxy = site.started();
        let [older, newer] = ["a-older", "b-newer"]
            .map(|name| api.create(Service::new(name).tcp("http", 80).external_ips([shared])));
        site.point(&newer, &site.servers[1..]);
        site.point(&older, &site.servers[..1]);
        let event = site.await_event("AddressConflict");
        assert!(
            event["regarding"]["name"] == "b-newer" && event["note"].as_str().unwrap().contains("a-older"),
            "{event}"
        );
        await_backend(&site.client, Target::tcp(shared, 80), "first");
        site.await_answer(&newer, "second");

        proxy.restart();
        assert_eq!(site.client.probe(Target::tcp(shared, 80)).unwrap().backend, "first");
        api.delete(&older);
        await_backend(&site.client, Target::tcp(shared, 80), "second");
    });
}

/// An API server's answer to plain HTTP.
const API_SERVER: Result<u16, Failure> = Ok(400);

/// Puts `address` in place of `server` in the proxy's kubeconfig, and returns that.
fn redirect(proxy: &mut Proxy, server: &str, address: SocketAddr) -> String {
    let entry = format!("https://{address}\n    tls-server-name: kubernetes");
    let kubeconfig = proxy.config_map().read("kubeconfig.conf").replace(server, &entry);
    proxy.config_map().write("kubeconfig.conf", &kubeconfig);
    kubeconfig
}

/// The control plane's address, published as a LoadBalancer Service on another port than the server's own.
struct Published<'s> {
    site: &'s Site,
    address: SocketAddr,
    service: Service,
    /// Holds the address on the gateway, and serves nodes that have no rule for it.
    balancer: Daemon,
}

impl<'s> Published<'s> {
    fn new(site: &'s Site) -> Self {
        let (gateway, address) = (site.cluster.gateway(), SocketAddr::new(ranges::EXTERNAL.nth(6).v4, 443));
        gateway.namespace().add_address("lo", address.ip().into()).unwrap();
        let server = site.cluster.servers()[0].address();
        let balancer = gateway.haproxy(&format!("listen api\n  bind {address}\n  server api {server}"));
        let service =
            site.cluster.api().create(Service::new("api").tcp("https", 443).load_balancer([address.ip()]));
        let published = Self { site, address, service, balancer };
        published.set_endpoints([published.api_server()]);
        published
    }

    fn api_server(&self) -> Endpoint {
        let host = self.site.cluster.servers()[0].host();
        Endpoint::new("api-server", host.ips(), host.name(), "zone-0")
    }

    fn set_endpoints(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        let slice =
            EndpointSlice::new(&self.service, Family::V4, self.site.cluster.servers()[0].address().port());
        self.site.cluster.api().apply(slice.endpoints(endpoints));
    }

    /// Starts a proxy that knows no other way to the API servers. The cluster's objects say so too, for explain.
    fn start(&self, program: Program) -> Proxy {
        let (api, server) = (self.site.cluster.api(), self.site.cluster.servers()[0].url());
        let mut proxy = self.site.cluster.proxy(&self.site.node, program.clone());
        let kubeconfig = redirect(&mut proxy, &server, self.address);
        if program != Program::KubeProxy {
            proxy.flag("--no-api-discovery");
            let config_map = api.get("/api/v1/namespaces/kube-system/configmaps/kube-proxy");
            api.apply(config_map.with(json!({"data": {"kubeconfig.conf": kubeconfig}})));
            let mut daemon_set = api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy");
            daemon_set["spec"]["template"]["spec"]["containers"][0]["image"] = "nodegate".into();
            api.apply(daemon_set);
        }
        proxy.start().wait_until_synced();
        proxy
    }

    #[track_caller]
    fn await_status(&self, client: &Host, expected: Result<u16, Failure>) {
        eventually_eq(&format!("{} gets its answer", client.name()), expected, || {
            client.http_get(self.address, "/").map(|reply| reply.status)
        });
    }

    /// Waits until the proxy has caught up, and shows that it reaches its API server after a restart too.
    #[track_caller]
    fn expect_connected(&self, proxy: &mut Proxy) {
        let site = self.site;
        for server in site.servers.iter().rev() {
            site.point(&site.web, std::slice::from_ref(server));
            site.await_answer(&site.web, server.name());
            proxy.restart();
        }
    }

    /// What explain says of a connection to the address.
    fn explain(&self, from: &str) -> Value {
        let mut command = Command::new(BINARY);
        command.args(["explain", &self.address.to_string(), "--from", from, "-o", "json", "--kubeconfig"]);
        let output = self
            .site
            .cluster
            .gateway()
            .run(|| command.arg(self.site.cluster.admin_kubeconfig()).output())
            .unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        report["groups"][0]["frontends"][0]["paths"][0].clone()
    }
}

#[test]
fn a_service_that_leads_to_the_api_servers_is_served_on_the_kubeconfigs_address() {
    on_site(|site| {
        let outsider = site.cluster.add_outsider("outsider", &site.node);
        let mut published = Published::new(site);
        // nodegate then starts through the rules that kube-proxy has left.
        for program in [Program::KubeProxy, Program::Nodegate(BINARY.into())] {
            let is_kube_proxy = program == Program::KubeProxy;
            let mut proxy = published.start(program);
            eventually_eq("only its own rules serve", is_kube_proxy, || site.ruleset().contains("KUBE-SVC"));
            published.balancer.kill();
            published.expect_connected(&mut proxy);
            for client in [&outsider, &site.node, &site.client] as [&Host; 3] {
                published.await_status(client, API_SERVER);
            }
            assert_eq!(published.explain("node")["verdict"], "forward");
        }
    });
}

#[test]
fn a_service_on_the_kubeconfigs_address_cannot_cut_the_node_off() {
    on_site(|site| {
        let (api, server) = (site.cluster.api(), &site.cluster.servers()[0]);
        let outsider = site.cluster.add_outsider("outsider", &site.node);
        let mut published = Published::new(site);
        let mut proxy = published.start(Program::Nodegate(BINARY.into()));
        let _impostor = site.servers[0].serve(server.address().port());

        // With no API server to lead to, the address is left to whoever holds it.
        for endpoints in [vec![site.servers[0].endpoint()], vec![published.api_server().unready()], vec![]] {
            published.set_endpoints(endpoints);
            published.expect_connected(&mut proxy);
            assert_eq!(published.explain("node")["verdict"], "untouched");
        }
        assert_eq!(site.await_event("AddressRefused")["regarding"]["name"], "api");

        published.set_endpoints([published.api_server(), site.servers[0].endpoint()]);
        published.expect_connected(&mut proxy);
        published.balancer.kill();
        for _ in 0..24 {
            assert_eq!(site.node.http_get(published.address, "/").map(|reply| reply.status), API_SERVER);
        }
        assert_eq!(published.explain("node")["leftOut"][0]["id"], "not-an-api-server");

        // Each of these stops outsiders, as asked, and not the node.
        let elsewhere = [ranges::EXTERNAL.v4];
        for service in
            [published.service.clone().source_ranges(elsewhere), published.service.clone().external_local()]
        {
            api.apply(service);
            published.expect_connected(&mut proxy);
            assert_eq!(outsider.glance(Target::tcp(published.address.ip(), 443)), Err(Failure::TimedOut));
            assert_eq!(published.explain("node")["verdict"], "forward");
            assert_eq!(published.explain(&outsider.ip(Family::V4).to_string())["verdict"], "drop");
        }

        // A server that stops takes itself off the list.
        server.stop();
        server.start();
        published.expect_connected(&mut proxy);
    });
}

#[test]
fn rules_that_lead_the_kubeconfigs_address_to_a_dead_server_do_not_stop_a_start() {
    start_over_stale_rules(&[]);
}

#[test]
fn nor_do_they_when_no_other_server_is_known() {
    start_over_stale_rules(&["--no-api-discovery"]);
}

fn start_over_stale_rules(flags: &[&str]) {
    testbed::sealed(|| {
        let cluster = Cluster::start(2);
        let ([old, new], node) = ([0, 1].map(|index| &cluster.servers()[index]), cluster.add_node("node-1"));
        let (gateway, address) = (cluster.gateway(), SocketAddr::new(ranges::EXTERNAL.nth(6).v4, 443));
        gateway.namespace().add_address("lo", address.ip().into()).unwrap();
        let _balancer =
            gateway.haproxy(&format!("listen api\n  bind {address}\n  server api {}", new.address()));
        let service = new.api().create(Service::new("api").tcp("https", 443).load_balancer([address.ip()]));
        let lead_to = |server: &testbed::ApiServer| {
            let endpoint = Endpoint::new("api-server", server.host().ips(), server.host().name(), "zone-0");
            new.api().apply(
                EndpointSlice::new(&service, Family::V4, server.address().port()).endpoints([endpoint]),
            );
        };
        lead_to(old);
        let mut proxy = cluster.proxy(&node, Program::Nodegate(BINARY.into()));
        redirect(&mut proxy, &old.url(), address);
        proxy.start().wait_until_synced();
        let state = node.var_lib().join("nodegate/api-servers.json");
        eventually_eq("the other server is remembered", true, || {
            std::fs::read_to_string(&state).is_ok_and(|text| text.contains(&new.address().to_string()))
        });

        // While a proxy reaches no API server, half of the node's connections to this address bypass the
        // Service. A slow start can leave that rule for a few seconds, and the refusal below needs it gone.
        eventually_eq("the bypass is gone", false, || {
            node.exec("nft", &["list ruleset"]).contains("jump api-servers")
        });
        proxy.stop();
        old.kill();
        lead_to(new);
        let status = || node.http_get(address, "/").map(|reply| reply.status);
        assert_eq!(status(), Err(Failure::Refused));
        for flag in flags {
            proxy.flag(*flag);
        }
        proxy.start().wait_until_synced();
        eventually_eq("the address leads to the other server", API_SERVER, status);
    });
}
