//! Compares what `nodegate explain` says with what became of real packets.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use explain::Question;
use ipnet::IpNet;
use model::Source;
use serde_json::{Value, json};
use testbed::{Answer, Host, Object, Program, Target};

use super::{Fixture, Outcome, TestNode};

/// How many answers of explain have agreed with packets, in all scenarios.
pub static AGREEMENTS: AtomicUsize = AtomicUsize::new(0);

const LISTS: [(&str, &str); 4] = [
    ("Service", "/api/v1/services"),
    ("EndpointSlice", "/apis/discovery.k8s.io/v1/endpointslices"),
    ("ServiceCIDR", "/apis/networking.k8s.io/v1/servicecidrs"),
    ("DaemonSet", "/apis/apps/v1/daemonsets"),
];

/// What a check saw at one target.
#[derive(Clone, Copy, Debug)]
pub enum Seen<'a> {
    Outcome(Outcome),
    /// Every endpoint answered.
    All(&'a [Answer]),
    /// Some did.
    Some(&'a [Answer]),
}

/// The cluster's objects at one moment, with the configuration of each site's proxy.
pub struct Witness<'s> {
    scene: &'s Fixture<'s>,
    views: [View<'s>; 2],
}

/// What explain is given for one site.
struct View<'s> {
    site: &'s TestNode,
    node: Value,
    objects: Vec<Value>,
    source: Source,
}

impl<'s> Witness<'s> {
    pub fn new(scene: &'s Fixture<'s>) -> Self {
        let mut objects = Vec::new();
        for (kind, path) in LISTS {
            objects.extend(
                items(&scene.api().get(path)["items"])
                    .iter()
                    .map(|it| it.clone().with(json!({"kind": kind, "metadata": {"managedFields": null}}))),
            );
        }
        for object in
            objects.iter_mut().filter(|it| it["kind"] == "DaemonSet" && scene.program != Program::KubeProxy)
        {
            object["spec"]["template"]["spec"]["containers"][0]["image"] = "nodegate".into();
        }
        let nodes = scene.api().get("/api/v1/nodes");
        let view = |site: &'s TestNode| {
            let stored = items(&nodes["items"]).iter().find(|node| node.name() == site.node.name());
            let node = stored.cloned().unwrap_or_else(|| json!({"metadata": {"name": site.node.name()}}));
            // explain can know a machine's addresses only from its Node. The proxy ignores entries of this type.
            let own = own_addresses(site).map(|ip| json!({"type": "Hostname", "address": ip}));
            let addresses: Value = items(&node["status"]["addresses"]).iter().cloned().chain(own).collect();
            let node = node.with(json!({"kind": "Node", "status": {"addresses": addresses}}));
            let config_map = json!({
                "kind": "ConfigMap",
                "metadata": {"namespace": "kube-system", "name": "kube-proxy"},
                "data": {"config.conf": scene.configuration(site)},
            });
            let objects = Vec::from_iter(objects.iter().cloned().chain([node.clone(), config_map]));
            View { site, node, source: source_of(&Vec::from_iter(&objects)), objects }
        };
        Self { scene, views: [view(scene.a), view(scene.b)] }
    }

    /// Asks about the client both by its address and by its kind. Every answer is compared; a missing one panics.
    pub fn compare(&self, client: &Host, target: Target, seen: Seen<'_>) -> Result<(), String> {
        let (ip, own) = (target.address.ip(), client.ip(target.family()));
        let home = usize::from(!client.name().starts_with(self.scene.a.node.name()));
        let View { site, node, .. } = &self.views[home];
        let owner = self.views.iter().position(|view| own_addresses(view.site).any(|it| it == ip));
        let mut questions = vec![own.to_string()];
        if client.name() == site.external_client.name() {
            questions.push("external".into());
        } else if client.name() == site.node.name() {
            questions.push("node".into());
        } else if self.is_behind_the_wrong_interface(site, client) {
            questions = vec!["external".into()];
        } else if items(&node["spec"]["podCIDRs"]).iter().any(|range| contains(range, own)) {
            questions.push("pod".into());
        }
        // An external_client shares the LAN with both nodes.
        let is_direct = |owner: &usize| {
            client.name() == site.external_client.name()
                && self.views[*owner].site.node.ip(target.family()) == ip
        };
        for from in questions {
            let mut at = owner.filter(is_direct).unwrap_or(home);
            let mut paths = self.ask(at, target, &from);
            if let Some(next) = owner.filter(|owner| *owner != at && paths[0]["verdict"] == "untouched") {
                (at, paths) = (next, self.ask(next, target, &own.to_string()));
            }
            let place = self.views[at].site;
            let outcomes = paths.iter().map(|path| {
                self.judge(place, client, target, path, seen)
                    .map_err(|problem| format!("{problem}, on {} from {from}: {path:#}", place.node.name()))
            });
            outcomes.reduce(Result::or).expect("explain gave a path to compare")?;
            AGREEMENTS.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// A proxy that detects pods by interface treats such a pod as external, so a user must ask about it that way.
    fn is_behind_the_wrong_interface(&self, site: &TestNode, pod: &Host) -> bool {
        let wrong = if pod.name() == site.bridged.name() { "InterfaceNamePrefix" } else { "BridgeInterface" };
        self.scene.configuration(site).contains(&format!("detectLocalMode: \"{wrong}\""))
    }

    /// The paths that explain allows. There is one, unless kube-proxy may choose among Services that claim `target`.
    fn ask(&self, view: usize, target: Target, from: &str) -> Vec<Value> {
        let View { site, objects, source, .. } = &self.views[view];
        let question = Question {
            target: format!("{}/{}", target.address, target.protocol).parse().expect("a valid target"),
            namespace: None,
            node: Some(site.node.name().to_owned()),
            from: Some(from.parse().expect("a valid client")),
            asks_all_nodes: false,
            details_all_groups: true,
        };
        let answer =
            |source: &Source| json!(explain::explain(source, &question, None).expect("explain answers"));
        let (mut report, mut paths, mut remaining) = (answer(source), Vec::new(), Vec::from_iter(objects));
        loop {
            let (group, frontend) = (&report["groups"][0], &report["groups"][0]["frontends"][0]);
            assert!(group["proxy"]["mode"] == "nftables", "explain missed the settings: {report:#}");
            assert!(frontend["paths"][0].is_object(), "explain gave no path to compare: {report:#}");
            paths.push(frontend["paths"][0].clone());
            let is_conflict = |problem: &Value| problem["id"] == "address-conflict";
            if self.scene.program != Program::KubeProxy || !items(&report["problems"]).iter().any(is_conflict)
            {
                return paths;
            }
            // Without the Service that nodegate prefers, explain shows the next claimant's path.
            let name =
                |it: &Value| format!("{}/{}", it["metadata"]["namespace"].as_str().unwrap_or(""), it.name());
            let is_winner = |it: &&Value| it["kind"] == "Service" && frontend["service"] == name(it);
            let Some(winner) = remaining.iter().position(is_winner) else { return paths };
            remaining.remove(winner);
            report = answer(&source_of(&remaining));
        }
    }

    fn judge(
        &self,
        site: &TestNode,
        client: &Host,
        target: Target,
        path: &Value,
        seen: Seen<'_>,
    ) -> Result<(), String> {
        let own = client.ip(target.family());
        let is_shut_out =
            path["onlyFrom"].as_array().is_some_and(|it| !it.iter().any(|range| contains(range, own)));
        let (verdict, answers) = match seen {
            Seen::Outcome(Outcome::Served) => ("forward", &[][..]),
            Seen::Outcome(Outcome::Refused) => ("reject", &[][..]),
            Seen::Outcome(Outcome::Dropped) => ("drop", &[][..]),
            Seen::Outcome(Outcome::Ignored) => ("untouched", &[][..]),
            Seen::All(answers) | Seen::Some(answers) => ("forward", answers),
        };
        if Some(verdict) != if is_shut_out { Some("drop") } else { path["verdict"].as_str() } {
            return Err(format!("the verdict was {verdict}"));
        }
        let mut answerers = BTreeSet::new();
        for answer in answers {
            let is_it = |it: &&Value| {
                it["pod"] == answer.backend.as_str()
                    && it["address"].as_str().is_some_and(|it| it.ends_with(&format!(":{}", answer.port)))
            };
            let endpoint = items(&path["endpoints"])
                .iter()
                .find(is_it)
                .ok_or(format!("another endpoint answered: {answer:?}"))?;
            answerers.insert(&answer.backend);
            // Asked about pods in general, explain cannot know that this one is the endpoint itself.
            let is_hairpin = path["from"] == "pod" && answer.backend == client.name();
            let is_kept = endpoint["sourceKept"] == true && !is_hairpin;
            if !sources(site, client, target, answer, is_kept).contains(&answer.source) {
                return Err(format!("the source was otherwise: {answer:?}"));
            }
        }
        match seen {
            Seen::All(_) if answerers.len() != items(&path["endpoints"]).len() => {
                Err(format!("only {answerers:?} answered"))
            }
            _ => Ok(()),
        }
    }
}

/// The addresses that the backend may see.
fn sources(site: &TestNode, client: &Host, target: Target, answer: &Answer, is_kept: bool) -> Vec<IpAddr> {
    let family = target.family();
    match answer.backend.as_str() {
        // A node connects to an address of its own from that address.
        _ if is_kept && client.name() == site.node.name() => vec![client.ip(family), target.address.ip()],
        _ if is_kept => vec![client.ip(family)],
        pod if pod == site.one.name() || pod == site.two.name() => vec![site.node.router_ips()[family]],
        node if node == site.node.name() => own_addresses(site).collect(),
        _ => vec![site.node.ip(family)],
    }
}

fn own_addresses(site: &TestNode) -> impl Iterator<Item = IpAddr> {
    site.node.ips().into_iter().chain(site.spare_ips)
}

fn contains(range: &Value, address: IpAddr) -> bool {
    range.as_str().and_then(|it| it.parse::<IpNet>().ok()).is_some_and(|it| it.contains(&address))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn source_of(objects: &[&Value]) -> Source {
    let files = files::parse(json!(objects).to_string().as_bytes(), "the cluster").expect("valid objects");
    explain::source_from_files(files, "default").expect("valid objects")
}
