//! Chooses a pod's role, and checks that the pod may have it.

use iam_config::{AllowedRoles, Base, Discoverable, Objection, Restrictions, RoleSettings, SessionNaming};
use iam_config::{is_role_arn, role_name};

use crate::Error;
use crate::credentials::RoleRequest;
use crate::hash::short_hash;
use crate::metadata::Upstream;
use crate::pod::Pod;

/// STS's limit on a role session name.
const MAX_SESSION_NAME_LEN: usize = 64;

/// Why a pod has no role.
#[derive(Debug, PartialEq, Eq)]
pub enum NoRole {
    /// The pod names no role, and there is no default for it.
    Unnamed,
    /// The pod's annotations are invalid, as the text explains.
    Malformed(&'static str),
    /// The pod's namespace does not allow the role with this ARN.
    Forbidden(String, Objection),
}

/// The metadata item `iam/info`.
#[derive(Default, serde::Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IamInfo {
    instance_profile_arn: String,
}

/// [`RoleSettings`], with every discoverable value resolved.
pub struct Policy {
    pub base: Base,
    default_arn: Option<String>,
    restrictions: Option<Restrictions>,
    naming: SessionNaming,
    pub node: String,
}

impl Policy {
    /// Reads what `--auto-discover-base-arn` and `--auto-discover-default-role` ask for from the metadata service.
    pub async fn resolve(settings: &RoleSettings, upstream: &Upstream, node: &str) -> Result<Self, Error> {
        let RoleSettings { base, default, restrictions, naming } = settings.clone();
        let base = match base {
            Discoverable::Given(base) => base,
            Discoverable::Discover => {
                let info = upstream.discover("meta-data/iam/info", "--base-role-arn").await?;
                let info: IamInfo = serde_json::from_str(&info).unwrap_or_default();
                Base::of_instance_profile(&info.instance_profile_arn)?
            }
        };
        let default = match default {
            Discoverable::Given(name) => name,
            Discoverable::Discover => {
                let names =
                    upstream.discover("meta-data/iam/security-credentials/", "--default-role").await?;
                tracing::warn!(
                    "With --auto-discover-default-role, every pod can have the node's role, and through it any role \
                     that trusts the node. It also works only if that role trusts itself. Prefer a role for each \
                     component"
                );
                names.lines().next().map(str::to_owned)
            }
        };
        let default_arn = default.map(|name| base.expand(&name));
        if let Some(arn) = default_arn.clone().filter(|arn| !is_role_arn(arn)) {
            return Err(Error::DefaultRole(arn));
        }
        if restrictions.is_none() {
            tracing::warn!(
                "With --namespace-restrictions=false, whoever can create a pod can have any role that trusts the node"
            );
        }
        tracing::info!(base = base.as_str(), default = default_arn, "Resolved the roles");
        Ok(Self { base, default_arn, restrictions, naming, node: node.into() })
    }

    /// The AssumeRole request for this pod. `allowed` comes from the pod's namespace, if that is known.
    pub fn assign(&self, pod: &Pod, allowed: Option<&AllowedRoles>) -> Result<RoleRequest, NoRole> {
        let arn = match pod.role.as_deref() {
            None => self.default_arn.clone().ok_or(NoRole::Unnamed)?,
            Some("") => return Err(NoRole::Unnamed),
            Some(name) => self.base.expand(name),
        };
        if !is_role_arn(&arn) {
            return Err(NoRole::Malformed(match self.base.as_str() {
                "" => {
                    "its role is not a role's ARN; write the whole ARN, or run nodegate iam with --auto-discover-base-arn \
                     or --base-role-arn"
                }
                _ => "its role is neither a role's name nor its ARN; look for spaces and a final slash",
            }));
        }
        // As in kube2iam, every namespace allows the default role.
        if let Some(restrictions) = self.restrictions.filter(|_| self.default_arn.as_ref() != Some(&arn)) {
            let check = |allowed: &AllowedRoles| allowed.check(&arn, restrictions.format, &self.base);
            allowed
                .map_or(Err(Objection::Missing), check)
                .map_err(|it| NoRole::Forbidden(arn.clone(), it))?;
        }
        let is_external_id = |id: &String| {
            (2..=1224).contains(&id.len()) && id.chars().all(|it| is_plain(it) || ":/".contains(it))
        };
        if !pod.external_id.as_ref().is_none_or(is_external_id) {
            return Err(NoRole::Malformed("its external ID is not 2 to 1224 letters, digits and _+=,.@:/-"));
        }
        let session_name = self.session_name(pod, &arn);
        Ok(RoleRequest { arn, external_id: pod.external_id.clone(), session_name })
    }

    /// The role that this pod is denied, if kube2iam with the same flags would grant it.
    pub fn withdrawn_role(&self, pod: &Pod, allowed: Option<&AllowedRoles>) -> Option<String> {
        let Err(NoRole::Forbidden(arn, _)) = self.assign(pod, allowed) else { return None };
        let Restrictions { format, is_by_default } = self.restrictions?;
        (is_by_default || allowed?.passes_kube2iam(&arn, format, &self.base)).then_some(arn)
    }

    fn session_name(&self, pod: &Pod, arn: &str) -> String {
        let whole = match self.naming {
            SessionNaming::Node => format!("{:x}-{}", short_hash(&self.node), role_name(arn)),
            SessionNaming::Pod => format!("{}@{}", pod.namespace, pod.name),
        };
        let mut name = whole.replace(|character| !is_plain(character), "_");
        if name.len() > MAX_SESSION_NAME_LEN {
            // The names of one workload's pods differ only at the end, so a hash replaces what is cut off. No pod's name
            // contains `=`, so the result cannot equal the session name of a pod with a short name.
            let suffix = (self.naming == SessionNaming::Pod).then(|| format!("={:08x}", short_hash(&whole)));
            name.truncate(MAX_SESSION_NAME_LEN - suffix.as_ref().map_or(0, String::len));
            name.extend(suffix);
        }
        name
    }
}

/// Whether STS allows the character in a session name.
fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_+=,.@-".contains(character)
}

#[cfg(test)]
mod tests {
    use iam_config::PatternFormat;

    use super::*;

    fn policy(naming: SessionNaming) -> Policy {
        let base = Base::parse("arn:aws:iam::1:role/").unwrap();
        let default_arn = Some(base.expand("fallback"));
        // kube2iam hashes this text to 69ca5ad.
        Policy { base, default_arn, restrictions: None, naming, node: "10.0.0.108".to_owned() }
    }

    fn pod(name: &str, role: Option<&str>) -> Pod {
        Pod { namespace: "shop".into(), name: name.into(), role: role.map(Into::into), ..Pod::default() }
    }

    #[test]
    fn only_the_default_role_needs_no_permission() {
        let restrictions = Some(Restrictions { format: PatternFormat::Glob, is_by_default: true });
        let policy = Policy { restrictions, ..policy(SessionNaming::Node) };
        let assign = |role| policy.assign(&pod("web", role), None).map(|it| it.arn);
        assert_eq!(assign(None).ok(), policy.default_arn);
        assert_eq!(assign(Some("fallback")).ok(), policy.default_arn);
        assert_eq!(assign(Some("")), Err(NoRole::Unnamed));
        assert!(matches!(assign(Some("app")), Err(NoRole::Forbidden(..))));
    }

    #[test]
    fn session_names_fit_sts_and_still_differ() {
        let name = |naming, pod_name: &str, role: &str| {
            policy(naming).assign(&pod(pod_name, Some(role)), None).unwrap().session_name
        };
        assert_eq!(name(SessionNaming::Node, "web", "team/app"), "69ca5ad-app");
        assert_eq!(name(SessionNaming::Node, "web", &"r".repeat(64)).len(), 64);
        assert_eq!(name(SessionNaming::Pod, "web", "app"), "shop@web");
        let [one, two] = [1, 2].map(|n| name(SessionNaming::Pod, &format!("{}-{n}", "w".repeat(70)), "app"));
        assert!(one != two && one.len() == 64 && one.starts_with("shop@www"), "{one} {two}");
    }

    #[test]
    fn an_external_id_that_sts_would_refuse_is_never_sent() {
        for id in ["x", "a b", "a&RoleArn=b", &"x".repeat(1225)] {
            let pod = Pod { external_id: Some(id.into()), ..pod("web", Some("app")) };
            assert!(matches!(policy(SessionNaming::Node).assign(&pod, None), Err(NoRole::Malformed(_))));
        }
    }
}
