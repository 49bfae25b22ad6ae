//! The real CNI plugin that gives a pod its `hostPort`.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use testbed::{Protocol, Target};

use crate::fixture::{Fixture, TARGET_PORT};

/// Maps these ports of the node to the other pod. `settings` are further fields of the plugin's configuration.
#[track_caller]
pub fn add(fixture: &Fixture, sandbox: &str, ports: &[Target], mut settings: Value) {
    let mapping = |target: &Target| {
        let protocol = if target.protocol == Protocol::Tcp { "tcp" } else { "udp" };
        json!({"hostPort": target.address.port(), "containerPort": TARGET_PORT, "protocol": protocol})
    };
    let address = |ip| json!({"address": ipnet::IpNet::from(ip).to_string(), "interface": 0});
    for (field, value) in [
        ("cniVersion", json!("1.0.0")),
        ("name", json!("pods")),
        ("type", json!("portmap")),
        ("runtimeConfig", json!({"portMappings": Vec::from_iter(ports.iter().map(mapping))})),
        (
            "prevResult",
            json!({
                "cniVersion": "1.0.0",
                "interfaces": [{"name": "eth0", "sandbox": "/run/netns/other"}],
                "ips": Vec::from_iter(fixture.other.ips().into_iter().map(address)),
            }),
        ),
    ] {
        settings[field] = value;
    }
    let mut command = Command::new("/usr/lib/cni/portmap");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).envs([
        ("PATH", fixture.mode.back_end().path()),
        ("CNI_COMMAND", "ADD"),
        ("CNI_CONTAINERID", sandbox),
        ("CNI_NETNS", "/run/netns/other"),
        ("CNI_IFNAME", "eth0"),
        ("CNI_PATH", "/usr/lib/cni"),
    ]);
    let mut plugin = fixture.node.namespace().spawn(&mut command).unwrap();
    plugin.stdin.take().unwrap().write_all(settings.to_string().as_bytes()).unwrap();
    let output = plugin.wait_with_output().unwrap();
    assert!(output.status.success(), "portmap failed: {}", String::from_utf8_lossy(&output.stdout));
}
