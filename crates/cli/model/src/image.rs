//! An image, and how nodes pull it.

use crate::daemon::Daemon;
use crate::{Component, Error, KUBE_SYSTEM, Source, WorkloadKind};

/// An image of nodegate, for short-lived pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// Its reference.
    pub name: String,
    /// `None` leaves the policy to the API server.
    pub pull_policy: Option<String>,
    /// The names of the Secrets to pull it with.
    pub pull_secrets: Vec<String>,
    /// The namespace of those Secrets, where the pods must run.
    pub namespace: String,
}

impl Image {
    /// An image that needs no Secret, for pods in kube-system.
    pub fn named(name: &str) -> Self {
        let pull_policy = Some("IfNotPresent".to_owned());
        Self {
            name: name.to_owned(),
            pull_policy,
            pull_secrets: Vec::new(),
            namespace: KUBE_SYSTEM.to_owned(),
        }
    }

    /// The image that `daemon` runs.
    pub fn of(daemon: &Daemon) -> Self {
        let secrets = daemon.workload.pod_spec.image_pull_secrets.iter().flatten();
        Self {
            name: daemon.image().to_owned(),
            pull_policy: daemon.container.image_pull_policy.clone(),
            pull_secrets: secrets.map(|secret| secret.name.clone()).collect(),
            namespace: daemon.workload.namespace().to_owned(),
        }
    }

    /// The image of a nodegate daemon in the cluster, if there is one. The proxy's is preferred.
    pub fn installed(source: &Source) -> Result<Option<Self>, Error> {
        for query in [WorkloadKind::DaemonSet.within(""), WorkloadKind::Pod.within(KUBE_SYSTEM)] {
            let if_nodegate = |it| Daemon::recognise(&it).filter(|daemon| daemon.program.is_nodegate());
            let daemons = source.filter_map(&query, if_nodegate)?;
            if let Some(daemon) =
                daemons.iter().min_by_key(|it| it.program.component() != Some(Component::Proxy))
            {
                return Ok(Some(Self::of(daemon)));
            }
        }
        Ok(None)
    }
}
