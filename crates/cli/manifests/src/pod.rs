//! The pod, which is the same in a DaemonSet and in a file for the kubelet.

use model::Component;
use serde_json::{Value, json};

use crate::daemon::{Daemon, HOST_IDENTITY_FOLDER};
use crate::json::without_empty;
use crate::{BOOT_GUARD, Settings, Style, XTABLES_LOCK, placement};

/// A static pod can have no ConfigMap, so its configuration is in this annotation, which it mounts.
pub(crate) const CONFIG_ANNOTATION: &str = "nodegate/config";
/// The value of `system-node-critical`, which no API server fills in for a static pod.
const NODE_CRITICAL: u32 = 2_000_001_000;

pub(crate) fn spec(settings: &Settings, daemon: &Daemon) -> Value {
    let is_static = settings.style == Style::StaticPod;
    let (mut volumes, mut mounts): (Vec<_>, Vec<_>) = own_volumes(settings, daemon).into_iter().unzip();
    volumes.extend(settings.volumes.iter().map(|it| it.json().clone()));
    mounts.extend(settings.volume_mounts.iter().map(|it| it.json().clone()));
    let boot_guard = (settings.component == Component::Iam && settings.guards_boot).then(|| {
        // All of /etc is mounted, because a node without systemd has no /etc/systemd and the pod would not start.
        volumes.push(json!({"name": BOOT_GUARD, "hostPath": {"path": "/etc", "type": "Directory"}}));
        [boot_guard(settings, daemon)]
    });
    let secrets: Vec<_> = settings.image_pull_secrets.iter().map(|name| json!({"name": name})).collect();
    without_empty(json!({
        "serviceAccountName": (!is_static).then(|| settings.component.object_name()),
        "hostNetwork": true,
        "enableServiceLinks": false,
        "priorityClassName": Some(&settings.priority_class_name).filter(|name| !name.is_empty()),
        "priority": is_static.then_some(NODE_CRITICAL),
        "nodeSelector": (!is_static).then(|| placement::node_selector(settings)),
        "affinity": settings.affinity,
        "tolerations": placement::tolerations(settings),
        "imagePullSecrets": secrets,
        "initContainers": boot_guard,
        "containers": [daemon_container(settings, daemon, &mounts)],
        "volumes": volumes,
    }))
}

/// The container declares no ports. They would become host ports, and keep the pod off a node until the old daemon
/// has left it.
fn daemon_container(settings: &Settings, daemon: &Daemon, mounts: &[Value]) -> Value {
    let probe = |path: Option<&str>, period: u8, failures: u8| {
        let target =
            without_empty(json!({"host": daemon.probe_host, "port": daemon.probe_port, "path": path}));
        let kind = if path.is_some() { "httpGet" } else { "tcpSocket" };
        json!({kind: target, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    // The agent's /healthz fails while the metadata service is down. A restart would then only lose the cached
    // credentials, so its liveness probe just opens the port.
    let liveness_path = (settings.component == Component::Proxy).then_some("/livez");
    let probes = [Some(probe(Some("/readyz"), 2, 3)), Some(probe(liveness_path, 10, 6))];
    container(settings, daemon, settings.component.name(), &[], probes, mounts)
}

/// Writing a systemd unit amounts to root on the node. So only this init container may, and it opens no port.
fn boot_guard(settings: &Settings, daemon: &Daemon) -> Value {
    let flags = ["--guard-boot", "--boot-report=/dev/termination-log"];
    let mount = json!({"name": BOOT_GUARD, "mountPath": iam_config::HOST_ETC});
    container(settings, daemon, BOOT_GUARD, &flags, [None, None], &[mount])
}

fn container(
    settings: &Settings,
    daemon: &Daemon,
    name: &str,
    further_flags: &[&str],
    [readiness, liveness]: [Option<Value>; 2],
    mounts: &[Value],
) -> Value {
    without_empty(json!({
        "name": name,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [model::BINARY],
        "args": Vec::from_iter(daemon.arguments.iter().map(String::as_str).chain(further_flags.iter().copied())),
        "env": daemon.environment,
        "envFrom": settings.env_from,
        "resources": settings.resources,
        "readinessProbe": readiness,
        "livenessProbe": liveness,
        "securityContext": {
            // Kubernetes gives added capabilities only to a process that runs as root.
            "runAsUser": 0,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]},
            "readOnlyRootFilesystem": true,
            "seccompProfile": {"type": "RuntimeDefault"},
            // Under SELinux the default type may neither have nftables' modules loaded nor write the node's files.
            "seLinuxOptions": {"type": "spc_t", "level": "s0"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }))
}

/// nodegate's own volumes, each with its mount.
fn own_volumes(settings: &Settings, daemon: &Daemon) -> Vec<(Value, Value)> {
    let volume = |name: &str, kind: &str, source: Value, path: &str, is_read_only: bool| {
        let name = format!("nodegate-{name}");
        let mount = json!({"name": name, "mountPath": path, "readOnly": is_read_only.then_some(true)});
        (json!({"name": name, kind: source}), without_empty(mount))
    };
    let on_host = |path: &str, kind: &str| json!({"path": path, "type": kind});
    let is_static = settings.style == Style::StaticPod;
    let state = match settings.component {
        Component::Proxy => proxy_config::DEFAULT_STATE_DIR,
        Component::Iam => iam_config::DEFAULT_STATE_DIR,
    };

    let mut volumes = vec![volume("state", "hostPath", on_host(state, "DirectoryOrCreate"), state, false)];
    if settings.component == Component::Proxy {
        // The container's own /proc/sys is read-only.
        volumes.push(volume(
            "sysctls",
            "hostPath",
            on_host("/proc/sys/net", "Directory"),
            "/host/proc/sys/net",
            false,
        ));
        if settings.volume_mounts.iter().all(|mount| mount.mount_path != XTABLES_LOCK) {
            let source = on_host(XTABLES_LOCK, "FileOrCreate");
            volumes.push(volume("xtables-lock", "hostPath", source, XTABLES_LOCK, false));
        }
    }
    if is_static {
        // The folder is mounted, since a mounted file would not show a renewed kubeconfig.
        let source = on_host(HOST_IDENTITY_FOLDER, "Directory");
        volumes.push(volume("identity", "hostPath", source, HOST_IDENTITY_FOLDER, true));
    }
    if daemon.server.is_some() {
        let (folder, file) = iam_config::SERVER_TOKEN_PATH.rsplit_once('/').unwrap_or_default();
        // The kubelet cannot renew a token while the API is down, so it is as long-lived as the kubelet allows.
        let token = json!({"audience": iam_config::SERVER_NAME, "expirationSeconds": 86_400, "path": file});
        volumes.push(volume(
            "server-token",
            "projected",
            json!({"sources": [{"serviceAccountToken": token}]}),
            folder,
            true,
        ));
    }
    if let Some(map) = &daemon.config_map {
        let field = json!({"fieldPath": format!("metadata.annotations['{CONFIG_ANNOTATION}']")});
        let (kind, source) = match is_static {
            true => ("downwardAPI", json!({"items": [{"path": "config.conf", "fieldRef": field}]})),
            false => ("configMap", json!({"name": map.name})),
        };
        volumes.push(volume("config", kind, source, "/etc/nodegate", true));
    }
    volumes
}
