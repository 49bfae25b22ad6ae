//! Carries a running daemon's flags over.

use manifests::Component;
use ops::daemons::Daemon;
use proxy_config::flag_name;

use crate::{Error, Result, objects};

/// Those of its flags that neither follow from other settings nor are among `replacements`.
pub fn carry(
    daemon: &Daemon<'_>,
    component: Component,
    replacements: &[String],
    is_ours: bool,
) -> Result<Vec<String>> {
    let replaced: Vec<_> = flags(replacements).map(name).collect();
    let is_dropped = |name: &String| {
        component.reserved_flags().contains(&name.as_str()) || name == "insecure" || replaced.contains(name)
    };
    let mut carried = Vec::new();
    for flag in flags(&daemon.arguments).filter(|flag| !is_dropped(&name(flag))) {
        let words = flag
            .iter()
            .map(|word| if daemon.is_in_script { from_shell(word, daemon) } else { Some(word.clone()) });
        match words.collect::<Option<Vec<_>>>() {
            Some(words) => carried.extend(words),
            // The Node's own name takes its place.
            None if ["hostname-override", "node"].contains(&name(flag).as_str()) => {}
            None => {
                return Err(Error::Stopped(format!(
                    "in {}, a shell works out {:?}, and nodegate's image has none; give its value after --, as in \
                     `-- --{}=VALUE`",
                    objects::title(daemon.object),
                    flag.join(" "),
                    name(flag)
                )));
            }
        }
    }
    // Something else makes the redirect then. If nothing does, the agent is not ready, and the canary fails.
    let mentions_redirect = mention(&daemon.arguments, "iptables") || mention(replacements, "iptables");
    if component == Component::Iam && !is_ours && !mentions_redirect {
        if daemon.pod_spec["initContainers"][0].is_object() {
            return Err(Error::Stopped(format!(
                "{} has no --iptables, so its redirect may come from an init container, which is not carried over. \
                 Have nodegate make it, as in `-- --iptables`, or pass `-- --iptables=false`",
                objects::title(daemon.object)
            )));
        }
        carried.push("--iptables=false".to_owned());
    }
    Ok(carried)
}

pub fn mention(words: &[String], flag: &str) -> bool {
    flags(words).any(|it| name(it) == flag)
}

/// Each flag with its value, if that is a word of its own. Neither daemon takes other words.
fn flags(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-') || next[1..].starts_with(|it: char| it.is_ascii_digit()))
}

fn name(flag: &[String]) -> String {
    flag_name(&flag[0]).unwrap_or_else(|| flag[0].clone())
}

/// A script's word as the kubelet would expand it, if it uses nothing but the container's variables.
fn from_shell(word: &str, daemon: &Daemon<'_>) -> Option<String> {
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

    fn carried(command: &[&str], component: Component, replacements: &[&str]) -> Result<String> {
        let env = json!([{"name": "IP", "valueFrom": {}}]);
        let pod = json!({"spec": {"containers": [{"command": command, "env": env}]}});
        let replacements: Vec<_> = replacements.iter().map(ToString::to_string).collect();
        carry(&Daemon::any(&pod), component, &replacements, false).map(|words| words.join(" "))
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
        let helped = json!({"spec": {"initContainers": [{}], "containers": [{"command": ["kube2iam"]}]}});
        assert!(carry(&Daemon::any(&helped), Component::Iam, &[], false).is_err());
        assert_eq!(carried(&["kube2iam", "--iptables"], Component::Iam, &[]).unwrap(), "--iptables");
    }
}
