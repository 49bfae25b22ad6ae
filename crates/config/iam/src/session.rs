//! What STS is told about a pod: the session's name, tags, source identity and external ID.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::role_name;

/// STS's limit on a role session name, and on a source identity.
const MAX_NAME_LEN: usize = 64;

/// What a role session name identifies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum SessionNaming {
    /// HASH-ROLE, with a hash of the node's name. A node's pods of one role share a session.
    #[default]
    Node,
    /// NAMESPACE@POD. Each pod has its own session.
    Pod,
    /// One name for all, as in kiam.
    Fixed(String),
}

/// How closely a session's tags, or its source identity, name the workload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Scope {
    /// Not at all
    #[default]
    Off,
    /// The namespace and the ServiceAccount
    ServiceAccount,
    /// The pod too, which takes a call to STS for each pod
    Pod,
}

/// The flags about sessions.
#[derive(Clone, Debug, Default)]
pub struct SessionSettings {
    /// `--iam-role-session-name`.
    pub naming: SessionNaming,
    /// `--session-tags`.
    pub tags: Scope,
    /// `--cluster-name`.
    pub cluster_name: Option<String>,
    /// `--cluster-arn`.
    pub cluster_arn: Option<String>,
    /// `--source-identity`.
    pub source_identity: Scope,
    /// `--external-id-prefix`.
    pub external_id_prefix: Option<String>,
}

/// The facts about a pod that decide its role and its session.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "the undocumented fields are the pod's own")]
pub struct PodFacts<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
    pub node: &'a str,
    /// Empty for a static pod.
    pub service_account: &'a str,
    pub is_static: bool,
    /// Its role annotation.
    pub role: Option<&'a str>,
    /// Its external ID annotation.
    pub external_id: Option<&'a str>,
    /// kiam's session name annotation.
    pub session_name: Option<&'a str>,
}

/// Every input of AssumeRole that can differ between pods. Pods share credentials only if theirs are equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are AssumeRole's")]
pub struct RoleRequest {
    pub arn: String,
    pub external_id: Option<String>,
    pub session_name: String,
    /// All are transitive, as on EKS.
    pub tags: Vec<(Cow<'static, str>, String)>,
    pub source_identity: Option<String>,
}

impl SessionSettings {
    /// The request for the role `arn`. The error says what is wrong with the pod's annotations.
    pub(crate) fn request(&self, pod: &PodFacts<'_>, arn: String) -> Result<RoleRequest, &'static str> {
        let source_identity = match self.source_identity {
            Scope::Off => None,
            Scope::ServiceAccount => Some(qualified_name(pod.namespace, pod.service_account)),
            Scope::Pod => Some(qualified_name(pod.namespace, pod.name)),
        };
        let (external_id, session_name) = (self.external_id(pod)?, self.session_name(pod, &arn));
        Ok(RoleRequest { arn, external_id, session_name, tags: self.tags(pod), source_identity })
    }

    fn external_id(&self, pod: &PodFacts<'_>) -> Result<Option<String>, &'static str> {
        let Some(prefix) = &self.external_id_prefix else {
            return match pod.external_id.is_none_or(is_external_id) {
                true => Ok(pod.external_id.map(str::to_owned)),
                false => Err("its external ID is not 2 to 1224 letters, digits and _+=,.@:/-"),
            };
        };
        let own = format!("{prefix}/{}/{}", pod.namespace, pod.service_account);
        match pod.external_id.is_none_or(|it| it == own) {
            true => Ok(Some(own)),
            false => {
                Err("it names an external ID, which --external-id-prefix forbids; remove that annotation")
            }
        }
    }

    fn session_name(&self, pod: &PodFacts<'_>, arn: &str) -> String {
        let mut name = match (&self.naming, pod.session_name) {
            // Trust policies rely on the namespace in this name, so the pod may not choose another.
            (SessionNaming::Pod, _) => return qualified_name(pod.namespace, pod.name),
            (_, Some(chosen)) => return kiam_session_name(chosen),
            (SessionNaming::Fixed(name), None) => return name.clone(),
            (SessionNaming::Node, None) => {
                format!("{:x}-{}", short_hash(pod.node), role_name(arn)).replace(|it| !is_plain(it), "_")
            }
        };
        name.truncate(MAX_NAME_LEN);
        name
    }

    fn tags(&self, pod: &PodFacts<'_>) -> Vec<(Cow<'static, str>, String)> {
        let all = [
            (Scope::ServiceAccount, "eks-cluster-arn", self.cluster_arn.as_deref()),
            (Scope::ServiceAccount, "eks-cluster-name", self.cluster_name.as_deref()),
            (Scope::ServiceAccount, "kubernetes-namespace", Some(pod.namespace)),
            (Scope::ServiceAccount, "kubernetes-service-account", Some(pod.service_account)),
            (Scope::Pod, "kubernetes-pod-name", Some(pod.name)),
            (Scope::Pod, "kubernetes-pod-uid", Some(pod.uid)),
        ];
        let wanted = all.into_iter().filter(|(scope, ..)| *scope <= self.tags);
        wanted.filter_map(|(_, key, value)| Some((key.into(), value?.to_owned()))).collect()
    }
}

/// The session name that kiam makes of an annotation, or of its flag `--session`.
pub fn kiam_session_name(chosen: &str) -> String {
    let mut name = format!("kiam-{chosen}").replace(|it| !is_plain(it), "-");
    // kiam cuts a name that is too long to one character less than the limit.
    name.truncate(if name.len() > MAX_NAME_LEN { MAX_NAME_LEN - 1 } else { MAX_NAME_LEN });
    name
}

/// `NAMESPACE@NAME`, shortened to fit.
fn qualified_name(namespace: &str, name: &str) -> String {
    let whole = format!("{namespace}@{name}");
    let mut name = whole.replace(|character| !is_plain(character), "_");
    if name.len() > MAX_NAME_LEN {
        // The names of one workload's pods differ only at the end, so a hash replaces what is cut off. No object's
        // name contains `=`, so the result cannot equal that of an object with a short name.
        let suffix = format!("={:08x}", short_hash(&whole));
        name.replace_range(MAX_NAME_LEN - suffix.len().., &suffix);
    }
    name
}

/// 32-bit FNV-1a, which kube2iam uses in session names. It is easy to collide, so no access decision may rest on it.
pub fn short_hash(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Whether STS allows the character in a session name.
pub(crate) fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_+=,.@-".contains(character)
}

pub(crate) fn is_external_id(text: &str) -> bool {
    (2..=1224).contains(&text.len()) && text.chars().all(|it| is_plain(it) || ":/".contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn web() -> PodFacts<'static> {
        // kube2iam hashes this node's name to 69ca5ad.
        PodFacts {
            namespace: "shop",
            name: "web",
            service_account: "app",
            node: "10.0.0.108",
            ..PodFacts::default()
        }
    }

    fn name(naming: SessionNaming, pod: PodFacts<'_>, role: &str) -> String {
        SessionSettings { naming, ..SessionSettings::default() }.session_name(&pod, role)
    }

    #[test]
    fn session_names_fit_sts_and_still_differ() {
        assert_eq!(name(SessionNaming::Node, web(), "team/app"), "69ca5ad-app");
        assert_eq!(name(SessionNaming::Node, web(), &"r".repeat(64)).len(), 64);
        assert_eq!(name(SessionNaming::Pod, web(), "app"), "shop@web");
        let long = |n| {
            name(SessionNaming::Pod, PodFacts { name: &format!("{}-{n}", "w".repeat(70)), ..web() }, "app")
        };
        let [one, two] = [1, 2].map(long);
        assert!(one != two && one.len() == 64 && one.starts_with("shop@www"), "{one} {two}");
    }

    #[test]
    fn kiams_annotation_names_the_session_unless_that_names_the_namespace() {
        let pod = PodFacts { session_name: Some("a b/ü"), ..web() };
        assert_eq!(name(SessionNaming::Node, pod, "app"), "kiam-a-b--");
        assert_eq!(name(SessionNaming::Fixed("kiam-kiam".into()), pod, "app"), "kiam-a-b--");
        assert_eq!(name(SessionNaming::Pod, pod, "app"), "shop@web");
        assert_eq!([59, 60].map(|len| kiam_session_name(&"a".repeat(len)).len()), [64, 63]);
    }

    #[test]
    fn an_external_id_that_sts_would_refuse_is_never_sent() {
        for id in ["x", "a b", "a&RoleArn=b", &"x".repeat(1225)] {
            assert!(
                SessionSettings::default().external_id(&PodFacts { external_id: Some(id), ..web() }).is_err()
            );
        }
    }

    #[test]
    fn with_a_prefix_a_pod_cannot_choose_its_external_id() {
        let settings =
            SessionSettings { external_id_prefix: Some("prod".into()), ..SessionSettings::default() };
        let id = |external_id| settings.external_id(&PodFacts { external_id, ..web() }).ok().flatten();
        let own = Some("prod/shop/app".to_owned());
        assert_eq!([None, Some("prod/shop/app"), Some("prod/bank/app")].map(id), [own.clone(), own, None]);
    }

    #[test]
    fn pods_share_a_request_only_within_the_scope_that_it_names() {
        let others = [
            PodFacts { name: "other", ..web() },
            PodFacts { service_account: "other", name: "other", ..web() },
            PodFacts { namespace: "other", ..web() },
        ];
        for (scope, expected) in
            [(Scope::Off, [true; 3]), (Scope::ServiceAccount, [true, false, false]), (Scope::Pod, [false; 3])]
        {
            let tagged = SessionSettings { tags: scope, ..SessionSettings::default() };
            let identified = SessionSettings { source_identity: scope, ..SessionSettings::default() };
            for settings in [tagged, identified] {
                let request = |pod| settings.request(&pod, "app".into()).unwrap();
                assert_eq!(others.map(|pod| request(pod) == request(web())), expected, "{settings:?}");
            }
        }
    }
}
