//! Text for a terminal. All text is escaped before it is printed, so it may come from a cluster or a file.

mod command;
mod page;
mod text;

pub use command::{Command, shell_word};
pub use page::{Page, Style, WIDTH};
pub use text::{counted, printable, printable_json, short_list};
