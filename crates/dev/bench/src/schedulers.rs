//! The `schedulers` part: what each scheduler costs as the default of every Service.

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::scale::turn::take_turns;
use crate::shape::Shape;
use crate::table::Table;
use crate::{connect, growth};

pub fn at_scale(options: &Options) -> Table {
    let shape = Shape::plain(10_000, 5).shrunk(options.growth.shrink);
    let title = format!("Each scheduler, with {shape}");
    take_turns(options, Part::Schedulers, title, shape, growth::measure).uncompared()
}

pub fn connections(options: &Options) -> Table {
    connect::side_by_side(options, &Contender::SCHEDULERS, &["iptables"]).uncompared()
}
