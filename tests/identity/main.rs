//! Whom the real binary takes itself for and how it reaches real API servers, often beside the real kube-proxy.

mod access;
mod certificates;
mod encodings;
mod harness;
mod kubeconfigs;
mod names;
mod openssl;
mod peers;
mod precedence;
mod rotation;
mod trust;
mod tunnels;
