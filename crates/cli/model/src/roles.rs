//! What namespace restrictions would do to the roles that are in use. `install` and `doctor` share this.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use iam_config::{
    AllowedRoles, Base, NamespaceAnnotations, PERMITTED_KEY, PatternFormat, RESTRICTS_BY_DEFAULT,
};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;

use crate::accounts::{account_roles, has_web_identity};
use crate::daemon::{Daemon, Program};
use crate::{Api, Error, Source, Workload, WorkloadKind};

/// Stands for a base ARN that the agent discovers on its node. No account has this number.
pub(crate) const UNKNOWN_BASE: &str = "arn:aws:iam::000000000000:role/";

/// How an IAM agent restricts roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// Any pod may have any role.
    None,
    /// Regular expressions match anywhere, and kiam's annotation is not read.
    AsKube2iam,
    /// Only kiam's annotation is read. Its server may have been told not to anchor that.
    AsKiam {
        /// Whether the expression gets `^` and `$`.
        is_anchored: bool,
    },
    /// nodegate's rules: a pattern must match the whole ARN, and kiam's annotation counts too.
    Strict,
}

/// An agent's flags about roles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleRules {
    /// How the agent restricts roles, as far as its manifest shows.
    pub enforcement: Enforcement,
    /// The annotation that names a pod's role.
    pub role_key: String,
    /// The annotation that lists the roles that a namespace allows.
    pub namespace_key: String,
    /// The syntax of the patterns in that annotation.
    pub format: PatternFormat,
    base: Base,
    default_role: Option<String>,
}

/// A pod, or a template of pods, that names a role. Displays as `NAMESPACE/KIND/NAME (ROLE)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleUse {
    /// Whether it is a pod that has been scheduled.
    pub is_running: bool,
    namespace: String,
    object: String,
    role: String,
}

/// What must change for the roles in use to keep working under stricter rules.
#[derive(Debug, Default)]
pub struct Migration {
    /// The roles in use in each namespace.
    pub in_use: BTreeMap<String, BTreeSet<String>>,
    /// For each namespace that has no annotation, the value of one that allows only the roles in use.
    pub annotations: BTreeMap<String, String>,
    /// The uses that would be refused even with those annotations.
    pub losses: Vec<RoleUse>,
}

impl RoleUse {
    /// The role that the workload's pods ask for. `None` if they name none that could exist, or cannot use one.
    pub fn of(workload: &Workload, rules: &RoleRules) -> Option<Self> {
        Self::with_role(workload, workload.pod_annotations.get(&rules.role_key)?)
    }

    fn with_role(workload: &Workload, role: &str) -> Option<Self> {
        let name = role.rsplit('/').next().unwrap_or_default();
        let can_exist =
            !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_+=,.@-".contains(it));
        (can_exist && !workload.has_finished && !workload.is_on_host_network()).then(|| Self {
            is_running: workload.is_pod() && workload.pod_spec.node_name.is_some(),
            namespace: workload.namespace().to_owned(),
            object: format!("{}/{}", workload.reference.kind.to_lowercase(), workload.name()),
            role: role.to_owned(),
        })
    }

    /// All of a cluster's. Templates count too, since a CronJob may have no pod at the moment.
    pub fn list(api: &Api, rules: &RoleRules) -> Result<Vec<Self>, Error> {
        let mut uses = Vec::new();
        for kind in WorkloadKind::COMMON {
            api.for_each(&kind.within(""), |workload| uses.extend(Self::of(&workload, rules)))?;
        }
        Ok(uses)
    }

    /// The pods whose role is their ServiceAccount's. Templates do not count, since only a pod shows whether IRSA serves it.
    pub fn list_of_accounts(api: &Api, rules: &RoleRules) -> Result<Vec<Self>, Error> {
        let (accounts, mut uses) = (account_roles(&Source::Cluster(api.clone()))?, Vec::new());
        for namespace in BTreeSet::from_iter(accounts.keys().map(|(namespace, _)| namespace)) {
            api.for_each(&WorkloadKind::Pod.within(namespace), |pod| {
                let role = accounts.get(&(namespace.clone(), pod.service_account().to_owned()));
                let has_other = pod.pod_annotations.contains_key(&rules.role_key) || has_web_identity(&pod);
                uses.extend(role.filter(|_| !has_other).and_then(|role| Self::with_role(&pod, role)));
            })?;
        }
        Ok(uses)
    }
}

impl fmt::Display for RoleUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{slash}{} ({})", self.namespace, self.object, self.role)
    }
}

impl RoleRules {
    /// Reads the flags of kube2iam or of `nodegate iam`.
    pub fn of(daemon: &Daemon) -> Self {
        let flag = |name| daemon.flag(name);
        let mark = daemon.workload.pod_annotations.get(RESTRICTS_BY_DEFAULT);
        let restricts_by_default =
            daemon.program == Program::NodegateIam && mark.is_some_and(|value| value == "true");
        let enforcement = match (daemon.boolean("namespace-restrictions"), restricts_by_default) {
            (Some(false), _) | (None, false) => Enforcement::None,
            (Some(true), false) => Enforcement::AsKube2iam,
            (_, true) => Enforcement::Strict,
        };
        let discovers = daemon.is_on("auto-discover-base-arn") || daemon.is_on("auto-discover-default-role");
        let base = flag("base-role-arn").or(discovers.then_some(UNKNOWN_BASE));
        Self {
            enforcement,
            role_key: flag("iam-role-key").unwrap_or(iam_config::DEFAULT_ROLE_KEY).to_owned(),
            namespace_key: flag("namespace-key").unwrap_or(iam_config::DEFAULT_NAMESPACE_KEY).to_owned(),
            format: flag("namespace-restriction-format")
                .and_then(PatternFormat::named)
                .unwrap_or(PatternFormat::Glob),
            base: base
                .and_then(|it| Base::parse(it).or_else(|_| Base::parse(UNKNOWN_BASE)).ok())
                .unwrap_or_default(),
            default_role: flag("default-role").map(str::to_owned),
        }
    }

    /// The same flags, with another enforcement.
    pub fn enforced(&self, enforcement: Enforcement) -> Self {
        Self { enforcement, ..self.clone() }
    }

    /// The same flags, with the base ARN that the agent has discovered, if that is known.
    pub fn with_base(&self, base: Option<Base>) -> Self {
        Self { base: base.unwrap_or_else(|| self.base.clone()), ..self.clone() }
    }

    /// The uses that their namespaces do not allow.
    pub fn refused<'a>(&self, namespaces: &[Namespace], uses: &'a [RoleUse]) -> Vec<&'a RoleUse> {
        let is_allowed = |it: &RoleUse| {
            let namespace =
                namespaces.iter().find(|other| other.metadata.name.as_ref() == Some(&it.namespace));
            // Most roles are in the node's own account, so a role that is written in full suggests a base that is not known.
            let guess = Base::of_role(&it.role).filter(|_| self.base.as_str() == UNKNOWN_BASE);
            self.with_base(guess).allows(&it.role, &self.annotations(namespace).into())
        };
        uses.iter().filter(|it| !is_allowed(it)).collect()
    }

    /// Plans the move from `before` to these rules. A role that is refused already is never granted.
    pub fn migration_from(&self, before: &Self, namespaces: &[Namespace], uses: &[RoleUse]) -> Migration {
        let namespaces = BTreeMap::from_iter(namespaces.iter().map(|it| (it.metadata.name.as_deref(), it)));
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        uses.iter().for_each(|it| by_namespace.entry(it.namespace.as_str()).or_default().push(it));
        let mut migration = Migration::default();
        for (name, mut uses) in by_namespace {
            let namespace = namespaces.get(&Some(name)).copied();
            let earlier = before.annotations(namespace).into();
            uses.retain(|it| before.allows(&it.role, &earlier) && !self.is_default(&it.role));
            let roles = BTreeSet::from_iter(uses.iter().map(|it| it.role.clone()));
            let mut annotations = self.annotations(namespace);
            // A namespace that we cannot see may have an annotation, which must not be overwritten.
            if namespace.is_some() && annotations == NamespaceAnnotations::default() && !roles.is_empty() {
                let patterns =
                    json!(Vec::from_iter(roles.iter().filter_map(|role| self.format.pattern_for(role))));
                annotations.allowed_roles = Some(patterns.to_string());
                migration.annotations.insert(name.to_owned(), patterns.to_string());
            }
            let allowed = annotations.into();
            migration.losses.extend(uses.into_iter().filter(|it| !self.allows(&it.role, &allowed)).cloned());
            migration.in_use.extend((!roles.is_empty()).then(|| (name.to_owned(), roles)));
        }
        migration
    }

    fn annotations(&self, namespace: Option<&Namespace>) -> NamespaceAnnotations {
        role_annotations(namespace, &self.namespace_key)
    }

    fn is_default(&self, role: &str) -> bool {
        self.default_role.as_ref().is_some_and(|default| self.base.expand(default) == self.base.expand(role))
    }

    fn allows(&self, role: &str, allowed: &AllowedRoles) -> bool {
        let arn = self.base.expand(role);
        self.is_default(role)
            || match self.enforcement {
                Enforcement::None => true,
                Enforcement::AsKube2iam => allowed.passes_kube2iam(&arn, self.format, &self.base),
                Enforcement::AsKiam { is_anchored } => allowed.passes_kiam(&arn, &self.base, is_anchored),
                Enforcement::Strict => allowed.check(&arn, self.format, &self.base).is_ok(),
            }
    }
}

/// What a namespace says about its pods' roles. `allowed_roles_key` is the agent's `--namespace-key`.
pub(crate) fn role_annotations(
    namespace: Option<&Namespace>,
    allowed_roles_key: &str,
) -> NamespaceAnnotations {
    let annotation = |key: &str| namespace?.metadata.annotations.as_ref()?.get(key).cloned();
    NamespaceAnnotations {
        allowed_roles: annotation(allowed_roles_key),
        permitted: annotation(PERMITTED_KEY),
    }
}
