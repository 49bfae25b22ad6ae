//! `nodegate top`.

use std::io::IsTerminal;
use std::process::ExitCode;

use terminal::Page;
use traffic::top::{Options, Top};

use super::{Format, finish_report, print_json_line};

#[derive(clap::Args)]
#[command(after_help = "Goes on until Ctrl-C. Exits with 2 if no node gives its counts.")]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Print one table and exit
    #[arg(long)]
    once: bool,
    /// The form of the output; JSON has one line for each table
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    access: model::Access,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    finish_report(show(arguments).map(|()| 0))
}

fn show(&Arguments { ref options, once, output, ref access }: &Arguments) -> anyhow::Result<()> {
    let mut top = Top::start(&access.connect()?, options)?;
    let redraws =
        !once && std::io::stdout().is_terminal() && std::env::var_os("TERM").is_some_and(|it| it != "dumb");
    loop {
        let table = top.next_table()?;
        let printed = if output == Format::Json {
            print_json_line(&table)?
        } else {
            let mut page = Page::default();
            table.write(redraws.then(clear_screen), &mut page);
            if !once && !redraws {
                page.blank();
            }
            page.print_more()?
        };
        if once || printed.is_break() {
            return Ok(());
        }
    }
}

/// Returns the number of lines on the screen.
fn clear_screen() -> usize {
    // A failure shows when the table is printed.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[J");
    let rows = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| size.ws_row);
    if rows == 0 { 24 } else { rows.into() }
}
