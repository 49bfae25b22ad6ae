//! Chooses a pod's role, and checks that the pod may have it. The agent, the server and `explain` all decide here.

use crate::{
    ACCOUNT_ROLE_KEY, AllowedRoles, AnnotationKeys, Base, Objection, PodFacts, Restrictions, RoleRequest,
    RoleSettings, is_role_arn,
};

/// What is known of a pod's ServiceAccount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Account<'a> {
    /// It has this role annotation.
    Role(&'a str),
    /// It has no role annotation, or ServiceAccounts are not read.
    NoRole,
    /// It has not been seen. It may name a role, so the default one must not be given.
    Unknown,
}

/// Where a pod's role is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum RoleSource {
    /// In the pod's own annotation.
    Pod,
    /// In its ServiceAccount's annotation.
    ServiceAccount,
    /// In `--default-role`.
    Default,
}

/// Why a pod has no role.
#[derive(Debug, PartialEq, Eq)]
pub enum NoRole {
    /// Nothing names a role, and there is no default.
    Unnamed,
    /// The annotation that decides is empty.
    Empty(RoleSource),
    /// The pod's ServiceAccount has not been seen.
    UnknownAccount,
    /// The annotations are invalid, as the text explains.
    Malformed(&'static str),
    /// The pod names this role itself, which `--pod-roles=false` forbids.
    PodRole(String),
    /// It is a static pod, and credentials come from a server.
    StaticPod,
    /// The pod's namespace does not allow the role with this ARN.
    Forbidden(String, RoleSource, Objection),
}

/// [`RoleSettings`], with every discoverable value resolved.
pub struct Policy {
    /// The prefix that turns a role name into an ARN.
    pub base: Base,
    /// The ARN of the default role.
    pub default_arn: Option<String>,
    /// The other flags.
    pub settings: RoleSettings,
}

impl Policy {
    /// The AssumeRole request for this pod. `allowed` comes from the pod's namespace, if that is known.
    pub fn assign(
        &self,
        pod: &PodFacts<'_>,
        account: Account<'_>,
        allowed: Option<&AllowedRoles>,
    ) -> Result<(RoleRequest, RoleSource), NoRole> {
        if pod.is_static && !self.settings.serves_static_pods {
            return Err(NoRole::StaticPod);
        }
        let (arn, source) = self.named_role(pod, account)?;
        if !is_role_arn(&arn) {
            return Err(NoRole::Malformed(match (source, self.base.as_str()) {
                (RoleSource::ServiceAccount, _) => {
                    "the role of its ServiceAccount is not a role's ARN; write the whole ARN"
                }
                (_, "") => {
                    "its role is not a role's ARN; write the whole ARN, or run nodegate iam with --auto-discover-base-arn \
                     or --base-role-arn"
                }
                _ => "its role is neither a role's name nor its ARN; look for spaces and a final slash",
            }));
        }
        // As in kube2iam, every namespace allows the default role.
        if let Some(restrictions) =
            self.settings.restrictions.filter(|_| self.default_arn.as_ref() != Some(&arn))
        {
            let check = |allowed: &AllowedRoles| allowed.check(&arn, restrictions.format, &self.base);
            allowed
                .map_or(Err(Objection::Missing), check)
                .map_err(|it| NoRole::Forbidden(arn.clone(), source, it))?;
        }
        Ok((self.settings.session.request(pod, arn).map_err(NoRole::Malformed)?, source))
    }

    /// The role that this pod is denied, if kube2iam with the same flags would grant it. kube2iam reads no
    /// ServiceAccounts.
    pub fn withdrawn_role(&self, pod: &PodFacts<'_>, allowed: Option<&AllowedRoles>) -> Option<String> {
        let Err(NoRole::Forbidden(arn, ..)) = self.assign(pod, Account::NoRole, allowed) else { return None };
        let Restrictions { format, is_by_default } = self.settings.restrictions?;
        (is_by_default || allowed?.passes_kube2iam(&arn, format, &self.base)).then_some(arn)
    }

    /// The ARN of `--hub-role`.
    pub fn hub_arn(&self) -> Option<String> {
        self.settings.hub.as_deref().map(|name| self.base.expand(name))
    }

    fn named_role(&self, pod: &PodFacts<'_>, account: Account<'_>) -> Result<(String, RoleSource), NoRole> {
        let expand = |name: &str, source| match name {
            "" => Err(NoRole::Empty(source)),
            name => Ok((self.base.expand(name), source)),
        };
        let of_account = || match account {
            Account::Role(name) => expand(name, RoleSource::ServiceAccount),
            Account::NoRole => Ok((self.default_arn.clone().ok_or(NoRole::Unnamed)?, RoleSource::Default)),
            Account::Unknown => Err(NoRole::UnknownAccount),
        };
        let Some(own) = pod.role.map(|name| expand(name, RoleSource::Pod)).transpose()? else {
            return of_account();
        };
        if self.settings.allows_pod_roles {
            return Ok(own);
        }
        // A pod that asks for one role must not silently get another.
        match of_account() {
            Ok(given) if given.0 == own.0 => Ok(given),
            Err(NoRole::UnknownAccount) => Err(NoRole::UnknownAccount),
            _ => Err(NoRole::PodRole(own.0)),
        }
    }
}

impl NoRole {
    /// The cause and the fix, for the log, an Event or `explain`.
    pub fn explain(&self, pod: &PodFacts<'_>, keys: &AnnotationKeys) -> String {
        let PodFacts { namespace, service_account: account, .. } = pod;
        match self {
            Self::Unnamed => format!(
                "the pod has no role; name one in the annotation {ACCOUNT_ROLE_KEY} of its ServiceAccount {account}, or \
                 in its own annotation {}",
                keys.role
            ),
            Self::Empty(RoleSource::Pod) => {
                format!("the pod has no role, since its annotation {} is empty", keys.role)
            }
            Self::Empty(_) => format!(
                "the pod has no role, since the annotation {ACCOUNT_ROLE_KEY} of its ServiceAccount {account} is empty"
            ),
            Self::UnknownAccount => {
                format!(
                    "the pod's ServiceAccount {account} has not been seen; if it was deleted, create it again"
                )
            }
            Self::Malformed(cause) => format!("the pod's annotations cannot be used: {cause}"),
            Self::PodRole(arn) => format!(
                "{arn} is not allowed: --pod-roles=false forbids the pod's annotation {}; name the role in the \
                 annotation {ACCOUNT_ROLE_KEY} of its ServiceAccount {account}",
                keys.role
            ),
            Self::StaticPod => {
                "a credentials server gives no role to a static pod, since a kubelet can make one up in \
                                any namespace; run it from a DaemonSet"
                    .to_owned()
            }
            Self::Forbidden(arn, source, objection) => {
                let key = objection.annotation(&keys.allowed_roles);
                let origin = match source {
                    RoleSource::ServiceAccount => format!(", the role of the ServiceAccount {account},"),
                    _ => String::new(),
                };
                format!(
                    "{arn}{origin} is not allowed: the annotation {key} of the namespace {namespace} {objection}"
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Account::{NoRole as Plain, Role, Unknown};
    use super::*;
    use crate::NamespaceAnnotations;

    /// The short name of the role that a pod gets in a namespace that allows `app-*`.
    fn assign(flags: &[&str], pod: PodFacts<'_>, account: Account<'_>) -> Result<String, NoRole> {
        let settings = crate::parse(&Vec::from_iter(flags.iter().map(ToString::to_string))).unwrap().1.roles;
        let base = Base::parse("arn:aws:iam::1:role/").unwrap();
        let policy = Policy { default_arn: Some(base.expand("fallback")), base, settings };
        let allowed =
            NamespaceAnnotations { allowed_roles: Some(r#"["app-*"]"#.into()), permitted: None }.into();
        Ok(policy.base.shorten(&policy.assign(&pod, account, Some(&allowed))?.0.arn).to_owned())
    }

    fn naming(role: Option<&str>) -> PodFacts<'_> {
        PodFacts { role, ..PodFacts::default() }
    }

    #[test]
    fn the_pod_comes_before_its_account_and_that_before_the_default() {
        for (role, account, expected) in [
            (Some("app-pod"), Role("app-account"), Ok("app-pod")),
            (Some("app-pod"), Unknown, Ok("app-pod")),
            (None, Role("app-account"), Ok("app-account")),
            (None, Plain, Ok("fallback")),
            (Some("fallback"), Plain, Ok("fallback")),
            (Some(""), Role("app-account"), Err(NoRole::Empty(RoleSource::Pod))),
            (None, Role(""), Err(NoRole::Empty(RoleSource::ServiceAccount))),
            (None, Unknown, Err(NoRole::UnknownAccount)),
        ] {
            assert_eq!(assign(&[], naming(role), account), expected.map(str::to_owned));
        }
    }

    #[test]
    fn the_namespace_binds_both_and_a_refusal_never_falls_back() {
        for (role, account) in [(Some("admin"), Role("app-account")), (None, Role("admin"))] {
            assert!(matches!(assign(&[], naming(role), account), Err(NoRole::Forbidden(..))));
        }
        assert!(matches!(assign(&[], naming(None), Role("a b")), Err(NoRole::Malformed(_))));
    }

    #[test]
    fn without_pod_roles_an_annotation_may_only_repeat_the_accounts() {
        let assign = |role, account| assign(&["--pod-roles=false"], naming(Some(role)), account);
        assert_eq!(assign("app-account", Role("app-account")).as_deref(), Ok("app-account"));
        for account in [Role("app-account"), Plain] {
            assert!(matches!(assign("app-pod", account), Err(NoRole::PodRole(_))));
        }
    }

    #[test]
    fn a_static_pod_has_a_role_only_without_a_server() {
        let pod = PodFacts { is_static: true, ..naming(Some("app-pod")) };
        assert_eq!(assign(&[], pod, Plain).as_deref(), Ok("app-pod"));
        assert_eq!(assign(&["--iam-server-namespace=a"], pod, Plain), Err(NoRole::StaticPod));
    }
}
