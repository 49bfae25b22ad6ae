//! Prints each part of the demo as soon as it is known.

use anyhow::{Result, anyhow};
use terminal::Page;

pub fn print(write: impl FnOnce(&mut Page)) -> Result<()> {
    let mut page = Page::default();
    write(&mut page);
    page.print().map_err(|error| anyhow!("cannot write the output: {error}"))
}
