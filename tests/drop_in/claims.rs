//! Services that claim an address which belongs to a node, another Service or the API servers.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    Cluster, Daemon, Endpoint, EndpointSlice, Failure, Family, Host, Object, Program, Proxy, Service, Target,
    eventually_eq, ranges,
};

use crate::fixture::{BINARY, Fixture, await_backend, with_fixture};

#[test]
fn an_external_ip_takes_only_its_own_port_of_a_node() {
    with_fixture(|fixture| {
        let (api, _proxy) = (fixture.cluster.api(), fixture.started());

        let (node_ip, external_client) =
            (fixture.node.ip(Family::V4), fixture.cluster.add_external_client("external", &fixture.node));
        let _own = [80, 81].map(|port| fixture.node.serve(port));
        let ingress = api.create(Service::new("ingress").tcp("http", 80).external_ips([node_ip]));
        fixture.set_endpoints(&ingress, &fixture.servers[..1]);
        await_backend(&external_client, Target::tcp(node_ip, 80), "first");
        await_backend(&external_client, Target::tcp(node_ip, 81), fixture.node.name());
    });
}

#[test]
fn an_external_ip_never_takes_an_api_servers_port() {
    with_fixture(|fixture| {
        let (api, server) = (fixture.cluster.api(), fixture.cluster.servers()[0].address());
        let _proxy = fixture.started();
        let thief = api.create(
            Service::new("thief").tcp("api", server.port()).tcp("other", 80).external_ips([server.ip()]),
        );
        fixture.set_endpoints(&thief, &fixture.servers[1..]);
        await_backend(&fixture.node, Target::tcp(server.ip(), 80), "second");
        // Only the API server answers plain HTTP with 400, so the port was neither translated nor refused.
        assert_eq!(fixture.node.http_get(server, "/").map(|reply| reply.status), Ok(400));
        let event = fixture.await_event("AddressRefused");
        assert_eq!(event["regarding"]["uid"], thief.json()["metadata"]["uid"]);
        assert!(event["note"].as_str().unwrap().contains(&server.to_string()), "{event}");
    });
}

#[test]
fn of_two_services_with_one_address_the_older_keeps_it_until_it_goes() {
    with_fixture(|fixture| {
        let (api, shared) = (fixture.cluster.api(), ranges::EXTERNAL.nth(1).v4);
        let mut proxy = fixture.started();
        let [older, newer] = ["a-older", "b-newer"]
            .map(|name| api.create(Service::new(name).tcp("http", 80).external_ips([shared])));
        fixture.set_endpoints(&newer, &fixture.servers[1..]);
        fixture.set_endpoints(&older, &fixture.servers[..1]);
        let event = fixture.await_event("AddressConflict");
        assert!(
            event["regarding"]["name"] == "b-newer" && event["note"].as_str().unwrap().contains("a-older"),
            "{event}"
        );
        await_backend(&fixture.client, Target::tcp(shared, 80), "first");
        fixture.await_answer(&newer, "second");

        proxy.restart();
        assert_eq!(fixture.client.probe(Target::tcp(shared, 80)).unwrap().backend, "first");
        api.delete(&older);
        await_backend(&fixture.client, Target::tcp(shared, 80), "second");
    });
}

/// An API server's answer to plain HTTP.
const API_SERVER: Result<u16, Failure> = Ok(400);

/// Waits until the node's connections to the API servers' address all go through its Service.
///
/// While a proxy reaches no API server, half of them bypass the Service. After a slow start that rule can remain for
/// a few seconds.
#[track_caller]
fn await_no_bypass(node: &Host) {
    eventually_eq("the bypass is gone", false, || {
        node.exec("nft", &["list ruleset"]).contains("jump api-servers")
    });
}

/// Replaces `server` with `address` in the proxy's kubeconfig, and returns the new kubeconfig.
fn redirect(proxy: &mut Proxy, server: &str, address: SocketAddr) -> String {
    let entry = format!("https://{address}\n    tls-server-name: kubernetes");
    let kubeconfig = proxy.config_map().read("kubeconfig.conf").replace(server, &entry);
    proxy.config_map().write("kubeconfig.conf", &kubeconfig);
    kubeconfig
}

/// The control plane's address, published as a LoadBalancer Service on another port than the server's own.
struct Published<'s> {
    fixture: &'s Fixture,
    address: SocketAddr,
    service: Service,
    /// A load balancer on the gateway that has the address. It serves nodes that do not translate the address.
    balancer: Daemon,
}

impl<'s> Published<'s> {
    fn new(fixture: &'s Fixture) -> Self {
        let (gateway, address) =
            (fixture.cluster.gateway(), SocketAddr::new(ranges::EXTERNAL.nth(6).v4, 443));
        gateway.namespace().add_address("lo", address.ip().into()).unwrap();
        let server = fixture.cluster.servers()[0].address();
        let balancer = gateway.haproxy(&format!("listen api\n  bind {address}\n  server api {server}"));
        let service =
            fixture.cluster.api().create(Service::new("api").tcp("https", 443).load_balancer([address.ip()]));
        let published = Self { fixture, address, service, balancer };
        published.set_endpoints([published.api_server()]);
        published
    }

    fn api_server(&self) -> Endpoint {
        let host = self.fixture.cluster.servers()[0].host();
        Endpoint::new("api-server", host.ips(), host.name(), "zone-0")
    }

    fn set_endpoints(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        let slice =
            EndpointSlice::new(&self.service, Family::V4, self.fixture.cluster.servers()[0].address().port());
        self.fixture.cluster.api().apply(slice.endpoints(endpoints));
    }

    /// Starts a proxy that knows only the published address. For nodegate it also updates kube-proxy's ConfigMap
    /// and DaemonSet, from which `explain` reads the configuration.
    fn start(&self, program: Program) -> Proxy {
        let (api, server) = (self.fixture.cluster.api(), self.fixture.cluster.servers()[0].url());
        let mut proxy = self.fixture.cluster.proxy(&self.fixture.node, program.clone());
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

    /// Checks that the proxy follows changes, and still does after a restart.
    #[track_caller]
    fn expect_connected(&self, proxy: &mut Proxy) {
        let fixture = self.fixture;
        for server in fixture.servers.iter().rev() {
            fixture.set_endpoints(&fixture.web, std::slice::from_ref(server));
            fixture.await_answer(&fixture.web, server.name());
            proxy.restart();
        }
        await_no_bypass(&fixture.node);
    }

    /// What explain says of a connection to the address.
    fn explain(&self, from: &str) -> Value {
        let mut command = Command::new(BINARY);
        command.args(["explain", &self.address.to_string(), "--from", from, "-o", "json", "--kubeconfig"]);
        let output = self
            .fixture
            .cluster
            .gateway()
            .run(|| command.arg(self.fixture.cluster.admin_kubeconfig()).output())
            .unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        report["groups"][0]["frontends"][0]["paths"][0].clone()
    }
}

#[test]
fn a_service_that_leads_to_the_api_servers_is_served_on_the_kubeconfigs_address() {
    with_fixture(|fixture| {
        let external_client = fixture.cluster.add_external_client("external", &fixture.node);
        let mut published = Published::new(fixture);
        // nodegate then starts through the rules that kube-proxy has left.
        for program in [Program::KubeProxy, Program::Nodegate(BINARY.into())] {
            let is_kube_proxy = program == Program::KubeProxy;
            let mut proxy = published.start(program);
            eventually_eq("only its own rules serve", is_kube_proxy, || {
                fixture.ruleset().contains("KUBE-SVC")
            });
            published.balancer.kill();
            published.expect_connected(&mut proxy);
            for client in [&external_client, &fixture.node, &fixture.client] as [&Host; 3] {
                published.await_status(client, API_SERVER);
            }
            assert_eq!(published.explain("node")["verdict"], "forward");
        }
    });
}

/// Runs `test` with nodegate reaching its API server only through the published address. A pod that is no API server
/// listens on the same port.
fn through_the_published_address(test: impl FnOnce(&Fixture, &mut Published, &mut Proxy)) {
    with_fixture(|fixture| {
        let mut published = Published::new(fixture);
        let mut proxy = published.start(Program::Nodegate(BINARY.into()));
        let _impostor = fixture.servers[0].serve(fixture.cluster.servers()[0].address().port());
        test(fixture, &mut published, &mut proxy);
    });
}

#[test]
fn the_kubeconfigs_address_is_not_translated_without_a_ready_api_server_among_its_endpoints() {
    through_the_published_address(|fixture, published, proxy| {
        for endpoints in [vec![fixture.servers[0].endpoint()], vec![published.api_server().unready()], vec![]]
        {
            published.set_endpoints(endpoints);
            published.expect_connected(proxy);
            assert_eq!(published.explain("node")["verdict"], "untouched");
        }
        assert_eq!(fixture.await_event("AddressRefused")["regarding"]["name"], "api");
    });
}

#[test]
fn the_kubeconfigs_address_leads_only_to_the_api_servers_among_its_endpoints() {
    through_the_published_address(|fixture, published, proxy| {
        published.set_endpoints([published.api_server(), fixture.servers[0].endpoint()]);
        published.expect_connected(proxy);
        published.balancer.kill();
        for _ in 0..24 {
            assert_eq!(fixture.node.http_get(published.address, "/").map(|reply| reply.status), API_SERVER);
        }
        assert_eq!(published.explain("node")["leftOut"][0]["id"], "not-an-api-server");
    });
}

fn stops_outsiders_but_not_the_node(restrict: impl FnOnce(Service) -> Service) {
    through_the_published_address(|fixture, published, proxy| {
        let external_client = fixture.cluster.add_external_client("external", &fixture.node);
        published.set_endpoints([published.api_server(), fixture.servers[0].endpoint()]);
        published.expect_connected(proxy);
        published.balancer.kill();
        published.await_status(&external_client, API_SERVER);

        fixture.cluster.api().apply(restrict(published.service.clone()));
        published.expect_connected(proxy);
        assert_eq!(
            external_client.probe_once(Target::tcp(published.address.ip(), 443)),
            Err(Failure::Dropped)
        );
        assert_eq!(published.explain("node")["verdict"], "forward");
        assert_eq!(published.explain(&external_client.ip(Family::V4).to_string())["verdict"], "drop");
    });
}

#[test]
fn source_ranges_on_the_kubeconfigs_address_stop_outsiders_but_not_the_node() {
    stops_outsiders_but_not_the_node(|service| service.source_ranges([ranges::EXTERNAL.v4]));
}

#[test]
fn a_local_policy_on_the_kubeconfigs_address_stops_outsiders_but_not_the_node() {
    stops_outsiders_but_not_the_node(Service::external_local);
}

#[test]
fn the_node_reconnects_after_the_only_api_server_restarts() {
    through_the_published_address(|fixture, published, proxy| {
        published.set_endpoints([published.api_server(), fixture.servers[0].endpoint()]);
        fixture.cluster.api().apply(published.service.clone().external_local());
        published.expect_connected(proxy);
        published.balancer.kill();
        // A server that stops removes itself from the EndpointSlice default/kubernetes.
        let server = &fixture.cluster.servers()[0];
        server.stop();
        server.start();
        published.expect_connected(proxy);
    });
}

#[test]
fn rules_that_lead_the_kubeconfigs_address_to_a_dead_server_do_not_stop_a_start() {
    start_over_stale_rules(&[]);
}

#[test]
fn rules_that_lead_to_a_dead_server_do_not_stop_a_start_without_discovery() {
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

        await_no_bypass(&node);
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
