//! Says who the server takes us for, and what that identity lacks.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Client, Failure};

/// The watches start together, so their denials come within this time and can share one message.
const GATHERING: Duration = Duration::from_millis(500);
const ADMINISTRATORS: [&str; 2] = ["system:masters", "kubeadm:cluster-admins"];

/// The requests that are being denied.
#[derive(Default)]
pub(crate) struct Denials {
    /// By what is being watched, since two watches may want the same right.
    current: Mutex<BTreeMap<String, Denial>>,
    /// Told when a denial ends, since the others have probably ended too.
    pub lifted: Notify,
}

struct Denial {
    right: String,
    /// What is lost without it, if the daemon can do without.
    optional_for: Option<&'static str>,
    user: Option<String>,
    is_reported: bool,
}

impl Client {
    /// Asks who the server takes us for, as a SelfSubjectReview. Servers before 1.28 cannot say.
    pub async fn review_self(&self) -> Result<serde_json::Value, Failure> {
        let review =
            serde_json::json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" });
        self.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &review).await
    }

    /// Logs who the server says we are, if it does.
    pub async fn log_identity(&self) {
        let mut backoff = crate::backoff::Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        let answer = loop {
            match self.review_self().await {
                Ok(answer) => break answer,
                Err(failure) if matches!(failure.code(), Some(400 | 403..=415)) => {
                    return tracing::info!(
                        "The API server does not say who we are, which does no harm: {failure}"
                    );
                }
                Err(failure) => tokio::time::sleep(backoff.next().max(failure.retry_after())).await,
            }
        };
        let user = answer["status"]["userInfo"]["username"].as_str().unwrap_or_default();
        let groups = answer["status"]["userInfo"]["groups"].as_array().into_iter().flatten();
        let groups: Vec<_> = groups.filter_map(serde_json::Value::as_str).collect();
        tracing::info!(groups = groups.join(","), "Authenticated as {user}");
        let owner = match groups.iter().any(|group| ADMINISTRATORS.contains(group)) {
            true => "an administrator's",
            false if is_node(user) => "a kubelet's",
            false => return,
        };
        let role = self.0.options.cluster_role;
        tracing::warn!(
            "{user} is {owner} identity; give this daemon its own ServiceAccount, bound to {role}"
        );
    }

    pub(crate) fn note_denial(
        &self,
        watch: &str,
        right: String,
        optional_for: Option<&'static str>,
        failure: &Failure,
    ) {
        let mut current = self.0.denials.current.lock();
        if current.contains_key(watch) {
            return;
        }
        current.insert(
            watch.to_owned(),
            Denial { right, optional_for, user: denied_user(failure), is_reported: false },
        );
        let client = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(GATHERING).await;
            client.report_denials();
        });
    }

    pub(crate) fn note_access(&self, watch: &str) {
        if self.0.denials.current.lock().remove(watch).is_some() {
            tracing::info!("Access to {watch} is granted now");
            self.0.denials.lifted.notify_waiters();
        }
    }

    fn report_denials(&self) {
        let mut current = self.0.denials.current.lock();
        let fresh = current
            .values_mut()
            .filter_map(|it| (!std::mem::replace(&mut it.is_reported, true)).then_some(&*it));
        let fresh: Vec<_> = fresh.collect();
        let Some(first) = fresh.first() else { return };
        let mut rights: Vec<_> = fresh.iter().map(|denial| denial.right.as_str()).collect();
        rights.sort_unstable();
        rights.dedup();
        let lacks =
            format!("{} may not {}", first.user.as_deref().unwrap_or("This identity"), rights.join(", "));
        let mend = mend(first.user.as_deref(), self.0.options.cluster_role);
        match fresh.iter().map(|denial| denial.optional_for).collect::<Option<Vec<_>>>() {
            Some(losses) => tracing::warn!("{lacks}. Going on without {}. {mend}", losses.join(" or ")),
            None => tracing::error!("{lacks}. Nothing on this node changes until that is granted. {mend}"),
        }
    }
}

fn is_node(user: &str) -> bool {
    user.starts_with("system:node:")
}

/// Every authorizer's denial reads `... User "NAME" cannot ...`.
fn denied_user(failure: &Failure) -> Option<String> {
    let Failure::Refused { message, .. } = failure else { return None };
    Some(message.split_once("User \"")?.1.split_once("\" cannot ")?.0.to_owned())
}

fn mend(user: Option<&str>, role: &str) -> String {
    // Named after the subject, since a binding for another may exist already.
    let binding = |subject: &str| {
        let name = subject.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        format!("kubectl create clusterrolebinding nodegate:{name} --clusterrole={role}")
    };
    // Binding these would widen the rights of every kubelet, or of everyone.
    let Some(user) = user.filter(|user| !is_node(user) && *user != "system:anonymous") else {
        return format!(
            "Do not widen its rights; run this daemon under a ServiceAccount of its own, and bind that: \
             {} --serviceaccount=NAMESPACE:NAME",
            binding("NAME")
        );
    };
    let subject = match user.strip_prefix("system:serviceaccount:") {
        Some(account) => format!("--serviceaccount={}", shell_word(account)),
        None => format!("--user={}", shell_word(user)),
    };
    format!(
        "To grant it, with no restart: {} {subject}",
        binding(user.trim_start_matches("system:serviceaccount:"))
    )
}

fn shell_word(text: &str) -> String {
    let is_plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || ":@._-/".contains(character));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binding_fits_the_kind_of_identity() {
        let mend = |user| mend(Some(user), "system:node-proxier");
        assert!(mend("system:serviceaccount:kube-system:proxy").ends_with(
            "kubectl create clusterrolebinding nodegate:kube-system-proxy --clusterrole=system:node-proxier \
             --serviceaccount=kube-system:proxy"
        ));
        assert!(mend("it's; rm").ends_with(r"--user='it'\''s; rm'"));
        for shared in ["system:node:worker", "system:anonymous"] {
            assert!(mend(shared).contains("ServiceAccount of its own") && !mend(shared).contains("--user"));
        }
    }
}
