//! The programs that a node daemon may run.

use crate::Component;

/// What a daemon runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// kube-proxy, also as `hyperkube proxy`.
    KubeProxy,
    /// kube2iam.
    Kube2iam,
    /// kiam's agent. kiam's server is not a node daemon.
    Kiam,
    /// `nodegate proxy`, also under the name `kube-proxy`.
    NodegateProxy,
    /// `nodegate iam`, also under the name `kube2iam`.
    NodegateIam,
    /// Anything else.
    Other,
}

impl Program {
    /// Its name in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::KubeProxy => "kube-proxy",
            Self::Kube2iam => "kube2iam",
            Self::Kiam => "kiam",
            Self::NodegateProxy => "nodegate proxy",
            Self::NodegateIam => "nodegate iam",
            Self::Other => "the daemon",
        }
    }

    /// Whether it is a Service proxy.
    pub fn is_proxy(self) -> bool {
        matches!(self, Self::KubeProxy | Self::NodegateProxy)
    }

    /// Whether it gives pods AWS roles.
    pub fn is_iam_agent(self) -> bool {
        matches!(self, Self::Kube2iam | Self::Kiam | Self::NodegateIam)
    }

    /// The component of nodegate that does the same job.
    pub fn component(self) -> Option<Component> {
        self.is_proxy().then_some(Component::Proxy).or(self.is_iam_agent().then_some(Component::Iam))
    }

    /// Whether it is one of nodegate's.
    pub fn is_nodegate(self) -> bool {
        matches!(self, Self::NodegateProxy | Self::NodegateIam)
    }
}
