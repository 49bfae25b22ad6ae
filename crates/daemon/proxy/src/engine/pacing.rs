//! Keeps a stream of changes from starving other readers of nftables.
//!
//! Every commit, to any table, makes `nft` and iptables-nft restart their reading. So while changes keep coming,
//! the next commit waits for any process that seems to be reading. A change after a second without commits never
//! waits.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use netfilter::peers::Peer;

/// kube-proxy's usual `minSyncPeriod`, and so the time without commits that other programs are used to.
const QUIET: Duration = Duration::from_secs(1);
/// The lengths of the successive quiet periods that one socket gets. After the last, it gets no more for
/// [`COOLDOWN`].
const QUIET_PERIODS: [Duration; 4] = [QUIET, QUIET, Duration::from_secs(2), Duration::from_secs(4)];
const COOLDOWN: Duration = Duration::from_secs(10);
/// How often to check whether the readers have finished.
pub const RECHECK: Duration = Duration::from_millis(10);

/// Looking for readers takes a fifth of the CPU time of a change, so a burst of changes shares one look.
const LOOK_GAP: Duration = Duration::from_millis(45);

/// The state of another process's netfilter socket.
#[derive(Clone, Copy)]
struct Reader {
    /// How many of [`QUIET_PERIODS`] it has had.
    periods_used: usize,
    last_period: Instant,
    /// The end of its current quiet period, if it is in one.
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Pacer {
    last_commit: Option<Instant>,
    last_look: Option<Instant>,
    sockets: HashMap<u64, Reader>,
}

impl Pacer {
    /// The sockets in `peers` are open before any change, so they are assumed to belong to daemons.
    pub fn new(now: Instant, peers: &[Peer]) -> Self {
        let daemon = Reader { periods_used: 1, last_period: now, until: None };
        Self {
            last_commit: None,
            last_look: None,
            sockets: peers.iter().map(|peer| (peer.inode, daemon)).collect(),
        }
    }

    pub fn note_commit(&mut self, now: Instant) {
        self.last_commit = Some(now);
        self.sockets.values_mut().for_each(|reader| reader.until = None);
    }

    /// Whether a commit should wait. If so, ask again after [`RECHECK`].
    ///
    /// A new socket is assumed to be a command that is reading. One that is still open after its first quiet period
    /// belongs to a daemon, and gets another only when it is seen in the middle of a dump.
    pub fn must_wait(&mut self, now: Instant, peers: impl FnOnce() -> Vec<Peer>) -> bool {
        let Some(last_commit) = self.last_commit else { return false };
        let is_waiting_for = |reader: &Reader| reader.until.is_some_and(|until| now < until);
        let is_churning = now < last_commit + QUIET;
        let has_just_looked = self.last_look.is_some_and(|last| now < last + LOOK_GAP);
        if (!is_churning || has_just_looked) && !self.sockets.values().any(is_waiting_for) {
            return false;
        }
        self.last_look = Some(now);
        let peers = peers();
        self.sockets.retain(|inode, _| peers.iter().any(|peer| peer.inode == *inode));
        for peer in peers.iter().filter(|_| is_churning) {
            let new = Reader { periods_used: 0, last_period: now, until: None };
            let reader = self.sockets.entry(peer.inode).or_insert(new);
            if reader.last_period + COOLDOWN < now {
                reader.periods_used = reader.periods_used.min(1);
            }
            if let Some(period) = QUIET_PERIODS.get(reader.periods_used)
                && reader.until.is_none()
                && (reader.periods_used == 0 || peer.is_listing)
            {
                *reader = Reader {
                    periods_used: reader.periods_used + 1,
                    last_period: now,
                    until: Some(last_commit + *period),
                };
            }
        }
        self.sockets.values().any(is_waiting_for)
    }

    /// Whether a commit that is in no hurry should wait. Such commits may come just over a second apart for ever, so
    /// they never count as churn, and would starve a reader that needs longer.
    pub fn must_defer(&mut self, now: Instant, peers: impl FnOnce() -> Vec<Peer>) -> bool {
        let peers = peers();
        if self.last_commit.is_some_and(|last| now < last + COOLDOWN) {
            return peers.iter().any(|peer| peer.is_listing || !self.sockets.contains_key(&peer.inode));
        }
        self.sockets = Self::new(now, &peers).sockets;
        false
    }
}

/// The other processes' netfilter sockets. If `/proc` cannot be read, assume that there are none.
pub fn peers() -> Vec<Peer> {
    netfilter::peers::list().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Peer = Peer { inode: 1, is_listing: false };
    const LISTING: Peer = Peer { inode: 1, is_listing: true };

    /// The pauses of over 50 ms between commits, in ms, with a change every 50 ms for this many seconds.
    fn pauses(at_start: &[Peer], seconds: u64, peers: impl Fn(u64) -> Vec<Peer>) -> Vec<u64> {
        let start = Instant::now();
        let (mut pacer, mut last, mut pauses) = (Pacer::new(start, at_start), 0, Vec::new());
        for millisecond in (0..seconds * 1000).step_by(50) {
            let now = start + Duration::from_millis(millisecond);
            if !pacer.must_wait(now, || peers(millisecond)) {
                pacer.note_commit(now);
                pauses.extend(
                    Some(millisecond - std::mem::replace(&mut last, millisecond)).filter(|it| *it > 50),
                );
            }
        }
        pauses
    }

    #[test]
    fn a_command_gets_quiet_until_it_ends() {
        assert_eq!(pauses(&[], 3, |at| Vec::from_iter((500..800).contains(&at).then_some(IDLE))), [350]);
    }

    #[test]
    fn an_idle_daemon_costs_one_second_once_or_nothing_if_it_was_there_first() {
        assert_eq!(pauses(&[], 30, |_| vec![IDLE]), [1000]);
        assert_eq!(pauses(&[IDLE], 30, |_| vec![IDLE]), [0; 0]);
    }

    #[test]
    fn a_daemon_gets_quiet_each_time_that_it_lists() {
        let lists_twice = |at| vec![if [1000, 20_000].contains(&at) { LISTING } else { IDLE }];
        assert_eq!(pauses(&[IDLE], 30, lists_twice), [1000, 1000]);
    }

    #[test]
    fn a_slow_reader_gets_more_and_a_stuck_one_does_not_stop_changes() {
        assert_eq!(pauses(&[], 14, |_| vec![LISTING]), [1000, 1000, 2000, 4000]);
    }

    #[test]
    fn commands_without_end_leave_one_commit_a_second() {
        assert_eq!(pauses(&[], 4, |at| vec![Peer { inode: at, ..LISTING }]), [1000; 3]);
    }

    #[test]
    fn a_lone_change_does_not_even_look() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        pacer.note_commit(start);
        assert!(!pacer.must_wait(start + QUIET, || unreachable!()));
    }

    #[test]
    fn weights_wait_for_a_reader_but_not_for_ever() {
        let (mut pacer, start) = (Pacer::default(), Instant::now());
        pacer.note_commit(start);
        let mut defers =
            |seconds, peer| pacer.must_defer(start + Duration::from_secs(seconds), || vec![peer]);
        assert_eq!([defers(2, IDLE), defers(9, IDLE), defers(10, IDLE)], [true, true, false]);
        assert_eq!([defers(2, IDLE), defers(2, LISTING)], [false, true], "it has turned out to be a daemon");
    }
}
