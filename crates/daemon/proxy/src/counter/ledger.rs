//! Credits the readings of the kernel's counters to Services. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use routing::traffic::{Counts, EndpointTraffic, FrontendTraffic, Outcome, Traffic};
use routing::{Frontend, ServiceName};

/// The recent counts cover at least this long, once the proxy has run for that.
const WINDOW: Duration = Duration::from_secs(9);

/// Connections that were forwarded, and that their endpoint failed.
pub struct EndpointFailure {
    pub service: ServiceName,
    pub frontend: Frontend,
    pub endpoint: SocketAddr,
    pub counts: Counts,
}

struct Account {
    service: ServiceName,
    /// What the kernel's counters last showed.
    reading: Counts,
    total: Counts,
}

/// The connections between two readings.
#[derive(Default)]
struct Interval {
    length: Duration,
    frontends: HashMap<(ServiceName, Frontend), Counts>,
    endpoints: HashMap<(ServiceName, SocketAddr), Counts>,
}

#[derive(Default)]
pub struct Ledger {
    accounts: HashMap<Frontend, Account>,
    /// The rest of each Service's total: from frontends that it has lost, and from before this process.
    closed: HashMap<ServiceName, Counts>,
    current: Interval,
    recent: VecDeque<Interval>,
}

impl Ledger {
    /// Starts from what an earlier process stored of [`Self::earlier`].
    pub fn new(earlier: HashMap<ServiceName, Counts>) -> Self {
        Self { closed: earlier, ..Self::default() }
    }

    /// Each frontend that has an account, with its Service and its last reading.
    pub fn accounts(&self) -> impl Iterator<Item = (Frontend, &ServiceName, Counts)> {
        self.accounts.iter().map(|(frontend, account)| (*frontend, &account.service, account.reading))
    }

    pub fn service(&self, frontend: Frontend) -> Option<&ServiceName> {
        self.accounts.get(&frontend).map(|account| &account.service)
    }

    /// Whether the frontend's counters hold connections of another Service than this one.
    pub fn has_readings_of_another(&self, frontend: Frontend, service: &ServiceName) -> bool {
        self.accounts.get(&frontend).is_some_and(|it| it.service != *service && !it.reading.is_empty())
    }

    fn close_account(&mut self, frontend: Frontend) {
        if let Some(account) = self.accounts.remove(&frontend).filter(|it| !it.total.is_empty()) {
            *self.closed.entry(account.service).or_default() += account.total;
        }
    }

    fn account(&mut self, frontend: Frontend, service: &ServiceName) -> &mut Account {
        // A late failure may have opened one for the Service that had the frontend before.
        if self.service(frontend).is_some_and(|known| known != service) {
            self.close_account(frontend);
        }
        let new =
            || Account { service: service.clone(), reading: Counts::default(), total: Counts::default() };
        self.accounts.entry(frontend).or_insert_with(new)
    }

    /// Notes a reading whose connections were counted before.
    pub fn note_baseline(&mut self, frontend: Frontend, service: &ServiceName, reading: Counts) {
        self.account(frontend, service).reading = reading;
    }

    /// A counter that has gone down was changed by someone, and gives no rise.
    pub fn note_reading(&mut self, frontend: Frontend, service: &ServiceName, reading: Counts) {
        let account = self.account(frontend, service);
        let rise = reading.above(std::mem::replace(&mut account.reading, reading));
        account.total += rise;
        if !rise.is_empty() {
            *self.current.frontends.entry((service.clone(), frontend)).or_default() += rise;
        }
    }

    pub fn note_failure(&mut self, EndpointFailure { service, frontend, endpoint, counts }: EndpointFailure) {
        if self.service(frontend).is_none_or(|known| *known == service) {
            self.account(frontend, &service).total += counts;
        } else {
            *self.closed.entry(service.clone()).or_default() += counts;
        }
        *self.current.frontends.entry((service.clone(), frontend)).or_default() += counts;
        *self.current.endpoints.entry((service, endpoint)).or_default() += counts;
    }

    /// Credits a frontend's last reading to the Service that has lost it. The caller deletes the counters.
    pub fn close(&mut self, frontend: Frontend, service: &ServiceName, reading: Counts) {
        self.note_reading(frontend, service, reading);
        self.close_account(frontend);
    }

    /// The counters of these frontends have started again at zero.
    pub fn note_reset(&mut self, is_reset: impl Fn(Frontend) -> bool) {
        let reset = self.accounts.iter_mut().filter(|(frontend, _)| is_reset(**frontend));
        reset.for_each(|(_, account)| account.reading = Counts::default());
    }

    /// The Services that have counts apart from their frontends, and so may no longer exist.
    pub fn closed_services(&self) -> Vec<ServiceName> {
        self.closed.keys().cloned().collect()
    }

    pub fn forget(&mut self, service: &ServiceName) {
        self.closed.remove(service);
    }

    pub fn totals(&self) -> HashMap<ServiceName, Counts> {
        let mut totals = self.closed.clone();
        for account in self.accounts.values().filter(|account| !account.total.is_empty()) {
            *totals.entry(account.service.clone()).or_default() += account.total;
        }
        totals
    }

    /// The part of each Service's verdicts that the kernel's counters do not hold.
    pub fn earlier(&self) -> HashMap<ServiceName, Counts> {
        let verdicts = |counts: Counts| {
            Outcome::VERDICTS.map(|it| Counts::of(it, counts[it])).into_iter().sum::<Counts>()
        };
        let mut earlier = self.totals();
        for Account { service, reading, .. } in self.accounts.values() {
            earlier.get_mut(service).into_iter().for_each(|counts| *counts = counts.above(*reading));
        }
        earlier.values_mut().for_each(|counts| *counts = verdicts(*counts));
        earlier.retain(|_, counts| !counts.is_empty());
        earlier
    }

    /// Ends the current interval, and returns each Service's connections in it. The first has no `length`, and is not
    /// returned, since its readings reach back to before this process.
    pub fn end_interval(&mut self, length: Option<Duration>) -> HashMap<ServiceName, Counts> {
        let (ended, mut rises) = (std::mem::take(&mut self.current), HashMap::<_, Counts>::new());
        let Some(length) = length else { return rises };
        for ((service, _), counts) in &ended.frontends {
            *rises.entry(service.clone()).or_default() += *counts;
        }
        self.recent.push_back(Interval { length, ..ended });
        while self.recent.iter().skip(1).map(|it| it.length).sum::<Duration>() >= WINDOW {
            self.recent.pop_front();
        }
        rises
    }

    /// Whether there has been no recent connection.
    pub fn is_idle(&self) -> bool {
        self.recent.iter().all(|interval| interval.frontends.is_empty())
    }

    pub fn report(&self) -> Traffic {
        let frontends = self.accounts.iter().map(|(frontend, Account { service, total, .. })| {
            let key = (service.clone(), *frontend);
            let recent = self.recent.iter().filter_map(|it| it.frontends.get(&key)).copied().sum();
            FrontendTraffic {
                service: service.to_string(),
                frontend: frontend.notation(),
                total: *total,
                recent,
            }
        });
        let mut endpoints = HashMap::<_, Counts>::new();
        for (key, counts) in self.recent.iter().flat_map(|interval| &interval.endpoints) {
            *endpoints.entry(key).or_default() += *counts;
        }
        let endpoints = endpoints.into_iter().map(|((service, endpoint), recent)| EndpointTraffic {
            service: service.to_string(),
            endpoint: *endpoint,
            recent,
        });
        Traffic {
            version: Traffic::VERSION,
            seconds: self.recent.iter().map(|it| it.length).sum::<Duration>().as_secs_f64(),
            frontends: frontends.collect(),
            endpoints: endpoints.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Option<Duration> = Some(Duration::from_secs(5));

    fn forwarded(count: u64) -> Counts {
        Counts::of(Outcome::Forwarded, count)
    }

    fn setting() -> (Ledger, Frontend, ServiceName) {
        (
            Ledger::default(),
            Frontend::from_notation("198.19.0.1:80/TCP").unwrap(),
            ServiceName::new("shop", "web"),
        )
    }

    #[test]
    fn a_lowered_counter_is_not_counted_again() {
        let (mut ledger, frontend, web) = setting();
        [10, 4, 6].into_iter().for_each(|it| ledger.note_reading(frontend, &web, forwarded(it)));
        assert_eq!((ledger.totals()[&web], ledger.earlier()[&web]), (forwarded(12), forwarded(6)));
    }

    #[test]
    fn a_counter_in_a_new_table_counts_from_zero_even_if_it_has_passed_the_old_one() {
        let (mut ledger, frontend, web) = setting();
        ledger.note_reading(frontend, &web, forwarded(3));
        ledger.note_reset(|_| true);
        ledger.note_reading(frontend, &web, forwarded(5));
        assert_eq!(ledger.totals()[&web], forwarded(8));
    }

    #[test]
    fn only_the_last_two_periods_are_recent_and_the_first_reading_never_is() {
        let (mut ledger, frontend, web) = setting();
        let mut read = |count, length| {
            ledger.note_reading(frontend, &web, forwarded(count));
            ledger.end_interval(length);
            let report = ledger.report();
            (report.frontends[0].recent[Outcome::Forwarded], report.seconds)
        };
        let readings = [read(100, None), read(101, PERIOD), read(103, PERIOD), read(107, PERIOD)];
        assert_eq!(readings, [(0, 0.0), (1, 5.0), (3, 10.0), (6, 10.0)]);
    }

    #[test]
    fn a_late_failure_takes_nothing_from_the_next_service() {
        let ((mut ledger, frontend, web), next) = (setting(), ServiceName::new("shop", "next"));
        let (endpoint, counts) = (([198, 18, 0, 1], 80).into(), Counts::of(Outcome::EndpointRefused, 2));
        ledger.note_failure(EndpointFailure { service: web.clone(), frontend, endpoint, counts });
        assert!(!ledger.has_readings_of_another(frontend, &next));
        ledger.note_reading(frontend, &next, forwarded(3));
        assert_eq!(ledger.totals(), [(web, counts), (next, forwarded(3))].into());
    }

    #[test]
    fn an_endpoints_failures_are_not_stored() {
        let (mut ledger, frontend, web) = setting();
        let (endpoint, counts) = (([198, 18, 0, 1], 80).into(), Counts::of(Outcome::EndpointRefused, 2));
        ledger.note_failure(EndpointFailure { service: web.clone(), frontend, endpoint, counts });
        assert_eq!((ledger.totals()[&web], ledger.earlier()), (counts, HashMap::new()));
    }
}
