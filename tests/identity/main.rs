//! Identity and TLS: which credentials the real binary uses, and how it reaches real API servers. Many tests give
//! the same input to the real kube-proxy or kubectl.

mod access;
mod certificates;
mod dns;
mod harness;
mod kubeconfigs;
mod openssl;
mod operators;
mod peers;
mod precedence;
mod rotation;
mod trust;
mod tunnels;
mod wire_formats;
