//! Names the settings that a run changes, and keeps through `uninstall` those that were changed while nodegate ran.
//!
//! The old daemon gets those that it knows, so that traffic and roles stay as they are. If any is left over, all of
//! nodegate's settings are saved in a ConfigMap.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ConfigMap;
use model::daemon::{Daemon, File, HOST_VARIABLE, Launch, PORT_VARIABLE, Program, Resolved, has_variable};
use model::placement::OS_LABEL;
use model::{Component, KUBE_SYSTEM, Object};
use proxy_config::{Config, Edit};
use serde_json::json;

use super::arguments::{self, flags, name};
use super::state::{Change, Plan, SetFile};
use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::record::{Backup, Goal, Objects};
use crate::secrets::masked_text;
use crate::snapshot::Snapshot;
use crate::{handover, kiam};

/// The flags that `install` adds by itself, and that are no choice of the operator's.
const OWN_DEFAULTS: [&str; 4] = ["hostname-override", "node", "host-ip", "iptables"];
const OWN_VARIABLES: [&str; 5] = ["NODE_NAME", "HOST_IP", "HOST_IPS", HOST_VARIABLE, PORT_VARIABLE];
const UNKNOWN_TO_KUBE_PROXY: [&str; 6] = [
    "reload-config",
    "no-api-discovery",
    "scheduler",
    "endpoint-health",
    "no-connection-counts",
    "max-connection-series",
];
/// kube2iam's flags that mean the same to both agents.
const KNOWN_TO_KUBE2IAM: &str = "app-port auto-discover-base-arn auto-discover-default-role backoff-max-elapsed-time \
    base-role-arn debug default-role iam-external-id iam-role-key iam-role-session-ttl log-format log-level \
    metrics-port namespace-key namespace-restriction-format namespace-restrictions verbose";

impl Plan {
    /// The diff does not show these well, since new settings come in a whole new ConfigMap.
    pub(super) fn describe_changed_settings(&mut self, snapshot: &Snapshot, wanted: &Objects) {
        let Some(current) = snapshot.nodegate.first() else { return };
        let config = |daemon, files| parse(&snapshot.resolve(daemon, files).config_file?.ok()?.content);
        let configs = config(&current.daemon, &[]).zip(config(&wanted.daemon_set.daemon, &wanted.supporting));
        let edits = configs.map(|(old, new)| edits_between(&old, &new)).unwrap_or_default();
        let [old, new] = [current, &wanted.daemon_set].map(|it| chosen_flags(&it.daemon, self.component));
        let fields = edits.iter().map(|it| format!("{}: {}", it.path, it.value));
        let changes =
            Vec::from_iter(fields.chain(changed_flags(&old, &new).iter().map(|it| flag_text(&new, it))));
        if !changes.is_empty() {
            self.notes.push(format!("The settings that change: {}.", masked_text(&changes.join("; "))));
        }
    }

    /// With `keeps_original`, the old daemon gets none of them.
    pub(super) fn keep_changed_settings(&mut self, snapshot: &Snapshot, keeps_original: bool) -> Result<()> {
        if keeps_original && self.record.original.is_some() {
            return Err(Error::stopped(
                "an unfinished uninstall has given the old daemon nodegate's settings; run `nodegate rollback` first",
            ));
        }
        // The fallback is what ran before any unfinished run, whose settings may be why it was stopped.
        let Some(objects) = self.record.fallback.as_ref().and_then(Goal::objects).cloned() else {
            return Ok(());
        };
        let (ours, resolved) =
            (&objects.daemon_set.daemon, snapshot.resolve(&objects.daemon_set.daemon, &objects.supporting));
        let our_file = resolved.config_file.clone().and_then(Result::ok);
        let backup = self.record.replaced.clone();
        let their_file = backup
            .as_ref()
            .and_then(|it| snapshot.resolve(&it.daemon_set.daemon, &it.companions).config_file?.ok());
        // A predecessor that serves some nodes would get the change on all of them at once.
        let carries = !keeps_original && snapshot.predecessors.is_empty();
        let (mut carried, mut left_over) = (Vec::new(), Vec::new());

        let files = [&their_file, &our_file]
            .map(|it| it.as_ref().and_then(|file| Some((file, parse(&file.content)?))));
        match files {
            [Some((file, theirs)), Some((_, ours))] => {
                let edits = edits_between(&theirs, &ours);
                let can_carry = carries && file.object.is::<ConfigMap>();
                let list = if can_carry { &mut carried } else { &mut left_over };
                list.extend(edits.iter().map(|it| format!("{}: {}", it.path, it.value)));
                if can_carry && !edits.is_empty() {
                    self.edit_their_file(snapshot, file, &edits)?;
                }
            }
            [None, Some(_)] => left_over.push("its configuration file".to_owned()),
            _ => {}
        }

        let their_flags = match (self.record.predecessor(), self.record.kiam_server()) {
            (Some(agent), Some(server)) => by_name(&kiam::translate(&agent.daemon, &server)),
            (Some(theirs), None) => chosen_flags(&theirs.daemon, self.component),
            (None, _) => Vec::new(),
        };
        let our_flags = chosen_flags(ours, self.component);
        let mut changed = changed_flags(&their_flags, &our_flags);
        // An agent that replaces nothing gets these from `install`.
        changed.retain(|name| {
            backup.is_some() || !["namespace-restrictions", "require-imdsv2"].contains(&name.as_str())
        });
        for name in changed {
            let words = uses(&our_flags, &name);
            let text = flag_text(&our_flags, &name);
            let takes_it = |it: &&mut Backup| {
                carries && takes_flag(&it.daemon_set.daemon, &name) && !has_variable(&text)
            };
            match self.record.replaced.as_mut().filter(takes_it) {
                Some(backup) => {
                    replace_flag(backup, &name, words);
                    carried.push(text);
                }
                None => left_over.push(text),
            }
        }

        left_over.extend(other_differences(snapshot, &resolved, backup.as_ref()));

        if !carried.is_empty() {
            self.record.original = self.record.original.take().or(backup);
            let list = masked_text(&carried.join("; "));
            self.notes.push(format!("The old daemon gets the settings that were changed, unless you pass --original-settings: {list}."));
        }
        if !left_over.is_empty() {
            let saved = saved_settings(self.component, &objects.daemon_set, our_file.as_ref());
            let list = masked_text(&left_over.join("; "));
            self.warnings
                .push(format!("these settings end with nodegate, and are kept in {}: {list}", *saved));
            self.changes.push(Change::Save(saved));
        }
        Ok(())
    }

    /// Edits the file both in the backup and in the cluster, where it usually still is.
    fn edit_their_file(&mut self, snapshot: &Snapshot, file: &File, edits: &[Edit]) -> Result<()> {
        let live =
            snapshot.object(&file.object).and_then(|it| it.cast::<ConfigMap>()?.data?.remove(&file.key));
        let text = live.unwrap_or_else(|| String::from_utf8_lossy(&file.content).into_owned());
        let text = Edit::apply_all(edits, &text, &file.key)?;
        let change = SetFile { config_map: file.object.clone(), key: file.key.clone(), text };
        let companions = self.record.replaced.iter_mut().flat_map(|it| &mut it.companions);
        companions.filter(|it| ***it == file.object).for_each(|it| it.edit_as(|map| change.apply_to(map)));
        self.changes.push(Change::SetFile(change));
        Ok(())
    }
}

/// The other ways in which nodegate was set up differently, none of which the predecessor gets.
fn other_differences(snapshot: &Snapshot, ours: &Resolved, backup: Option<&Backup>) -> Vec<String> {
    // kiam's server has the variables that nodegate got.
    let backup = backup.filter(|it| it.daemon_set.daemon.program != Program::Kiam);
    let Some(theirs) = backup.map(|it| snapshot.resolve(&it.daemon_set.daemon, &it.companions)) else {
        return Vec::new();
    };
    let variables =
        ours.daemon.container.env.iter().flatten().filter(|it| !OWN_VARIABLES.contains(&&*it.name));
    let variables = variables.filter(|it| theirs.daemon.variable(&it.name) != Some(it));
    let mut found = Vec::from_iter(variables.map(|it| format!("the variable {}", it.name)));
    let server = ours.servers.known.first().map(|it| &it.url);
    let other_server = server.filter(|url| theirs.servers.known.first().is_some_and(|it| it.url != **url));
    found.extend(other_server.map(|url| format!("the API server {url}")));
    let [our_labels, their_labels] =
        [ours, &theirs].map(|it| it.daemon.workload.pod_spec.node_selector.clone().unwrap_or_default());
    let labels =
        our_labels.iter().filter(|(key, value)| *key != OS_LABEL && their_labels.get(*key) != Some(value));
    found.extend(labels.map(|(key, value)| format!("the node selector {key}={value}")));
    found
}

fn parse(content: &[u8]) -> Option<Config> {
    Some(proxy_config::check_bytes(content, "").ok()?.config)
}

/// Each daemon keeps its own kubeconfig.
fn edits_between(theirs: &Config, ours: &Config) -> Vec<Edit> {
    theirs.edits_to(ours).into_iter().filter(|edit| edit.path != "clientConnection.kubeconfig").collect()
}

/// The name and the words of each flag that `install` would carry over.
fn chosen_flags(daemon: &Daemon, component: Component) -> Vec<(String, Vec<String>)> {
    by_name(&arguments::carry(daemon, component, &[], true).unwrap_or_default())
}

fn by_name(words: &[String]) -> Vec<(String, Vec<String>)> {
    flags(words)
        .map(|flag| (name(flag), flag.to_vec()))
        .filter(|(name, _)| !OWN_DEFAULTS.contains(&&**name))
        .collect()
}

fn uses(flags: &[(String, Vec<String>)], name: &str) -> Vec<String> {
    flags.iter().filter(|(it, _)| it == name).flat_map(|(_, words)| words.clone()).collect()
}

fn changed_flags(old: &[(String, Vec<String>)], new: &[(String, Vec<String>)]) -> Vec<String> {
    let names = BTreeSet::from_iter(old.iter().chain(new).map(|(name, _)| name.clone()));
    names.into_iter().filter(|name| uses(old, name) != uses(new, name)).collect()
}

fn flag_text(flags: &[(String, Vec<String>)], name: &str) -> String {
    let words = uses(flags, name);
    if words.is_empty() { format!("no --{name}") } else { words.join(" ") }
}

fn takes_flag(daemon: &Daemon, name: &str) -> bool {
    let is_known = match daemon.program.is_proxy() {
        true => !UNKNOWN_TO_KUBE_PROXY.contains(&name),
        false => KNOWN_TO_KUBE2IAM.split_whitespace().any(|it| it == name),
    };
    is_known && daemon.program != Program::Kiam && daemon.launch != Launch::Script
}

fn replace_flag(backup: &mut Backup, name: &str, words: Vec<String>) {
    let (mut object, daemon) = (backup.daemon_set.object.clone(), &backup.daemon_set.daemon);
    object.edit(|it| {
        let containers = &mut handover::pod_spec(it).containers;
        let Some(container) = containers.iter_mut().find(|it| it.name == daemon.container.name) else {
            return;
        };
        for list in [&mut container.command, &mut container.args].into_iter().flatten() {
            *list = arguments::without(list, &[name.to_owned()]);
        }
        container.args.get_or_insert_default().extend(words);
    });
    backup.daemon_set = object.into();
}

fn saved_settings(component: Component, daemon_set: &DaemonSet, file: Option<&File>) -> Object {
    let flags = Vec::from_iter(
        chosen_flags(&daemon_set.daemon, component).into_iter().map(|(_, words)| words.join(" ") + "\n"),
    );
    let mut data = model::StringMap::from([("flags".to_owned(), flags.concat())]);
    data.insert("daemonset.yaml".to_owned(), yaml::to_yaml(daemon_set.object.json()));
    data.extend(file.map(|it| ("config.conf".to_owned(), String::from_utf8_lossy(&it.content).into_owned())));
    let metadata = json!({"name": format!("{}-settings", component.object_name()), "namespace": KUBE_SYSTEM});
    Object::from_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
}
