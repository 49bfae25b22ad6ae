//! Reports the permissions that a daemon lacks, once each, with the command that grants them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Failure;

/// A denial is reported after this delay. The watches start together, so their denials then share one message.
const REPORT_DELAY: Duration = Duration::from_millis(500);

/// The watches that are getting 403.
#[derive(Default)]
pub struct Denials {
    /// Keyed by the watch's name, since two watches may need the same permission.
    current: Mutex<BTreeMap<String, Denial>>,
    /// Notified when one watch gains access. The others have probably gained it too, and should retry at once.
    pub granted: Notify,
}

pub struct Denial {
    /// A verb and a resource, such as `list nodes`.
    permission: String,
    /// The feature that is lost, if the daemon can run without the permission.
    optional_for: Option<&'static str>,
    user: Option<String>,
    is_reported: bool,
}

impl Denial {
    pub fn new(permission: String, optional_for: Option<&'static str>, failure: &Failure) -> Self {
        Self { permission, optional_for, user: denied_user(failure), is_reported: false }
    }
}

impl Denials {
    /// Reports `denial` soon, unless `watch` was already being denied. `role` is the ClusterRole to recommend.
    pub fn add(self: &Arc<Self>, watch: &str, denial: Denial, role: &'static str) {
        if let Entry::Vacant(entry) = self.current.lock().entry(watch.to_owned()) {
            entry.insert(denial);
            let denials = Arc::clone(self);
            tokio::spawn(async move {
                tokio::time::sleep(REPORT_DELAY).await;
                denials.report(role);
            });
        }
    }

    /// Records that `watch` has access.
    pub fn remove(&self, watch: &str) {
        if self.current.lock().remove(watch).is_some() {
            tracing::info!("Access to {watch} is granted now");
            self.granted.notify_waiters();
        }
    }

    fn report(&self, role: &str) {
        let mut current = self.current.lock();
        let mut new: Vec<_> = current.values_mut().filter(|denial| !denial.is_reported).collect();
        new.iter_mut().for_each(|denial| denial.is_reported = true);
        let Some(user) = new.first().map(|denial| denial.user.as_deref()) else { return };
        let permissions: BTreeSet<_> = new.iter().map(|denial| denial.permission.as_str()).collect();
        let lacks =
            format!("{} may not {}", user.unwrap_or("This identity"), Vec::from_iter(permissions).join(", "));
        let fix = fix(user, role);
        match new.iter().map(|denial| denial.optional_for).collect::<Option<Vec<_>>>() {
            Some(features) => tracing::warn!("{lacks}. Going on without {}. {fix}", features.join(" or ")),
            None => tracing::error!("{lacks}. Nothing on this node changes until that is granted. {fix}"),
        }
    }
}

/// Whether `user` is a kubelet.
pub fn is_node(user: &str) -> bool {
    user.starts_with("system:node:")
}

/// The user that a 403 names, for the log only. A Status has no field for the user, but with every authorizer its
/// message reads `... User "NAME" cannot ...`.
fn denied_user(failure: &Failure) -> Option<String> {
    let Failure::Refused { message, .. } = failure else { return None };
    Some(message.split_once("User \"")?.1.split_once("\" cannot ")?.0.to_owned())
}

/// How to bind `role` to `user`, with the kubectl command.
fn fix(user: Option<&str>, role: &str) -> String {
    // The binding is named after its subject, since another subject may already have one.
    let binding = |subject: &str| {
        let name = subject.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        format!("kubectl create clusterrolebinding nodegate:{name} --clusterrole={role}")
    };
    // A binding for a kubelet's or the anonymous user would give the permissions to that whole node, or to
    // everyone.
    let Some(user) = user.filter(|user| !is_node(user) && *user != "system:anonymous") else {
        return format!(
            "Do not widen its permissions; run this daemon under a ServiceAccount of its own, and bind that: \
             {} --serviceaccount=NAMESPACE:NAME",
            binding("NAME")
        );
    };
    let subject = match user.strip_prefix("system:serviceaccount:") {
        Some(account) => format!("--serviceaccount={}", shell_quote(account)),
        None => format!("--user={}", shell_quote(user)),
    };
    format!(
        "To grant it, with no restart: {} {subject}",
        binding(user.trim_start_matches("system:serviceaccount:"))
    )
}

/// Quotes `text` for a shell, if necessary.
fn shell_quote(text: &str) -> String {
    let is_plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || ":@._-/".contains(character));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binding_fits_the_kind_of_identity() {
        let fix = |user| fix(Some(user), "system:node-proxier");
        assert!(fix("system:serviceaccount:kube-system:proxy").ends_with(
            "kubectl create clusterrolebinding nodegate:kube-system-proxy --clusterrole=system:node-proxier \
             --serviceaccount=kube-system:proxy"
        ));
        assert!(fix("it's; rm").ends_with(r"--user='it'\''s; rm'"));
        for shared in ["system:node:worker", "system:anonymous"] {
            assert!(fix(shared).contains("ServiceAccount of its own") && !fix(shared).contains("--user"));
        }
    }
}
