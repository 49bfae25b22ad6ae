//! Mistakes that would otherwise show only on a node, or never.

use crate::{HEADER, manifests};

/// Flags, and then what the message holds.
const CASES: &str = r#"
--api-server=a.example | --image
--image=a | --api-server is missing
IAM --style=configmap | --api-server is missing
--image=a --api-server=https://10.96.0.1 | add --not-cluster-ip
--image=a --api-server=[fd00:10:96::1]:443 | looks like the kubernetes Service
--image=a --api-server=https://kubernetes.default.svc.cluster.local | looks like the kubernetes Service
--image=a --api-server=http://a.example | plain HTTP
--image=a --api-server=a.example:70000 | its port is not
--image=a --api-server=203.0.113:6443 | no machine's name or address
--image=a --api-server=0.0.0.0:6443 | no machine's name or address
--image=a --api-server=a.example/$(A) | a plain path
--image=a --api-server=a.example?a=b | a plain path
--image=a --api-server=a.example/a --style=in-cluster | use --style configmap
--image=a --api-server=https://me:secret@a.example | it holds a user name
--image=a --api-server= | not an API server's URL
--image=https://a.example/b --api-server=a | it takes no scheme
--image=a.example/B --api-server=a | lower-case
--image=a: --api-server=a | its tag
PROXY --namespace=Kube_System | --namespace: "Kube_System" is not valid
PROXY --image-pull-secret=a/b | --image-pull-secret
PROXY --node-selector=stage | write KEY=VALUE
PROXY --node-selector=stage!=1 | exact value
PROXY --node-selector=stage==1 | "=1" is not a valid value
PROXY --node-selector=a/b/c=1 | "a/b/c" is not a valid key
PROXY --node-selector=a=1,a=2 | two values
PROXY --node-selector=kubernetes.io/os=windows | Linux alone
PROXY --toleration=a:noschedule | write NoSchedule
PROXY --toleration==b | "" is not a valid key
PROXY --toleration= | name a key or an effect
PROXY --env=A | write NAME=VALUE
PROXY --env=1=a | --env: "1" is not valid
PROXY --startup-taint=a | add --component iam
PROXY --config=/absent | /absent
PROXY --style=static-pod --node-selector=a=b | cannot place a static pod
PROXY --style=static-pod --image-pull-secret=a | cannot use a Secret
PROXY -- --proxy-mod=ipvs | did you mean --proxy-mode?
PROXY -- --cluster-cidr=a | --cluster-cidr is 'a'
PROXY -- --detect-local-mode=BridgeInterface --pod-bridge-interface=a/b | as `ip link` shows it
PROXY -- --cleanup | exit at once
PROXY -- --kubeconfig /etc/kubernetes/kubelet.conf | would replace the identity
PROXY -- --api_server=a | put it before --
PROXY -- --hostname-override=$(NODE) | there is no variable "NODE"
PROXY -- --metrics-bind-address=0.0.0.0:80 | port 80 with NET_ADMIN alone
IAM --node-selector=a=b | --allow-uncovered-nodes
IAM --toleration=:NoSchedule | --allow-uncovered-nodes
IAM --startup-taint=a=b:NoSchedule | the taint's key alone
IAM --startup-taint=a'||true||' | the taint's key alone
IAM --style=static-pod | for the proxy alone
IAM --config=/dev/stdin | --config is the proxy's
IAM -- --startup-taint=a | put it before --
IAM -- --api-token=secret | would replace the identity
IAM -- --nod=a | a similar argument exists: '--node'
IAM -- --host-interface=cali* | names no interface
IAM -- --iam-role-session-ttl=1s | from 7m30s to 6h
IAM -- --init-only | exit at once
IAM -- --help | exit at once
PROXY --iam-server | --component iam
IAM -- --sts-rate=3 | a flag of the credentials servers
IAM -- --iam-server-namespace=a | follows from --iam-server
IAM --iam-server-nodes=role=trusted | a worker can give itself the label
IAM --iam-server-nodes=node.kubernetes.io/trusted=true | a worker can give itself the label
IAM --iam-server --env=AWS_ACCESS_KEY_ID=a | on every worker
IAM --iam-server -- --auto-discover-default-role | --auto-discover-default-role
IAM --iam-server -- --listen-port=443 | from 1024 up
IAM --iam-server -- --metrics-port=8182 | the agent listens on port 8182 too
IAM --iam-server -- --key-rotation=1000h | from 1s to 48h
IAM -- --pod-roles=false --service-account-roles=false | --pod-roles
IAM -- --hub-role=arn:aws:iam::123:hub | --hub-role is not a role's ARN
IAM -- --auto-discover-base-arn --hub-role=hub --iam-role-session-ttl=1h | 30m
"#;

#[test]
fn each_mistake_is_refused_with_its_cause_and_prints_no_object() {
    for (flags, cause) in CASES.trim().lines().map(|line| line.split_once(" | ").unwrap()) {
        let outcome = manifests(flags, HEADER);
        outcome.assert_refused(cause);
        assert!(!outcome.stderr.contains("secret@") && !outcome.stderr.contains("=secret"), "{outcome:?}");
    }
}

#[test]
fn mistakes_are_reported_together_and_safe_to_print() {
    let outcome = manifests("--image=\u{1b}[2J --component=iam --namespace=\u{7} -- --\u{1b}[2J", "");
    assert_eq!(outcome.stderr.lines().count(), 3, "{outcome:?}");
    assert!(!outcome.stderr.contains(['\u{1b}', '\u{7}']), "{outcome:?}");
}

#[test]
fn an_address_that_only_resembles_the_cluster_ip_is_accepted() {
    for servers in ["203.0.113.1:6443", "127.0.0.1", "kubernetes.example", "203.0.113.1 --not-cluster-ip"] {
        manifests(&format!("--image=a --api-server={servers}"), "").success();
    }
}
