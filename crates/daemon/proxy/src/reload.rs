//! Notices that the configuration file has changed.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use proxy_config::{Config, Invocation};
use tokio::sync::watch;

use crate::metrics::Metrics;

/// How often the file is read. Polling sees every kind of change, including a ConfigMap's swap of symlinks.
const INTERVAL: Duration = Duration::from_secs(3);
/// How long a new version must stay the same before it is used, since a half-written file may be valid too.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// The fields that cannot change without a restart: the proxy's identity, its node name and its API encoding.
const FIXED: [&str; 4] = [
    "clientConnection.kubeconfig",
    "clientConnection.contentType",
    "clientConnection.acceptContentTypes",
    "hostnameOverride",
];

fn content(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    // Opening a pipe would block.
    std::fs::metadata(path).ok().filter(std::fs::Metadata::is_file)?;
    std::fs::File::open(path).ok()?.take(8 << 20).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Validates each new version of the file, and reports it or, with `--reload-config`, publishes it. This blocks, so that
/// a disk that hangs holds up only the calling thread.
pub fn follow(invocation: Invocation, current: watch::Sender<Arc<Config>>, metrics: Arc<Metrics>) {
    let Some(path) = invocation.config_file.as_deref().filter(|path| path.is_file()) else { return };
    // The first round validates the file again, in case it changed just after it was loaded.
    let (mut seen, mut validated) = (content(path), None);
    loop {
        std::thread::sleep(if validated.as_ref() == Some(&seen) { INTERVAL } else { SETTLE_TIME });
        if std::mem::replace(&mut seen, content(path)) != seen || validated.as_ref() == Some(&seen) {
            continue;
        }
        validated = Some(seen.clone());
        let (is_invalid, is_pending) = match invocation.load() {
            Ok(loaded) => (false, consider(&invocation, loaded, &current, path)),
            Err(error) => {
                tracing::error!("The changed configuration is invalid, so the old one stays in use: {error}");
                (true, false)
            }
        };
        metrics.config_invalid.set(is_invalid.into());
        metrics.config_pending.set(is_pending.into());
    }
}

/// Applies a valid new version, or logs why it is not applied. Returns whether it is pending a restart.
fn consider(
    invocation: &Invocation,
    loaded: proxy_config::Loaded,
    current: &watch::Sender<Arc<Config>>,
    path: &Path,
) -> bool {
    let changed = current.borrow().changed_fields(&loaded.config);
    if changed.is_empty() {
        return false;
    }
    loaded.log_messages().iter().for_each(|message| tracing::warn!("{message}"));
    let (path, fields) = (path.display(), changed.join(", "));
    if let Some(fixed) = changed.iter().find(|field| FIXED.contains(field)) {
        tracing::warn!(
            "{path} changed ({fields}) and is pending a restart, since {fixed} cannot change while running"
        );
    } else if invocation.reload_config {
        tracing::info!("{path} changed ({fields}); applying it");
        current.send_replace(Arc::new(loaded.config));
        return false;
    } else {
        tracing::warn!(
            "{path} changed ({fields}); it is valid and pending a restart. --reload-config applies changes live"
        );
    }
    true
}
