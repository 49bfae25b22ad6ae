//! One scenario's proxies and objects.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use testbed::{
    Api, Cluster, Endpoint, EndpointSlice, Family, NodeObject, Object, Program, Proxy, Service, eventually,
    ranges,
};

use super::{TARGET_PORT, TestNode, Topology};
use crate::differences::Difference;

/// Two new proxies on nodes with empty rulesets. They start when the first object is written, so a scenario can
/// [`configure`](Self::configure) them beforehand and its objects reach them as changes.
pub struct Fixture<'w> {
    pub cluster: &'w Cluster,
    pub a: &'w TestNode,
    pub b: &'w TestNode,
    pub(super) program: Program,
    proxies: [RefCell<Proxy>; 2],
    started: Cell<bool>,
    /// The objects to delete at the end, by kind, namespace and name.
    written: RefCell<BTreeMap<String, Value>>,
    is_synced: Cell<bool>,
    markers_sent: Cell<u16>,
    observations: RefCell<BTreeSet<(u16, String)>>,
}

impl<'w> Fixture<'w> {
    pub fn new(Topology { cluster, a, b }: &'w Topology, program: Program) -> Self {
        let proxy = |test_node: &TestNode| {
            let mut proxy = cluster.proxy(&test_node.node, program.clone());
            proxy.set("mode", "nftables");
            // Under emulation a UDP flow can idle for minutes. An expired entry would look flushed.
            proxy.set("conntrack.udpTimeout", "1h").set("conntrack.udpStreamTimeout", "1h");
            if program == Program::KubeProxy {
                // kube-proxy's default would add a second to every step.
                proxy.set("nftables.minSyncPeriod", "10ms");
            }
            RefCell::new(proxy)
        };
        Self {
            proxies: [proxy(a), proxy(b)],
            cluster,
            a,
            b,
            program,
            started: Cell::new(false),
            written: RefCell::default(),
            is_synced: Cell::new(false),
            markers_sent: Cell::new(0),
            observations: RefCell::default(),
        }
    }

    /// Removes the scenario's proxies, rules and objects, so that the next scenario can use the topology.
    pub fn tear_down(self) {
        for test_node in [self.a, self.b] {
            assert!(self.proxy(test_node).is_running(), "the proxy on {} is gone", test_node.node.name());
        }
        for test_node in [self.a, self.b] {
            self.proxy(test_node).kill();
            test_node.node.exec("nft", &["flush ruleset"]);
            test_node.node.exec("conntrack", &["--flush"]);
            self.register(test_node.node.object());
        }
        self.written.borrow().values().for_each(|object| self.api().delete(object));
    }

    pub fn api(&self) -> &Api {
        self.cluster.api()
    }

    /// What the proxy under test should do where the two differ.
    pub fn expected<T>(&self, difference: Difference<T>) -> T {
        if self.program == Program::KubeProxy { difference.kube_proxy } else { difference.nodegate }
    }

    /// Sets a field of both proxies' configuration, from their next start on.
    pub fn configure(&self, field: &str, value: impl Into<Value> + Clone) {
        for proxy in &self.proxies {
            proxy.borrow_mut().set(field, value.clone());
        }
    }

    /// Starts the proxies unless that has been done, without waiting for them.
    pub fn launch(&self) {
        if !self.started.replace(true) {
            for proxy in &self.proxies {
                proxy.borrow_mut().start();
            }
        }
    }

    /// Starts the proxies unless that has been done, and waits for their first rules.
    #[track_caller]
    pub fn start(&self) {
        if !self.started.get() {
            self.launch();
            self.wait_for_first_rules(self.a);
            self.wait_for_first_rules(self.b);
        }
    }

    /// Stops the proxy of `test_node`, starts it again and waits for its first rules.
    #[track_caller]
    pub fn restart(&self, test_node: &TestNode) {
        self.proxy(test_node).stop();
        self.proxy(test_node).start();
        self.wait_for_first_rules(test_node);
    }

    /// kube-proxy does not wait for the ServiceCIDRs. If they arrive after its first sync, it
    /// ignores them for an hour, so this restarts it until it has them.
    #[track_caller]
    fn wait_for_first_rules(&self, test_node: &TestNode) {
        self.proxy(test_node).wait_until_synced();
        if self.program == Program::KubeProxy {
            eventually("kube-proxy starts with the ServiceCIDRs", || {
                let rules = test_node.node.exec("nft", &["list ruleset"]);
                if ranges::SERVICES.into_iter().all(|range| rules.contains(&range.to_string())) {
                    return Ok(());
                }
                self.proxy(test_node).restart();
                Err(rules)
            });
        }
    }

    /// Starts the proxies for a scenario that depends on their nodes' zones.
    ///
    /// kube-proxy 1.34 registers its handler for topology labels after its Node informer has started. If the
    /// informer's first event comes sooner, kube-proxy ignores zone hints until the label changes. So this restarts
    /// kube-proxy until it follows a hint. nodegate gets no second try.
    #[track_caller]
    pub fn start_with_zones(&self) {
        self.start();
        if self.program == Program::KubeProxy {
            let hinted = [self.a, self.b].map(|it| it.one.endpoint().for_zone(it.node.zone()));
            let target = self.deploy(Service::new("zone-check").tcp("tcp", 80), hinted).cluster_targets()[0];
            for test_node in [self.a, self.b] {
                eventually("kube-proxy starts with its node's zone", || {
                    self.wait_for_sync();
                    let backend = |_| test_node.client.probe(target).expect("the Service answers").backend;
                    let remote = (0..40).map(backend).find(|name| name != test_node.one.name());
                    remote.map_or(Ok(()), Err).inspect_err(|_| self.restart(test_node))
                });
            }
        }
    }

    pub fn proxy(&self, test_node: &TestNode) -> RefMut<'_, Proxy> {
        self.is_synced.set(false);
        self.proxy_of(test_node)
    }

    /// Whether this is the first call with `observation` since the proxies last synced.
    pub(super) fn is_first_observation(&self, observation: String) -> bool {
        self.observations.borrow_mut().insert((self.markers_sent.get(), observation))
    }

    /// The configuration file that the proxy of `test_node` has been given, without the many fields that kubeadm
    /// leaves unset: reading them is most of the time that explain takes.
    pub(super) fn configuration(&self, test_node: &TestNode) -> String {
        let is_set =
            |line: &&str| !["\"\"", " null", " 0", " 0s", "\"0\""].iter().any(|unset| line.ends_with(unset));
        let file = self.proxy_of(test_node).config_map().read("config.conf");
        file.split_inclusive('\n').filter(|line| is_set(&line.trim_end())).collect()
    }

    fn proxy_of(&self, test_node: &TestNode) -> RefMut<'_, Proxy> {
        self.proxies[usize::from(test_node.node.name() == self.b.node.name())].borrow_mut()
    }

    /// Creates or overwrites `object`, until the end of the scenario.
    #[track_caller]
    pub fn apply<T: Object>(&self, object: T) -> T {
        self.start();
        self.is_synced.set(false);
        let stored = self.api().apply(object);
        self.written.borrow_mut().insert(identity(&stored), stored.json().clone());
        stored
    }

    #[track_caller]
    pub fn delete(&self, object: &impl Object) {
        self.is_synced.set(false);
        self.api().delete(object);
        self.written.borrow_mut().remove(&identity(object));
    }

    /// Replaces a Node with a new object, which unlike an update may change any field.
    pub fn register(&self, node: NodeObject) {
        let reply = self.api().request("DELETE", &format!("/api/v1/nodes/{}", node.name()), None);
        assert!(reply.as_ref().is_ok_and(|it| [200, 404].contains(&it.status)), "{reply:?}");
        self.api().create(node);
    }

    /// Applies `service` and gives it `endpoints`.
    #[track_caller]
    pub fn deploy(&self, service: Service, endpoints: impl AsRef<[Endpoint]>) -> Service {
        let service = self.apply(service);
        self.set_endpoints(&service, endpoints);
        service
    }

    /// Overwrites the slices that [`deploy`](Self::deploy) made.
    #[track_caller]
    pub fn set_endpoints(&self, service: &Service, endpoints: impl AsRef<[Endpoint]>) {
        self.apply_slices(service, endpoints, |slice| slice);
    }

    /// Applies one slice of each family, as changed by `adjust`.
    #[track_caller]
    pub fn apply_slices(
        &self,
        service: &Service,
        endpoints: impl AsRef<[Endpoint]>,
        adjust: impl Fn(EndpointSlice) -> EndpointSlice,
    ) -> [EndpointSlice; 2] {
        let slice =
            |family| EndpointSlice::new(service, family, TARGET_PORT).endpoints(endpoints.as_ref().to_vec());
        Family::BOTH.map(|family| self.apply(adjust(slice(family))))
    }

    /// Waits until the running proxies have acted on every Service and slice written so far. A check
    /// after this need not retry, and can assert that something has not happened.
    ///
    /// Watches deliver in order, so once a marker Service answers, every earlier change has arrived. The sync
    /// that applied the marker may still be running, but it has finished once a second marker answers.
    #[track_caller]
    pub fn wait_for_sync(&self) {
        if !self.is_synced.get() {
            self.send_marker();
            self.send_marker();
            self.is_synced.set(true);
        }
    }

    /// Updates the marker Service and waits until it answers. The port's name is new each time, so it answers only
    /// once both the Service and the slice have arrived.
    #[track_caller]
    fn send_marker(&self) {
        let port = self.markers_sent.get() + 1;
        self.markers_sent.set(port);
        let marker = Service::new("marker").families(&Family::BOTH).tcp(&format!("port-{port}"), port);
        let marker = self.deploy(marker, [self.a.one.endpoint()]);
        // A scenario may have stopped one proxy. `tear_down` checks that both run at the end.
        let running = Vec::from_iter(
            [self.a, self.b].into_iter().filter(|test_node| self.proxy(test_node).is_running()),
        );
        assert!(!running.is_empty(), "no proxy is running");
        for test_node in running {
            for target in marker.cluster_targets() {
                let expectation = format!("the proxy on {} catches up at {target}", test_node.node.name());
                eventually(&expectation, || test_node.client.probe_once(target));
            }
        }
    }
}

fn identity(object: &impl Object) -> String {
    format!("{} {} {}", object.json()["kind"], object.json()["metadata"]["namespace"], object.name())
}
