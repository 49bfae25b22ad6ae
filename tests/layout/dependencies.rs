//! Which crates may depend on which, directly or not. Dev-dependencies are free, since they are not shipped.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{METADATA, list, shortest_path, text};

struct Package {
    name: String,
    /// Its manifest, relative to the workspace. `None` for a crate from the registry.
    manifest: Option<PathBuf>,
    /// The IDs of its normal and build dependencies.
    dependencies: Vec<String>,
}

/// No package that matches `from` may depend on one that matches `to`.
struct Rule {
    from: fn(&Package) -> bool,
    to: fn(&Package) -> bool,
}

const CLI_AND_CONFIG: Rule = Rule {
    from: |it| it.is_under("crates/cli") || it.is_under("crates/config"),
    to: |it| it.is_one_of(&["nodegate-proxy", "nodegate-iam", "nodegate-relay"]) || it.is_aws_sdk(),
};
const SYNCHRONOUS_CORE: Rule = Rule {
    from: |it| it.is_one_of(&["nodegate-dataplane", "nodegate-routing", "nodegate-netfilter"]),
    to: |it| it.name == "tokio",
};
const DAEMONS: Rule = Rule {
    from: |it| it.is_under("crates/daemon"),
    to: |it| it.is_under("crates/cli") || it.is_one_of(&["kube", "kube-client", "kube-core", "k8s-openapi"]),
};
const SHIPPED: Rule = Rule {
    from: |it| it.manifest.is_some() && !it.is_under("crates/dev"),
    to: |it| it.is_under("crates/dev"),
};

impl Package {
    fn is_under(&self, folder: &str) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| manifest.starts_with(folder))
    }

    fn is_one_of(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }

    /// `aws-lc-rs` and `aws-lc-sys` are rustls' cryptography, and no part of the SDK.
    fn is_aws_sdk(&self) -> bool {
        self.name.starts_with("aws-") && !self.name.starts_with("aws-lc-")
    }
}

impl Rule {
    /// For each package that breaks the rule, the shortest chain of dependencies by which it does.
    fn violations(&self, metadata: &Value) -> Vec<String> {
        let packages = packages(metadata);
        let starts: Vec<_> = packages.iter().filter(|(_, package)| (self.from)(package)).collect();
        assert!(!starts.is_empty(), "the rule applies to no crate; has a crate or a folder been renamed?");
        let dependencies = |id: &str| packages[id].dependencies.iter().map(String::as_str);
        let chains = starts
            .iter()
            .filter_map(|(id, _)| shortest_path(id, dependencies, |id| (self.to)(&packages[id])));
        chains.map(|ids| Vec::from_iter(ids.iter().map(|id| &*packages[*id].name)).join(" -> ")).collect()
    }

    #[track_caller]
    fn assert_holds(&self) {
        let violations = self.violations(&METADATA);
        assert!(violations.is_empty(), "forbidden dependencies:\n{}", violations.join("\n"));
    }
}

/// All packages, by ID.
fn packages(metadata: &Value) -> BTreeMap<String, Package> {
    let is_shipped = |edge: &&Value| list(edge, "dep_kinds").iter().any(|kind| kind["kind"] != "dev");
    let read = |node: &Value| {
        let package = list(metadata, "packages").iter().find(|package| package["id"] == node["id"]);
        let package = package.expect("every node is a package");
        let manifest =
            Path::new(text(package, "manifest_path")).strip_prefix(text(metadata, "workspace_root"));
        let package = Package {
            name: text(package, "name").to_owned(),
            manifest: manifest.ok().filter(|_| package["source"].is_null()).map(Path::to_owned),
            dependencies: list(node, "deps")
                .iter()
                .filter(is_shipped)
                .map(|edge| text(edge, "pkg").into())
                .collect(),
        };
        (text(node, "id").to_owned(), package)
    };
    list(&metadata["resolve"], "nodes").iter().map(read).collect()
}

#[test]
fn cli_and_config_crates_link_no_daemon_and_no_aws_sdk() {
    CLI_AND_CONFIG.assert_holds();
}

#[test]
fn dataplane_routing_and_netfilter_do_not_depend_on_tokio() {
    SYNCHRONOUS_CORE.assert_holds();
}

#[test]
fn daemon_crates_depend_on_no_cli_crate_and_not_on_kube() {
    DAEMONS.assert_holds();
}

#[test]
fn nothing_shipped_depends_on_a_dev_crate() {
    SHIPPED.assert_holds();
}

/// A renamed crate would otherwise drop out of its rule unnoticed.
#[test]
fn the_crates_that_the_rules_name_exist() {
    let packages = packages(&METADATA);
    for name in ["proxy", "iam", "relay", "dataplane", "routing", "netfilter"] {
        assert!(
            packages.values().any(|it| it.name == format!("nodegate-{name}")),
            "there is no nodegate-{name}"
        );
    }
}

/// Each rule can fail.
mod examples {
    use super::*;

    /// Metadata in which each package depends on the next, with the dependency `kind`. A package is a folder under
    /// `crates`, or else a crate from the registry.
    fn chain(packages: &[&str], kind: Option<&str>) -> Value {
        let package = |id: &&str| match id.split_once('/') {
            Some((_, name)) => {
                let manifest = format!("/workspace/crates/{id}/Cargo.toml");
                json!({"id": id, "name": format!("nodegate-{name}"), "manifest_path": manifest})
            }
            None => {
                json!({"id": id, "name": id, "manifest_path": "/registry/Cargo.toml", "source": "registry"})
            }
        };
        let node = |(index, id)| {
            let next =
                packages.get(index + 1).map(|next| json!({"pkg": next, "dep_kinds": [{"kind": kind}]}));
            json!({"id": id, "deps": Vec::from_iter(next)})
        };
        json!({
            "workspace_root": "/workspace",
            "packages": Vec::from_iter(packages.iter().map(package)),
            "resolve": {"nodes": Vec::from_iter(packages.iter().enumerate().map(node))},
        })
    }

    #[track_caller]
    fn assert_breaks(rule: &Rule, packages: &[&str], expected: &str) {
        assert_eq!(rule.violations(&chain(packages, None)), [expected]);
    }

    #[test]
    fn a_cli_crate_that_reaches_the_proxy_through_another_crate_is_found() {
        let expected = "nodegate-doctor -> nodegate-host -> nodegate-proxy";
        assert_breaks(&CLI_AND_CONFIG, &["cli/doctor", "daemon/host", "daemon/proxy"], expected);
    }

    #[test]
    fn a_config_crate_that_uses_the_aws_sdk_is_found() {
        assert_breaks(&CLI_AND_CONFIG, &["config/flags", "aws-types"], "nodegate-flags -> aws-types");
    }

    #[test]
    fn aws_lc_is_not_taken_for_the_sdk() {
        assert_eq!(CLI_AND_CONFIG.violations(&chain(&["cli/model", "aws-lc-rs"], None)), [""; 0]);
    }

    #[test]
    fn tokio_behind_a_library_is_found() {
        assert_breaks(
            &SYNCHRONOUS_CORE,
            &["daemon/routing", "hyper", "tokio"],
            "nodegate-routing -> hyper -> tokio",
        );
    }

    #[test]
    fn a_daemon_crate_that_uses_a_cli_crate_is_found() {
        assert_breaks(&DAEMONS, &["daemon/client", "cli/model"], "nodegate-client -> nodegate-model");
    }

    #[test]
    fn a_daemon_crate_that_uses_k8s_openapi_is_found() {
        assert_breaks(&DAEMONS, &["daemon/api", "k8s-openapi"], "nodegate-api -> k8s-openapi");
    }

    #[test]
    fn a_shipped_crate_that_uses_the_test_bed_is_found() {
        assert_breaks(&SHIPPED, &["cli/demo", "dev/testbed"], "nodegate-demo -> nodegate-testbed");
    }

    #[test]
    fn a_dev_dependency_is_allowed() {
        assert_eq!(SHIPPED.violations(&chain(&["cli/demo", "dev/testbed"], Some("dev"))), [""; 0]);
    }

    #[test]
    #[should_panic(expected = "applies to no crate")]
    fn a_rule_that_applies_to_no_crate_fails() {
        DAEMONS.violations(&chain(&["cli/demo"], None));
    }
}
