//! The pod, which is the same in a DaemonSet and in a file for the kubelet.

use serde_json::{Value, json};

use crate::daemon::{Daemon, HOST_IDENTITY_FOLDER};
use crate::{BOOT_GUARD, Component, Settings, Style, XTABLES_LOCK, placement};

/// A static pod can have no ConfigMap, so it carries its configuration here and mounts that.
pub(crate) const CONFIG_ANNOTATION: &str = "nodegate/config";
/// The value of `system-node-critical`, which no API server fills in for a static pod.
const NODE_CRITICAL: u32 = 2_000_001_000;

pub(crate) fn spec(settings: &Settings, daemon: &Daemon) -> Value {
    let is_static = settings.style == Style::StaticPod;
    let (mut volumes, mut mounts): (Vec<_>, Vec<_>) = own_volumes(settings, daemon).into_iter().unzip();
    volumes.extend_from_slice(&settings.volumes);
    mounts.extend_from_slice(&settings.volume_mounts);
    let container = container(settings, daemon, &mounts);
    let boot_guard = (settings.component == Component::Iam && settings.guards_boot).then(|| {
        // A folder below it would keep the pod from starting on a node that lacks that folder.
        volumes.push(json!({"name": BOOT_GUARD, "hostPath": {"path": "/etc", "type": "Directory"}}));
        [boot_guard(&container, daemon)]
    });
    let secrets: Vec<_> = settings.image_pull_secrets.iter().map(|name| json!({"name": name})).collect();
    without_empty(json!({
        "serviceAccountName": (!is_static).then(|| settings.component.object_name()),
        "hostNetwork": true,
        "enableServiceLinks": false,
        "priorityClassName": "system-node-critical",
        "priority": is_static.then_some(NODE_CRITICAL),
        "nodeSelector": (!is_static).then(|| placement::node_selector(settings)),
        "affinity": settings.affinity,
        "tolerations": placement::tolerations(settings),
        "imagePullSecrets": secrets,
        "initContainers": boot_guard,
        "containers": [container],
        "volumes": volumes,
    }))
}

/// It declares no ports. They would become host ports, and keep it off a node until its predecessor has left.
fn container(settings: &Settings, daemon: &Daemon, mounts: &[Value]) -> Value {
    let probe = |path: Option<&str>, period: u8, failures: u8| {
        let target =
            without_empty(json!({"host": daemon.probe_host, "port": daemon.probe_port, "path": path}));
        let kind = if path.is_some() { "httpGet" } else { "tcpSocket" };
        json!({kind: target, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    // The agent's /healthz follows the metadata service, and a restart would only lose the cached credentials.
    let liveness_path = (settings.component == Component::Proxy).then_some("/livez");
    without_empty(json!({
        "name": settings.component.name(),
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["/usr/local/bin/nodegate"],
        "args": daemon.arguments,
        "env": daemon.environment,
        "envFrom": settings.env_from,
        "resources": settings.resources,
        "readinessProbe": probe(Some("/readyz"), 2, 3),
        "livenessProbe": probe(liveness_path, 10, 6),
        "securityContext": {
            // Capabilities do not reach any other user's process.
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

/// Whoever may write a systemd unit is root on the node, so only this container may, and it serves nobody.
fn boot_guard(main: &Value, daemon: &Daemon) -> Value {
    let own = ["--guard-boot", "--boot-report=/dev/termination-log"];
    let mut container = main.clone();
    container["name"] = BOOT_GUARD.into();
    container["args"] = daemon.arguments.iter().map(String::as_str).chain(own).collect();
    container["volumeMounts"] = json!([{"name": BOOT_GUARD, "mountPath": iam::HOST_ETC}]);
    (container["readinessProbe"], container["livenessProbe"]) = (Value::Null, Value::Null);
    without_empty(container)
}

/// Each with its mount.
fn own_volumes(settings: &Settings, daemon: &Daemon) -> Vec<(Value, Value)> {
    let volume = |name: &str, kind: &str, source: Value, path: &str, is_read_only: bool| {
        let name = format!("nodegate-{name}");
        let mount = json!({"name": name, "mountPath": path, "readOnly": is_read_only.then_some(true)});
        (json!({"name": name, kind: source}), without_empty(mount))
    };
    let on_host = |path: &str, kind: &str| json!({"path": path, "type": kind});
    let (state, is_static) = (settings.component.state_folder(), settings.style == Style::StaticPod);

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
        if settings.volume_mounts.iter().all(|mount| mount["mountPath"] != XTABLES_LOCK) {
            let source = on_host(XTABLES_LOCK, "FileOrCreate");
            volumes.push(volume("xtables-lock", "hostPath", source, XTABLES_LOCK, false));
        }
    }
    if is_static {
        // The folder and not the file, so that a renewed kubeconfig is seen.
        let source = on_host(HOST_IDENTITY_FOLDER, "Directory");
        volumes.push(volume("identity", "hostPath", source, HOST_IDENTITY_FOLDER, true));
    }
    if daemon.config.is_some() || settings.style == Style::ConfigMap {
        let field = json!({"fieldPath": format!("metadata.annotations['{CONFIG_ANNOTATION}']")});
        let (kind, source) = match is_static {
            true => ("downwardAPI", json!({"items": [{"path": "config.conf", "fieldRef": field}]})),
            false => ("configMap", json!({"name": settings.component.object_name()})),
        };
        volumes.push(volume("config", kind, source, "/etc/nodegate", true));
    }
    volumes
}

/// Drops the keys of `object` that say nothing.
pub(crate) fn without_empty(mut object: Value) -> Value {
    if let Some(entries) = object.as_object_mut() {
        entries.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    }
    object
}
