//! Builds the `kubectl` and `nodegate` commands of a fix, so that they reach the cluster that was audited.

use model::{Access, ObjectRef};
use serde_json::{Value, json};
use terminal::Command;

#[derive(Clone)]
pub struct Commands {
    /// The `--kubeconfig` and `--context` that doctor was given.
    cluster_flags: Vec<String>,
    /// `nodegate`, or `kubectl nodegate`.
    program: String,
}

impl Commands {
    pub fn new(access: &Access, program: &str) -> Self {
        let kubeconfig = access.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display()));
        let context = access.context.iter().map(|name| format!("--context={name}"));
        Self { cluster_flags: kubeconfig.chain(context).collect(), program: program.to_owned() }
    }

    /// A nodegate command that needs no cluster.
    pub fn nodegate(&self, words: &str) -> Command {
        Command::new(&self.program).args(words)
    }

    /// A nodegate command for the cluster.
    pub fn in_cluster(&self, words: &str) -> Command {
        self.cluster_flags.iter().fold(self.nodegate(words), Command::arg)
    }

    pub fn install(&self) -> Command {
        self.in_cluster("install")
    }

    /// An empty namespace is left out.
    pub fn kubectl(&self, namespace: &str, words: &str) -> Command {
        let command = self.cluster_flags.iter().fold(Command::new("kubectl"), Command::arg);
        if namespace.is_empty() { command } else { command.arg("-n").arg(namespace) }.args(words)
    }

    /// `kubectl VERB KIND/NAME`. In that form a name from a file cannot be taken for a flag.
    pub fn on(&self, verb: &str, object: &ObjectRef) -> Command {
        let name = format!("{}/{}", object.kind.to_lowercase(), object.name());
        self.kubectl(object.namespace(), verb).arg(name)
    }

    pub fn json_patch(&self, object: &ObjectRef, operations: &[Value]) -> Command {
        self.on("patch", object).args("--type=json -p").arg(json!(operations))
    }

    /// Makes a `kubectl create` succeed even if the object exists.
    pub fn idempotent(&self, create: Command) -> Command {
        create.args("--dry-run=client -o yaml").pipe(self.kubectl("", "apply -f -"))
    }

    /// Replaces a text wherever a ConfigMap has it.
    pub fn replace_text(&self, config_map: &ObjectRef, old: &str, new: &str) -> Command {
        // sed edits the ConfigMap's JSON, so the text is escaped for JSON first.
        let for_sed = |text: &str, special: &str| {
            let json = json!(text).to_string();
            let escaped = |it: char| [special.contains(it).then_some('\\'), Some(it)];
            String::from_iter(json[1..json.len() - 1].chars().flat_map(escaped).flatten())
        };
        let script = format!("s|{}|{}|g", for_sed(old, r"\|.*[]^$"), for_sed(new, r"\|&"));
        let read = self.on("get", config_map).args("-o json");
        read.pipe(Command::new("sed").arg(script)).pipe(self.kubectl("", "replace -f -"))
    }
}

/// The JSON Patch operations that remove an item of a list. They fail if another patch has moved the item since.
pub fn remove_item(path: &str, item: impl serde::Serialize) -> [Value; 2] {
    [json!({"op": "test", "path": path, "value": item}), json!({"op": "remove", "path": path})]
}
