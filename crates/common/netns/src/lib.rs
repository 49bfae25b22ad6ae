//! Private network namespaces, wired together over rtnetlink.
//!
//! A [`Namespace`] has no name in the file system. It lasts as long as a descriptor, socket or process
//! refers to it, so nothing is left behind however the program ends. No method reaches the namespace
//! that the program started in, and no other program is run.
//!
//! ```standalone_crate
//! use std::net::{TcpListener, TcpStream};
//!
//! use netns::Namespace;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! netns::enter_private()?;
//! let (node, pod) = (Namespace::new()?, Namespace::new()?);
//! node.add_veth("pod0", &pod, "eth0")?;
//! node.add_address("pod0", "198.18.1.1/24".parse()?)?;
//! pod.add_address("eth0", "198.18.1.2/24".parse()?)?;
//! pod.add_route("eth0", "0.0.0.0/0".parse()?, Some("198.18.1.1".parse()?))?;
//!
//! let listener = pod.run(|| TcpListener::bind("198.18.1.2:80"))??;
//! let _client = node.run(|| TcpStream::connect("198.18.1.2:80"))??;
//! assert_eq!(listener.accept()?.1.ip().to_string(), "198.18.1.1");
//! # Ok(())
//! # }
//! ```

mod error;
mod links;
mod namespace;
mod unshare;

pub use error::Error;
pub use namespace::Namespace;
pub use unshare::{enter_private, isolate_mounts};
