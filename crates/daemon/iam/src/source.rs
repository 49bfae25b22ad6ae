//! Where a daemon's credentials come from.

use std::time::Duration;

use crate::credentials::{Credentials, Issuer, Request, Sts, StsResult, Urgency};
use crate::remote::Servers;

pub enum Source {
    /// STS, for an agent.
    Sts(Sts),
    /// STS, for a server.
    StsOnServer(Sts),
    /// The credentials servers, for an agent.
    Servers(Servers),
}

impl Source {
    /// The principal that pods' roles must trust, if this daemon is the one that calls STS.
    pub fn principal(&self) -> Option<String> {
        match self {
            Self::Sts(sts) | Self::StsOnServer(sts) => sts.principal(),
            Self::Servers(_) => None,
        }
    }
}

impl Issuer for Source {
    async fn assume(
        &self,
        request: &Request,
        lifetime: Duration,
        urgency: Urgency,
    ) -> StsResult<Credentials> {
        match self {
            Self::Sts(sts) | Self::StsOnServer(sts) => sts.assume(request, lifetime, urgency).await,
            Self::Servers(servers) => servers.assume(request, urgency).await,
        }
    }

    /// An agent trims its heap as soon as a burst of calls ends. Otherwise connection buffers reuse those pages and
    /// keep them resident. A server's heap is too large to trim so often.
    fn on_idle(&self) {
        if matches!(self, Self::Sts(_)) {
            runtime::trim_heap();
        }
    }
}
