//! The PROXY protocol header that some load balancers put before their health probes.

use std::io::{self, Cursor, ErrorKind};

use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The longest header that is accepted. Version 2 allows 64 KiB, but load balancers send a few hundred bytes.
const MAX_LEN: usize = 16 << 10;

/// Returns what follows a header of version 1 or 2, or all of `stream` if it does not begin with a valid one.
///
/// Anyone can send a header, so the addresses in it are never used.
pub(crate) async fn skip_header<R: AsyncRead + Unpin>(mut stream: R) -> io::Result<impl AsyncRead + Unpin> {
    let mut received = Vec::new();
    let header_len = loop {
        match ProxyHeader::parse(&received, ParseConfig::default()) {
            Ok((_, len)) => break len,
            Err(Error::BufferTooShort) if received.len() >= MAX_LEN => {
                return Err(ErrorKind::InvalidData.into());
            }
            Err(Error::BufferTooShort) => {}
            Err(_) => break 0,
        }
        let room = MAX_LEN - received.len();
        received.reserve(room.min(1024));
        if (&mut stream).take(room as u64).read_buf(&mut received).await? == 0 {
            break 0;
        }
    };
    Ok(Cursor::new(received.split_off(header_len)).chain(stream))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    const V2_LOCAL: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\x00";

    /// The sender's bytes arrive in pieces of at most `piece_len`.
    async fn rest(sent: &[u8], piece_len: usize) -> io::Result<Vec<u8>> {
        let (mut near, far) = tokio::io::duplex(piece_len);
        let send = async move { near.write_all(sent).await };
        let receive = async move {
            let mut rest = Vec::new();
            skip_header(far).await?.read_to_end(&mut rest).await?;
            Ok(rest)
        };
        tokio::join!(send, receive).1
    }

    fn padded_v2(len: usize) -> Vec<u8> {
        [V2_LOCAL, &(len as u16 - 16).to_be_bytes(), &vec![0; len - 16]].concat()
    }

    #[tokio::test]
    async fn a_header_is_skipped_however_it_is_split_and_nothing_else_is() {
        let headers: [&[u8]; 6] = [
            b"",
            b"PROXY UNKNOWN\r\n",
            b"PROXY TCP4 203.0.113.9 203.0.113.3 40000 10256\r\n",
            b"PROXY TCP6 2001:db8::9 2001:db8::3 40000 10256\r\n",
            &padded_v2(16),
            &padded_v2(MAX_LEN),
        ];
        let requests: [&[u8]; 4] =
            [b"GET / HTTP/1.1\r\n\r\n", b"POST / HTTP/1.1\r\n\r\n", b"PROXY TCP4 nonsense here\r\n", b"PRO"];
        for (header, request) in headers.iter().flat_map(|header| requests.map(|it| (header, it))) {
            for piece_len in [1, 7, 1 << 16] {
                let rest = rest(&[header, request].concat(), piece_len).await;
                assert_eq!(rest.ok().as_deref(), Some(request), "{:.60}", header.escape_ascii().to_string());
            }
        }
    }

    #[tokio::test]
    async fn a_header_past_the_limit_is_refused() {
        let outcome = rest(&padded_v2(MAX_LEN + 1), 1 << 16).await;
        assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::InvalidData));
    }
}
