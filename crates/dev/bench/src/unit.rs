//! The units of readings, and how a reading is printed.

use serde::{Deserialize, Serialize};

use crate::reading::Reading;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
    /// A rate. This is the only unit in which a higher value is better.
    PerSecond,
}

impl Unit {
    /// Formats a reading with about three significant digits, as in `4.63 ms` or `over 30 s`.
    pub fn text(self, Reading { value, is_cut_off }: Reading) -> String {
        let (value, suffix) = match self {
            Self::Count | Self::PerSecond => (value, ""),
            Self::Bytes => (value / f64::from(1 << 20), " MiB"),
            Self::Seconds if value >= 1.0 => (value, " s"),
            Self::Seconds if value >= 1e-3 => (value * 1e3, " ms"),
            Self::Seconds => (value * 1e6, " µs"),
        };
        let is_whole = is_cut_off && value.fract() == 0.0 || matches!(self, Self::Count | Self::PerSecond);
        let decimals =
            if is_whole { 0 } else { [100.0, 10.0].iter().filter(|limit| value < **limit).count() };
        format!("{}{value:.decimals$}{suffix}", if is_cut_off { "over " } else { "" })
    }
}
