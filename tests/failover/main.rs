//! What the proxy and the relay do when real API servers fail.
//!
//! On a busy machine a server can miss a ping, and a daemon is then correct to fail over. So the tests wait for a
//! daemon to use a server, and assert that it stays there only if no other server is available.

mod choice;
mod discovery;
mod front_proxies;
mod harness;
mod lists;
mod loss;
mod outage;
mod relay;
