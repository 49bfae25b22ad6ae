//! Carries a running daemon's settings over, be it a predecessor or an earlier nodegate.

use std::collections::BTreeMap;

use manifests::{Component, Settings, Style};
use ops::daemons::Daemon;
use ops::json::{items, parse, strings, text};
use ops::servers::authority;
use ops::terminal::short_list;
use ops::{Api, segment};
use proxy_config::Mode;
use serde_json::Value;

use super::mode;
use crate::record::Backup;
use crate::{Error, InstallOptions, Result, objects};

const API_VARIABLES: [&str; 2] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"];

/// What the settings come from.
pub struct Source<'a> {
    pub api: &'a Api,
    pub daemon: &'a Daemon<'a>,
    /// Present if it is a predecessor, which may be gone already.
    pub backup: Option<&'a Backup>,
}

impl Source<'_> {
    /// Fills in all but the daemon's flags.
    pub fn fill(
        &self,
        settings: &mut Settings,
        options: &InstallOptions,
        notes: &mut Vec<String>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let Daemon { pod_spec, container, .. } = self.daemon;
        let config = self.config(settings.config.is_some())?;
        settings.api_servers = self.servers(config.as_ref().map(|(text, _)| text.as_str()))?;
        let mode = mode::of(self.daemon, config.as_ref().map(|(text, _)| text.as_str()));
        if self.backup.is_some() && !self.daemon.program.is_nodegate() && mode == Some(Mode::Ipvs) {
            warnings.push(
                "kube-proxy is in IPVS mode, and clearing its state can break established connections, and new \
                 ones for a moment. Drain each node first, and move the drained ones with --node-selector"
                    .into(),
            );
        }
        if let Some((text, name)) = config.filter(|_| settings.config.is_none()) {
            notes.extend(self.backup.map(|_| format!("The configuration is carried over from {name}.")));
            (settings.config, settings.config_name) = (Some(text), name);
        }
        let is_kept = |variable: &&Value| !API_VARIABLES.contains(&text(&variable["name"]));
        settings.env = items(&container["env"]).iter().filter(is_kept).cloned().collect();
        settings.env_from = items(&container["envFrom"]).to_vec();
        settings.startup_taint = self.daemon.flag("startup-taint").map(str::to_owned);
        // An IAM agent belongs on every node, wherever its predecessor ran.
        if self.backup.is_none()
            || settings.component == Component::Proxy
            || options.choices.allow_uncovered_nodes
        {
            settings.node_selector = strings(&pod_spec["nodeSelector"]);
            settings.affinity = pod_spec["affinity"].clone();
        }
        match self.backup {
            None => self.fill_from_ours(settings),
            Some(_) => self.fill_from_predecessor(settings, options, warnings)?,
        }
        let is_mounted = |mount: &&Value| settings.volumes.iter().any(|it| it["name"] == mount["name"]);
        settings.volume_mounts =
            items(&container["volumeMounts"]).iter().filter(is_mounted).cloned().collect();
        Ok(())
    }

    fn fill_from_ours(&self, settings: &mut Settings) {
        let Daemon { pod_spec, container, object, .. } = self.daemon;
        let metadata = &object["spec"]["template"]["metadata"];
        self.daemon.namespace().clone_into(&mut settings.namespace);
        settings.style =
            if self.daemon.flag("kubeconfig").is_some() { Style::ConfigMap } else { Style::InCluster };
        text(&container["imagePullPolicy"]).clone_into(&mut settings.image_pull_policy);
        let secrets = items(&pod_spec["imagePullSecrets"]).iter();
        settings.image_pull_secrets = secrets.map(|secret| text(&secret["name"]).to_owned()).collect();
        settings.tolerations = items(&pod_spec["tolerations"]).to_vec();
        settings.allow_uncovered_nodes = true;
        // The first release could have no such container, so its lack says nothing there.
        settings.guards_boot = metadata["annotations"][iam::RESTRICTS_BY_DEFAULT].is_null()
            || items(&pod_spec["initContainers"]).iter().any(|it| it["name"] == manifests::BOOT_GUARD);
        settings.resources = container["resources"].clone();
        (settings.pod_labels, settings.pod_annotations) =
            (strings(&metadata["labels"]), strings(&metadata["annotations"]));
        let is_added = |volume: &&Value| !text(&volume["name"]).starts_with("nodegate-");
        settings.volumes = items(&pod_spec["volumes"]).iter().filter(is_added).cloned().collect();
    }

    fn fill_from_predecessor(
        &self,
        settings: &mut Settings,
        options: &InstallOptions,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let Daemon { pod_spec, container, object, .. } = self.daemon;
        let metadata = &object["spec"]["template"]["metadata"];
        settings.pod_labels = self.labels_in_use(&strings(&metadata["labels"]));
        for key in settings.pod_labels.keys().filter(|key| settings.component.labels()[key].is_string()) {
            warnings.push(format!(
                "a Service or PodMonitor selects the old pods by {key}, which ours set otherwise; change it"
            ));
        }
        settings.pod_annotations = strings(&metadata["annotations"]);
        settings.pod_annotations.retain(|key, _| key.starts_with("prometheus.io/"));
        // The agent's AWS credentials or roots may be in these. A proxy's hold only what it is given anew.
        if settings.component == Component::Iam {
            let is_data =
                |it: &&Value| ["configMap", "secret", "projected"].iter().any(|kind| it[kind].is_object());
            settings.volumes = items(&pod_spec["volumes"]).iter().filter(is_data).cloned().collect();
        }
        let containers = items(&pod_spec["initContainers"]).iter().chain(items(&pod_spec["containers"]));
        let others: Vec<_> = containers.filter(|it| it != container).map(|it| text(&it["name"])).collect();
        if !others.is_empty() {
            warnings
                .push(format!("the old pod's other containers are not carried over: {}", short_list(others)));
        }
        let names_an_object = |it: &Value| {
            ["secretKeyRef", "configMapKeyRef"].iter().any(|kind| it["valueFrom"][kind].is_object())
        };
        if settings.env.iter().any(names_an_object)
            || !settings.env_from.is_empty()
            || !settings.volumes.is_empty()
        {
            let home = self.daemon.namespace();
            if options.choices.namespace.as_ref().is_some_and(|wanted| wanted != home) {
                return Err(Error::Stopped(format!(
                    "{} uses Secrets or ConfigMaps of its namespace, and so will nodegate; leave --namespace out",
                    objects::title(object)
                )));
            }
            home.clone_into(&mut settings.namespace);
            warnings.push(
                "nodegate will use the old pod's Secrets and ConfigMaps, so keep them when you tidy up"
                    .into(),
            );
        }
        Ok(())
    }

    /// The labels by which a Service or a PodMonitor finds its pods, so that monitoring goes on.
    fn labels_in_use(&self, labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let services = format!("/api/v1/namespaces/{}/services", segment(self.daemon.namespace()));
        let places = [
            (services.as_str(), "/spec/selector"),
            ("/apis/monitoring.coreos.com/v1/podmonitors", "/spec/selector/matchLabels"),
        ];
        let selectors = places.into_iter().flat_map(|(path, pointer)| {
            let objects = self.api.list(path).unwrap_or_default().into_iter();
            objects.filter_map(move |object| object.pointer(pointer).map(strings))
        });
        selectors
            .filter(|selector| selector.iter().all(|(key, value)| labels.get(key) == Some(value)))
            .flatten()
            .collect()
    }

    /// The text of the configuration file, and what to call it.
    fn config(&self, is_replaced: bool) -> Result<Option<(String, String)>> {
        let Some(path) = self.daemon.flag("config") else { return Ok(None) };
        match self.file(path)? {
            None if !is_replaced => Err(Error::Stopped(format!(
                "{} reads its configuration from {path}, which is in no ConfigMap; copy that file here, and pass it \
                 as --config",
                objects::title(self.daemon.object)
            ))),
            found => Ok(found),
        }
    }

    fn file(&self, path: &str) -> Result<Option<(String, String)>> {
        let Some((reference, key)) = objects::mounted_at(self.daemon, path) else { return Ok(None) };
        let map = match self.backup {
            Some(backup) => backup.companion(&reference).cloned(),
            None => self.api.get(&objects::path(&reference))?,
        };
        let content = map.as_ref().and_then(|map| map["data"][&key].as_str());
        Ok(content.map(|content| (content.to_owned(), format!("{key} in {}", objects::title(&reference)))))
    }

    /// The servers that it is told of, as far as the API shows.
    fn servers(&self, config: Option<&str>) -> Result<Vec<String>> {
        let config = config.and_then(|it| parse(it.as_bytes(), "").ok()).unwrap_or_default();
        let in_config = config["clientConnection"]["kubeconfig"].as_str().filter(|path| !path.is_empty());
        let kubeconfig =
            in_config.or(self.daemon.flag("kubeconfig")).map(|path| self.file(path)).transpose()?;
        let in_kubeconfig = kubeconfig
            .flatten()
            .and_then(|(content, name)| ops::kubeconfig::choose(content.as_bytes(), &name).ok()?.server);
        let [host, port] =
            API_VARIABLES.map(|name| self.daemon.variable(name).and_then(|it| it["value"].as_str()));
        let in_environment = host.zip(port).map(|(host, port)| format!("https://{}", authority(host, port)));
        let configured = self.daemon.flag("master").map(str::to_owned).or(in_kubeconfig).or(in_environment);
        let listed = self.daemon.flags("api-server").flat_map(|list| list.split(',')).map(str::to_owned);
        let mut servers: Vec<_> =
            configured.into_iter().chain(listed).filter(|url| !url.contains('$')).collect();
        servers.dedup();
        Ok(servers)
    }
}
