//! Declares `cfg(fuzzing)`, under which the response decoders are public. `cargo fuzz` sets it.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(fuzzing)");
}
