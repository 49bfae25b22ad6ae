//! `nodegate manifests` and the Helm chart: what they print, what they refuse, and what a cluster makes of it.
#![allow(clippy::unwrap_used)]

mod alerts;
mod chart;
mod cluster;
mod config;
mod objects;
mod prometheus;
mod refusals;
mod unprivileged;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_nodegate");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/nodegate");
const IMAGE: &str = "registry.example/nodegate:1";
const SERVER: &str = "https://203.0.113.2:6443";
const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().expect("the program is on PATH; see scripts/prerequisites");
        // One that refuses its arguments does not read.
        let _ = child.stdin.take().unwrap().write_all(input.as_ref());
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    fn objects(self) -> Vec<Value> {
        yaml::documents(self.success().as_bytes(), "output").unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        let is_refused = matches!(self.code, Some(1 | 2)) && self.stdout.is_empty();
        assert!(is_refused && self.stderr.contains(cause), "expected {cause:?}, but got {self:?}");
    }
}

/// Runs the command with the words of `flags`, in which `PROXY` and `IAM` stand for the least that each needs.
fn manifests(flags: &str, input: impl AsRef<[u8]>) -> Outcome {
    let expanded = |word| match word {
        "PROXY" => vec!["--image", IMAGE, "--api-server", SERVER],
        "IAM" => vec!["--image", IMAGE, "--component=iam"],
        _ => vec![word],
    };
    let words = flags.split_whitespace().flat_map(expanded);
    Outcome::of(Command::new(BINARY).env_clear().arg("manifests").args(words), input)
}

#[track_caller]
fn objects(flags: &str) -> Vec<Value> {
    manifests(flags, "").objects()
}

#[track_caller]
fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind}"))
}

/// The DaemonSet's template, or the static pod.
fn pod(objects: &[Value]) -> &Value {
    let last = objects.last().unwrap();
    last.pointer("/spec/template").unwrap_or(last)
}

fn container(objects: &[Value]) -> &Value {
    &pod(objects)["spec"]["containers"][0]
}

/// The objects that the library makes.
fn objects_of(settings: &manifests::Settings) -> Vec<Value> {
    settings.objects().unwrap().iter().map(|object| object.json().clone()).collect()
}

/// A part of a pod, as the type that the settings want.
fn typed<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}
