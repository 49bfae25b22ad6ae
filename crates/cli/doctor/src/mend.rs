//! The commands that mend a finding. Doctor only prints them.

use ops::Access;
use ops::daemons::Program;
use ops::json::{items, text};
use proxy_config::flag_name;
use serde_json::{Value, json};

use crate::placement::is_gated;
use crate::shell::Command;
use crate::subject::Subject;

pub const POD_SPEC: &str = "/spec/template/spec";

/// What to do, in sentences, and the commands that do it.
pub struct Mend {
    pub advice: String,
    pub commands: Vec<Command>,
}

impl Mend {
    pub fn advice(advice: impl ToString) -> Self {
        Self::new(advice, [])
    }

    pub fn new(advice: impl ToString, commands: impl IntoIterator<Item = Command>) -> Self {
        Self { advice: advice.to_string(), commands: commands.into_iter().collect() }
    }
}

/// Writes commands that reach the cluster that was audited.
pub struct Mender {
    cluster_flags: Vec<String>,
    program: String,
    /// Those of the nodegate daemons in sight.
    images: Vec<(Program, String)>,
}

impl Mender {
    pub fn new(access: &Access, program: &str, subjects: &[Subject<'_>]) -> Self {
        let ours = subjects.iter().map(|it| &it.daemon).filter(|it| it.program.is_nodegate());
        let images = ours.map(|it| (it.program, text(&it.container["image"]).to_owned())).collect();
        let kubeconfig = access.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display()));
        let context = access.context.iter().map(|name| format!("--context={name}"));
        Self { cluster_flags: kubeconfig.chain(context).collect(), program: program.to_owned(), images }
    }

    pub fn nodegate(&self, words: &str) -> Command {
        Command::new(&self.program).then(words)
    }

    /// Shows what `install` would do about this daemon's job, with the image that nodegate runs now.
    pub fn install(&self, subject: &Subject<'_>, advice: impl ToString) -> Mend {
        let is_proxy = subject.daemon.program.is_proxy();
        let image = self.images.iter().find(|(program, _)| program.is_proxy() == is_proxy);
        let image = format!("--image={}", image.map_or("IMAGE", |(_, image)| image));
        let component = if is_proxy { "proxy" } else { "iam" };
        let command = self.cluster_flags.iter().fold(self.nodegate("install"), Command::word);
        Mend::new(
            format!("{} This shows the plan; drop --dry-run to carry it out.", advice.to_string()),
            [command.word(format!("--component={component}")).word(image).word("--dry-run")],
        )
    }

    /// An empty namespace is left out.
    pub fn kubectl(&self, namespace: &str, words: &str) -> Command {
        let command = self.cluster_flags.iter().fold(Command::new("kubectl"), Command::word);
        if namespace.is_empty() { command } else { command.word("-n").word(namespace) }.then(words)
    }

    /// As `KIND/NAME`, a name from a file cannot pass for a flag.
    pub fn on(&self, verb: &str, kind: &str, namespace: &str, name: &str) -> Command {
        self.kubectl(namespace, verb).word(format!("{}/{name}", kind.to_lowercase()))
    }

    pub fn on_daemon(&self, verb: &str, subject: &Subject<'_>) -> Command {
        self.on(verb, "daemonset", subject.home(), subject.daemon.name())
    }

    /// Makes a `create` command succeed also when the object exists.
    pub fn ensure(&self, create: Command) -> Command {
        create.then("--dry-run=client -o yaml").pipe(self.kubectl("", "apply -f -"))
    }

    /// Commands that change a DaemonSet. A static pod cannot be changed through the API, and a gated DaemonSet
    /// only by `install`.
    pub fn change(
        &self,
        subject: &Subject<'_>,
        advice: impl ToString,
        commands: impl IntoIterator<Item = Command>,
    ) -> Mend {
        match subject.daemon.is_pod() {
            true => Mend::advice(format!(
                "{} It is a static pod, so edit its file on each node, usually in /etc/kubernetes/manifests.",
                advice.to_string()
            )),
            false if is_gated(subject.daemon.pod_spec) => self.install(
                subject,
                format!(
                    "{} But a handover is under way, so change it only through `nodegate install`, until \
                     that has finished with --all-nodes.",
                    advice.to_string()
                ),
            ),
            false => Mend::new(advice, commands),
        }
    }

    pub fn edit(&self, subject: &Subject<'_>, advice: impl ToString) -> Mend {
        self.change(subject, advice, [self.on_daemon("edit", subject)])
    }

    /// A JSON Patch.
    pub fn patch(&self, subject: &Subject<'_>, operations: Vec<Value>) -> Command {
        self.on_daemon("patch", subject).then("--type=json -p").json(&operations.into())
    }

    /// A strategic merge into the pod's spec.
    pub fn merge(&self, subject: &Subject<'_>, pod_spec: Value) -> Command {
        self.on_daemon("patch", subject).word("-p").json(&json!({"spec": {"template": {"spec": pod_spec}}}))
    }

    /// Likewise into the daemon's container.
    pub fn merge_container(&self, subject: &Subject<'_>, mut fields: Value) -> Command {
        fields["name"] = subject.daemon.container["name"].clone();
        self.merge(subject, json!({"containers": [fields]}))
    }

    /// Removes every use of some flags and adds others. Within a script that is left to an editor.
    pub fn flags(&self, subject: &Subject<'_>, remove: &[&str], add: &[String]) -> Command {
        let daemon = &subject.daemon;
        if daemon.is_in_script {
            return self.on_daemon("edit", subject);
        }
        let position = items(&daemon.pod_spec["containers"]).iter().position(|it| it == daemon.container);
        let container = format!("{POD_SPEC}/containers/{}", position.unwrap_or_default());
        let words = ["command", "args"].into_iter().flat_map(|list| {
            items(&daemon.container[list]).iter().enumerate().map(move |(index, word)| (list, index, word))
        });
        let (mut doomed, mut awaits_value) = (Vec::new(), false);
        for (list, index, word) in words {
            let is_named = flag_name(text(word)).is_some_and(|name| remove.contains(&name.as_str()));
            if is_named || awaits_value && !text(word).starts_with('-') {
                doomed.push((format!("{container}/{list}/{index}"), word));
            }
            awaits_value = is_named && !text(word).contains('=');
        }
        let mut operations: Vec<_> =
            doomed.iter().rev().flat_map(|(path, word)| removal(path, word)).collect();
        let list = if daemon.container["args"].is_array() { "args" } else { "command" };
        if daemon.container[list].is_array() {
            let path = format!("{container}/{list}/-");
            operations.extend(add.iter().map(|flag| json!({"op": "add", "path": path, "value": flag})));
        } else {
            operations.push(json!({"op": "add", "path": format!("{container}/args"), "value": add}));
        }
        self.patch(subject, operations)
    }

    /// Replaces some text wherever a ConfigMap has it.
    pub fn replace_text(&self, namespace: &str, name: &str, old: &str, new: &str) -> Command {
        let for_sed = |text: &str, special: &str| {
            let json = Value::from(text).to_string();
            let escaped = |it: char| [special.contains(it).then_some('\\'), Some(it)];
            String::from_iter(json[1..json.len() - 1].chars().flat_map(escaped).flatten())
        };
        let script = format!("s|{}|{}|g", for_sed(old, r"\|.*[]^$"), for_sed(new, r"\|&"));
        let read = self.on("get", "configmap", namespace, name).then("-o json");
        read.pipe(Command::new("sed").word(script)).pipe(self.kubectl("", "replace -f -"))
    }
}

/// Removes an item of a list, and fails if another patch has moved it meanwhile.
pub fn removal(path: &str, value: &Value) -> [Value; 2] {
    [json!({"op": "test", "path": path, "value": value}), json!({"op": "remove", "path": path})]
}
