//! Prints each part of the demo as soon as it is known.

use terminal::Page;

pub fn print(draw: impl FnOnce(&mut Page)) -> anyhow::Result<()> {
    Ok(Page::of(draw).print()?)
}
