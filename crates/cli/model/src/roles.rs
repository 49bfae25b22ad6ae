//! What namespace restrictions would do to the roles that are in use. `install` and `doctor` both go by this.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use iam::{AllowedRoles, Base, NamespaceAnnotations, PERMITTED_KEY, PatternFormat, RESTRICTS_BY_DEFAULT};
use serde_json::{Value, json};

use crate::daemons::{Daemon, Program};
use crate::json::text;
use crate::{Api, ApiError};

/// Stands for a base that only the nodes know. No account has this number.
const UNKNOWN_BASE: &str = "arn:aws:iam::000000000000:role/";
/// Pods, and whatever may have none at the moment.
const COLLECTIONS: [&str; 6] = [
    "/api/v1/pods",
    "/apis/apps/v1/daemonsets",
    "/apis/apps/v1/deployments",
    "/apis/apps/v1/statefulsets",
    "/apis/batch/v1/cronjobs",
    "/apis/batch/v1/jobs",
];

/// How an IAM agent restricts roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// Any pod may have any role.
    None,
    /// Regular expressions match anywhere, and kiam's annotation is not read.
    AsKube2iam,
    /// As this release does.
    Strict,
}

/// An agent's flags about roles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleRules {
    /// How it restricts them, as far as its manifest shows.
    pub enforcement: Enforcement,
    /// The annotation that names a pod's role.
    pub role_key: String,
    /// The annotation that lists a namespace's.
    pub namespace_key: String,
    /// How that is written.
    pub format: PatternFormat,
    base: Base,
    default_role: Option<String>,
}

/// A pod, or a template of pods, that names a role. Displays as `NAMESPACE/KIND/NAME (ROLE)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleUse {
    /// Whether it is a pod that has a node.
    pub is_running: bool,
    namespace: String,
    object: String,
    role: String,
}

/// What it takes for the roles in use to go on working.
#[derive(Debug, Default)]
pub struct Migration {
    /// The roles in use in each namespace.
    pub in_use: BTreeMap<String, BTreeSet<String>>,
    /// For each namespace that has no annotation, one that allows just those.
    pub annotations: BTreeMap<String, String>,
    /// The uses that would be refused even then.
    pub losses: Vec<RoleUse>,
}

impl RoleUse {
    /// That of `pod`, which is `object` or its template.
    pub fn of(object: &Value, pod: &Value, rules: &RoleRules) -> Option<Self> {
        let role = pod["metadata"]["annotations"][&rules.role_key].as_str()?;
        let name = role.rsplit('/').next().unwrap_or_default();
        let can_exist =
            !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_+=,.@-".contains(it));
        let has_finished = ["Succeeded", "Failed"].contains(&text(&object["status"]["phase"]))
            || object["status"]["completionTime"].is_string();
        let (kind, metadata) = (text(&object["kind"]).to_lowercase(), &object["metadata"]);
        (can_exist && !has_finished && pod["spec"]["hostNetwork"] != true).then(|| Self {
            is_running: kind == "pod" && object["spec"]["nodeName"].is_string(),
            namespace: text(&metadata["namespace"]).to_owned(),
            object: format!("{kind}/{}", text(&metadata["name"])),
            role: role.to_owned(),
        })
    }

    /// All of a cluster's.
    pub fn list(api: &Api, rules: &RoleRules) -> Result<Vec<Self>, ApiError> {
        let mut uses = Vec::new();
        for path in COLLECTIONS {
            api.list_each(path, |object| {
                let template = ["/spec/jobTemplate/spec/template", "/spec/template"]
                    .iter()
                    .find_map(|it| object.pointer(it));
                uses.extend(Self::of(&object, template.unwrap_or(&object), rules));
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
    /// Those of kube2iam or of `nodegate iam`.
    pub fn of(daemon: &Daemon<'_>) -> Self {
        let flag = |name| daemon.flag(name).filter(|value| !value.is_empty());
        let annotations = &daemon.object["spec"]["template"]["metadata"]["annotations"];
        let is_current =
            daemon.program == Program::NodegateIam && annotations[RESTRICTS_BY_DEFAULT] == "true";
        let enforcement = match (daemon.setting("namespace-restrictions"), is_current) {
            (Some(false), _) | (None, false) => Enforcement::None,
            (Some(true), false) => Enforcement::AsKube2iam,
            (_, true) => Enforcement::Strict,
        };
        let discovers =
            daemon.switch("auto-discover-base-arn") || daemon.switch("auto-discover-default-role");
        let base = flag("base-role-arn").or(discovers.then_some(UNKNOWN_BASE));
        Self {
            enforcement,
            role_key: flag("iam-role-key").unwrap_or("iam.amazonaws.com/role").to_owned(),
            namespace_key: flag("namespace-key").unwrap_or("iam.amazonaws.com/allowed-roles").to_owned(),
            format: flag("namespace-restriction-format")
                .and_then(PatternFormat::named)
                .unwrap_or(PatternFormat::Glob),
            base: base
                .and_then(|it| Base::parse(it).or_else(|_| Base::parse(UNKNOWN_BASE)).ok())
                .unwrap_or_default(),
            default_role: flag("default-role").map(str::to_owned),
        }
    }

    /// The same flags, under another kind of agent.
    pub fn enforced(&self, enforcement: Enforcement) -> Self {
        Self { enforcement, ..self.clone() }
    }

    /// What the move from `before` to these rules takes. A role that is refused already is never granted.
    pub fn migration_from(&self, before: &Self, namespaces: &[Value], uses: &[RoleUse]) -> Migration {
        let namespaces = BTreeMap::from_iter(namespaces.iter().map(|it| (text(&it["metadata"]["name"]), it)));
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        uses.iter().for_each(|it| by_namespace.entry(it.namespace.as_str()).or_default().push(it));
        let mut migration = Migration::default();
        for (name, mut uses) in by_namespace {
            let namespace = namespaces.get(name).copied();
            let earlier = before.annotations(namespace).into();
            uses.retain(|it| before.allows(&it.role, &earlier) && !self.is_default(&it.role));
            let roles = BTreeSet::from_iter(uses.iter().map(|it| it.role.clone()));
            let mut annotations = self.annotations(namespace);
            // One that is out of sight may have an annotation, which must not be overwritten.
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

    fn annotations(&self, namespace: Option<&Value>) -> NamespaceAnnotations {
        let annotation = |key: &str| Some(namespace?["metadata"]["annotations"][key].as_str()?.to_owned());
        NamespaceAnnotations {
            allowed_roles: annotation(&self.namespace_key),
            permitted: annotation(PERMITTED_KEY),
        }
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
                Enforcement::Strict => allowed.check(&arn, self.format, &self.base).is_ok(),
            }
    }
}
