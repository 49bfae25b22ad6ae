//! Reaching the server through HTTP and SOCKS5 proxies.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use serde_json::json;
use testbed::{Canary, Cluster, Family, Host, Object, scratch_file, sealed, set_hosts};

use crate::harness::{assert_no_secret_logged, first_server, new_proxy, set_kubeconfig};
use crate::peers::{Peers, pod_token};

pub const PASSWORD: &str = "a-long-tunnel-password";
/// `me:` and the password, in base64.
const BASIC: &str = "bWU6YS1sb25nLXR1bm5lbC1wYXNzd29yZA==";

/// Reads a client's proxy handshake, and returns the requested destination and the success reply.
type Handshake = fn(&mut BufReader<&TcpStream>) -> io::Result<(SocketAddr, &'static [u8])>;

#[test]
fn proxies_are_used_as_the_kubeconfig_or_else_the_environment_says() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (canary, server) = (Canary::new(&cluster), &cluster.servers()[0]);
        let host = cluster.add_host("tunnels");
        let http = format!("http://me:{PASSWORD}@{}", serve(&host, connect));
        let socks = format!("socks5://me:{PASSWORD}@{}", serve(&host, socks5));
        let closed = format!("http://{}:1", host.ip(Family::V4));

        for (name, proxy_url, environment) in [
            ("http", Some(&http), vec![("HTTPS_PROXY", closed.as_str())]),
            ("socks", Some(&socks), vec![("NO_PROXY", "*")]),
            ("upper-case", None, vec![("HTTPS_PROXY", &http), ("NO_PROXY", "198.51.100.0/24")]),
            ("lower-case", None, vec![("https_proxy", &socks)]),
        ] {
            let mut proxy = new_proxy(&cluster, name);
            let block_direct = format!("ip saddr {} tcp dport 6443 reject", proxy.node().ip(Family::V4));
            server.host().filter_input(&block_direct);
            let user = json!({"token": proxy.service_account().read("token")});
            set_kubeconfig(&mut proxy, first_server(&cluster).with(json!({"proxy-url": proxy_url})), user);
            for (variable, value) in environment {
                proxy.env(variable, value);
            }
            canary.wait_at(proxy.start().node());
            assert_no_secret_logged(&mut proxy, &[PASSWORD, BASIC]);
        }

        for (name, exception) in [("network", "203.0.113.0/24"), ("everything", "*")] {
            let mut proxy = new_proxy(&cluster, name);
            canary.wait_at(proxy.env("HTTPS_PROXY", &closed).env("NO_PROXY", exception).start().node());
        }

        let mut stuck = new_proxy(&cluster, "stuck");
        stuck.env("HTTPS_PROXY", &closed).start();
        stuck.daemon().wait_for_log(&format!("through the proxy {}:1", host.ip(Family::V4)));
    });
}

#[test]
fn proxy_urls_and_exceptions_are_read_as_go_reads_them() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, server, host) =
            (Peers::new(&cluster), &cluster.servers()[0], cluster.add_host("tunnels"));
        let (address, ipv6) = (host.ip(Family::V4), server.host().ip(Family::V6));
        let (http, socks, open_socks) =
            (serve(&host, connect), serve(&host, socks5), serve(&host, open_socks5));
        let closed = format!("{address}:1");
        set_hosts(&format!("{} a.api.example\n", server.address().ip()));
        let at = |place: &str| {
            let url = format!("https://{place}:6443");
            first_server(&cluster).with(json!({"server": url, "tls-server-name": "kubernetes"}))
        };
        let using = |entry: serde_json::Value, variables: &[(&'static str, &str)]| {
            let variables: Vec<_> =
                variables.iter().map(|(name, value)| (*name, value.to_string())).collect();
            move |proxy: &mut testbed::Proxy| {
                set_kubeconfig(proxy, entry.clone(), pod_token());
                for (name, value) in &variables {
                    proxy.env(name, value);
                }
            }
        };

        for (place, exception) in
            [("a.api.example", "x, API.example:6443"), (&format!("[{ipv6}]"), "2001:db8::1/32")]
        {
            peers.serve(exception, using(at(place), &[("HTTPS_PROXY", &closed), ("no_proxy", exception)]));
        }
        for exception in [".a.api.example", "api.example:443"] {
            let prepare = using(at("a.api.example"), &[("HTTPS_PROXY", &closed), ("NO_PROXY", exception)]);
            peers.refuse(exception, ["proxyconnect", "through the proxy"], prepare);
        }

        for node in &peers.nodes {
            server.host().filter_input(&format!("ip saddr {} tcp dport 6443 reject", node.ip(Family::V4)));
            server.host().filter_input(&format!("ip6 saddr {} tcp dport 6443 reject", node.ip(Family::V6)));
        }
        let pair = cluster.authority().issue(&host, "/CN=tunnels", &[&format!("IP:{address}")]);
        let _haproxy = host.haproxy(&format!(
            "listen tls
               bind :443 ssl crt {}
               server plain {http}
             listen forwarding
               mode http
               bind :80
               option http-no-delay
               http-request deny unless {{ url_beg http://api.example/ }}
               http-request deny unless {{ req.fhdr(proxy-authorization) -m str \"Basic {}\" }}
               http-request set-header Authorization \"Bearer {}\"
               server api {} ssl verify none",
            scratch_file(&(pair.certificate + &pair.key)).display(),
            // `me:p@ss:/`
            "bWU6cEBzczov",
            cluster.api().token("kube-system", "kube-proxy"),
            server.address(),
        ));
        let login = format!("me:{}", PASSWORD.replace('-', "%2D"));
        for (case, entry, url) in [
            ("no scheme", first_server(&cluster), format!("{login}@{http}")),
            ("another scheme, and a path", first_server(&cluster), format!("tcp://{login}@{http}/a")),
            ("the cluster's authority", first_server(&cluster), format!("HTTPS://{login}@{address}")),
            ("IPv6 by SOCKS", at(&format!("[{ipv6}]")), format!("socks5h://{login}@{socks}")),
            ("a password that is not asked for", first_server(&cluster), format!("socks5://me@{open_socks}")),
        ] {
            let [_, mut nodegate] = peers.serve(case, using(entry, &[("HTTPS_PROXY", &url)]));
            assert_no_secret_logged(&mut nodegate, &[PASSWORD, &login, BASIC]);
        }
        let forwarding = format!("me:p@ss:%2F@{address}");
        peers.serve(
            "plain HTTP",
            using(json!({"server": "http://api.example"}), &[("http_proxy", &forwarding)]),
        );

        let url = format!("https://{login}@{address}");
        let other = scratch_file(&testbed::Authority::new(&host).certificate());
        let entry = first_server(&cluster).with(json!({"certificate-authority": other}));
        let reasons =
            ["proxyconnect tcp: tls", ":443: its certificate is not from an authority that we trust"];
        peers.refuse("a proxy that nobody vouches for", reasons, using(entry, &[("HTTPS_PROXY", &url)]));
    });
}

pub fn serve(host: &Host, handshake: Handshake) -> SocketAddr {
    let listener = host.run(|| TcpListener::bind((host.ip(Family::V4), 0))).expect("listen");
    let address = listener.local_addr().expect("the socket is bound");
    let accept = move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || forward(&client, handshake));
        }
    };
    host.run(|| thread::spawn(accept));
    address
}

fn forward(mut client: &TcpStream, handshake: Handshake) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let (destination, reply) = handshake(&mut reader)?;
    let server = TcpStream::connect(destination)?;
    client.write_all(reply)?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &server, &mut client));
        io::copy(&mut reader, &mut &server).and(server.shutdown(Shutdown::Both))
    })
}

pub fn connect(client: &mut BufReader<&TcpStream>) -> io::Result<(SocketAddr, &'static [u8])> {
    let head: Vec<_> = client.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let destination =
        head.first().and_then(|line| line.strip_prefix("CONNECT ")?.split(' ').next()?.parse().ok());
    let is_authorised = head.iter().filter_map(|line| line.split_once(": ")).any(|(name, value)| {
        name.eq_ignore_ascii_case("Proxy-Authorization") && value == format!("Basic {BASIC}")
    });
    Ok((destination.filter(|_| is_authorised).ok_or(io::ErrorKind::InvalidData)?, b"HTTP/1.1 200 OK\r\n\r\n"))
}

/// SOCKS5 (RFC 1928) that requires a password (RFC 1929).
fn socks5(client: &mut BufReader<&TcpStream>) -> io::Result<(SocketAddr, &'static [u8])> {
    choose_method(client, 2)?;
    take::<1>(client)?;
    let (_user, password) = (take_counted(client)?, take_counted(client)?);
    client.get_mut().write_all(&[1, (password != PASSWORD.as_bytes()).into()])?;
    read_destination(client)
}

/// SOCKS5 that offers no authentication.
fn open_socks5(client: &mut BufReader<&TcpStream>) -> io::Result<(SocketAddr, &'static [u8])> {
    choose_method(client, 0)?;
    read_destination(client)
}

fn choose_method(client: &mut BufReader<&TcpStream>, method: u8) -> io::Result<()> {
    take::<1>(client)?;
    let is_offered = take_counted(client)?.contains(&method);
    client.get_mut().write_all(&[5, if is_offered { method } else { 0xff }])
}

fn read_destination(client: &mut BufReader<&TcpStream>) -> io::Result<(SocketAddr, &'static [u8])> {
    let address = match take(client)? {
        [5, 1, 0, 1] => IpAddr::from(take::<4>(client)?),
        [5, 1, 0, 4] => IpAddr::from(take::<16>(client)?),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok(((address, u16::from_be_bytes(take(client)?)).into(), &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]))
}

fn take<const LEN: usize>(client: &mut impl Read) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn take_counted(client: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; take::<1>(client)?[0].into()];
    client.read_exact(&mut bytes).map(|()| bytes)
}
