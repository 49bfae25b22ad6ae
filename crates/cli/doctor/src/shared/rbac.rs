//! The permissions that a daemon needs, how to ask whether it has one, and how to grant them.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::ClusterRole;
use model::{Api, Error, Permission, SERVER_LIST_PERMISSION, STARTUP_TAINT_PERMISSION};

use crate::prelude::*;

/// Why permissions are not checked in files.
pub const NEEDS_API_SERVER: &str = "only an API server knows what an identity may do";
/// Starts the names of the roles and bindings that [`grant`] creates.
pub const GRANT_PREFIX: &str = "nodegate:";

/// The permissions that the daemon needs. It is empty for kiam's agent, and for an unknown program.
pub fn needed(daemon: &NodeDaemon) -> Vec<Permission> {
    let component = daemon.program.component().filter(|_| daemon.program != Program::Kiam);
    let mut permissions = component.map(Component::permissions).unwrap_or_default().to_vec();
    permissions.retain(|it| daemon.program != Program::Kube2iam || it.optional_for.is_none());
    if daemon.program == Program::NodegateIam && daemon.flag("startup-taint").is_some() {
        permissions.push(STARTUP_TAINT_PERMISSION);
    }
    permissions.extend(model::iam::server_of(daemon).map(|_| SERVER_LIST_PERMISSION));
    permissions.retain(|it| it.resource != "serviceaccounts" || model::iam::wants_account_roles(daemon));
    permissions
}

/// A cluster-wide request. `resource` may be `RESOURCE/SUBRESOURCE`.
pub fn request(verb: &str, group: &str, resource: &str) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let [verb, group, resource, subresource] = [verb, group, resource, subresource].map(|it| Some(it.into()));
    ResourceAttributes { verb, group, resource, subresource, ..ResourceAttributes::default() }
}

/// The server's reason for allowing a request, or `None` if it does not.
type Answer = Option<String>;

/// Asks whether `identity` may make each request.
pub fn review(api: &Api, identity: &Identity, requests: &[ResourceAttributes]) -> Result<Vec<Answer>, Error> {
    let (user, groups) = identity.user().unzip();
    let spec = SubjectAccessReviewSpec { user, groups, ..SubjectAccessReviewSpec::default() };
    let ask = |request: &ResourceAttributes| {
        let spec = SubjectAccessReviewSpec { resource_attributes: Some(request.clone()), ..spec.clone() };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let status = api.create(&ObjectRef::to(&review), &review)?.status.unwrap_or_default();
        Ok(status.allowed.then(|| status.reason.unwrap_or_default()))
    };
    model::parallel(requests, ask).into_iter().collect()
}

/// The commands that give `identity` what the daemon needs, and no more.
pub fn grant(daemon: &NodeDaemon, identity: &Identity) -> Vec<Command> {
    let (commands, permissions) = (&daemon.commands, needed(daemon));
    let (flag, subject) = match identity {
        _ if permissions.is_empty() => return Vec::new(),
        Identity::ServiceAccount { namespace, name } => {
            let namespace = if namespace.is_empty() { daemon.namespace() } else { namespace };
            ("--serviceaccount", format!("{namespace}:{name}"))
        }
        Identity::User { name, .. } => ("--user", name.clone()),
        Identity::Anonymous | Identity::None => return Vec::new(),
    };
    let name = format!("{GRANT_PREFIX}{subject}");
    let bind = |role: &str| {
        let create = commands.kubectl("", "create clusterrolebinding").arg(&name);
        commands.idempotent(create.arg(format!("--clusterrole={role}")).arg(format!("{flag}={subject}")))
    };
    if daemon.program.is_proxy() {
        return vec![bind(Component::Proxy.cluster_role())];
    }
    let rules = Some(permissions.iter().map(Permission::rule).collect());
    let mut role = ClusterRole { rules, ..ClusterRole::default() };
    role.metadata.name = Some(name.clone());
    let print_role = Command::new("printf %s").arg(json!(role));
    vec![print_role.pipe(commands.kubectl("", "apply -f -")), bind(&name)]
}
