//! The `growth` part: how start-up time, memory and the cost of a change depend on a cluster's size and shape.

mod flows;
pub mod summary;

use crate::options::{Case, Options, Part};
use crate::scale::measures;
use crate::scale::turn::{CutOff, Turn, take_turns};
use crate::shape::{Kind, Shape};
use crate::table::Table;

pub fn run(options: &Options, case: Case) -> Table {
    let shape = match case {
        Case::Small => Shape::plain(1000, 5),
        Case::Medium => Shape::plain(10_000, 5),
        Case::Large => Shape::plain(30_000, 5),
        Case::Huge => Shape::plain(100_000, 5),
        Case::Deep => Shape::plain(5000, 50),
        Case::Wide => Shape::plain(44_000, 1),
        Case::Giant => Shape::plain(1, 5000),
        Case::Affinity => Shape { kind: Kind::Affinity, ..Shape::plain(5000, 5) },
        Case::Balancers => Shape { kind: Kind::LoadBalancer, ..Shape::plain(5000, 5) },
        Case::HalfMillion => Shape { kind: Kind::NodePort, ..Shape::plain(1000, 500) },
        Case::Million => Shape { kind: Kind::NodePort, ..Shape::plain(2000, 500) },
        Case::Udp => return flows::run(options),
    };
    let shape = shape.shrunk(options.growth.shrink);
    let mut table = take_turns(options, Part::Growth, shape.to_string(), shape, measure);
    table.size = Some(shape.size());
    table
}

pub fn measure(turn: &mut Turn<'_>) -> Result<(), CutOff> {
    let peak = turn.time_start()?;
    turn.time_changes()?;
    let (_, cpu) = turn.count_cpu_under_churn();
    turn.require(summary::CHANGE_CPU, cpu.each_of(turn.limits.churn))?;
    turn.record_peak_memory(peak);
    turn.time_connections();
    turn.record_longest_transaction(measures::LONGEST_TRANSACTION);
    turn.time_restart()?;
    turn.time_element_repair();
    turn.record_peak_memory_since_restart();
    Ok(())
}
