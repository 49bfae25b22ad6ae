//! Which role nodegate's IAM agent gives a pod, decided with the agent's own code. `explain`, `doctor` and `check`
//! share this.

use iam_config::{
    Account, AllowedRoles, Base, Discoverable, NoRole, PodFacts, Policy, RoleRequest, RoleSource,
    SERVER_NAME, SESSION_NAME_KEY, Settings,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Namespace;

pub use crate::accounts::{AccountRoles, account_roles, has_pod_token, has_web_identity};
use crate::daemon::{Daemon, Resolved};
use crate::placement::OS_LABEL;
use crate::roles::{Enforcement, RoleRules, UNKNOWN_BASE, role_annotations};
use crate::{ObjectRef, StringMap, Workload};

/// The part of an agent's or a server's `/state` that is about roles. Earlier releases report none of it.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RoleState {
    /// The base ARN, whether given or discovered.
    pub base_arn: Option<String>,
    /// The ARN of the default role.
    pub default_role: Option<String>,
    /// The role that pods' roles must trust, if this daemon calls STS.
    pub principal: Option<String>,
    /// False if a flag or RBAC keeps it from reading them.
    pub reads_service_accounts: bool,
}

impl RoleState {
    /// The base ARN, if a valid one is reported.
    pub fn base(&self) -> Option<Base> {
        Base::parse(self.base_arn.as_deref()?).ok()
    }
}

/// Whether the flags let a daemon read roles from ServiceAccounts. RBAC may still keep it from doing so.
pub fn wants_account_roles(daemon: &Daemon) -> bool {
    daemon.boolean("service-account-roles") != Some(false)
}

/// Whether an agent has a role, named or discovered, for pods that name none.
pub fn has_default_role(agent: &Daemon) -> bool {
    agent.flag("default-role").is_some() || agent.is_on("auto-discover-default-role")
}

/// The DaemonSet of the servers that an agent uses, if it uses any.
pub fn server_of(agent: &Daemon) -> Option<ObjectRef> {
    agent.flag("iam-server-namespace").map(|namespace| ObjectRef::of::<DaemonSet>(namespace, SERVER_NAME))
}

/// The labels that the servers' nodes need, as kubectl takes them.
pub fn server_labels(server: &Workload) -> String {
    let labels = server.pod_spec.node_selector.iter().flatten().filter(|(key, _)| *key != OS_LABEL);
    Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(" ")
}

/// An agent's flags and its policy.
pub struct AgentPolicy {
    /// Its flags.
    pub settings: Settings,
    /// Its policy. A base ARN that is not known has the account 000000000000.
    pub policy: Policy,
    /// Whether the base ARN is known, from a flag or from the running agent.
    pub is_base_known: bool,
    /// Whether it reads ServiceAccounts.
    pub reads_accounts: bool,
}

impl AgentPolicy {
    /// `state` is what one of the agent's pods has reported, if any.
    pub fn new(agent: &Resolved, state: Option<&RoleState>) -> Result<Self, iam_config::Error> {
        let (_, settings) = iam_config::parse(&agent.arguments.words)?;
        let mut roles = settings.roles.clone();
        roles.restrictions.take_if(|_| RoleRules::of(&agent.daemon).enforcement == Enforcement::None);
        let reported = state.and_then(RoleState::base);
        let known = match &roles.base {
            Discoverable::Given(base) => Some(reported.unwrap_or_else(|| base.clone())),
            Discoverable::Discover => reported,
        };
        let is_base_known = known.is_some();
        let base = known.or_else(|| Base::parse(UNKNOWN_BASE).ok()).unwrap_or_default();
        let default_arn = match &roles.default {
            Discoverable::Given(name) => name.as_deref().map(|name| base.expand(name)),
            Discoverable::Discover => state.and_then(|it| it.default_role.clone()),
        };
        let reads_accounts = state.map_or(settings.callers.watches_accounts, |it| it.reads_service_accounts);
        Ok(Self {
            policy: Policy { base, default_arn, settings: roles },
            settings,
            is_base_known,
            reads_accounts,
        })
    }

    /// Adds what the annotations of a pod, or of a template, say to `pod`.
    pub fn annotated<'a>(&self, pod: PodFacts<'a>, annotations: &'a StringMap) -> PodFacts<'a> {
        let (keys, get) = (&self.settings.callers.keys, |key: &str| annotations.get(key).map(String::as_str));
        PodFacts {
            role: get(&keys.role),
            external_id: get(&keys.external_id).filter(|it| !it.is_empty()),
            session_name: get(SESSION_NAME_KEY).filter(|it| !it.is_empty()),
            ..pod
        }
    }

    /// The call to STS for a pod, and where its role is named.
    pub fn assign(
        &self,
        pod: &PodFacts<'_>,
        account: Account<'_>,
        namespace: Option<&Namespace>,
    ) -> Result<(RoleRequest, RoleSource), NoRole> {
        let allowed =
            AllowedRoles::from(role_annotations(namespace, &self.settings.callers.keys.allowed_roles));
        let account = if self.reads_accounts && !pod.is_static { account } else { Account::NoRole };
        self.policy.assign(pod, account, Some(&allowed))
    }
}
