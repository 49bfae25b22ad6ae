//! Fills a store with namespaces and ServiceAccounts.

use std::time::Duration;

use client::{Client, Event, Query};
use iam_config::{CallerSettings, NamespaceWatch};
use tokio::sync::watch;

use super::accounts::Accounts;
use super::store::{Store, namespace_from_api};

/// Data of up to this age counts as current, because reopening a watch routinely takes a moment.
const WATCH_RENEWAL_TIME: Duration = Duration::from_secs(1);

/// Whether the watches may have missed changes for longer than `age`.
pub fn is_older_than(client: &Client, age: Duration) -> bool {
    client.statistics().data_age > age.max(WATCH_RENEWAL_TIME)
}

/// Fails, with the cause, while the watches are further behind than `--max-staleness` allows.
pub fn check_staleness(client: &Client, settings: &CallerSettings) -> Result<(), &'static str> {
    if settings.max_staleness.is_some_and(|age| is_older_than(client, age)) {
        return Err("the API has been out of reach for longer than --max-staleness");
    }
    Ok(())
}

/// Starts the watches that the settings call for, and returns the store that they fill. The caller adds the pods.
pub fn start_store(client: &Client, settings: &CallerSettings) -> watch::Sender<Store> {
    let store = watch::Sender::new(Store::new(settings));
    if settings.namespaces != NamespaceWatch::Off {
        let (keys, store) = (settings.keys.clone(), store.clone());
        let is_optional = settings.namespaces == NamespaceWatch::Optional;
        tokio::spawn(client.clone().watch(
            Query { optional_for: is_optional.then_some("namespaces in /debug/store"), ..Query::default() },
            move |namespace| Some(namespace_from_api(namespace, &keys)),
            move |event| store.send_modify(|store| store.apply_to_namespaces(event)),
        ));
    }
    if settings.watches_accounts {
        tokio::spawn(watch_accounts(client.clone(), store.clone()));
    }
    store
}

/// A denial means that pods with a role on their ServiceAccount get the default role. So it counts only if pods can be
/// listed, which shows that it is no passing loss of all permissions, and only until the first list.
async fn watch_accounts(client: Client, store: watch::Sender<Store>) {
    drop(store.subscribe().wait_for(|store| store.has_listed_pods).await);
    let query = Query {
        optional_for: Some("roles on ServiceAccounts"),
        is_required_once_listed: true,
        ..Query::default()
    };
    let on_event = |event| {
        store.send_modify(|store| {
            store.has_listed_accounts |= !matches!(event, Event::Unavailable { is_denied: false });
            store.accounts.apply(event);
        });
    };
    client.watch(query, Accounts::record, on_event).await;
}
