//! Turns counts of open connections into the weights of `least-connections`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::{MAX_ENDPOINTS, Protocol, Selection};

/// The weight of the least loaded endpoints. The most loaded have a weight of 1.
const MAX_WEIGHT: usize = 16;
/// Above this many endpoints times [`MAX_WEIGHT`], the weights get coarser, since each unit is an element in the kernel.
const MAX_TOTAL_WEIGHT: usize = 1024;

/// This node's connections to one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connections {
    /// How many are open.
    pub open: u32,
    /// How many of those were opened since the previous count.
    pub recent: u32,
}

/// This node's connections through one Service. An endpoint that has none is left out.
pub type Load = BTreeMap<(Protocol, SocketAddr), Connections>;

/// Repeats each endpoint as often as its weight. Nothing is repeated while the load is even.
pub(crate) fn weigh(selection: &mut Selection, protocol: Protocol, load: &Load) {
    let of = |target: &SocketAddr| load.get(&(protocol, *target)).copied().unwrap_or_default();
    let weights = weights(&Vec::from_iter(selection.targets.iter().map(of)));
    if weights.iter().min() != weights.iter().max() {
        let repeats = |(target, weight): (&SocketAddr, usize)| std::iter::repeat_n(*target, weight);
        selection.targets = selection.targets.iter().zip(weights).flat_map(repeats).collect();
    }
}

/// A weight falls in proportion to the endpoint's lead over the least loaded one.
///
/// The weights stay in force until the next count. If they were strict, all connections in that time would go to one
/// endpoint, and the load would swing. So the lead at which a weight reaches 1 grows with the rate of new connections,
/// and one period corrects only a quarter of a difference. It also grows with the load, for bursts that no count foresees.
fn weights(all: &[Connections]) -> Vec<usize> {
    let Some(least) = all.iter().map(|it| u64::from(it.open)).min() else { return Vec::new() };
    let top = (MAX_TOTAL_WEIGHT / all.len()).clamp(2, MAX_WEIGHT).min(MAX_ENDPOINTS / all.len()) as u64;
    let recent = all.iter().map(|it| u64::from(it.recent)).sum::<u64>();
    let tolerance = 1 + 4 * recent / all.len() as u64 + least / 4;
    let weight = |it: &Connections| top.saturating_sub(top * (u64::from(it.open) - least) / tolerance).max(1);
    all.iter().map(|it| weight(it) as usize).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn quiet<const N: usize>(open: [u32; N]) -> Vec<usize> {
        weights(&open.map(|open| Connections { open, recent: 0 }))
    }

    #[test]
    fn a_lead_counts_against_an_endpoint_unless_it_is_small_beside_the_load() {
        assert_eq!(quiet([1, 0, 0]), [1, 16, 16]);
        assert_eq!(quiet([101, 100, 100]), [16, 16, 16]);
        assert_eq!(quiet([113, 100, u32::MAX]), [8, 16, 1]);
    }

    #[test]
    fn the_weights_fit_in_a_frontend() {
        for count in [2, 64, 65, 1000, 8192, 8193, MAX_ENDPOINTS] {
            let mut all = vec![Connections::default(); count];
            all[0].open = 1;
            assert!(weights(&all).iter().sum::<usize>() <= MAX_ENDPOINTS, "{count}");
        }
    }

    /// Two endpoints have all connections when a third is added. Returns the open connections after each count.
    fn after_scaling_up(arrivals: u32, lifetime: usize) -> Vec<[u32; 3]> {
        let mut periods = VecDeque::from(vec![[arrivals / 2, arrivals / 2, 0]; lifetime]);
        let step = |_| {
            let open = [0, 1, 2].map(|index| periods.iter().map(|it| it[index]).sum());
            let counts = [0, 1, 2].map(|index| Connections { open: open[index], recent: periods[0][index] });
            let weights = weights(&counts);
            let total = weights.iter().sum::<usize>() as u32;
            periods.pop_back();
            periods.push_front([0, 1, 2].map(|index| arrivals * weights[index] as u32 / total));
            open
        };
        (0..600).map(step).collect()
    }

    #[test]
    fn the_load_evens_out_sooner_than_at_random_and_then_settles() {
        let spread = |open: &[u32; 3]| {
            f64::from(open.iter().max().unwrap() - open.iter().min().unwrap()) / f64::from(open[0])
        };
        for arrivals in [60, 3000] {
            for lifetime in [1, 3, 10, 60] {
                let history = after_scaling_up(arrivals, lifetime);
                // The connections that filled the new endpoint all end together, so the gap reopens, but less each time.
                let worst =
                    |lifetimes| history[lifetimes * lifetime..].iter().map(spread).fold(0.0, f64::max);
                let gaps = [3, 8].map(worst);
                assert!(gaps[0] < 0.25 && gaps[1] < 0.03, "{arrivals} that last {lifetime}: {gaps:?}");
                let (before, peak) = (history[0][0], *history.as_flattened().iter().max().unwrap());
                assert!(
                    peak <= before + before / 10,
                    "{arrivals} that last {lifetime}: {before}, then {peak}"
                );
            }
            // At random, the new endpoint would have 40% as many as the others by now.
            assert!(spread(&after_scaling_up(arrivals, 60)[30]) < 0.15, "{arrivals}");
        }
    }
}
