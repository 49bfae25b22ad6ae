//! The sizes and kinds of cluster that are measured.

use std::fmt::{self, Display, Formatter};

/// The most endpoints in one EndpointSlice, as the EndpointSlice controller has it by default.
const SLICE_LEN: u32 = 100;

#[derive(Clone, Copy)]
pub struct Shape {
    pub services: u32,
    /// The number of endpoints of each Service.
    pub endpoints: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Affinity,
    LoadBalancer,
    NodePort,
}

impl Shape {
    pub const fn plain(services: u32, endpoints: u32) -> Self {
        Self { services, endpoints, kind: Kind::Plain }
    }

    /// Divides the number of Services by `divisor`, or the number of endpoints if there is only one Service.
    pub fn shrunk(self, divisor: u32) -> Self {
        if self.services == 1 {
            return Self { endpoints: self.endpoints.div_ceil(divisor).next_multiple_of(SLICE_LEN), ..self };
        }
        Self { services: self.services.div_ceil(divisor), ..self }
    }

    pub fn slices_per_service(self) -> usize {
        self.endpoints.div_ceil(SLICE_LEN) as usize
    }

    pub fn slice_len(self) -> usize {
        self.endpoints.min(SLICE_LEN) as usize
    }

    /// Services plus endpoints: the size of a proxy's input.
    pub fn size(self) -> u32 {
        self.services * (1 + self.endpoints)
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (noun, feature) = match self.kind {
            Kind::Plain => ("Service", ""),
            Kind::Affinity => ("Service", ", with session affinity"),
            Kind::NodePort => ("NodePort Service", ""),
            Kind::LoadBalancer => ("LoadBalancer", ", with source ranges"),
        };
        write!(f, "{} of {}{feature}", counted(self.services, noun), counted(self.endpoints, "endpoint"))
    }
}

/// Formats a count with its noun, such as "1 flow" or "200,000 flows".
pub fn counted(count: u32, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        ..1000 => format!("{count} {noun}s"),
        _ => format!("{},{:03} {noun}s", count / 1000, count % 1000),
    }
}
