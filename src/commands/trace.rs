//! `nodegate trace`.

use std::num::NonZeroU64;
use std::process::ExitCode;

use terminal::Page;
use traffic::trace::{Event, Options, Trace};

use super::{Format, finish_report, print_json_line};

#[derive(clap::Args)]
#[command(after_help = "Goes on until Ctrl-C. Exits with 2 if no node can trace.")]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Exit after this many connections
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// The form of the output; JSON has one object on each line
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    access: model::Access,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    finish_report(show(arguments).map(|()| 0))
}

fn show(Arguments { options, count, output, access }: &Arguments) -> anyhow::Result<()> {
    let (mut trace, mut shown) = (Trace::start(&access.connect()?, options)?, 0);
    while count.is_none_or(|count| shown < count.get()) {
        let event = trace.next_event()?;
        shown += u64::from(matches!(event, Event::Connection(_)));
        let printed = match output {
            Format::Json => print_json_line(&event)?,
            Format::Text => Page::of(|page| event.write(page)).print_more()?,
        };
        if printed.is_break() {
            break;
        }
    }
    Ok(())
}
