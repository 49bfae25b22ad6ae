//! Width, colour, and cluster text that would steer a terminal.

use std::process::{Command, Stdio};

use crate::{Answer, NODEGATE, explain, shop_with};

#[test]
fn only_a_long_name_or_a_command_exceeds_80_columns() {
    let file = shop_with("worker-", &"a-long-name.".repeat(20)).replace("web-", &"b".repeat(60));
    let text = explain(&file, "shop/web").is(1, &["DROPPED"]).text;
    let has_several_words = |line: &&str| line.trim_start_matches([' ', '│']).contains(' ');
    let too_long = text.lines().filter(|line| line.chars().count() > 80).filter(has_several_words);
    let too_long: Vec<_> = too_long.map(str::trim).collect();
    assert_eq!(too_long, [format!("kubectl -n shop describe pod/{}c", "b".repeat(60))]);
}

#[test]
fn control_characters_are_escaped() {
    let file = shop_with("web-c", r#""c\e[2J\n\u202e'; id""#).replace("worker-1", r#""\e]0;x\a""#);
    let phrases = [r"c\u{1b}[2J\n\u{202e}", r"On \u{1b}]0;x\u{7}", r"describe $'pod/c\x1b\x5b2J\x0a"];
    explain(&file, "shop/web").is(1, &phrases).lacks("\x1b").lacks("\u{202e}").lacks("\x07");
    explain(&file, "shop/web --node \x1b[2J").is(2, &[]).lacks("\x1b");
}

#[test]
fn there_is_colour_only_on_a_terminal_that_wants_it() {
    let on_terminal = |variables: &[(&str, &str)]| {
        let mut command = Command::new("script");
        command.args(["-qec", "\"$NODEGATE\" explain shop/web -f tests/explain/shop.yaml", "/dev/null"]);
        // CI, CLICOLOR and others also decide on colour.
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("NODEGATE", NODEGATE).env("SHELL", "/bin/sh").env("TERM", "xterm");
        Answer::of(command.envs(variables.iter().copied()).stdin(Stdio::null()).output().unwrap())
    };
    on_terminal(&[]).is(1, &["\x1b[31mfrom anywhere: DROPPED"]);
    on_terminal(&[("NO_COLOR", "1")]).is(1, &["DROPPED"]).lacks("\x1b");
    on_terminal(&[("TERM", "dumb")]).is(1, &["DROPPED"]).lacks("\x1b");
}
