//! Detects the state that kube-proxy's IPVS mode leaves behind. nodegate does not remove it, because that would end
//! the connections that IPVS still carries.

use netfilter::route::Routing;

pub const ADVICE: &str = "kube-proxy left IPVS state (the interface kube-ipvs0), which nodegate does not remove. Run \
     `kube-proxy --cleanup` from kube-proxy's own image on this node once it has stopped, or reboot";

pub fn has_leftovers(routing: &mut Routing) -> bool {
    routing.has_link("kube-ipvs0").unwrap_or(false)
}
