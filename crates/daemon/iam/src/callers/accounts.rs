//! The roles that ServiceAccounts name.

use std::collections::BTreeMap;

use client::Event;
use iam_config::{ACCOUNT_ROLE_KEY, Account};
use serde::{Deserialize, Serialize};

use crate::pod::{Pod, bounded};

/// A ServiceAccount's namespace and name, and its role annotation.
pub type AccountRecord = (String, String, Option<String>);
type Roles = BTreeMap<String, BTreeMap<String, Option<String>>>;

/// What is known of the cluster's ServiceAccounts. The variants' names are part of the state file's format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Accounts {
    /// The first list has not arrived.
    #[default]
    Pending,
    /// They are not read, because a flag says so or because RBAC denies it.
    Unread,
    /// Each one's role annotation, by namespace and name. Those without one are kept too, to tell them from those
    /// that the watch has not delivered yet.
    Known(Roles),
}

impl Accounts {
    pub fn record(api::ServiceAccount { metadata }: &api::ServiceAccount) -> Option<AccountRecord> {
        Some((
            metadata.namespace.clone(),
            metadata.name.clone(),
            metadata.annotations.get(ACCOUNT_ROLE_KEY).map(|it| bounded(it)),
        ))
    }

    pub fn is_pending(&self) -> bool {
        *self == Self::Pending
    }

    pub fn is_unread(&self) -> bool {
        *self == Self::Unread
    }

    pub fn of(&self, pod: &Pod) -> Account<'_> {
        match self {
            // A static pod has no ServiceAccount.
            _ if pod.service_account.is_empty() => Account::NoRole,
            Self::Unread => Account::NoRole,
            Self::Pending => Account::Unknown,
            Self::Known(roles) => match roles.get(&pod.namespace).and_then(|it| it.get(&pod.service_account))
            {
                Some(role) => role.as_deref().map_or(Account::NoRole, Account::Role),
                None => Account::Unknown,
            },
        }
    }

    /// Only the ServiceAccounts of these pods.
    pub fn used_by(&self, pods: &[Pod]) -> Self {
        let Self::Known(roles) = self else { return self.clone() };
        Self::known(pods.iter().filter_map(|Pod { namespace, service_account: name, .. }| {
            Some((namespace.clone(), name.clone(), roles.get(namespace)?.get(name)?.clone()))
        }))
    }

    pub fn apply(&mut self, event: Event<AccountRecord>) {
        match (event, self) {
            (Event::Listed(all, _), this) => *this = Self::known(all),
            (Event::Changed(_, Some((namespace, name, role))), Self::Known(roles)) => {
                roles.entry(namespace).or_default().insert(name, role);
            }
            (Event::Changed(metadata, None), Self::Known(roles)) => {
                let mut others = roles.remove(&metadata.namespace).unwrap_or_default();
                others.remove(&metadata.name);
                roles.extend((!others.is_empty()).then_some((metadata.namespace, others)));
            }
            (Event::Unavailable { is_denied: true }, this) => *this = Self::Unread,
            _ => {}
        }
    }

    fn known(records: impl IntoIterator<Item = AccountRecord>) -> Self {
        let mut roles = Roles::new();
        for (namespace, name, role) in records {
            roles.entry(namespace).or_default().insert(name, role);
        }
        Self::Known(roles)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_denial_means_that_no_account_names_a_role() {
        let pod = Pod { namespace: "shop".into(), service_account: "web".into(), ..Pod::default() };
        let mut accounts = Accounts::default();
        accounts.apply(Event::Unavailable { is_denied: false });
        assert_eq!(accounts.of(&pod), Account::Unknown);
        accounts.apply(Event::Unavailable { is_denied: true });
        assert_eq!(accounts.of(&pod), Account::NoRole);
        accounts.apply(Event::Listed(vec![("shop".into(), "web".into(), Some("app".into()))], String::new()));
        accounts.apply(Event::Unavailable { is_denied: false });
        assert_eq!(accounts.of(&pod), Account::Role("app"));
    }
}
