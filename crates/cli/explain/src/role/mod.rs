//! Says which AWS role a pod gets, by which annotation, or why it gets none.

mod agent;
mod report;
mod trust_policy;

use anyhow::{Result, ensure};
use iam_config::{
    ACCOUNT_ROLE_KEY, Account, Base, POD_TOKEN_AUDIENCE, POD_TOKEN_VOLUME, PodFacts, RoleRequest, RoleSource,
};
use k8s_openapi::api::core::v1::{Namespace, Pod, ServiceAccount};
use model::iam::{self, AgentPolicy};
use model::{ObjectRef, Query, Source, Workload};

use agent::Agent;
use report::Role;
pub use report::RoleReport;

/// `target` is `NAMESPACE/NAME`, or the name of a pod in `namespace`.
pub fn explain_role(source: &Source, target: &str, namespace: Option<&str>) -> Result<RoleReport> {
    let default = namespace.or(source.api().map(|api| api.namespace())).unwrap_or("default");
    let (namespace, name) = target.split_once('/').unwrap_or((default, target));
    ensure!(
        model::is_dns_label(namespace)
            && name.split('.').all(|it| !it.is_empty() && !it.contains(['/', '?', '%', '#'])),
        "--pod takes NAMESPACE/NAME, or the name of a pod in the namespace of -n"
    );
    let pod: Workload = source.require(&ObjectRef::of::<Pod>(namespace, name))?;
    let node = pod.pod_spec.node_name.as_deref();
    let mut agent = Agent::find(source, node)?;
    let mut report = RoleReport {
        version: 1,
        pod: format!("{namespace}/{name}"),
        node: node.map(str::to_owned),
        service_account: pod.service_account().to_owned(),
        agent: agent.reference.to_string(),
        ..RoleReport::default()
    };
    let facts = PodFacts {
        namespace,
        name,
        uid: pod.metadata.uid.as_deref().unwrap_or("UID"),
        node: node.unwrap_or_default(),
        service_account: if pod.is_static_pod() { "" } else { pod.service_account() },
        is_static: pod.is_static_pod(),
        ..PodFacts::default()
    };
    let facts = agent.policy.annotated(facts, &pod.pod_annotations);
    let stored: Option<ServiceAccount> = source.first(&Query::named(namespace, pod.service_account()))?;
    let account_role = stored.as_ref().and_then(|it| it.metadata.annotations.as_ref()?.get(ACCOUNT_ROLE_KEY));
    let account = match (account_role, &stored, source.api()) {
        (Some(role), ..) => Account::Role(role),
        (None, None, Some(_)) => Account::Unknown,
        (None, ..) => Account::NoRole,
    };
    if stored.is_none() && source.api().is_none() && facts.role.is_none() {
        report.not_checked.push(format!(
            "The files lack the ServiceAccount {}, which may name a role.",
            facts.service_account
        ));
    }
    if account_role.is_some() && !agent.policy.reads_accounts {
        report.notes.push(
            "the ServiceAccount names a role, but the agent does not read ServiceAccounts. That takes \
             --service-account-roles, and the permission to list and watch them"
                .to_owned(),
        );
    }
    if !agent.policy.is_base_known {
        guess_base(&mut agent.policy, facts.role.or(account_role.map(String::as_str)), &mut report);
    }
    let stored: Option<Namespace> = source.first(&Query::named("", namespace))?;
    ensure!(
        stored.is_some() || agent.policy.policy.settings.restrictions.is_none(),
        "the Namespace {namespace} decides which roles are allowed, so add it to the files"
    );
    match agent.policy.assign(&facts, account, stored.as_ref()) {
        Ok((request, origin)) => report.role = Some(describe(&agent, &facts, request, origin, &mut report)),
        Err(cause) => report.problems.push(cause.explain(&facts, &agent.policy.settings.callers.keys)),
    }
    check_path(&pod, &agent, &mut report);
    if source.api().is_some() && !agent.has_reported {
        report
            .not_checked
            .push("The agent could not be asked through pods/proxy, so this follows from its flags.".into());
    }
    Ok(report)
}

/// Most roles are in the node's own account, so a role that is written in full suggests the base.
fn guess_base(agent: &mut AgentPolicy, role: Option<&str>, report: &mut RoleReport) {
    if let Some(base) = role.and_then(Base::of_role) {
        agent.policy.base = base;
    }
    report.not_checked.push(format!(
        "The agent discovers its base ARN, which is taken to be {}.",
        agent.policy.base.as_str()
    ));
}

fn describe(
    agent: &Agent,
    pod: &PodFacts<'_>,
    request: RoleRequest,
    source: RoleSource,
    report: &mut RoleReport,
) -> Role {
    let AgentPolicy { policy, settings, .. } = &agent.policy;
    let caller = if settings.servers.is_some() { "the credentials servers' nodes" } else { "the pod's node" };
    let principal = match (policy.hub_arn(), &agent.principal) {
        (Some(hub), _) => hub,
        (None, Some(role)) => {
            report.not_checked.push(format!(
                "{role} is the role of {caller}. If it has a path, add that: STS does not tell it."
            ));
            role.clone()
        }
        (None, None) => {
            report.not_checked.push(format!("In place of NODE-ROLE, write the role of {caller}."));
            format!("{}NODE-ROLE", Base::of_role(&request.arn).unwrap_or_default().as_str())
        }
    };
    report.not_checked.push("AWS was not asked whether the role exists, or what it trusts.".to_owned());
    let named_by = match source {
        RoleSource::Pod => format!("the pod's annotation {}", settings.callers.keys.role),
        RoleSource::ServiceAccount => {
            format!("the annotation {ACCOUNT_ROLE_KEY} of the ServiceAccount {}", pod.service_account)
        }
        RoleSource::Default => {
            "the agent's default role, since neither the pod nor its ServiceAccount names one".to_owned()
        }
    };
    let trust_policy = trust_policy::trust_policy(&principal, &request);
    let RoleRequest { arn, external_id, session_name, tags, source_identity } = request;
    let tags = tags.into_iter().map(|(key, value)| (key.into_owned(), value)).collect();
    Role { arn, source, named_by, session_name, external_id, source_identity, tags, trust_policy }
}

/// Looks for what keeps the pod's SDK from asking the agent.
fn check_path(pod: &Workload, agent: &Agent, report: &mut RoleReport) {
    let takes_tokens = !agent.policy.settings.redirect.container_credentials.is_empty();
    if iam::has_web_identity(pod) {
        let note = "IRSA has given the pod a token, with which its SDK asks STS itself before it would ask the agent";
        report.notes.push(note.to_owned());
    }
    let problems = [
        (pod.has_finished, "the pod has finished, and is no longer served"),
        (agent.covers_node == Some(false), "no agent runs on its node, where it can get the node's own role"),
        (
            agent.lacks_server,
            "no credentials server is ready, so only keys that are cached are served; see `nodegate doctor`",
        ),
        (
            iam::has_pod_token(pod) && !has_right_audience(pod),
            "the pod's volume eks-pod-identity-token holds no token with the audience pods.eks.amazonaws.com",
        ),
        (
            iam::has_pod_token(pod) && !takes_tokens,
            "the pod has a token for the container-credentials protocol, which the agent serves only with \
             --container-credentials. If EKS's own agent serves it, its association decides the role",
        ),
        (
            pod.is_on_host_network() && !iam::has_pod_token(pod) && !iam::has_web_identity(pod),
            "the pod is on the host's network, so it bypasses the agent and gets the node's own role; give it a token \
             for --container-credentials",
        ),
    ];
    report
        .problems
        .extend(problems.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()));
}

fn has_right_audience(pod: &Workload) -> bool {
    let volumes = pod.pod_spec.volumes.iter().flatten().filter(|it| it.name == POD_TOKEN_VOLUME);
    let sources = volumes.filter_map(|it| it.projected.as_ref()?.sources.as_ref()).flatten();
    sources
        .filter_map(|it| it.service_account_token.as_ref()?.audience.as_deref())
        .any(|it| it == POD_TOKEN_AUDIENCE)
}
