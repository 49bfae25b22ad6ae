//! Which role a pod may have. Nothing here does any I/O.

use iam_config::{AllowedRoles, Base, Objection, Restrictions, SessionNaming, is_role_arn, role_name};

use crate::callers::Pod;
use crate::credentials::Assumption;
use crate::short_hash;

const MAX_SESSION_NAME_LEN: usize = 64;

/// Why a pod has no role.
#[derive(Debug, PartialEq, Eq)]
pub enum NoRole {
    Unnamed,
    /// What is wrong with the pod's annotations.
    Malformed(&'static str),
    Forbidden {
        arn: String,
        objection: Objection,
    },
}

/// The role settings, with all discovered.
pub struct Policy {
    pub base: Base,
    pub default_arn: Option<String>,
    pub restrictions: Option<Restrictions>,
    pub naming: SessionNaming,
    pub node: String,
}

impl Policy {
    /// What to ask of STS for this pod. `allowed` is its namespace's, if that is known.
    pub fn assign(&self, pod: &Pod, allowed: Option<&AllowedRoles>) -> Result<Assumption, NoRole> {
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
        if let Some(Restrictions { format, .. }) =
            self.restrictions.filter(|_| self.default_arn.as_ref() != Some(&arn))
        {
            let unknown = Err(Objection::Missing);
            if let Err(objection) = allowed.map_or(unknown, |allowed| allowed.check(&arn, format, &self.base))
            {
                return Err(NoRole::Forbidden { arn, objection });
            }
        }
        let is_external_id = |id: &String| {
            (2..=1224).contains(&id.len()) && id.chars().all(|it| is_plain(it) || ":/".contains(it))
        };
        if !pod.external_id.as_ref().is_none_or(is_external_id) {
            return Err(NoRole::Malformed("its external ID is not 2 to 1224 letters, digits and _+=,.@:/-"));
        }
        Ok(Assumption {
            session_name: self.session_name(pod, &arn),
            external_id: pod.external_id.clone(),
            arn,
        })
    }

    /// The role that this pod is refused, if kube2iam with the same flags would give it.
    pub fn withdrawn_role(&self, pod: &Pod, allowed: Option<&AllowedRoles>) -> Option<String> {
        let Err(NoRole::Forbidden { arn, .. }) = self.assign(pod, allowed) else { return None };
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
            // The pods of one workload differ only at the end. No pod's name has an equals sign.
            let mark = (self.naming == SessionNaming::Pod).then(|| format!("={:08x}", short_hash(&whole)));
            name.truncate(MAX_SESSION_NAME_LEN - mark.as_ref().map_or(0, String::len));
            name.extend(mark);
        }
        name
    }
}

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
        // kube2iam's hash of this text is known.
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
        assert!(matches!(assign(Some("app")), Err(NoRole::Forbidden { .. })));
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
