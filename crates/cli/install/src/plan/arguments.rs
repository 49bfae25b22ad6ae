//! Carries a running daemon's flags over.

pub use manifests::{flag_groups as flags, name_of_group as name};
use model::Component;
use model::daemon::{Daemon, Launch};

use crate::error::{Error, Result};

/// The daemon's flags, except those that follow from other settings and those that `replacements` has too.
pub fn carry(
    daemon: &Daemon,
    component: Component,
    replacements: &[String],
    is_upgrade: bool,
) -> Result<Vec<String>> {
    let replaced: Vec<_> = flags(replacements).map(name).collect();
    let is_dropped = |name: &String| {
        manifests::reserved_flags(component).contains(&name.as_str())
            || name == "insecure"
            || replaced.contains(name)
    };
    let mut carried = Vec::new();
    for flag in flags(&daemon.arguments).filter(|flag| !is_dropped(&name(flag))) {
        let words = flag.iter().map(|word| {
            if daemon.launch == Launch::Script { from_shell(word, daemon) } else { Some(word.clone()) }
        });
        match words.collect::<Option<Vec<_>>>() {
            Some(words) => carried.extend(words),
            // The manifest passes the Node's name instead.
            None if ["hostname-override", "node"].contains(&name(flag).as_str()) => {}
            None => {
                return Err(Error::Stopped(format!(
                    "in {}, a shell works out {:?}, and nodegate's image has none; give its value after --, as in \
                     `-- --{}=VALUE`",
                    daemon.workload.reference,
                    flag.join(" "),
                    name(flag)
                )));
            }
        }
    }
    // Without --iptables, kube2iam relies on a redirect that something else made, so nodegate does too. If there is
    // none, the agent does not become ready and the canary fails.
    let has_redirect_flag = has_flag(&daemon.arguments, "iptables") || has_flag(replacements, "iptables");
    if component == Component::Iam && !is_upgrade && !has_redirect_flag {
        if daemon.workload.pod_spec.init_containers.iter().any(|it| !it.is_empty()) {
            return Err(Error::Stopped(format!(
                "{} has no --iptables, so its redirect may come from an init container, which is not carried over. \
                 Have nodegate make it, as in `-- --iptables`, or pass `-- --iptables=false`",
                daemon.workload.reference
            )));
        }
        carried.push("--iptables=false".to_owned());
    }
    Ok(carried)
}

pub fn has_flag(words: &[String], flag: &str) -> bool {
    flags(words).any(|it| name(it) == flag)
}

/// `words` without any use of the flags of these names.
pub fn without(words: &[String], names: &[String]) -> Vec<String> {
    flags(words).filter(|flag| !names.contains(&name(flag))).flatten().cloned().collect()
}

/// Rewrites a shell's `$NAME` as the kubelet's `$(NAME)`. `None` if the word needs more than the container's variables.
fn from_shell(word: &str, daemon: &Daemon) -> Option<String> {
    let mut pieces = word.split('$');
    let mut converted = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = match piece.chars().next()? {
            '{' => piece[1..].split_once('}')?,
            '(' => piece[1..].split_once(')')?,
            _ => piece.split_at(
                piece.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(piece.len()),
            ),
        };
        daemon.variable(name)?;
        converted += &format!("$({name}){rest}");
    }
    (!word.contains('`')).then_some(converted)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn daemon(pod: serde_json::Value) -> Daemon {
        Daemon::any(&model::Typed::from_json(json!({"kind": "Pod", "spec": pod})).unwrap())
    }

    fn carried(command: &[&str], component: Component, replacements: &[&str]) -> Result<String> {
        let env = json!([{"name": "IP", "valueFrom": {}}]);
        let pod = json!({"containers": [{"command": command, "env": env}]});
        let replacements: Vec<_> = replacements.iter().map(ToString::to_string).collect();
        carry(&daemon(pod), component, &replacements, false).map(|words| words.join(" "))
    }

    #[test]
    fn identity_stays_behind_and_a_replacement_wins() {
        let command = [
            "kube-proxy",
            "--kubeconfig",
            "/k",
            "--oom-score-adj",
            "-998",
            "--master=x",
            "-v",
            "2",
            "--proxy_mode=ipvs",
        ];
        assert_eq!(
            carried(&command, Component::Proxy, &["--proxy-mode=nftables"]).unwrap(),
            "--oom-score-adj -998 -v 2"
        );
        assert_eq!(carried(&["kube-proxy", "-v", "2"], Component::Proxy, &["--v=4"]).unwrap(), "");
    }

    #[test]
    fn a_scripts_variables_become_the_kubelets_and_its_commands_are_refused() {
        let script = |line| carried(&["sh", "-c", line], Component::Proxy, &[]);
        let line = "exec kube-proxy --a=$IP:1 --b=${IP} --hostname-override=$(uname -n)";
        assert_eq!(script(line).unwrap(), "--a=$(IP):1 --b=$(IP)");
        for line in ["kube-proxy --cluster-cidr=$(cat /x)", "kube-proxy --cluster-cidr=$UNSET"] {
            assert!(script(line).unwrap_err().to_string().contains("-- --cluster-cidr=VALUE"), "{line}");
        }
    }

    #[test]
    fn an_agent_that_made_no_redirect_still_makes_none() {
        assert_eq!(
            carried(&["kube2iam", "--api-token=secret"], Component::Iam, &[]).unwrap(),
            "--iptables=false"
        );
        let helped = json!({"initContainers": [{}], "containers": [{"command": ["kube2iam"]}]});
        assert!(carry(&daemon(helped), Component::Iam, &[], false).is_err());
        assert_eq!(carried(&["kube2iam", "--iptables"], Component::Iam, &[]).unwrap(), "--iptables");
    }
}
