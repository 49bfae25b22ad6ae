//! nodegate's two daemons.

/// One of nodegate's daemons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Component {
    /// The Service proxy, in place of kube-proxy
    Proxy,
    /// The IAM agent, in place of kube2iam
    Iam,
}

impl Component {
    /// Both, in the order in which they are installed. The IAM agent may need the proxy to reach the API.
    pub const ALL: [Self; 2] = [Self::Proxy, Self::Iam];

    /// The subcommand, which is also the container's name and the component label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Iam => "iam",
        }
    }

    /// The name of each of its objects.
    pub fn object_name(self) -> &'static str {
        match self {
            Self::Proxy => "nodegate-proxy",
            Self::Iam => "nodegate-iam",
        }
    }

    /// The labels on each of its objects, by which its DaemonSet also selects its pods.
    pub fn labels(self) -> crate::StringMap {
        [("app.kubernetes.io/name", "nodegate"), ("app.kubernetes.io/component", self.name())]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    /// The node label by which `install` moves a node between this daemon and its predecessor.
    pub fn handover_label(self) -> &'static str {
        match self {
            Self::Proxy => "nodegate/proxy-handover",
            Self::Iam => "nodegate/iam-handover",
        }
    }
}
