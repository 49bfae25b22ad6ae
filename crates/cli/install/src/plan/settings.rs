//! The settings of the new daemon: those of the daemon that runs now, overridden by the flags.

use k8s_openapi::api::core::v1::{Affinity, ConfigMap, EnvFromSource, EnvVar, Volume, VolumeMount};
use kubeconfig::ServerUrl;
use manifests::{Settings, Style};
use model::daemon::{HOST_VARIABLE, PORT_VARIABLE, Program, Resolved};
use model::{Component, Lossless};
use proxy_config::Mode;
use serde::Deserialize;
use terminal::short_list;

use super::state::Plan;
use super::{arguments, edits, iam_server};
use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::options::InstallOptions;
use crate::record::{Goal, Objects, Record};
use crate::snapshot::Snapshot;

const RESTRICTIONS_FLAG: &str = "namespace-restrictions";

/// The parts of a DaemonSet that are copied whole, with any fields that are newer than our types. The one type stands
/// for each level of the object, so that `spec.template.spec` can be followed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Copied {
    spec: Option<Box<Copied>>,
    template: Option<Box<Copied>>,
    affinity: Option<Lossless<Affinity>>,
    volumes: Vec<Lossless<Volume>>,
    containers: Vec<CopiedContainer>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CopiedContainer {
    name: String,
    env: Vec<Lossless<EnvVar>>,
    env_from: Vec<Lossless<EnvFromSource>>,
    volume_mounts: Vec<Lossless<VolumeMount>>,
}

/// The objects whose settings a plan starts from.
struct Base {
    objects: Objects,
    /// Whether they are nodegate's own, and not the predecessor's.
    is_nodegate: bool,
}

/// The settings of the nodegate that is installed, with each flag as one word.
pub fn current_settings(snapshot: &Snapshot) -> Result<Settings> {
    let is_changing = |it: &Record| it.fallback.is_some() || it.incumbent.is_some();
    if snapshot.nodegate.is_empty() && snapshot.record.is_none() {
        return Err(Error::stopped(format_args!(
            "{} is not installed; name the daemon with --component proxy or --component iam",
            snapshot.component.object_name()
        )));
    }
    if snapshot.nodegate.len() != 1 || snapshot.record.as_ref().is_some_and(is_changing) {
        return Err(Error::stopped(format_args!(
            "{} is not installed on every node; finish that with `nodegate install --all-nodes`, or choose another \
             --component",
            snapshot.component.object_name()
        )));
    }
    let mut settings = Plan::new(snapshot).settings(snapshot, &InstallOptions::default(), None, false)?;
    settings.arguments = arguments::flags(&settings.arguments).map(|flag| flag.join("=")).collect();
    Ok(settings)
}

impl Plan {
    /// Also sets the record's stage.
    pub(super) fn settings(
        &mut self,
        snapshot: &Snapshot,
        options: &InstallOptions,
        config: Option<&str>,
        is_handover: bool,
    ) -> Result<Settings> {
        let (base, is_installed) = (self.base(snapshot, options), !snapshot.nodegate.is_empty());
        let own_image = base.as_ref().filter(|it| it.objects.daemon_set.daemon.program.is_nodegate());
        let last_image = self.record.pod.containers.first().and_then(|it| it.image.as_deref());
        let image =
            options.choices.image.as_deref().or(own_image.map(|it| it.objects.daemon_set.daemon.image()));
        let image = image
            .or(last_image)
            .ok_or(Error::Usage("nodegate is not installed yet, so name its image with --image"))?;
        let mut settings = Settings::new(self.component, image);
        settings.config = config.map(str::to_owned);
        settings.config_name =
            options.config.as_ref().map_or(settings.config_name, |path| path.display().to_string());
        if let Some(base) = &base {
            self.carry_over(snapshot, base, &mut settings, options)?;
        } else if self.component == Component::Iam
            && !arguments::has_flag(&options.arguments, RESTRICTIONS_FLAG)
        {
            // With no predecessor, no pod has a role to lose. The explicit flag keeps the agent from waiting for the
            // operator to allow the roles that pods name.
            settings.arguments.push(format!("--{RESTRICTIONS_FLAG}"));
            self.notes.push(format!(
                "A pod gets only the roles that its namespace allows (--{RESTRICTIONS_FLAG})."
            ));
        }
        settings.arguments.extend_from_slice(&options.arguments);
        edits::apply(&options.assignments, &mut settings)?;

        let mut choices = options.choices.clone();
        let has_ended_stage = self.choose_stage(&mut choices, options.all_nodes, is_handover);
        let misses = |node: &crate::nodes::Node| {
            node.has_predecessor_pod
                && base.as_ref().is_some_and(|it| !it.objects.daemon_set.runs_on(&node.info))
        };
        // After a stage, the placement that was carried over stays: a pool may have been left out on purpose.
        if options.all_nodes && (!has_ended_stage || self.nodes.iter().any(misses)) {
            (settings.node_selector, settings.tolerations, settings.affinity) = Default::default();
        } else if !(choices.node_selector.is_empty() && choices.tolerations.is_empty()) {
            settings.allow_uncovered_nodes = false;
        }

        if !self.record.namespace.is_empty() {
            settings.namespace.clone_from(&self.record.namespace);
        }
        let is_moved = choices.namespace.as_ref().is_some_and(|wanted| *wanted != settings.namespace);
        if is_moved && (is_installed || self.found.is_some()) {
            return Err(Error::stopped(format_args!(
                "nodegate is in the namespace {}, and cannot be moved; leave --namespace out, or uninstall first",
                settings.namespace
            )));
        }
        let is_in_use = |given: &&String| {
            let parse = |text| ServerUrl::parse(text, true).ok();
            settings.api_servers.iter().any(|it| parse(it) == parse(given))
        };
        self.new_servers = choices.api_servers.iter().filter(|it| !is_in_use(it)).cloned().collect();
        choices.apply_to(&mut settings)?;
        let is_settled = base.is_some_and(|it| it.is_nodegate);
        self.choose_servers(snapshot, &mut settings, !choices.api_servers.is_empty(), is_settled)?;
        Ok(settings)
    }

    /// Usually that is nodegate's DaemonSet, or else the predecessor's. After a run that did not finish, the DaemonSet
    /// has settings that may be why it was stopped. So they count only if the command asks for nothing but to go on.
    fn base(&mut self, snapshot: &Snapshot, options: &InstallOptions) -> Option<Base> {
        let live = snapshot.nodegate.first().map(|it| snapshot.live_objects(it));
        let backup = self.record.replaced.as_ref().map(|it| Objects {
            supporting: it.companions.clone(),
            daemon_set: it.daemon_set.clone().into(),
        });
        let recorded = |goal: &Option<Goal>| goal.as_ref()?.objects().cloned();
        let own = match self.found.as_ref().filter(|it| it.is_unfinished()) {
            None => live,
            Some(found) if options.choices.image.is_none() && !options.has_settings() => {
                self.notes.push(
                    "An earlier run did not finish. This one carries on from where that stopped.".into(),
                );
                recorded(&found.goal).or(live).or(recorded(&found.fallback))
            }
            Some(found) => {
                self.notes.push(
                    "An earlier run did not finish. This one starts from the settings before it, so its changes stay \
                     only if they are given again."
                        .into(),
                );
                found.staged.clone().or(recorded(&found.fallback)).or(live.filter(|_| backup.is_none()))
            }
        };
        let is_nodegate = own.is_some();
        own.or(backup).map(|objects| Base { objects, is_nodegate })
    }

    fn carry_over(
        &mut self,
        snapshot: &Snapshot,
        base: &Base,
        settings: &mut Settings,
        options: &InstallOptions,
    ) -> Result<()> {
        let (current, files, is_upgrade) =
            (&*base.objects.daemon_set, &base.objects.supporting, base.is_nodegate);
        let daemon = &current.daemon;
        let resolved = snapshot.resolve(daemon, files);
        if settings.config.is_none() {
            self.carry_config(&resolved, settings, is_upgrade)?;
        }
        settings.api_servers = match self.carry_servers(&resolved, &snapshot.fetch(files)) {
            Err(_) if !options.choices.api_servers.is_empty() => Vec::new(),
            carried => carried?,
        };
        if !is_upgrade && !daemon.program.is_nodegate() && resolved.mode() == Some(Mode::Ipvs) {
            self.notes.push(
                "kube-proxy is in IPVS mode. Its open connections go on, and when a node's last one has ended, nodegate \
                 removes the IPVS state there. Calico, if you run it, restarts its agent on that node when the interface \
                 kube-ipvs0 goes."
                    .into(),
            );
        }
        if daemon.program != Program::Kiam {
            settings.arguments = arguments::carry(daemon, self.component, &options.arguments, is_upgrade)?;
        }
        settings.startup_taint = daemon.flag("startup-taint").map(str::to_owned);
        // Running pods may have SDKs that send no IMDSv2 token. If the daemon required one, that flag was carried over.
        settings.requires_tokens = false;

        let pod = current.object.cast().and_then(|it: Copied| it.spec?.template?.spec).unwrap_or_default();
        let container =
            pod.containers.into_iter().find(|it| it.name == daemon.container.name).unwrap_or_default();
        (settings.env, settings.env_from, settings.volumes) =
            (container.env, container.env_from, pod.volumes);
        if daemon.program == Program::Kiam {
            self.carry_from_kiam(daemon, settings, options)?;
        }
        settings.env.retain(|variable| ![HOST_VARIABLE, PORT_VARIABLE].contains(&&*variable.name));
        // The IAM agent belongs on every node, wherever its predecessor ran.
        if is_upgrade || self.component == Component::Proxy || options.choices.allow_uncovered_nodes {
            settings.node_selector = daemon.workload.pod_spec.node_selector.clone().unwrap_or_default();
            settings.affinity = pod.affinity;
        }
        if is_upgrade {
            carry_from_nodegate(current, settings);
            iam_server::carry_from_nodegate(&base.objects, settings, options)?;
        } else {
            self.carry_from_predecessor(snapshot, current, settings, options)?;
        }
        settings.volume_mounts = container.volume_mounts;
        settings
            .volume_mounts
            .retain(|mount| settings.volumes.iter().any(|volume| volume.name == mount.name));
        Ok(())
    }

    fn carry_config(&mut self, resolved: &Resolved, settings: &mut Settings, is_upgrade: bool) -> Result<()> {
        let Some(file) = &resolved.config_file else { return Ok(()) };
        // The text goes into a ConfigMap, so it must not come from a Secret.
        let file = file.as_ref().ok().filter(|file| file.object.is::<ConfigMap>());
        let Some((file, text)) = file.and_then(|file| Some((file, str::from_utf8(&file.content).ok()?)))
        else {
            return Err(Error::stopped(format_args!(
                "{} reads its configuration from {}, which is in no ConfigMap; copy that file here, and pass it as \
                 --config",
                resolved.daemon.workload.reference,
                resolved.daemon.flag("config").unwrap_or_default()
            )));
        };
        settings.config_name = format!("{} in {}", file.key, file.object);
        settings.config = Some(text.to_owned());
        if !is_upgrade {
            self.notes.push(format!("The configuration is carried over from {}.", settings.config_name));
        }
        Ok(())
    }

    fn carry_from_predecessor(
        &mut self,
        snapshot: &Snapshot,
        predecessor: &DaemonSet,
        settings: &mut Settings,
        options: &InstallOptions,
    ) -> Result<()> {
        let workload = predecessor.workload();
        // The labels by which a Service or a PodMonitor selects the old pods are kept, so that monitoring goes on.
        let selects_pods = |it: &&model::StringMap| {
            it.iter().all(|(key, value)| workload.pod_labels.get(key) == Some(value))
        };
        settings.pod_labels = snapshot.selectors.iter().filter(selects_pods).flat_map(Clone::clone).collect();
        for key in self.component.labels().keys().filter(|key| settings.pod_labels.contains_key(*key)) {
            self.warnings.push(format!(
                "a Service or PodMonitor selects the old pods by {key}, which nodegate's pods set differently; change it"
            ));
        }
        settings.pod_annotations.clone_from(&workload.pod_annotations);
        settings.pod_annotations.retain(|key, _| key.starts_with("prometheus.io/"));
        // The agent's AWS credentials or CA certificates may be in its volumes. A proxy's hold only its configuration
        // and its kubeconfig, which are written anew.
        settings
            .volumes
            .retain(|volume| self.component == Component::Iam && manifests::is_volume_from_api(volume));

        let containers =
            workload.pod_spec.init_containers.iter().flatten().chain(&workload.pod_spec.containers);
        let others = Vec::from_iter(
            containers.map(|it| &it.name).filter(|name| **name != predecessor.daemon.container.name),
        );
        if !others.is_empty() {
            self.warnings
                .push(format!("the old pod's other containers are not carried over: {}", short_list(others)));
        }
        let uses_namespace = settings.env.iter().any(|variable| manifests::is_variable_from_api(variable))
            || !settings.env_from.is_empty()
            || !settings.volumes.is_empty();
        if uses_namespace {
            if options.choices.namespace.as_ref().is_some_and(|wanted| wanted != workload.namespace()) {
                return Err(Error::stopped(format_args!(
                    "{} uses Secrets or ConfigMaps of its namespace, and so will nodegate; leave --namespace out",
                    workload.reference
                )));
            }
            workload.namespace().clone_into(&mut settings.namespace);
            self.warnings.push(
                "nodegate will use the old pod's Secrets and ConfigMaps, so keep them when you tidy up"
                    .into(),
            );
        }
        Ok(())
    }
}

fn carry_from_nodegate(current: &DaemonSet, settings: &mut Settings) {
    let (daemon, workload) = (&current.daemon, current.workload().clone());
    workload.namespace().clone_into(&mut settings.namespace);
    let pod = workload.pod_spec;
    settings.style = if daemon.flag("kubeconfig").is_some() { Style::ConfigMap } else { Style::InCluster };
    settings.image_pull_policy = daemon.container.image_pull_policy.clone().unwrap_or_default();
    settings.image_pull_secrets =
        pod.image_pull_secrets.into_iter().flatten().map(|secret| secret.name).collect();
    settings.tolerations = pod.tolerations.into_iter().flatten().map(Into::into).collect();
    settings.priority_class_name = pod.priority_class_name.unwrap_or_default();
    settings.min_ready_seconds = current.object.spec.min_ready_seconds.unwrap_or_default();
    current.update_strategy().inspect(|strategy| settings.update_strategy = (*strategy).clone());
    settings.allow_uncovered_nodes = true;
    // The first release had neither the annotation nor the boot guard, so there a missing guard was not a choice.
    settings.guards_boot = !workload.pod_annotations.contains_key(iam_config::RESTRICTS_BY_DEFAULT)
        || pod.init_containers.iter().flatten().any(|it| it.name == manifests::BOOT_GUARD);
    settings.resources = daemon.container.resources.clone().map(Into::into);
    (settings.pod_labels, settings.pod_annotations) = (workload.pod_labels, workload.pod_annotations);
    settings.volumes.retain(|volume| !volume.name.starts_with("nodegate-"));
}
