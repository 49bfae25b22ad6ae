//! Stands in for the scheduler and for every kubelet, and notes what each node has run.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use testbed::Api;

pub const FIRST_RELEASE: &str = "registry.invalid/nodegate:10b444c";

#[derive(Default)]
pub struct Kubelets {
    pub nodes: Mutex<BTreeMap<String, Machine>>,
    pub is_stopping: AtomicBool,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The image of each daemon that was started, and the purpose of each helper pod, in order.
    pub history: Vec<String>,
    /// A daemon with this image crashes here.
    pub crashing_image: Option<&'static str>,
    /// A helper pod with this purpose fails here.
    pub failing_helper: Option<&'static str>,
    /// For how many more rounds a deleted pod lingers, so that its successor starts beside it.
    pub lingering_rounds: u32,
    /// An address for which IPVS answers ARP.
    pub ipvs_arp: Option<&'static str>,
    pub lacks_hash: bool,
    /// iptables-legacy holds kube-proxy's rules, and its `FORWARD` chain has the policy DROP.
    pub has_legacy_firewall: bool,
    pub lacks: Option<&'static str>,
    /// For how many more rounds no image can be pulled.
    pub failing_pulls: u32,
    /// It is at `maxPods`, and so refuses any pod that is not critical.
    pub is_full: bool,
    /// Whether nodegate's proxy has written rules here that nothing has removed.
    pub has_rules: bool,
}

impl Kubelets {
    pub fn run(&self, api: &Api) {
        while !self.is_stopping.load(Ordering::Relaxed) {
            for pod in api.get("/api/v1/pods")["items"].as_array().into_iter().flatten() {
                self.sync_pod(api, pod);
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    fn sync_pod(&self, api: &Api, pod: &Value) {
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        let path =
            format!("/api/v1/namespaces/{}/pods/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        // Any of these may find the pod gone.
        let send = |method, path: String, body: Value| drop(api.request(method, &path, Some(&body)));
        let mut nodes = self.nodes.lock().expect("no earlier panic");
        let machine = nodes.get_mut(text(&spec["nodeName"]));
        if !metadata["deletionTimestamp"].is_null() {
            return match machine.filter(|it| it.lingering_rounds > 0) {
                Some(machine) => machine.lingering_rounds -= 1,
                None => send("DELETE", path, json!({"gracePeriodSeconds": 0})),
            };
        }
        if spec["nodeName"].is_null() {
            let terms = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
            let target = json!({"name": terms["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]});
            return send(
                "POST",
                path + "/binding",
                json!({"metadata": {"name": metadata["name"]}, "target": target}),
            );
        }
        let Some(machine) = machine else { return };
        let mut container = pod["status"]["containerStatuses"][0].clone();
        if container.is_null() && pod["status"]["phase"] != "Failed"
            || container["state"]["waiting"]["reason"] == "ImagePullBackOff"
        {
            let first = &spec["containers"][0];
            // The first release had neither of these.
            let is_server = first["name"] == "iam-server";
            if first["image"] != FIRST_RELEASE
                && !is_server
                && text(&metadata["name"]).starts_with("nodegate-")
            {
                let security = &first["securityContext"];
                let is_unconfined =
                    security["seLinuxOptions"]["type"] == "spc_t" || security["privileged"] == true;
                assert!(is_unconfined, "SELinux would stop {pod}");
                let has_lock = first["volumeMounts"].to_string().contains("/run/xtables.lock");
                assert!(
                    has_lock || !text(&metadata["name"]).starts_with("nodegate-proxy-"),
                    "no lock in {pod}"
                );
            }
            send("PATCH", path + "/status", json!({"status": machine.start(spec)}));
        } else if container["state"]["waiting"]["reason"] == "CrashLoopBackOff" {
            // A kubelet never stops trying.
            container["restartCount"] = container["restartCount"].as_u64().map(|count| count + 1).into();
            send("PATCH", path + "/status", json!({"status": {"containerStatuses": [container]}}));
        }
    }
}

impl Machine {
    fn start(&mut self, spec: &Value) -> Value {
        let (name, image) = (text(&spec["containers"][0]["name"]), text(&spec["containers"][0]["image"]));
        let status = |phase, is_ready: bool, mut container: Value| {
            (container["name"], container["image"], container["ready"]) =
                (name.into(), image.into(), is_ready.into());
            let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
            json!({"phase": phase, "conditions": [ready], "containerStatuses": [container]})
        };
        if self.is_full && spec["priorityClassName"].is_null() {
            return json!({"phase": "Failed", "reason": "OutOfpods"});
        }
        self.failing_pulls = self.failing_pulls.saturating_sub(1);
        if image.ends_with(":absent") || self.failing_pulls > 0 {
            let waiting = json!({"reason": "ImagePullBackOff", "message": "no such tag"});
            return status("Pending", false, json!({"state": {"waiting": waiting}}));
        }
        if spec["restartPolicy"] == "Never" {
            self.history.push(name.to_owned());
            self.has_rules &= !["hand-back", "cleanup"].contains(&name);
            let ending = json!({"exitCode": u8::from(self.failing_helper == Some(name)), "message": self.node_report().to_string()});
            return status("Succeeded", false, json!({"state": {"terminated": ending}}));
        }
        self.history.push(image.to_owned());
        self.has_rules |= name == "proxy";
        if self.crashing_image == Some(image) {
            let crash = json!({
                "restartCount": 2,
                "state": {"waiting": {"reason": "CrashLoopBackOff"}},
                "lastState": {"terminated": {"exitCode": 1, "message": "its last \u{1b}[31mwords"}},
            });
            return status("Running", false, crash);
        }
        status("Running", true, json!({"state": {"running": {}}}))
    }

    fn node_report(&self) -> Value {
        let forward = json!({"chain": "FORWARD", "policyDrops": true, "hasKubeForward": true, "withoutKubeProxy": "dropped"});
        let family = json!({
            "inUse": true,
            "support": {"lacks": self.lacks, "canReject": true, "lacksHash": self.lacks_hash},
            "forwarding": true,
            "bridgeNetfilter": true,
            "tables": {"kubeProxyNftables": false, "kubeProxyIptables": false, "nodegateProxy": self.has_rules, "nodegateIam": false},
            "kubeProxyLegacy": self.has_legacy_firewall,
            "forwardIptablesNft": null,
            "forwardIptablesLegacy": self.has_legacy_firewall.then_some(forward),
            "forwardNftables": null,
        });
        json!({
            "version": 1,
            "kernel": "6.1",
            "conntrack": {"count": 0, "max": 1},
            "podBridge": null,
            "ipvs": self.ipvs_arp.is_some(),
            "ipvsReliance": self.ipvs_arp.map(|it| json!({"arp": [it], "arpCount": 3, "unrouted": null})),
            "ipv4": family,
            "ipv6": family,
        })
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
