//! Waits while another nodegate proxy owns the node's rules.

use proxy_config::Config;
use runtime::ownership::{self, Owner};
use runtime::server::{self, Connections};
use serde_json::json;

use crate::events::Recorder;
use crate::web::Port;

/// Returns once this process is the owner. Until then it writes nothing and lists nothing, so what it then writes is no
/// older than what the last owner wrote.
pub async fn acquire(config: &Config, events: &Recorder) {
    let mut has_waited = false;
    while let Err(owner) = ownership::try_acquire("proxy", config.health_address().port()).await {
        if !std::mem::replace(&mut has_waited, true) {
            let note = "Another nodegate proxy is running on this node, so this one waits until it stops. A node needs \
                        only one: delete one of their DaemonSets or units";
            events.warn_of_node("RivalProxy", note);
        }
        wait_for_exit(owner, config).await;
    }
    if has_waited {
        tracing::info!("The other nodegate proxy has stopped, so this one takes over");
    }
}

/// Meanwhile this answers probes as live and not ready, unless that would take the owner's port.
async fn wait_for_exit(mut owner: Owner, config: &Config) {
    let has_own_port = owner.health_port().await.is_some_and(|port| port != config.health_address().port());
    let listener = has_own_port.then(|| Port::Health.listen(config).ok());
    let body = json!({ "ready": false, "waitingFor": ["another nodegate proxy to stop"] });
    let probes = async {
        let Some(listener) = listener.flatten() else { return std::future::pending().await };
        let answer = move |path: &str| server::health_response(path == "/livez", body.to_string());
        server::serve(listener, Connections::default(), answer).await
    };
    tokio::select! {
        () = owner.stopped() => {}
        () = probes => {}
    }
}
