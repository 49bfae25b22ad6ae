//! Asks a proxy for a tunnel to a server, by HTTP CONNECT or SOCKS5.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::StatusCode;
use kubeconfig::ServerUrl;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::proxies::{Protocol, ProxyUrl};
use super::{Stream, http1};

const LOGIN_REFUSED: &str = "it requires a valid user and password; put them in its URL";
const TUNNEL_FIX: &str = "let it reach the server, or add the server to NO_PROXY";

/// Turns a stream to `proxy` into a stream to `server`.
pub async fn open(stream: Stream, proxy: &ProxyUrl, server: &ServerUrl) -> Result<Stream> {
    if proxy.protocol == Protocol::Socks5 {
        return socks5(stream, proxy, server).await;
    }
    let request = http::Request::connect(server.authority()).body(Bytes::new())?;
    let response = http1::send(&mut http1::start(stream).await?, request, Some(proxy)).await?;
    ensure!(response.status() != StatusCode::PROXY_AUTHENTICATION_REQUIRED, LOGIN_REFUSED);
    ensure!(response.status().is_success(), "it answered {}; {TUNNEL_FIX}", response.status());
    Ok(http1::upgrade(response).await?)
}

/// SOCKS5 (RFC 1928), with passwords (RFC 1929). hyper-util's client is not used because, unlike Go's, it fails if the
/// proxy does not ask for the password, and it sends an IPv6 address as a host name.
async fn socks5(mut stream: Stream, proxy: &ProxyUrl, server: &ServerUrl) -> Result<Stream> {
    const VERSION: u8 = 5;
    const NO_LOGIN: u8 = 0;
    const LOGIN: u8 = 2;
    const CONNECT: u8 = 1;
    const IPV4: u8 = 1;
    const NAME: u8 = 3;
    const IPV6: u8 = 4;

    let methods: &[u8] = if proxy.login.is_some() { &[NO_LOGIN, LOGIN] } else { &[NO_LOGIN] };
    match (exchange(&mut stream, &[&[VERSION], &with_length(methods)?]).await?, &proxy.login) {
        ([VERSION, NO_LOGIN], _) => {}
        ([VERSION, LOGIN], Some((user, password))) => {
            let [_, status] =
                exchange(&mut stream, &[&[1], &with_length(user)?, &with_length(password)?]).await?;
            ensure!(status == 0, LOGIN_REFUSED);
        }
        ([VERSION, _], _) => bail!(LOGIN_REFUSED),
        _ => bail!("it does not speak SOCKS5; check the scheme of its URL"),
    }
    let (kind, destination) = match server.address().map(|address| address.ip()) {
        Some(IpAddr::V4(address)) => (IPV4, address.octets().to_vec()),
        Some(IpAddr::V6(address)) => (IPV6, address.octets().to_vec()),
        None => (NAME, with_length(server.host().as_bytes())?),
    };
    let request: [&[u8]; 3] = [&[VERSION, CONNECT, 0, kind], &destination, &server.port().to_be_bytes()];
    // The reply ends with the proxy's own address and port, which are read and discarded.
    let address_len = match exchange(&mut stream, &request).await? {
        [VERSION, 0, _, IPV4] => 4,
        [VERSION, 0, _, IPV6] => 16,
        [VERSION, 0, _, NAME] => stream.read_u8().await?.into(),
        [_, code, ..] => bail!("it answered code {code}; {TUNNEL_FIX}"),
    };
    stream.read_exact(&mut vec![0; address_len + 2usize]).await?;
    Ok(stream)
}

/// Sends `parts`, and reads a reply of `LEN` bytes.
async fn exchange<const LEN: usize>(stream: &mut Stream, parts: &[&[u8]]) -> Result<[u8; LEN]> {
    stream.write_all(&parts.concat()).await?;
    let mut reply = [0; LEN];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}

/// Prefixes the bytes with their length, in one byte.
fn with_length(bytes: &[u8]) -> Result<Vec<u8>> {
    let len = u8::try_from(bytes.len()).context("SOCKS5 takes names and passwords of up to 255 bytes")?;
    Ok([&[len], bytes].concat())
}
