//! The settings of the credentials servers, from nodegate's own or from kiam's.

use manifests::{Settings, is_server_only_flag, literal_variable, server_nodes};
use model::daemon::Daemon;
use model::placement;
use terminal::{counted, short_list};

use super::arguments::{self, flags, name};
use super::state::Plan;
use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::handover::Side;
use crate::kiam;
use crate::nodes::Node;
use crate::options::InstallOptions;
use crate::record::Objects;

impl Plan {
    /// Replaces what was carried over from kiam's agent, whose variables and volumes serve only to reach its server.
    pub(super) fn carry_from_kiam(
        &mut self,
        agent: &Daemon,
        settings: &mut Settings,
        options: &InstallOptions,
    ) -> Result<()> {
        let Some(server) = self.record.kiam_server() else {
            return Err(Error::stopped(format_args!(
                "{} runs kiam's agent, but no DaemonSet or Deployment in its namespace runs `kiam server`, so its \
                 settings cannot be carried over. Pass --component proxy, or use `nodegate manifests --component iam`",
                agent.workload.reference
            )));
        };
        let replaced = Vec::from_iter(flags(&options.arguments).map(name));
        settings.arguments = arguments::without(&kiam::translate(agent, &server), &replaced);
        (settings.env_from, settings.volumes) = Default::default();
        let (secret, plain): (Vec<_>, Vec<_>) = (server.container.env.iter().flatten())
            .partition(|it| it.value_from.as_ref().is_some_and(|source| source.secret_key_ref.is_some()));
        settings.env = plain.into_iter().cloned().map(Into::into).collect();
        self.warnings.extend(secret.iter().map(|it| {
            format!("the variable {} of kiam's server is not carried over, since its Secret would reach every worker", it.name)
        }));
        settings.env.extend(server.flag("region").map(|region| literal_variable("AWS_REGION", region)));
        if server.container.env_from.iter().any(|it| !it.is_empty()) {
            self.warnings.push("the envFrom of kiam's server is not carried over".into());
        }
        if let Some(pattern) = agent.flag("allow-route-regexp").or(agent.flag("whitelist-route-regexp")) {
            self.warnings.push(format!(
                "kiam lets pods read the metadata that matches {pattern}. nodegate lets them read what is harmless, and \
                 hides user data and tags unless you pass `-- --allow-route=PATH`"
            ));
        }
        let nodes = server.workload.pod_spec.node_selector.clone().unwrap_or_default();
        let is_chosen = options.choices.iam_server.is_some() || !options.choices.iam_server_nodes.is_empty();
        if nodes.keys().all(|key| key.ends_with("kubernetes.io/os")) && !is_chosen {
            return Err(Error::stopped(format_args!(
                "{} has no node selector, so name the nodes whose role may assume the pods' roles: pass --iam-server for \
                 the control plane, or --iam-server-nodes KEY=VALUE",
                server.workload.reference
            )));
        }
        settings.iam_server = Some(server_nodes(nodes));
        self.notes.push(format!(
            "The flags of kiam's agent and of {} become these, and no others are carried over: {}. Its Service and its \
             TLS Secrets stay, for `uninstall`.",
            server.workload.reference,
            settings.arguments.join(" ")
        ));
        Ok(())
    }

    /// Fails if a stage would put the agent beside kiam's server, which the other nodes still need.
    pub(super) fn check_stage_spares_kiam(&self) -> Result<()> {
        let server = self.record.kiam_server().filter(|it| !it.workload.is_on_host_network());
        let Some(server) = server.filter(|_| self.record.stage.is_some()) else { return Ok(()) };
        let is_hit = |node: &&Node| {
            node.target(&self.goal) == Side::Nodegate
                && self.record.may_run_kiam_server(&node.info)
                && placement::runs_on(&server.workload.pod_spec, &node.info)
        };
        let hit = Vec::from_iter(self.nodes.iter().filter(is_hit).map(Node::name));
        if hit.is_empty() {
            return Ok(());
        }
        Err(Error::stopped(format_args!(
            "this stage includes {}, where the agent would keep kiam's server from its node's role; narrow \
             --node-selector, and leave those nodes to the last stage",
            short_list(&hit)
        )))
    }

    /// Fails if no node would run a server, or, except in a staged install, if one would run it without the agent.
    /// `current` is the agent in use.
    pub(super) fn check_iam_server(&mut self, objects: &Objects, current: Option<&DaemonSet>) -> Result<()> {
        let Some(server) = objects.iam_server() else { return Ok(()) };
        let nodes =
            Vec::from_iter(self.nodes.iter().filter(|it| server.runs_on(&it.info)).map(|it| it.name()));
        if nodes.is_empty() {
            return Err(Error::stopped(format_args!(
                "no node has the labels for the credentials servers, {}; label the trusted nodes, or name other labels \
                 with --iam-server-nodes KEY=VALUE",
                model::iam::server_labels(&server.daemon.workload)
            )));
        }
        let is_open = |node: &&Node| server.runs_on(&node.info) && !objects.daemon_set.runs_on(&node.info);
        let open = Vec::from_iter(self.nodes.iter().filter(is_open).map(Node::name));
        if !open.is_empty() && self.record.stage.is_none() {
            return Err(Error::stopped(format_args!(
                "a credentials server would run without the agent on {}, where any pod could then have every role; pass \
                 --all-nodes, or other --iam-server-nodes",
                short_list(&open)
            )));
        }
        if current.is_none_or(|it| model::iam::server_of(&it.daemon).is_none()) {
            self.notes.push(format!(
                "Only the credentials servers will call STS, from {}: {}. Pods' roles must trust their role, and workers \
                 must reach their TCP port {}.",
                counted(nodes.len(), "node"),
                short_list(&nodes),
                server.daemon.flag("listen-port").unwrap_or("8182")
            ));
        }
        if nodes.len() == 1 {
            self.warnings
                .push("there is one credentials server, so new pods get no keys while it is down".into());
        }
        Ok(())
    }
}

/// Keeps the servers that nodegate has, with their nodes and their own flags, unless they are being turned off.
pub(super) fn carry_from_nodegate(
    objects: &Objects,
    settings: &mut Settings,
    options: &InstallOptions,
) -> Result<()> {
    let Some(server) = objects.iam_server().filter(|_| options.choices.iam_server != Some(false)) else {
        return Ok(());
    };
    settings.iam_server =
        Some(server_nodes(server.workload().pod_spec.node_selector.clone().unwrap_or_default()));
    let carried = arguments::carry(&server.daemon, settings.component, &options.arguments, true)?;
    settings
        .arguments
        .extend(flags(&carried).filter(|flag| is_server_only_flag(&name(flag))).flatten().cloned());
    Ok(())
}
