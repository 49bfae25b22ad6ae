//! How start-up, memory and the cost of a change follow the size and the shape of a cluster.

mod flows;
pub mod summary;

use crate::options::{Options, Part};
use crate::scale::{self, Turn};
use crate::shape::{Kind, Shape};
use crate::table::Table;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    /// 1,000 Services of 5 endpoints
    Small,
    /// 10,000 of 5
    Medium,
    /// 30,000 of 5
    Large,
    /// 5,000 of 50
    Deep,
    /// 44,000 of 1
    Wide,
    /// One of 5,000, in a rolling update
    Giant,
    /// 5,000 of 5, with session affinity
    Affinity,
    /// 5,000 LoadBalancers of 5, with source ranges
    Balancers,
    /// Cleaning up after a UDP endpoint, among 200,000 flows
    Udp,
}

pub fn run(options: &Options, case: Case) -> Table {
    let shape = match case {
        Case::Small => Shape::plain(1000, 5),
        Case::Medium => Shape::plain(10_000, 5),
        Case::Large => Shape::plain(30_000, 5),
        Case::Deep => Shape::plain(5000, 50),
        Case::Wide => Shape::plain(44_000, 1),
        Case::Giant => Shape::plain(1, 5000),
        Case::Affinity => Shape { kind: Kind::Affinity, ..Shape::plain(5000, 5) },
        Case::Balancers => Shape { kind: Kind::GuardedBalancer, ..Shape::plain(5000, 5) },
        Case::Udp => return flows::run(options),
    };
    let shape = shape.shrunk(options.growth.shrink);
    let mut table = scale::take_turns(options, Part::Growth, shape.to_string(), shape, measure);
    table.size = Some(shape.size());
    table
}

fn measure(turn: &mut Turn<'_>) -> Result<(), scale::CutOff> {
    let peak = turn.time_start()?;
    turn.time_changes()?;
    let (_, cpu) = turn.count_cpu_under_churn();
    turn.require(summary::CHANGE_CPU, cpu.each_of(turn.effort.churn))?;
    turn.note_peak_memory(peak);
    turn.time_connections();
    turn.note_longest_transaction(scale::measures::LONGEST_TRANSACTION);
    turn.time_restart()?;
    turn.time_element_repair();
    Ok(())
}
