//! A stand-in for STS with its quota and its latency. moto has neither, and could not keep up.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use testbed::{Family, Host};

/// The calls that an account may make in a second.
pub const QUOTA: usize = 600;
const LATENCY: Duration = Duration::from_millis(100);
/// Real session tokens are about this long, and they take most of a cache entry.
const TOKEN_LEN: usize = 900;

#[derive(Default)]
pub struct Usage {
    /// When each call arrived.
    arrivals: Vec<Instant>,
    /// The most calls within any one second.
    pub peak: usize,
    pub throttled: usize,
}

pub struct Sts {
    pub address: SocketAddr,
    usage: Arc<Mutex<Usage>>,
}

impl Sts {
    pub fn start(host: &Host) -> Self {
        let listener = host.run(|| TcpListener::bind((host.ip(Family::V4), 0))).expect("listen");
        let (address, usage) = (listener.local_addr().expect("it is bound"), Arc::default());
        let shared = Arc::clone(&usage);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let usage = Arc::clone(&shared);
                thread::spawn(move || serve(stream, &usage));
            }
        });
        Self { address, usage }
    }

    /// What has been used since the last call.
    pub fn take_usage(&self) -> Usage {
        std::mem::take(&mut self.usage.lock().expect("no earlier panic"))
    }
}

impl Usage {
    pub fn calls(&self) -> usize {
        self.arrivals.len()
    }

    /// Counts a call, and returns whether it is within the quota.
    fn admit(&mut self, now: Instant) -> bool {
        self.arrivals.push(now);
        let recent = self.arrivals.iter().rev().take_while(|it| now - **it < Duration::from_secs(1)).count();
        self.peak = self.peak.max(recent);
        self.throttled += usize::from(recent > QUOTA);
        recent <= QUOTA
    }
}

fn serve(stream: TcpStream, usage: &Mutex<Usage>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let (mut line, mut body_len) = (String::new(), 0);
        while line != "\r\n" {
            line.clear();
            if stream.read_line(&mut line)? == 0 {
                return Ok(());
            }
            body_len = line
                .strip_prefix("content-length: ")
                .and_then(|it| it.trim().parse().ok())
                .unwrap_or(body_len);
        }
        let form = io::read_to_string(stream.by_ref().take(body_len))?;
        let (status, body) = match form.contains("Action=AssumeRole") {
            false => {
                (200, result("GetCallerIdentity", "<Arn>arn:aws:sts::123456789012:assumed-role/node/i</Arn>"))
            }
            true if usage.lock().expect("no earlier panic").admit(Instant::now()) => (200, credentials()),
            true => (400, "<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>".to_owned()),
        };
        thread::sleep(LATENCY);
        let response = format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(response.as_bytes())?;
    }
}

fn credentials() -> String {
    let text = |len| String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(len));
    let expiration = jiff::Timestamp::now() + Duration::from_hours(1);
    let keys = format!(
        "<Credentials><AccessKeyId>{}</AccessKeyId><SecretAccessKey>{}</SecretAccessKey><SessionToken>{}</SessionToken>\
         <Expiration>{expiration:.0}</Expiration></Credentials>",
        text(20),
        text(40),
        text(TOKEN_LEN)
    );
    result("AssumeRole", &keys)
}

fn result(action: &str, content: &str) -> String {
    format!("<{action}Response><{action}Result>{content}</{action}Result></{action}Response>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quota_holds_for_any_second() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        assert!((0..QUOTA).all(|_| usage.admit(start)));
        assert_eq!([999, 1000].map(|it| usage.admit(start + Duration::from_millis(it))), [false, true]);
        assert_eq!((usage.peak, usage.throttled), (QUOTA + 1, 1));
    }
}
