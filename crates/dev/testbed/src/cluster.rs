//! A cluster: etcd, API servers and nodes on one LAN.

use std::path::{Path, PathBuf};

use crate::control_plane::kubeadm;
use crate::guest::{self, RemoteControlPlane};
use crate::network::Lan;
use crate::seal::scratch_folder;
use crate::{Api, ApiServer, Authority, Etcd, Host, Node, Program, Proxy, Volume, eventually};

/// A control plane on a LAN of its own, with kubeadm's kube-proxy addon installed. Several can exist at
/// once. Dropping it ends its processes.
#[derive(Debug)]
pub struct Cluster {
    servers: Vec<ApiServer>,
    store: Store,
    authority: Authority,
    admin_kubeconfig: PathBuf,
    lan: Lan,
}

#[derive(Debug)]
enum Store {
    Etcd(Etcd),
    /// etcd and the API servers run outside this guest, until this is dropped.
    Remote {
        _control_plane: RemoteControlPlane,
    },
}

impl Cluster {
    /// Starts etcd and `api_servers` API servers, and waits until all are ready.
    ///
    /// In a [`guest`] they run outside it, so a test cannot set their flags or read their logs.
    #[track_caller]
    pub fn start(api_servers: usize) -> Self {
        let Some(source) = guest::control_plane_source() else {
            let cluster = Self::start_with(api_servers, |_| {});
            cluster.wait_until_all_servers_are_listed();
            return cluster;
        };
        let lan = Lan::new();
        let (outside, servers, authority, admin_kubeconfig) =
            RemoteControlPlane::start(source, control_plane_hosts(&lan, api_servers), lan.gateway());
        Self { servers, store: Store::Remote { _control_plane: outside }, authority, admin_kubeconfig, lan }
    }

    /// Like [`start`](Self::start), but `prepare` may first set each server's flags. In a guest, these
    /// servers run inside it.
    #[track_caller]
    pub fn start_with(api_servers: usize, prepare: impl FnMut(&ApiServer)) -> Self {
        let lan = Lan::new();
        let etcd = Etcd::start(lan.gateway());
        let hosts = control_plane_hosts(&lan, api_servers);
        let first = hosts[0].clone();

        let authority = Authority::new(&first);
        let folder = scratch_folder("kubernetes");
        kubeadm::init_phase(&first, &folder, &["certs", "sa"]);
        let new_server = |host| ApiServer::new(host, lan.gateway(), &etcd, &authority, &folder);
        let servers: Vec<_> = hosts.into_iter().map(new_server).collect();
        servers.iter().for_each(prepare);
        servers.iter().for_each(ApiServer::launch);

        let destination = format!("--kubeconfig-dir={}", folder.display());
        kubeadm::init_phase(&first, authority.folder(), &["kubeconfig", "super-admin", &destination]);
        servers.iter().for_each(ApiServer::wait_until_ready);

        let cluster = Self {
            servers,
            store: Store::Etcd(etcd),
            authority,
            admin_kubeconfig: folder.join("super-admin.conf"),
            lan,
        };
        cluster.wait_for_built_in_objects();
        let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig.display());
        kubeadm::init_phase(&first, cluster.authority.folder(), &["addon", "kube-proxy", &kubeconfig]);
        cluster
    }

    /// The API servers. kubeadm's kubeconfigs name only the first.
    pub fn servers(&self) -> &[ApiServer] {
        &self.servers
    }

    /// An administrator's client of the first API server.
    pub fn api(&self) -> &Api {
        self.servers[0].api()
    }

    /// The API servers' etcd.
    #[track_caller]
    pub fn etcd(&self) -> &Etcd {
        match &self.store {
            Store::Etcd(etcd) => etcd,
            Store::Remote { .. } => panic!("in a guest, only Cluster::start_with gives a test its etcd"),
        }
    }

    /// The cluster's certificate authority.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// kubeadm's `super-admin.conf`, for programs run on the [`gateway`](Self::gateway).
    pub fn admin_kubeconfig(&self) -> &Path {
        &self.admin_kubeconfig
    }

    /// The host that runs etcd and is the nodes' default gateway. It forwards nothing.
    /// The test's own thread is not on the LAN, so it reaches the cluster through a host such as this.
    pub fn gateway(&self) -> &Host {
        self.lan.gateway()
    }

    /// Adds a worker and registers it.
    pub fn add_node(&self, name: &str) -> Node {
        self.register(&self.lan.add_host(name))
    }

    /// Adds a machine that is not a node, such as a load balancer's.
    pub fn add_host(&self, name: &str) -> Host {
        self.lan.add_host(name)
    }

    /// Makes the machine of `server` a node too, and registers it.
    pub fn add_control_plane_node(&self, server: &ApiServer) -> Node {
        self.register(server.host())
    }

    /// Adds a client outside the cluster. It reaches LAN addresses directly and all others through
    /// `node`, as if a load balancer had sent it there.
    pub fn add_external_client(&self, name: &str, node: &Node) -> Host {
        self.lan.add_external_client(name, node)
    }

    /// Prepares a proxy on `node` with what kubeadm's DaemonSet would give its pod.
    pub fn proxy(&self, node: &Node, program: Program) -> Proxy {
        if program == Program::KubeProxy && guest::control_plane_source().is_some() {
            // kube-proxy exits if this module's sysctls are missing. nodegate must get it loaded without help.
            node.exec("modprobe", &["nf_conntrack"]);
        }
        let stored = self.api().get("/api/v1/namespaces/kube-system/configmaps/kube-proxy");
        let file = |name| (name, stored["data"][name].as_str().expect("kubeadm writes both files"));
        let config_map = Volume::new(&[file("config.conf"), file("kubeconfig.conf")]);
        let service_account = Volume::new(&[
            ("token", &self.api().token("kube-system", "kube-proxy")),
            ("ca.crt", &self.authority.certificate()),
            ("namespace", "kube-system"),
        ]);
        Proxy::new(node, program, config_map, service_account)
    }

    fn register(&self, host: &Host) -> Node {
        let node = self.lan.make_node(host);
        self.api().create(node.object());
        node
    }

    /// An API server reports ready shortly before it has created these objects.
    /// Servers that start together can overwrite each other's entry in the `kubernetes` EndpointSlice. They correct
    /// that only at their next update, up to 10 s later.
    fn wait_until_all_servers_are_listed(&self) {
        let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?fieldSelector=metadata.name=kubernetes";
        crate::eventually_eq("every API server is listed", Some(self.servers.len()), || {
            self.api().get(path)["items"][0]["endpoints"].as_array().map(Vec::len)
        });
    }

    fn wait_for_built_in_objects(&self) {
        for path in ["/api/v1/namespaces/kube-system", "/api/v1/namespaces/default/services/kubernetes"] {
            eventually(&format!("{path} exists"), || match self.api().request("GET", path, None) {
                Ok(response) if response.status == 200 => Ok(()),
                other => Err(other),
            });
        }
    }
}

#[track_caller]
fn control_plane_hosts(lan: &Lan, count: usize) -> Vec<Host> {
    assert!(count > 0, "a cluster needs an API server");
    (1..=count).map(|number| lan.add_host(&format!("control-plane-{number}"))).collect()
}
