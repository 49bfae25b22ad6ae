//! Loads flags and files through the public interface.
#![allow(clippy::unwrap_used)]

mod files;
mod flags;
mod kube_proxy;
mod settings;

use proxy_config::{Config, Error, Invocation, Loaded, WarningKind};

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

/// Loads `flags`, split at spaces, and a file with `body` from line 3 on, unless that is empty.
fn load(body: &str, flags: &str) -> Result<Loaded, Error> {
    let directory = tempfile::tempdir().unwrap();
    let mut words: Vec<String> = flags.split(' ').map(str::to_owned).collect();
    if !body.is_empty() {
        let path = directory.path().join("proxy.yaml");
        std::fs::write(&path, format!("{HEADER}{body}\n")).unwrap();
        words.insert(0, format!("--config={}", path.display()));
    }
    Invocation::parse(words)?.load()
}

fn config(body: &str, flags: &str) -> Config {
    load(body, flags).unwrap().config
}

#[track_caller]
fn assert_warnings(loaded: &Loaded, expected: &[(WarningKind, &str)]) {
    let kinds: Vec<_> = loaded.warnings.iter().map(|warning| warning.kind).collect();
    assert_eq!(kinds, expected.iter().map(|(kind, _)| *kind).collect::<Vec<_>>(), "{:#?}", loaded.warnings);
    for (warning, (_, text)) in loaded.warnings.iter().zip(expected) {
        assert!(warning.message.contains(text), "{warning}\nlacks\n{text}");
    }
}
