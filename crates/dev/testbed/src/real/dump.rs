//! The state of the cluster, printed when a test fails.

use std::fs;
use std::path::{Path, PathBuf};

use super::RealCluster;

const EVENT_LINES: usize = 50;
const LOG_LINES: usize = 20;

impl RealCluster {
    /// The nodes, DaemonSets and pods, the latest events, and the end of each container's log. It never panics.
    pub fn dump(&self) -> String {
        let mut dump = String::new();
        let mut add = |title: &str, text: &str, limit: usize| {
            let lines: Vec<_> = text.lines().collect();
            dump +=
                &format!("---- {title} ----\n{}\n", lines[lines.len().saturating_sub(limit)..].join("\n"));
        };
        add("objects", &self.get(&["nodes,daemonsets,pods", "--output=wide"]), usize::MAX);
        add("events", &self.get(&["events", "--sort-by=.lastTimestamp"]), EVENT_LINES);
        for node in self.nodes() {
            let logs = node.path("/var/log/pods");
            for file in
                entries(&logs).iter().flat_map(|pod| entries(pod)).flat_map(|container| entries(&container))
            {
                let title =
                    format!("{} on {}", file.strip_prefix(&logs).unwrap_or(&file).display(), node.name());
                add(&title, &String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()), LOG_LINES);
            }
        }
        dump
    }

    fn get(&self, arguments: &[&str]) -> String {
        let mut command = self.command("kubectl");
        command.args(["get", "--all-namespaces", "--request-timeout=20s"]).args(arguments);
        match self.gateway().namespace().run(|| command.output()) {
            Ok(Ok(output)) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
            failure => format!("{failure:?}"),
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
