//! `--print`: the static pod or the systemd unit that runs the relay on a node.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use kubeconfig::ServerUrl;

use crate::options::{DEFAULT_STATE_DIR, Options};

/// A way to run the relay before the kubelet needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Deployment {
    /// A manifest for the kubelet's static pod folder
    StaticPod,
    /// A systemd unit
    Systemd,
}

/// Why the flags cannot be written into a file.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum DeploymentError {
    #[error("--api-server: {0}")]
    ApiServer(#[from] kubeconfig::UrlError),
    #[error("{flag} is {path:?}; give the absolute path that it has on the node")]
    Path { flag: &'static str, path: PathBuf },
}

/// The file that runs the relay with `options`, with instructions in its first comment. `image` is for a static pod.
pub fn deployment(kind: Deployment, options: &Options, image: &str) -> Result<String, DeploymentError> {
    let arguments = arguments(options)?;
    let (install, body) = match kind {
        Deployment::StaticPod => (
            "Save this as /etc/kubernetes/manifests/nodegate-relay.yaml.",
            static_pod(options, &arguments, image),
        ),
        Deployment::Systemd => (
            "Save this as /etc/systemd/system/nodegate-relay.service, and run\n# `systemctl enable --now nodegate-relay`.",
            systemd(options, &arguments),
        ),
    };
    let mut server = options.listen;
    if server.ip().is_unspecified() {
        server.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(format!(
        "# {install}
# Then give each client's kubeconfig, such as /etc/kubernetes/kubelet.conf, these lines
# in its cluster entry, and restart the client. The API servers' certificates do not
# name the relay's address, so the second is needed too.
#
#     server: https://{server}
#     tls-server-name: kubernetes.default.svc
{body}"
    ))
}

fn arguments(options: &Options) -> Result<Vec<String>, DeploymentError> {
    let mut arguments = vec!["relay".to_owned(), format!("--listen={}", options.listen)];
    for server in &options.api_servers {
        arguments.push(format!("--api-server={}", ServerUrl::parse(server, true)?));
    }
    if let Some(kubeconfig) = &options.kubeconfig {
        for (flag, path) in [("--kubeconfig", kubeconfig), ("--state-dir", &options.state_dir)] {
            let text = path.to_str().filter(|it| path.is_absolute() && !it.contains(char::is_control));
            let text = text.ok_or_else(|| DeploymentError::Path { flag, path: path.clone() })?;
            arguments.push(format!("{flag}={text}"));
        }
    }
    arguments.extend(options.no_api_discovery.then(|| "--no-api-discovery".to_owned()));
    arguments.extend(options.status_address.map(|address| format!("--status-address={address}")));
    arguments.extend((options.verbosity > 0).then(|| format!("--v={}", options.verbosity)));
    Ok(arguments)
}

/// Quotes any text for YAML, in which every JSON string is valid.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn static_pod(options: &Options, arguments: &[String], image: &str) -> String {
    // `$` is doubled, because the kubelet would expand $(NAME).
    let arguments: String =
        arguments.iter().map(|it| format!("\n    - {}", quoted(&it.replace('$', "$$")))).collect();
    // A kubeconfig on the node is readable only by root. Without one, the relay uses no files and runs as nobody.
    let (user, files) = options.kubeconfig.as_ref().map_or((65534, String::new()), |kubeconfig| {
        let [kubeconfig, state] =
            [kubeconfig, &options.state_dir].map(|path| quoted(&path.to_string_lossy()));
        let files = format!(
            "      # Under SELinux the default type may not use the node's files.
      seLinuxOptions: {{type: spc_t, level: s0}}
    # Add any file that the kubeconfig refers to.
    volumeMounts:
    - {{name: kubeconfig, mountPath: {kubeconfig}, readOnly: true}}
    - {{name: state, mountPath: {state}}}
  volumes:
  - {{name: kubeconfig, hostPath: {{path: {kubeconfig}, type: File}}}}
  - {{name: state, hostPath: {{path: {state}, type: DirectoryOrCreate}}}}
"
        );
        (0, files)
    });
    format!(
        "apiVersion: v1
kind: Pod
metadata:
  name: nodegate-relay
  namespace: kube-system
  labels:
    app.kubernetes.io/name: nodegate
    app.kubernetes.io/component: relay
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  tolerations:
  - operator: Exists
  containers:
  - name: relay
    image: {image}
    imagePullPolicy: IfNotPresent
    command: [/usr/local/bin/nodegate]
    args:{arguments}
    resources:
      requests: {{cpu: 10m, memory: 16Mi}}
    securityContext:
      runAsUser: {user}
      allowPrivilegeEscalation: false
      capabilities: {{drop: [ALL]}}
      readOnlyRootFilesystem: true
      seccompProfile: {{type: RuntimeDefault}}
{files}",
        image = quoted(image)
    )
}

fn systemd(options: &Options, arguments: &[String]) -> String {
    // systemd expands `%` in every setting, and `$` in ExecStart, unless they are doubled.
    let word = |text: &str| {
        let text = text.replace('%', "%%");
        if text.contains([' ', '"', '\'', '\\', ';']) {
            format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
        } else {
            text
        }
    };
    let command: Vec<_> = arguments.iter().map(|argument| word(&argument.replace('$', "$$"))).collect();
    let access = match &options.kubeconfig {
        None => "DynamicUser=yes".to_owned(),
        Some(_) if options.state_dir == Path::new(DEFAULT_STATE_DIR) => "StateDirectory=nodegate".to_owned(),
        Some(_) => format!("ReadWritePaths={}", word(&format!("-{}", options.state_dir.display()))),
    };
    format!(
        "[Unit]
Description=nodegate relay to the Kubernetes API servers
After=network.target
Before=kubelet.service
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/local/bin/nodegate {command}
Restart=always
RestartSec=1
OOMScoreAdjust=-999
CapabilityBoundingSet=
NoNewPrivileges=yes
ProtectSystem=strict
{access}

[Install]
WantedBy=multi-user.target
",
        command = command.join(" ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(kubeconfig: &str) -> Options {
        Options {
            api_servers: vec!["203.0.113.1:6443".into()],
            listen: "127.0.0.1:7443".parse().unwrap(),
            kubeconfig: Some(kubeconfig.into()),
            no_api_discovery: false,
            state_dir: DEFAULT_STATE_DIR.into(),
            status_address: None,
            verbosity: 2,
        }
    }

    #[test]
    fn special_characters_are_escaped_in_a_static_pod() {
        let text =
            deployment(Deployment::StaticPod, &options("/etc/a: {b} \"c\" #$(D)"), "x\nprivileged: true")
                .unwrap();
        let pod: serde_json::Value = yaml::documents(text.as_bytes(), "pod").unwrap().remove(0);
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["image"], "x\nprivileged: true");
        assert_eq!(container["args"][3], "--kubeconfig=/etc/a: {b} \"c\" #$$(D)");
        assert_eq!(container["args"][5], "--v=2");
        assert_eq!(container["securityContext"]["seLinuxOptions"]["type"], "spc_t");
        assert_eq!(pod["spec"]["volumes"][0]["hostPath"]["path"], "/etc/a: {b} \"c\" #$(D)");
    }

    #[test]
    fn special_characters_are_escaped_in_a_unit() {
        let text = deployment(Deployment::Systemd, &options("/etc/50% \"$off\""), "").unwrap();
        assert!(
            text.contains(r#" --api-server=https://203.0.113.1:6443 "--kubeconfig=/etc/50%% \"$$off\"" "#),
            "{text}"
        );
    }

    #[test]
    fn a_relative_path_or_one_with_a_newline_is_refused() {
        for path in ["relative", "/etc/a\nUser=root"] {
            assert!(
                deployment(Deployment::Systemd, &options(path), "")
                    .unwrap_err()
                    .to_string()
                    .contains("absolute path")
            );
        }
    }
}
