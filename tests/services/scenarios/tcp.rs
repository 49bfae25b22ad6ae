//! How conntrack treats TCP connections through a Service.

use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, ipproto, recv, sendto, socket};
use testbed::{EndpointSlice, Family, Service, eventually};

use crate::harness::{Fixture, TARGET_PORT};

scenarios![half_closed_connections_are_tracked_for_an_hour, an_out_of_window_segment_resets_nothing];

fn half_closed_connections_are_tracked_for_an_hour(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // An earlier scenario's proxy has changed this from the kernel's default.
    a.node
        .namespace()
        .set_sysctl("netfilter/nf_conntrack_tcp_timeout_close_wait", "60")
        .expect("reset a timeout");
    // Nothing accepts on this listener, so its side stays open. An echo server would close it.
    let listener = b.one.run(|| TcpListener::bind((b.one.ip(Family::V4), 0))).expect("listen");
    let port = listener.local_addr().expect("it is bound").port();
    let web = fixture.apply(Service::new("web").tcp("tcp", 80));
    fixture.apply(EndpointSlice::new(&web, Family::V4, port).endpoints([b.one.endpoint()]));
    fixture.wait_for_sync();

    let stream = a.client.run(|| TcpStream::connect(web.cluster_targets()[0].address)).expect("connect");
    stream.shutdown(Shutdown::Write).expect("close one direction");
    let ip = web.cluster_ip(Family::V4).to_string();
    let seconds_left = eventually("the entry is in CLOSE_WAIT", || {
        let entry = a
            .node
            .exec("conntrack", &["--dump", "--proto", "tcp", "--state", "CLOSE_WAIT", "--orig-dst", &ip]);
        entry.split_whitespace().nth(2).and_then(|seconds| seconds.parse::<u32>().ok()).ok_or(entry)
    });
    assert!((3000..=3600).contains(&seconds_left), "the entry has {seconds_left} s left");
}

/// If conntrack called the segment invalid, it would reach the client untranslated, and the client's reset
/// to that unknown peer would end the backend's side of the connection.
fn an_out_of_window_segment_resets_nothing(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(Service::new("web").tcp("tcp", 80), [b.one.endpoint()]);
    fixture.wait_for_sync();
    let mut flow = a.client.open(web.cluster_targets()[0]).expect("connect");
    let raw = b
        .one
        .run(|| socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::TCP)))
        .expect("open a raw socket");
    flow.ask().expect("the backend answers");

    // The backend has answered, so a copy of the request is waiting.
    let mut packet = [0; 1500];
    let request = loop {
        let (length, _) = recv(&raw, &mut packet, RecvFlags::DONTWAIT).expect("the request was captured");
        let segment = &packet[usize::from(packet[0] & 0x0f) * 4..length];
        if segment[..2] == flow.source_port().to_be_bytes() {
            break segment.to_vec();
        }
    };
    let (IpAddr::V4(backend), IpAddr::V4(client)) = (b.one.ip(Family::V4), a.client.ip(Family::V4)) else {
        unreachable!("both are IPv4 addresses");
    };
    for offset in [-100_000_000, 100_000_000] {
        let segment = stray_reply(&request, offset, backend, client);
        sendto(&raw, &segment, SendFlags::empty(), &SocketAddr::from((client, 0))).expect("send a segment");
        for _ in 0..3 {
            flow.ask().expect("the connection lives on");
        }
    }
}

/// A reply to the segment `request` whose sequence number is off by `offset`.
fn stray_reply(request: &[u8], offset: i32, from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    const FIVE_WORDS_AND_ACK: [u8; 2] = [0x50, 0x10];
    let expected = u32::from_be_bytes([request[8], request[9], request[10], request[11]]);
    let mut segment = [
        &TARGET_PORT.to_be_bytes()[..],
        &request[..2],
        &expected.wrapping_add_signed(offset).to_be_bytes(),
        &request[4..8],
        &FIVE_WORDS_AND_ACK,
        &[0xff, 0xff, 0, 0, 0, 0],
        b"stray\n",
    ]
    .concat();
    let covered = [&from.octets()[..], &to.octets(), &[0, 6, 0, segment.len() as u8], &segment].concat();
    let sum: u32 = covered.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    segment[16..18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    segment
}
