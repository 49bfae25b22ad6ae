//! Keeps each endpoint in its slot, so that a change touches few elements.

use std::net::SocketAddr;

/// Reorders `sorted` so that as many endpoints as possible have the slot that `previous` gave them. An endpoint that is
/// repeated gets as many slots.
pub fn keep_slots(sorted: &mut [SocketAddr], previous: impl Iterator<Item = (usize, SocketAddr)>) {
    let mut slots = vec![None; sorted.len()];
    let mut is_placed = vec![false; sorted.len()];
    for (slot, endpoint) in previous.filter(|(slot, _)| *slot < sorted.len()) {
        let first = sorted.partition_point(|it| *it < endpoint);
        let mut copies = (first..sorted.len()).take_while(|index| sorted[*index] == endpoint);
        if let Some(index) = copies.find(|index| !is_placed[*index])
            && slots[slot].is_none()
        {
            (slots[slot], is_placed[index]) = (Some(endpoint), true);
        }
    }
    let mut unplaced =
        sorted.iter().zip(is_placed).filter(|(_, is_placed)| !is_placed).map(|(endpoint, _)| *endpoint);
    let arranged: Vec<_> = slots.into_iter().filter_map(|slot| slot.or_else(|| unplaced.next())).collect();
    sorted.copy_from_slice(&arranged);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arranged(wanted: &[u16], previous: &[u16]) -> Vec<u16> {
        let endpoint = |port: &u16| SocketAddr::from(([198, 18, 0, 1], *port));
        let mut wanted: Vec<_> = wanted.iter().map(endpoint).collect();
        keep_slots(&mut wanted, previous.iter().map(endpoint).enumerate());
        wanted.iter().map(SocketAddr::port).collect()
    }

    #[test]
    fn one_change_moves_at_most_one_other_endpoint() {
        assert_eq!(arranged(&[1, 2, 3, 4], &[2, 3, 4]), [2, 3, 4, 1]);
        assert_eq!(arranged(&[2, 3, 4], &[1, 2, 3, 4]), [4, 2, 3]);
        assert_eq!(arranged(&[1, 3, 9], &[1, 2, 3]), [1, 9, 3]);
        assert_eq!(arranged(&[1, 2], &[2, 2]), [2, 1]);
        assert_eq!(arranged(&[1, 1, 2, 2], &[2, 1, 2]), [2, 1, 2, 1]);
    }
}
