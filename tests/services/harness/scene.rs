//! One scenario's proxies and objects.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use testbed::{
    Api, Cluster, Endpoint, EndpointSlice, Family, NodeObject, Object, Program, Proxy, Service, eventually,
    ranges,
};

use super::{Site, TARGET_PORT, World};
use crate::differences::Difference;

/// Two fresh proxies on empty kernels. They start when the first object is written, so a scenario can
/// [`configure`](Self::configure) them beforehand and its objects reach them as changes.
pub struct Scene<'w> {
    pub cluster: &'w Cluster,
    pub a: &'w Site,
    pub b: &'w Site,
    pub(super) program: Program,
    proxies: [RefCell<Proxy>; 2],
    started: Cell<bool>,
    /// The objects to delete at the end, by kind, namespace and name.
    written: RefCell<BTreeMap<String, Value>>,
    settled: Cell<bool>,
    markers_sent: Cell<u16>,
    observations: RefCell<BTreeSet<(u16, String)>>,
}

impl<'w> Scene<'w> {
    pub fn new(World { cluster, a, b }: &'w World, program: Program) -> Self {
        let proxy = |site: &Site| {
            let mut proxy = cluster.proxy(&site.node, program.clone());
            proxy.set("mode", "nftables");
            // Under emulation a UDP flow can idle for minutes. Were its entry to expire, it would look flushed.
            proxy.set("conntrack.udpTimeout", "1h").set("conntrack.udpStreamTimeout", "1h");
            if program == Program::KubeProxy {
                // By default it would add a second to every step.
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
            settled: Cell::new(false),
            markers_sent: Cell::new(0),
            observations: RefCell::default(),
        }
    }

    /// Leaves the world as it was found.
    pub fn strike(self) {
        for site in [self.a, self.b] {
            assert!(self.proxy(site).is_running(), "the proxy on {} is gone", site.node.name());
        }
        for site in [self.a, self.b] {
            self.proxy(site).kill();
            site.node.exec("nft", &["flush ruleset"]);
            site.node.exec("conntrack", &["--flush"]);
            self.register(site.node.object());
        }
        self.written.borrow().values().for_each(|object| self.api().delete(object));
    }

    pub fn api(&self) -> &Api {
        self.cluster.api()
    }

    /// What the proxy under test should do where the two differ.
    pub fn outcome<T>(&self, difference: Difference<T>) -> T {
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
            self.await_first_rules(self.a);
            self.await_first_rules(self.b);
        }
    }

    /// Stops the proxy of `site`, starts it again and waits for its first rules.
    #[track_caller]
    pub fn restart(&self, site: &Site) {
        self.proxy(site).stop();
        self.proxy(site).start();
        self.await_first_rules(site);
    }

    /// kube-proxy does not wait for the ServiceCIDRs. Should they lose the race with its first sync, it
    /// goes without them for an hour, so it gets another try.
    #[track_caller]
    fn await_first_rules(&self, site: &Site) {
        self.proxy(site).wait_until_synced();
        if self.program == Program::KubeProxy {
            eventually("kube-proxy starts with the ServiceCIDRs", || {
                let rules = site.node.exec("nft", &["list ruleset"]);
                if ranges::SERVICES.into_iter().all(|range| rules.contains(&range.to_string())) {
                    return Ok(());
                }
                self.proxy(site).restart();
                Err(rules)
            });
        }
    }

    pub fn proxy(&self, site: &Site) -> RefMut<'_, Proxy> {
        self.settled.set(false);
        self.proxy_of(site)
    }

    /// Whether this is the first call with `observation` since the scene last settled.
    pub(super) fn is_news(&self, observation: String) -> bool {
        self.observations.borrow_mut().insert((self.markers_sent.get(), observation))
    }

    /// The configuration file that the proxy of `site` has been given, without the many fields that kubeadm
    /// leaves unset: reading them is most of what a question to explain costs.
    pub(super) fn configuration(&self, site: &Site) -> String {
        let is_set =
            |line: &&str| !["\"\"", " null", " 0", " 0s", "\"0\""].iter().any(|unset| line.ends_with(unset));
        let file = self.proxy_of(site).config_map().read("config.conf");
        file.split_inclusive('\n').filter(|line| is_set(&line.trim_end())).collect()
    }

    fn proxy_of(&self, site: &Site) -> RefMut<'_, Proxy> {
        self.proxies[usize::from(site.node.name() == self.b.node.name())].borrow_mut()
    }

    /// Creates or overwrites `object`, until the end of the scenario.
    #[track_caller]
    pub fn apply<T: Object>(&self, object: T) -> T {
        self.start();
        self.settled.set(false);
        let stored = self.api().apply(object);
        self.written.borrow_mut().insert(identity(&stored), stored.json().clone());
        stored
    }

    #[track_caller]
    pub fn delete(&self, object: &impl Object) {
        self.settled.set(false);
        self.api().delete(object);
        self.written.borrow_mut().remove(&identity(object));
    }

    /// Replaces a Node with a new object, which unlike an update may change any field.
    pub fn register(&self, node: NodeObject) {
        let _ = self.api().request("DELETE", &format!("/api/v1/nodes/{}", node.name()), None);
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

    /// Applies one slice of each family, after `adjust` has had its say.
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

    /// Waits until the running proxies have acted on every Service and slice written so far. Checks after
    /// it can be strict: what is wrong then will stay wrong, and what must not happen has had its chance.
    ///
    /// Watches deliver in order, so a marker that works shows that all before it has arrived. The round of
    /// work that brought it may still be under way, but is over once a second marker works.
    #[track_caller]
    pub fn settle(&self) {
        if !self.settled.get() {
            self.send_marker();
            self.send_marker();
            self.settled.set(true);
        }
    }

    /// The port's name is new each time, so it answers only once the Service and the slice have both come.
    #[track_caller]
    fn send_marker(&self) {
        let port = self.markers_sent.get() + 1;
        self.markers_sent.set(port);
        let marker = Service::new("marker").families(&Family::BOTH).tcp(&format!("port-{port}"), port);
        let marker = self.deploy(marker, [self.a.one.endpoint()]);
        for site in [self.a, self.b].into_iter().filter(|site| self.proxy(site).is_running()) {
            for target in marker.cluster_targets() {
                let expectation = format!("the proxy on {} catches up at {target}", site.node.name());
                eventually(&expectation, || site.client.probe_once(target));
            }
        }
    }
}

fn identity(object: &impl Object) -> String {
    format!("{} {} {}", object.json()["kind"], object.json()["metadata"]["namespace"], object.name())
}
