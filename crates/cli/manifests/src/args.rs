//! The flags that `manifests` and `install` share.

use k8s_openapi::api::core::v1::Toleration;
use model::{Component, Lossless};

use crate::{Error, Settings, Style, quoted};

/// Where and how a daemon is to run. What is not given is `None` or empty.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The image, in a registry that the nodes can reach
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// When nodes pull it [default: IfNotPresent]
    #[arg(long, value_name = "POLICY", value_parser = crate::check::PULL_POLICIES)]
    pub image_pull_policy: Option<String>,
    /// A Secret to pull it with; may be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// An API server's own address, or its load balancer's; repeat it or separate with commas
    #[arg(long = "api-server", value_name = "URL", value_delimiter = ',')]
    pub api_servers: Vec<String>,
    /// Accept an --api-server that looks like the ClusterIP of the kubernetes Service
    #[arg(long)]
    pub not_cluster_ip: bool,
    /// The daemon [default: proxy, or for install those that the cluster has]
    #[arg(long, value_enum)]
    pub component: Option<Component>,
    /// The namespace, which must exist [default: kube-system]
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
    /// How it is run [default: configmap for the proxy, in-cluster for iam]
    #[arg(long, value_enum)]
    pub style: Option<Style>,
    /// Run only on nodes with this label; repeat it or separate with commas
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub node_selector: Vec<(String, String)>,
    /// Tolerate this taint instead of every one; may be repeated
    #[arg(long = "toleration", value_name = "KEY[=VALUE][:EFFECT]", value_parser = toleration)]
    pub tolerations: Vec<Lossless<Toleration>>,
    /// Let the IAM agent remove this taint from its own node, once it is ready
    #[arg(long, value_name = "KEY")]
    pub startup_taint: Option<String>,
    /// Run credentials servers on the control plane, so that workers need no sts:AssumeRole
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub iam_server: Option<bool>,
    /// Run those servers on the nodes with this label instead; repeat it or separate with commas
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub iam_server_nodes: Vec<(String, String)>,
    /// Let the IAM agent be kept off some nodes, whose pods then get the node's role
    #[arg(long)]
    pub allow_uncovered_nodes: bool,
    /// Let the IAM agent's pod write a systemd unit, which guards each node from its next boot on [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub boot_guard: Option<bool>,
}

impl Args {
    /// The defaults, with what was given.
    pub fn settings(&self) -> Result<Settings, Error> {
        let mut settings = Settings::new(self.component.unwrap_or(Component::Proxy), "");
        self.apply_to(&mut settings).map(|()| settings)
    }

    /// Replaces each setting that was given, and leaves the others.
    pub fn apply_to(&self, settings: &mut Settings) -> Result<(), Error> {
        fn replace<T: Clone, C: FromIterator<T>>(setting: &mut C, given: &[T]) {
            if !given.is_empty() {
                *setting = given.iter().cloned().collect();
            }
        }
        replace(&mut settings.image, self.image.as_slice());
        replace(&mut settings.image_pull_policy, self.image_pull_policy.as_slice());
        replace(&mut settings.image_pull_secrets, &self.image_pull_secrets);
        replace(&mut settings.api_servers, &self.api_servers);
        replace(&mut settings.namespace, self.namespace.as_slice());
        replace(&mut settings.node_selector, &self.node_selector);
        replace(&mut settings.tolerations, &self.tolerations);
        settings.style = self.style.unwrap_or(settings.style);
        settings.startup_taint = self.startup_taint.clone().or(settings.startup_taint.take());
        match self.iam_server {
            Some(false) if !self.iam_server_nodes.is_empty() => {
                return Err(Error(vec![
                    "--iam-server-nodes cannot go with --iam-server=false; drop one".to_owned(),
                ]));
            }
            Some(false) => settings.iam_server = None,
            None if self.iam_server_nodes.is_empty() => {}
            _ => replace(settings.iam_server.get_or_insert_default(), &self.iam_server_nodes),
        }
        settings.not_cluster_ip |= self.not_cluster_ip;
        settings.allow_uncovered_nodes |= self.allow_uncovered_nodes;
        settings.guards_boot = self.boot_guard.unwrap_or(settings.guards_boot);
        match self.node_selector.iter().find(|(key, value)| settings.node_selector.get(key) != Some(value)) {
            Some((key, _)) => Err(Error(vec![format!(
                "--node-selector gives {} two values, and no node has both; give those nodes a label in common",
                quoted(key)
            )])),
            None => Ok(()),
        }
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.ends_with('!') => Ok((key.trim().to_owned(), value.trim().to_owned())),
        _ => Err(
            "a node selector can only ask for a label's exact value; write KEY=VALUE, or KEY= if it is empty",
        ),
    }
}

/// A taint as `kubectl taint` spells it. A part that is left out matches anything.
fn toleration(text: &str) -> Result<Lossless<Toleration>, &'static str> {
    let (taint, effect) = text.split_once(':').unwrap_or((text, ""));
    if taint.is_empty() && effect.is_empty() {
        return Err("name a key or an effect; without --toleration, every taint is tolerated");
    }
    let (key, value) =
        taint.split_once('=').map_or((taint, None), |(key, value)| (key, Some(value.to_owned())));
    let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let operator = Some(if value.is_some() { "Equal" } else { "Exists" }.to_owned());
    Ok(Toleration {
        key: unless_empty(key),
        operator,
        value,
        effect: unless_empty(effect),
        ..Default::default()
    }
    .into())
}
