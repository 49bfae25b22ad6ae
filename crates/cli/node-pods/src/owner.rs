//! An owner for short-lived objects, which the cluster deletes, and them with it, if the command is killed.
//!
//! It is a Job with a `parallelism` of 0. That runs no pod, fails at its deadline, and is then deleted at once.

use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;
use model::{Api, Error, Image, Object};
use serde_json::json;

use crate::temporary::Temporary;

pub struct Owner {
    job: Temporary,
    created: Instant,
    lifetime: Duration,
}

impl Owner {
    /// The Job lasts for `lifetime` after its creation, and after each [`Self::renew`].
    pub fn create(
        api: &Api,
        metadata: &ObjectMeta,
        image: &Image,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let pod =
            json!({"restartPolicy": "Never", "containers": [{"name": "never-run", "image": image.name}]});
        let spec = json!({
            "parallelism": 0,
            "activeDeadlineSeconds": lifetime.as_secs(),
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": pod},
        });
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec});
        Ok(Self { job: Temporary::create(api, job)?, created: Instant::now(), lifetime })
    }

    pub fn renew(&self, api: &Api) -> Result<(), Error> {
        let mut job = json!(*self.job.object);
        let spec = json!({"activeDeadlineSeconds": (self.created.elapsed() + self.lifetime).as_secs()});
        job.as_object_mut().map(|fields| fields.insert("spec".into(), spec));
        api.apply(&self.job.object, &Object::from_json(job)).map(drop)
    }

    pub fn reference(&self) -> OwnerReference {
        #[derive(Default, serde::Deserialize)]
        struct Job {
            metadata: ObjectMeta,
        }
        let job = &self.job.object;
        OwnerReference {
            api_version: job.api_version.clone(),
            kind: job.kind.clone(),
            name: job.name().to_owned(),
            uid: job.cast::<Job>().unwrap_or_default().metadata.uid.unwrap_or_default(),
            ..OwnerReference::default()
        }
    }
}
