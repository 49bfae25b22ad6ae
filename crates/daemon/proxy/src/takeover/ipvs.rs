//! The thread that removes the leftovers of kube-proxy's IPVS mode. It runs only while there are any.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use host::ipvs::{Drain, Reliance, Remainder, Services};
use ipnet::IpNet;
use netfilter::ipvs::VirtualServer;
use proxy_config::Config;
use tokio::sync::watch;

use crate::events::Recorder;
use crate::input::{Inputs, NodeSettings};
use crate::thread;

/// The pause between two steps is a quarter of the time so far, within these limits.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// How many servers or addresses a message names.
const NAMED: usize = 5;

#[derive(Clone)]
pub struct Remover {
    engine: Inputs,
    events: Recorder,
    node_settings: watch::Receiver<NodeSettings>,
    config: watch::Receiver<Arc<Config>>,
    is_allowed: Arc<AtomicBool>,
    is_running: Arc<AtomicBool>,
}

impl Remover {
    pub fn new(
        engine: Inputs,
        events: Recorder,
        node_settings: watch::Receiver<NodeSettings>,
        config: watch::Receiver<Arc<Config>>,
    ) -> Self {
        Self { engine, events, node_settings, config, is_allowed: Arc::default(), is_running: Arc::default() }
    }

    /// Says whether nodegate takes all new connections. If not, the thread ends before its next step.
    pub fn allow(&self, is_allowed: bool) {
        self.is_allowed.store(is_allowed, Ordering::Relaxed);
    }

    /// Starts the thread if it may run, and returns whether it does run.
    pub fn start(&self) -> bool {
        if self.is_allowed.load(Ordering::Relaxed) && !self.is_running.swap(true, Ordering::Relaxed) {
            let remover = self.clone();
            let started = thread::spawn("ipvs", move || {
                remover.run();
                remover.is_running.store(false, Ordering::Relaxed);
            });
            started.unwrap_or_else(|_| self.is_running.store(false, Ordering::Relaxed));
        }
        self.is_running.load(Ordering::Relaxed)
    }

    fn run(&self) {
        tracing::info!("Removing what kube-proxy's IPVS mode has left, as its connections end");
        let (mut drain, start) = (Drain::default(), Instant::now());
        let (mut reported, mut has_warned) = (Remainder::default(), false);
        while self.is_allowed.load(Ordering::Relaxed) {
            match drain.step(self) {
                Ok(None) => return tracing::info!("Nothing is left of kube-proxy's IPVS mode"),
                Ok(Some(remainder)) => self.report(&std::mem::replace(&mut reported, remainder), &reported),
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    let note = format!(
                        "What kube-proxy's IPVS mode has left cannot be removed, though it gets no new connections: \
                         {error}. The proxy keeps trying, and a reboot removes it too"
                    );
                    self.events.warn_of_node("LeftoverRules", &note);
                }
                Err(_) => {}
            }
            std::thread::sleep((start.elapsed() / 4).clamp(PAUSE[0], PAUSE[1]));
        }
    }

    fn report(&self, before: &Remainder, now: &Remainder) {
        if now.servers != before.servers && !now.servers.is_empty() {
            tracing::info!("IPVS still has connections to {}", some_of(&now.servers));
        }
        if now.used_by_sockets != before.used_by_sockets && !now.used_by_sockets.is_empty() {
            tracing::info!("Sockets of this node still use IPVS's {}", some_of(&now.used_by_sockets));
        }
        let has_more =
            |before: &[IpAddr], now: &[IpAddr]| now.iter().any(|it| before.binary_search(it).is_err());
        let Reliance { on_arp, on_route } = &now.reliance;
        if has_more(&before.reliance.on_arp, on_arp) {
            let note = format!(
                "This node answers ARP for {} only because kube-proxy ran in IPVS mode, and will not after a reboot. \
                 Announce each address another way, as with MetalLB or kube-vip, and then set the sysctl \
                 net.ipv4.conf.all.arp_ignore to 1",
                some_of(on_arp)
            );
            self.events.warn_of_node("AddressReliesOnIpvs", &note);
        }
        if has_more(&before.reliance.on_route, on_route) {
            let note = format!(
                "This node has a route to {} only because kube-proxy ran in IPVS mode. Its own programs cannot reach new \
                 Services, nor any after a reboot. Give it a default route, or one for the Services' addresses",
                some_of(on_route)
            );
            self.events.warn_of_node("AddressReliesOnIpvs", &note);
        }
    }
}

impl Services for Remover {
    fn node_addresses(&self) -> Vec<IpAddr> {
        self.node_settings.borrow().node_addresses.clone()
    }

    fn excluded(&self) -> Vec<IpNet> {
        self.config.borrow().ipvs_excluded()
    }

    fn claimed(&self, addresses: Vec<IpAddr>) -> Vec<IpAddr> {
        if addresses.is_empty() {
            return addresses;
        }
        let asked = addresses.iter().copied().collect();
        self.engine.ask(move |routes| routes.router.claimed(&asked)).map_or(addresses, Vec::from_iter)
    }

    fn served(&self, servers: Vec<VirtualServer>) -> Vec<VirtualServer> {
        let (mut asked, own_addresses) = (servers.clone(), client::local_addresses().into_iter().collect());
        let answer = self.engine.ask(move |routes| {
            asked.retain(|it| routes.frontend_at(it.protocol, it.address, &own_addresses).is_some());
            asked
        });
        answer.unwrap_or(servers)
    }
}

fn some_of(all: &[impl ToString]) -> String {
    let named = Vec::from_iter(all.iter().take(NAMED).map(ToString::to_string)).join(", ");
    if all.len() > NAMED { format!("{named} and {} more", all.len() - NAMED) } else { named }
}
