//! Fixes that change a daemon, and the commands for them.

use std::fmt::Display;

use k8s_openapi::api::apps::v1::DaemonSet;

use super::placement::is_in_handover;
use crate::commands::remove_item;
use crate::prelude::*;

impl NodeDaemon {
    /// A fix whose `commands` change the DaemonSet. They are left out for a static pod, which cannot be changed
    /// through the API, and during a handover, when only `install` may change it.
    pub fn fix(&self, advice: impl Display, commands: impl IntoIterator<Item = Command>) -> Fix {
        if self.workload.is_pod() {
            let how = "It is a static pod: edit its file on each node, usually in /etc/kubernetes/manifests.";
            Fix::advice(format!("{advice} {how}"))
        } else if is_in_handover(self.pod_spec()) {
            let how = "But a handover is under way, so change it only through `nodegate install`, until that \
                       has finished with --all-nodes.";
            self.fix_by_install(format!("{advice} {how}"))
        } else {
            Fix::new(advice, commands)
        }
    }

    /// A fix that opens the DaemonSet in an editor, for a change that a person must decide on.
    pub fn fix_by_editing(&self, advice: impl Display) -> Fix {
        self.fix(advice, [self.kubectl("edit")])
    }

    /// A fix that shows what `install` would do about this daemon's job.
    pub fn fix_by_install(&self, advice: impl Display) -> Fix {
        let component = format!("--component={}", self.program.component().unwrap_or(Component::Iam).name());
        let image = format!("--image={}", self.nodegate_image.as_deref().unwrap_or("IMAGE"));
        let command = self.commands.install().arg(component).arg(image).arg("--dry-run");
        Fix::new(format!("{advice} This shows the plan; drop --dry-run to carry it out."), [command])
    }

    /// `kubectl VERB daemonset/NAME`.
    pub fn kubectl(&self, verb: &str) -> Command {
        self.commands.on(verb, &ObjectRef::of::<DaemonSet>(self.namespace(), self.workload.name()))
    }

    /// The ConfigMap or Secret that holds one of the daemon's files, in the namespace that fixes use.
    pub fn holder_of(&self, file: &model::daemon::File) -> ObjectRef {
        ObjectRef::new("v1", &file.object.kind, self.namespace(), file.object.name())
    }

    pub fn json_patch(&self, operations: &[Value]) -> Command {
        self.kubectl("patch").args("--type=json -p").arg(json!(operations))
    }

    /// A strategic merge patch of the pod's spec.
    pub fn patch_pod_spec(&self, patch: Value) -> Command {
        self.kubectl("patch").arg("-p").arg(json!({"spec": {"template": {"spec": patch}}}))
    }

    /// A strategic merge patch of one field of the daemon's container.
    pub fn patch_container(&self, field: &str, patch: Value) -> Command {
        self.patch_pod_spec(json!({"containers": [{field: patch, "name": self.container.name}]}))
    }

    /// Removes every use of the flags named in `remove`, and appends the words in `add`. If the flags are in a
    /// shell script, the command opens an editor instead.
    pub fn patch_flags(&self, remove: &[&str], add: &[String]) -> Command {
        if self.launch == Launch::Script {
            return self.kubectl("edit");
        }
        let index = self.pod_spec().containers.iter().position(|it| *it == self.container).unwrap_or(0);
        let container = format!("/spec/template/spec/containers/{index}");
        let lists = [("command", &self.container.command), ("args", &self.container.args)];
        let (mut removals, mut awaits_value) = (Vec::new(), false);
        for (list, words) in lists {
            for (index, word) in words.iter().flatten().enumerate() {
                let is_named = proxy_config::flag_name(word).is_some_and(|name| remove.contains(&&*name));
                if is_named || awaits_value && !word.starts_with('-') {
                    removals.push(remove_item(&format!("{container}/{list}/{index}"), word));
                }
                awaits_value = is_named && !word.contains('=');
            }
        }
        // Last word first, so that each removal leaves the earlier indices valid.
        let mut operations = Vec::from_iter(removals.into_iter().rev().flatten());
        if let Some((list, _)) = lists.iter().rfind(|(_, words)| words.is_some()) {
            let path = format!("{container}/{list}/-");
            operations.extend(add.iter().map(|word| json!({"op": "add", "path": path, "value": word})));
        } else {
            operations.push(json!({"op": "add", "path": format!("{container}/args"), "value": add}));
        }
        self.json_patch(&operations)
    }
}
