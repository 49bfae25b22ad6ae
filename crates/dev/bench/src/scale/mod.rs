//! The `scale` part: speed and memory with many Services. The proxies are measured one after another, on the same
//! Services.

mod changes;
pub mod measures;
mod recovery;
pub mod turn;

use crate::comparison::Target;
use crate::options::{Options, Part};
use crate::shape::Shape;
use crate::table::Table;
use crate::unit::Unit;
use crate::usage::PeakMemory;
use measures::{CHANGE, IDLE_CPU, LONGEST_TRANSACTION, PEAK_MEMORY, START, STEADY_MEMORY};
use turn::take_turns;

pub fn run(options: &Options, services: u32) -> Table {
    let shape = Shape::plain(services, options.scale.endpoints);
    let churn = options.limits(Part::Scale).churn;
    let churn_cpu = format!("CPU for {churn} slice changes at {} a second", changes::CHANGES_PER_SECOND);
    let mut table = take_turns(options, Part::Scale, shape.to_string(), shape, |turn| {
        let peak = turn.time_start()?;
        turn.time_changes()?;
        let (rate, cpu) = turn.count_cpu_under_churn();
        turn.add_uncompared("Slice changes a second that the API server took", Unit::Count, rate);
        turn.require(&churn_cpu, cpu)?;
        turn.time_changes_under_churn()?;
        turn.measure_idle(options.scale.idle);
        turn.record_peak_memory(peak);
        turn.time_connections();
        turn.record_longest_transaction(LONGEST_TRANSACTION);
        turn.time_restart()?;
        let peak = PeakMemory::watch(turn.pid());
        turn.time_element_repair();
        turn.time_flush_repair();
        turn.record_cost_of_recovery(peak);
        Ok(())
    });
    for (measure, times) in
        [(START, 12), (CHANGE, 50), (&churn_cpu, 50), (STEADY_MEMORY, 16), (PEAK_MEMORY, 25)]
    {
        table.set_target(measure, Target::TimesBetter(times.into()));
    }
    table.set_target(IDLE_CPU, Target::WithinPercent(200.0));
    table
}
