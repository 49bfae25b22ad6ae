//! Detects the state that kube-proxy's IPVS mode leaves behind. nodegate does not remove it, because that would end
//! the connections that IPVS still carries.

pub const ADVICE: &str = "kube-proxy left IPVS state (the interface kube-ipvs0), which nodegate does not remove. Run \
     `kube-proxy --cleanup` from kube-proxy's own image on this node once it has stopped, or reboot";

pub fn has_leftovers() -> bool {
    let probe = rustix::net::socket(rustix::net::AddressFamily::UNIX, rustix::net::SocketType::DGRAM, None);
    probe.and_then(|socket| rustix::net::netdevice::name_to_index(&socket, "kube-ipvs0")).is_ok()
}
