//! The program that `scripts/bench` runs.
//!
//! It is a Cargo example because `cargo install --git` refuses a repository in which several packages have binaries.

fn main() {
    nodegate_bench::main();
}
