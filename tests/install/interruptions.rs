//! Kills each command right after one of its writes, and has another run take it from there.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;
use testbed::{eventually, kubeconfig, scratch_file};

use crate::world::{CONFIG_MAPS, KUBE_PROXY, V1, V2, World, with_world};

/// `kubectl proxy`, which lets the test see the requests.
const PLAIN_API: &str = "127.0.0.1:8001";

/// Every sixth write by default. `NODEGATE_KILL_STRIDE=1` takes each.
fn kill_points() -> impl Iterator<Item = usize> {
    let stride =
        std::env::var("NODEGATE_KILL_STRIDE").map_or(6, |it| it.parse().expect("a stride is a number"));
    (5..).step_by(stride)
}

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn a_killed_run_leaves_every_node_served_and_can_be_finished_either_way() {
    with_world(2, |world| {
        let _proxy = start_plain_api(world);
        let stock = world.snapshot();
        world.install(V1, &[]).expect(0, &[]);
        let installed = world.snapshot();
        let record = [format!("{CONFIG_MAPS}/nodegate-proxy-install")];
        let finish = |is_forward: bool| {
            eventually("each node has one daemon", || match world.daemons() {
                images if images.iter().all(|it| [V1, KUBE_PROXY].contains(&it.as_str())) => Ok(()),
                images => Err(images),
            });
            if is_forward {
                world.install(V1, &[]).expect(0, &[]);
                assert_eq!(world.daemons(), [V1; 2]);
                assert!(world.changes_since(&installed).iter().all(|path| record.contains(path)));
            } else {
                world.uninstall(&[]).expect(0, &[]);
                assert_eq!(world.daemons(), [KUBE_PROXY; 2]);
                world.assert_unchanged(&stock);
            }
            for history in world.take_histories() {
                let starts = history.iter().filter(|it| it.contains(':')).count();
                assert!(starts <= 2, "a daemon was restarted for nothing: {history:?}");
                let last = history.iter().rposition(|it| it == V1).unwrap_or(0);
                assert!(
                    is_forward
                        || !history.contains(&V1.to_owned())
                        || history[last..].contains(&"hand-back".to_owned())
                );
            }
        };
        world.take_histories();
        let mut kills = 0;
        for (round, point) in kill_points().enumerate() {
            let mut was_killed = false;
            for is_forward in [false, true] {
                let command =
                    if is_forward { world.install_command(V1, &[]) } else { world.uninstall_command(&[]) };
                was_killed |= kill_after(world, command, if is_forward { point } else { point - 4 });
                // Every other time, the operator first runs the opposite command.
                if round % 2 == 1 {
                    finish(!is_forward);
                }
                finish(is_forward);
            }
            if !was_killed {
                break;
            }
            kills += 1;
        }
        assert!(kills >= 3, "only {kills} runs were killed");
    });
}

#[test]
fn a_killed_upgrade_still_rolls_back_and_a_later_run_supersedes_an_earlier() {
    with_world(2, |world| {
        let _proxy = start_plain_api(world);
        world.install(V1, &[]).expect(0, &[]);
        world.machine("n2", |machine| machine.crashing_image = Some(V2));
        let is_replacing = |head: &str| head.starts_with("DELETE") && !head.contains("-check-");
        assert!(
            interrupt(world, world.install_command(V2, &[]), is_replacing, |child| child
                .kill()
                .expect("kill it"))
            .is_none()
        );
        world.await_daemons(&[V2, V1]);
        world.install(V2, &[]).expect(1, &["An earlier run did not finish", "rolled back"]);
        assert_eq!(world.daemons(), [V1; 2]);

        let is_node_update = |head: &str| head.starts_with("PATCH /api/v1/nodes/");
        let overtake = |_: &mut Child| world.install(V1, &[]).expect(0, &[]);
        assert_eq!(interrupt(world, world.uninstall_command(&[]), is_node_update, overtake), Some(1));
        world.install(V1, &[]).expect(0, &["Nothing to do."]);
        assert_eq!(world.daemons(), [V1; 2]);
    });
}

/// A real server throttles only under a load that a test cannot time, so a front gives the 429.
#[test]
fn a_429_on_the_first_request_is_retried_after_the_delay_that_it_asks_for() {
    with_world(1, |world| {
        let _api = start_plain_api(world);
        let mut is_first = true;
        let code = run_behind_front(world, world.uninstall_command(&[]), |client, _| {
            let (_, answer) = relay(client)?;
            let throttled = b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 2\r\ncontent-length: 0\r\n\r\n";
            Some(if std::mem::take(&mut is_first) { throttled.to_vec() } else { answer })
        });
        assert_eq!((code, is_first), (Some(0), false));
    });
}

/// Kills the command as soon as it has begun to change its first node.
pub fn kill_at_canary(world: &World<'_>, command: Command) {
    let _proxy = start_plain_api(world);
    let is_first_change = |head: &str| {
        head.starts_with("PATCH /api/v1/nodes/")
            || head.starts_with("DELETE") && head.contains("/pods/") && !head.contains("-check-")
    };
    assert_eq!(interrupt(world, command, is_first_change, |child| child.kill().expect("kill it")), None);
}

/// Kills the command as soon as it has deleted a pod of this DaemonSet.
pub fn kill_at_pod_of(world: &World<'_>, command: Command, daemon_set: &str) {
    let (_proxy, pods) = (start_plain_api(world), format!("/pods/{daemon_set}-"));
    let is_deletion =
        |head: &str| head.starts_with("DELETE") && head.contains(&pods) && !head.contains("-check-");
    assert_eq!(interrupt(world, command, is_deletion, |child| child.kill().expect("kill it")), None);
}

fn start_plain_api(world: &World<'_>) -> testbed::Daemon {
    let mut command = Command::new("kubectl");
    command.arg("proxy").arg("--kubeconfig").arg(world.cluster.admin_kubeconfig());
    let proxy = world.cluster.gateway().start("kubectl proxy", &mut command);
    proxy.wait_for_log(PLAIN_API);
    proxy
}

/// Returns whether it got as far as that write.
fn kill_after(world: &World<'_>, command: Command, mut writes: usize) -> bool {
    let is_fatal = |head: &str| {
        let is_write =
            !head.starts_with("GET") && !head.contains("dryRun") && !head.contains("accessreviews");
        writes -= usize::from(is_write);
        writes == 0
    };
    let code = interrupt(world, command, is_fatal, |child| child.kill().expect("kill it"));
    assert!(code.is_none_or(|code| code == 0), "it ended with {code:?}");
    code.is_none()
}

/// Relays the command's requests one at a time, and calls `act` once the server has carried out the first for which
/// `is_the_moment` holds. Returns the exit code.
fn interrupt(
    world: &World<'_>,
    command: Command,
    mut is_the_moment: impl FnMut(&str) -> bool + Send,
    act: impl FnOnce(&mut Child) + Send,
) -> Option<i32> {
    let mut act = Some(act);
    run_behind_front(world, command, |client, child| {
        let (head, answer) = relay(client)?;
        if let Some(act) = act.take_if(|_| is_the_moment(&head)) {
            act(child);
        }
        Some(answer)
    })
}

/// Runs the command against a server at which `answer` serves one request at a time. Returns the exit code.
fn run_behind_front(
    world: &World<'_>,
    mut command: Command,
    mut answer: impl FnMut(&mut TcpStream, &mut Child) -> Option<Vec<u8>> + Send,
) -> Option<i32> {
    world.cluster.gateway().run(|| {
        let listener = TcpListener::bind("127.0.0.1:0").expect("listen");
        listener.set_nonblocking(true).expect("set a socket option");
        let server = format!("http://{}", listener.local_addr().expect("it is bound"));
        command.env("KUBECONFIG", scratch_file(&kubeconfig(json!({"server": server}), json!({}))));
        let mut child = command.stdout(Stdio::null()).spawn().expect("start nodegate");
        loop {
            if let Some(status) = child.try_wait().expect("ask after nodegate") {
                return status.code();
            }
            let Ok((mut client, _)) = listener.accept() else {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            };
            let Some(answer) = answer(&mut client, &mut child) else { continue };
            drop(client.write_all(&answer).and_then(|()| client.shutdown(Shutdown::Both)));
        }
    })
}

/// Returns the request's first line and the whole answer.
fn relay(client: &mut TcpStream) -> Option<(String, Vec<u8>)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        client.read_exact(&mut byte).ok()?;
        head.push(byte[0]);
    }
    let head = String::from_utf8_lossy(&head).replacen("\r\n", "\r\nconnection: close\r\n", 1);
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body).ok()?;
    let mut server = TcpStream::connect(PLAIN_API.parse::<SocketAddr>().ok()?).ok()?;
    let mut answer = Vec::new();
    server
        .write_all(&[head.as_bytes(), &body].concat())
        .and_then(|()| server.read_to_end(&mut answer))
        .ok()?;
    Some((head.lines().next()?.to_owned(), answer))
}
