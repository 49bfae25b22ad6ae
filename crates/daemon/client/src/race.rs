//! Tries servers or addresses in order of preference, without waiting for slow ones, as in Happy Eyeballs (RFC
//! 8305).

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

/// How long an attempt runs before the next one starts.
const STAGGER: Duration = Duration::from_millis(250);

/// Returns the first success, or else every failure in the order of the attempts. Each attempt starts when a
/// running one fails, or after [`STAGGER`].
pub async fn race<T, E>(attempts: Vec<impl Future<Output = Result<T, E>>>) -> Result<T, Vec<E>> {
    let mut waiting = attempts.into_iter().enumerate().peekable();
    let (mut running, mut failures) = (FuturesUnordered::new(), Vec::new());
    loop {
        running.extend(waiting.next().map(|(index, attempt)| async move { (index, attempt.await) }));
        tokio::select! {
            finished = running.next() => match finished {
                Some((_, Ok(success))) => return Ok(success),
                Some((index, Err(failure))) => failures.push((index, failure)),
                None => break,
            },
            () = tokio::time::sleep(STAGGER), if waiting.peek().is_some() => {}
        }
    }
    failures.sort_by_key(|(index, _)| *index);
    Err(failures.into_iter().map(|(_, failure)| failure).collect())
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Races attempts that each end with the given result after the given milliseconds. Also returns the elapsed
    /// time.
    async fn run(attempts: &[(u64, Result<char, char>)]) -> (Result<char, Vec<char>>, u128) {
        let start = Instant::now();
        let attempt = async |(milliseconds, result): &(u64, _)| {
            sleep(Duration::from_millis(*milliseconds)).await;
            *result
        };
        (race(attempts.iter().map(attempt).collect()).await, start.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_attempt_starts_after_a_failure_or_the_stagger() {
        assert_eq!(run(&[(100, Ok('a')), (0, Ok('b'))]).await, (Ok('a'), 100));
        assert_eq!(run(&[(0, Err('a')), (10, Ok('b'))]).await, (Ok('b'), 10));
        assert_eq!(run(&[(9000, Err('a')), (10, Ok('b'))]).await, (Ok('b'), 260));
        assert_eq!(run(&[(900, Err('a')), (10, Err('b'))]).await, (Err(vec!['a', 'b']), 900));
        assert_eq!(run(&[]).await, (Err(vec![]), 0));
    }
}
