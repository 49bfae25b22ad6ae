//! Reads a page of another daemon on this machine.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: u64 = 16 << 20;

/// The whole answer to a GET, head and body, whatever its status. It blocks.
pub fn fetch(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // With HTTP/1.0 the body comes in one piece, and ends with the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut answer = Vec::new();
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    match answer.starts_with(b"HTTP/") {
        true => Ok(String::from_utf8_lossy(&answer).into_owned()),
        false => Err(std::io::Error::other("the answer is not HTTP")),
    }
}
