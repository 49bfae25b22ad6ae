//! Just enough HTTP/1.1 for a blocking client whose sockets are made in a chosen namespace.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::SocketAddr;

use serde_json::Value;

use crate::{Failure, Host, Target};

/// A complete HTTP response.
#[derive(Clone)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The body, as text.
    pub body: String,
    headers: Vec<(String, String)>,
    pub(crate) bytes: Vec<u8>,
}

impl std::fmt::Debug for Response {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} {:?}", self.status, self.body, self.headers)
    }
}

impl Response {
    /// The value of the header `name`, whatever its case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    /// The series of a `/metrics` page that begin with `prefix`, each with its labels and value.
    pub fn series(&self, prefix: &str) -> Vec<(String, f64)> {
        let lines = self.body.lines().filter(|line| line.starts_with(prefix));
        let pairs = lines.filter_map(|line| line.rsplit_once(' '));
        pairs.filter_map(|(series, value)| Some((series.to_owned(), value.parse().ok()?))).collect()
    }

    /// The URL of the API server in use, according to nodegate's `/metrics` page.
    pub fn api_server(&self) -> Option<String> {
        let (series, _) = self.series("nodegate_api_server_info").pop()?;
        Some(series.split('"').nth(1)?.to_owned())
    }

    /// The body, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("the body is not JSON ({error}): {self:?}"),
        }
    }
}

impl Host {
    /// Fetches `path` from `address` over plain HTTP.
    pub fn http_get(&self, address: impl Into<SocketAddr>, path: &str) -> Result<Response, Failure> {
        self.http(address.into(), &format!("GET {path}"), &[], "")
    }

    /// Makes any request over plain HTTP. `request` is the method and the path, which is sent as it is.
    pub fn http(
        &self,
        address: SocketAddr,
        request: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<Response, Failure> {
        let stream = self.connect_tcp(Target::tcp(address.ip(), address.port()))?;
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{request} HTTP/1.1\r\nHost: {address}\r\n{headers}");
        Ok(exchange(&mut BufReader::new(stream), &head, body.as_bytes())?)
    }
}

/// Sends a request line and headers, then `body`, and leaves the connection ready for another request.
pub(crate) fn exchange(
    connection: &mut BufReader<impl Read + Write>,
    head: &str,
    body: &[u8],
) -> io::Result<Response> {
    let head = format!("{head}Content-Length: {}\r\n\r\n", body.len());
    connection.get_mut().write_all(&[head.as_bytes(), body].concat())?;
    connection.get_mut().flush()?;

    let status = line(connection)?.split(' ').nth(1).and_then(|code| code.parse().ok());
    let status = status.ok_or(ErrorKind::InvalidData)?;
    let mut response = Response { status, body: String::new(), headers: Vec::new(), bytes: Vec::new() };
    while let Some((name, value)) = line(connection)?.split_once(':') {
        response.headers.push((name.to_owned(), value.trim().to_owned()));
    }
    response.bytes = match (response.header("Transfer-Encoding"), response.header("Content-Length")) {
        (Some(_), _) => chunks(connection)?,
        (None, Some(length)) => bytes(connection, length, 10)?,
        (None, None) => Vec::new(),
    };
    response.body = String::from_utf8_lossy(&response.bytes).into_owned();
    Ok(response)
}

fn line(connection: &mut impl BufRead) -> io::Result<String> {
    connection.lines().next().ok_or(ErrorKind::UnexpectedEof)?
}

fn bytes(connection: &mut impl Read, length: &str, radix: u32) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; usize::from_str_radix(length, radix).map_err(|_| ErrorKind::InvalidData)?];
    connection.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn chunks(connection: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let length = line(connection)?;
        let chunk = bytes(connection, &length, 16)?;
        line(connection)?;
        if chunk.is_empty() {
            return Ok(body);
        }
        body.extend(chunk);
    }
}
