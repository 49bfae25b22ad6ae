//! The `iam` part: serving AWS credentials to a node full of pods, compared with nginx serving the same bytes.

mod burst;
mod load;
mod pods;

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::json;
use testbed::iam::{self, Agent, Aws, ServerSetUp, metadata_address};
use testbed::{Api, Cluster, Daemon, Family, Node, Object, Pod, eventually};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::table::Table;
use pods::{NAMESPACE, credentials_path};

const PODS: usize = 250;
const ACCOUNT: &str = "iam";
/// A pause after the agent starts, in which it fetches every pod's credentials.
const SETTLE_TIME: Duration = Duration::from_secs(3);

pub fn run(options: &Options) -> Table {
    let contenders = options.contenders(&[Contender::Nginx]);
    let mut table = Table::new(format!("Credentials for {PODS} pods"), &contenders);
    let (cluster, aws, node, pods) = set_up();
    let mut agent = Agent::new(&cluster, &aws, &node, &options.nodegate, ACCOUNT);
    for repeat in 0..options.repeats(Part::Iam) {
        agent.unset("namespace-restrictions").set("rate-limit", 0).start();
        thread::sleep(SETTLE_TIME);
        let mut answers: Vec<_> = pods.iter().map(credentials).collect();
        load::measure(&mut table, Contender::Nodegate, agent.daemon().pid(), &pods);
        agent.daemon().stop();
        if contenders.contains(&Contender::Nginx) {
            let nginx = start_nginx(&node, &answers.swap_remove(0));
            load::measure(&mut table, Contender::Nginx, nginx.pid(), &pods);
        }
        let node = cluster.add_node(&format!("burst-{repeat}"));
        let mut agent = Agent::new(&cluster, &aws, &node, &options.nodegate, ACCOUNT);
        agent.unset("namespace-restrictions").start();
        thread::sleep(SETTLE_TIME);
        burst::measure(&mut table, &cluster, &aws, &node);
    }
    table
}

/// The plain agent, one with a credentials server and an earlier release, in turns on one node.
pub fn cached_answers(options: &Options) -> Table {
    let (cluster, aws, node, pods) = set_up();
    let servers = ServerSetUp::apply(&cluster, &aws, &options.nodegate, "servers");
    let mut server = servers.server(&cluster.add_node("trusted"));
    server.unset("namespace-restrictions").start();
    let plain = |binary| Agent::new(&cluster, &aws, &node, binary, ACCOUNT);
    let mut agents =
        vec![(Contender::Nodegate, plain(&options.nodegate)), (Contender::WithServer, servers.agent(&node))];
    agents.extend(options.previous.as_ref().map(|binary| (Contender::Previous, plain(binary))));
    let contenders = Vec::from_iter(agents.iter().map(|(contender, _)| *contender));
    let mut table = Table::new(format!("Cached credentials for {PODS} pods, by set-up"), &contenders);
    for _ in 0..options.repeats(Part::IamServer) {
        for (contender, agent) in &mut agents {
            agent.set("namespace-restrictions", true).set("rate-limit", 0).start();
            thread::sleep(SETTLE_TIME);
            pods.iter().for_each(|pod| drop(credentials(pod)));
            load::measure(&mut table, *contender, agent.daemon().pid(), &pods);
            agent.daemon().stop();
        }
    }
    table.uncompared()
}

/// A node full of pods, each with a role of its own.
fn set_up() -> (Cluster, Aws, Node, Vec<Pod>) {
    let cluster = Cluster::start(1);
    let aws = Aws::start(&cluster);
    let accounts = json!({"apiGroups": [""], "resources": ["serviceaccounts"], "verbs": ["list", "watch"]});
    iam::grant(cluster.api(), ACCOUNT, &[accounts]);
    add_open_namespace(cluster.api(), NAMESPACE);
    let node = cluster.add_node("full");
    let add_pod = |number| {
        let pod = node.add_pod(&format!("pod-{number:03}"));
        let object = iam::pod_object(NAMESPACE, pod.name(), node.name(), Some(pod.name()));
        cluster.api().create(object.with(iam::running_at(&pod)));
        pod
    };
    let pods = (0..PODS).map(add_pod).collect();
    (cluster, aws, node, pods)
}

/// Creates a namespace that allows every role.
pub fn add_open_namespace(api: &Api, name: &str) {
    iam::add_namespace(api, name);
    let allow_all = json!({"metadata": {"annotations": {"iam.amazonaws.com/allowed-roles": r#"["*"]"#}}});
    api.request("PATCH", &format!("/api/v1/namespaces/{name}"), Some(&allow_all)).expect("annotate");
}

fn credentials(pod: &Pod) -> String {
    eventually("a pod has credentials", || {
        match pod.http_get(metadata_address(Family::V4), &credentials_path(pod)) {
            Ok(answer) if answer.status == 200 => Ok(answer.body),
            other => Err(other),
        }
    })
}

/// Starts nginx on the stopped agent's port, so that the agent's redirect rules now send the pods to nginx.
fn start_nginx(node: &Node, body: &str) -> Daemon {
    let (file, port) = (env::temp_dir().join("nginx.conf"), Agent::PORT);
    let config = format!(
        "daemon off; master_process off; user root; pid /run/nginx.pid; events {{ worker_connections 1024; }}
         http {{
           access_log off; keepalive_requests 1000000; default_type text/plain;
           server {{ listen {port}; return 200 '{body}'; }}
         }}"
    );
    fs::write(&file, config).expect("write nginx's configuration");
    fs::create_dir_all("/var/lib/nginx").expect("create nginx's folder, which the seal hides");
    let nginx = node.start("nginx", Command::new("nginx").args(["-e", "stderr", "-c"]).arg(file));
    let answer = eventually("nginx listens", || node.http_get((Ipv4Addr::LOCALHOST, port), "/"));
    assert_eq!(answer.body, body);
    nginx
}
