//! Comparing nodegate's reading with the best peer's, and with the project's target.

use serde::{Deserialize, Serialize};

use crate::reading::Reading;
use crate::unit::Unit;

/// Whether a table says which targets were met.
/// Developers see that in the terminal; the manual is for users and omits it.
#[derive(Clone, Copy)]
pub enum Targets {
    Shown,
    Hidden,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The row is only compared with the best peer.
    #[default]
    None,
    /// The row describes the run, not the contenders.
    NotJudged,
    /// The best peer's reading is at least this many times nodegate's.
    TimesBetter(f64),
    /// nodegate's reading exceeds the best peer's by at most this many percent.
    WithinPercent(f64),
    /// nodegate's reading is at most this, in the row's unit.
    AtMost(f64),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Comparison {
    pub text: String,
    /// Whether the target was met.
    /// `None` if there is no target, or if the peers were missing or cut off too early to tell.
    pub is_met: Option<bool>,
}

impl Comparison {
    pub fn new(own: Reading, peers: &[Reading], unit: Unit, target: Target) -> Self {
        let cost =
            |reading: &Reading| if unit == Unit::PerSecond { reading.value.recip() } else { reading.value };
        let best = peers.iter().min_by(|one, other| cost(one).total_cmp(&cost(other)));
        let ratio = best.map(|best| if cost(best) == cost(&own) { 1.0 } else { cost(best) / cost(&own) });
        let is_lower_bound = best.is_some_and(|best| best.is_cut_off);
        let ratio_reaches =
            |needed| ratio.map(|ratio| ratio >= needed).filter(|is_met| *is_met || !is_lower_bound);
        let (goal, is_met) = match target {
            Target::NotJudged => return Self::default(),
            Target::None => (None, None),
            Target::TimesBetter(times) => (Some(format!("{times} times")), ratio_reaches(times)),
            Target::WithinPercent(percent) => {
                (Some(format!("within {percent}%")), ratio_reaches(100.0 / (100.0 + percent)))
            }
            Target::AtMost(limit) => {
                (Some(format!("at most {}", unit.text(limit.into()))), Some(own.value <= limit))
            }
        };
        let is_met = if own.is_cut_off { goal.as_ref().map(|_| false) } else { is_met };
        let comparison = if own.is_cut_off {
            Some("cut off".to_owned())
        } else {
            ratio.map(|it| describe(it, is_lower_bound))
        };
        let outcome = goal.map(|goal| match is_met {
            Some(true) => format!("target ({goal}) met"),
            Some(false) => format!("target ({goal}) **missed**"),
            None => format!("target ({goal}) not judged"),
        });
        Self { text: Vec::from_iter(comparison.into_iter().chain(outcome)).join("; "), is_met }
    }
}

fn describe(ratio: f64, is_lower_bound: bool) -> String {
    let (factor, direction) = if ratio >= 1.0 { (ratio, "better") } else { (ratio.recip(), "worse") };
    let bound = if is_lower_bound { "over " } else { "" };
    // Factors are rounded down, so that a near miss does not look as if it met the target.
    match factor {
        _ if is_lower_bound && ratio < 1.01 => "the peers were cut off".to_owned(),
        f64::INFINITY => direction.to_owned(),
        ..1.01 => "level".to_owned(),
        ..1.5 => format!("{bound}{:.0}% {direction}", ((factor - 1.0) * 100.0).floor()),
        ..10.0 => format!("{bound}{:.1} times {direction}", (factor * 10.0).floor() / 10.0),
        _ => format!("{bound}{:.0} times {direction}", factor.floor()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compared(own: impl Into<Reading>, peers: &[Reading], target: Target) -> String {
        Comparison::new(own.into(), peers, Unit::Seconds, target).text
    }

    #[test]
    fn the_best_peer_decides() {
        let (peers, fourfold) = ([160.0.into(), 5.0.into()], Target::TimesBetter(4.0));
        assert_eq!(compared(1.25, &peers, fourfold), "4.0 times better; target (4 times) met");
        assert_eq!(compared(1.26, &peers, fourfold), "3.9 times better; target (4 times) **missed**");
        assert_eq!(compared(5.2, &peers, Target::WithinPercent(5.0)), "4% worse; target (within 5%) met");
        assert_eq!(compared(10.0, &peers, Target::None), "2.0 times worse");
        assert_eq!(compared(0.0, &[0.0.into()], Target::AtMost(0.25)), "level; target (at most 250 ms) met");
        assert_eq!(
            Comparison::new(30.0.into(), &peers, Unit::PerSecond, Target::None).text,
            "5.3 times worse"
        );
    }

    #[test]
    fn a_cut_off_proves_only_a_bound() {
        let (late, fourfold) = (Reading { value: 30.0, is_cut_off: true }, Target::TimesBetter(4.0));
        assert_eq!(compared(1.0, &[late], fourfold), "over 30 times better; target (4 times) met");
        assert_eq!(compared(10.0, &[late], fourfold), "over 3.0 times better; target (4 times) not judged");
        assert_eq!(compared(late, &[900.0.into()], fourfold), "cut off; target (4 times) **missed**");
        assert_eq!(compared(1.0, &[], fourfold), "target (4 times) not judged");
    }
}
