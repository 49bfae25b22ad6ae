//! Asks a proxy for a stream to a server.

use std::net::IpAddr;

use http::StatusCode;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Stream;
use super::connection::send_http1;
use super::proxies::{Protocol, ProxyUrl};
use crate::ServerUrl;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const WANTS_LOGIN: &str = "it wants another user and password; put them in its URL";

/// Turns `stream`, which leads to `proxy`, into one that leads to `server`.
pub async fn open(stream: Stream, proxy: &ProxyUrl, server: &ServerUrl) -> Outcome<Stream> {
    match proxy.protocol {
        Protocol::Http | Protocol::Https => connect(stream, proxy, server).await,
        Protocol::Socks5 => socks5(stream, proxy, server).await,
    }
}

async fn connect(stream: Stream, proxy: &ProxyUrl, server: &ServerUrl) -> Outcome<Stream> {
    let mut request = http::Request::connect(server.authority()).header(HOST, server.authority());
    if let Some(authorization) = proxy.authorization() {
        request = request.header(PROXY_AUTHORIZATION, authorization);
    }
    let answer = send_http1(stream, request.body(Full::default())?).await?;
    match answer.status() {
        status if status.is_success() => Ok(Box::new(TokioIo::new(hyper::upgrade::on(answer).await?))),
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(WANTS_LOGIN.into()),
        status => {
            Err(format!("it answered {status}; let it reach the server, or add that to NO_PROXY").into())
        }
    }
}

/// RFC 1928, with the passwords of RFC 1929. Unlike hyper's client, it leaves it to the proxy whether to ask for
/// the password, and sends an IPv6 address as one.
async fn socks5(mut stream: Stream, proxy: &ProxyUrl, server: &ServerUrl) -> Outcome<Stream> {
    const VERSION: u8 = 5;
    const NO_LOGIN: u8 = 0;
    const LOGIN: u8 = 2;
    const CONNECT: u8 = 1;
    const IPV4: u8 = 1;
    const NAME: u8 = 3;
    const IPV6: u8 = 4;

    let methods: &[u8] = if proxy.login.is_some() { &[NO_LOGIN, LOGIN] } else { &[NO_LOGIN] };
    match (exchange(&mut stream, &[&[VERSION], &counted(methods)?]).await?, &proxy.login) {
        ([VERSION, NO_LOGIN], _) => {}
        ([VERSION, LOGIN], Some((user, password))) => {
            let [_, status] = exchange(&mut stream, &[&[1], &counted(user)?, &counted(password)?]).await?;
            if status != 0 {
                return Err(WANTS_LOGIN.into());
            }
        }
        ([VERSION, _], _) => return Err(WANTS_LOGIN.into()),
        _ => return Err("it does not speak SOCKS5; check the scheme of its URL".into()),
    }
    let (kind, place) = match server.address().map(|address| address.ip()) {
        Some(IpAddr::V4(address)) => (IPV4, address.octets().to_vec()),
        Some(IpAddr::V6(address)) => (IPV6, address.octets().to_vec()),
        None => (NAME, counted(server.host().as_bytes())?),
    };
    let request: [&[u8]; 3] = [&[VERSION, CONNECT, 0, kind], &place, &server.port().to_be_bytes()];
    // The reply ends with the proxy's own address and port.
    let address_len = match exchange(&mut stream, &request).await? {
        [VERSION, 0, _, IPV4] => 4,
        [VERSION, 0, _, IPV6] => 16,
        [VERSION, 0, _, NAME] => stream.read_u8().await?.into(),
        [_, code, ..] => {
            return Err(
                format!("it answered code {code}; let it reach the server, or add that to NO_PROXY").into()
            );
        }
    };
    stream.read_exact(&mut vec![0; address_len + 2usize]).await?;
    Ok(stream)
}

async fn exchange<const LEN: usize>(stream: &mut Stream, parts: &[&[u8]]) -> Outcome<[u8; LEN]> {
    stream.write_all(&parts.concat()).await?;
    let mut reply = [0; LEN];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}

/// The bytes, after one that gives their number.
fn counted(bytes: &[u8]) -> Outcome<Vec<u8>> {
    let len = u8::try_from(bytes.len()).map_err(|_| "SOCKS5 takes names and passwords of up to 255 bytes")?;
    Ok([&[len], bytes].concat())
}
