//! Durations as Go's `time.ParseDuration` reads them and `Duration.String` writes them.

use std::fmt;
use std::time::Duration;

const MICROSECOND: u64 = 1000;
const MILLISECOND: u64 = 1000 * MICROSECOND;
const SECOND: u64 = 1000 * MILLISECOND;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;

/// A count of nanoseconds. It may be negative, since kube-proxy accepts that in the fields that it does not use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration(pub i64);

impl GoDuration {
    /// A duration of zero.
    pub const ZERO: Self = Self(0);

    /// A duration of whole seconds.
    pub const fn seconds(seconds: i64) -> Self {
        Self(seconds * SECOND as i64)
    }

    /// Reads text such as `90s` or `1h30m`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
        if rest == "0" {
            return Some(Self::ZERO);
        }
        let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
        let mut total: i128 = 0;
        loop {
            let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
            let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
            total += i128::from(nanoseconds(number, unit)?);
            rest = tail;
            if rest.is_empty() {
                return i64::try_from(if text.starts_with('-') { -total } else { total }).ok().map(Self);
            }
        }
    }

    /// The same duration, or `None` if it is negative.
    pub fn to_std(self) -> Option<Duration> {
        u64::try_from(self.0).ok().map(Duration::from_nanos)
    }
}

/// One part of a duration, such as `1.5` and `h`, in nanoseconds.
fn nanoseconds(number: &str, unit: &str) -> Option<u64> {
    let unit = match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => MICROSECOND,
        "ms" => MILLISECOND,
        "s" => SECOND,
        "m" => MINUTE,
        "h" => HOUR,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    let fraction = fraction
        .chars()
        .try_rfold(0, |rest, digit| Some((u64::from(digit.to_digit(10)?) * unit + rest) / 10))?;
    whole.checked_mul(unit)?.checked_add(fraction)
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.0.unsigned_abs();
        if self.0 < 0 {
            f.write_str("-")?;
        }
        if total >= HOUR {
            write!(f, "{}h", total / HOUR)?;
        }
        if total >= MINUTE {
            write!(f, "{}m", total % HOUR / MINUTE)?;
        }
        let (unit, symbol) = match total {
            1..MICROSECOND => (1, "ns"),
            MICROSECOND..MILLISECOND => (MICROSECOND, "\u{b5}s"),
            MILLISECOND..SECOND => (MILLISECOND, "ms"),
            0 | SECOND.. => (SECOND, "s"),
        };
        let fraction = format!(".{:0width$}", total % unit, width = unit.ilog10() as usize);
        write!(f, "{}{}{symbol}", total % MINUTE / unit, fraction.trim_end_matches(['0', '.']))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_spellings_print_in_canonical_form() {
        for (text, canonical) in [
            ("0", "0s"),
            ("+90s", "1m30s"),
            ("24h", "24h0m0s"),
            ("1.5h30.25s", "1h30m30.25s"),
            ("1500us", "1.5ms"),
            ("-.5ms", "-500µs"),
            ("1.s1ns", "1.000000001s"),
        ] {
            assert_eq!(GoDuration::parse(text).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn malformed_and_overflowing_durations_are_refused() {
        for text in [
            "",
            "-",
            "30",
            "s",
            ".s",
            "1d",
            "1 s",
            "1s2",
            "1.2.3s",
            "--1s",
            "2562048h",
            "99999999999999999999s",
        ] {
            assert_eq!(GoDuration::parse(text), None, "{text}");
        }
    }

    #[test]
    fn every_duration_survives_printing() {
        let mut random = fastrand::Rng::with_seed(1);
        for nanoseconds in (0..5000).map(|_| random.i64(..) >> random.u32(..64)).chain([i64::MIN, i64::MAX]) {
            assert_eq!(
                GoDuration::parse(&GoDuration(nanoseconds).to_string()),
                Some(GoDuration(nanoseconds))
            );
        }
    }
}
