//! `guest BOOT-FOLDER PROGRAM [ARGUMENT...]` runs a test program on another kernel, for `scripts/test-kernels`.
//!
//! It is an example because, with a second binary in the repository,
//! `cargo install --git` would ask which package is meant.

use std::path::Path;
use std::{env, io, process};

fn main() {
    testbed::sealed(|| {
        let arguments: Vec<_> = env::args_os().skip(1).collect();
        let outcome = match &arguments[..] {
            [boot, command @ ..] if !command.is_empty() => testbed::guest::run(Path::new(boot), command),
            _ => Err(io::Error::other("give a folder with vmlinuz and initrd, and a program")),
        };
        process::exit(outcome.inspect_err(|problem| eprintln!("guest: {problem}")).unwrap_or(1).into());
    });
}
