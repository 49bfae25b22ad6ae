//! `nodegate completions`.

use std::process::Command;

use crate::{NODEGATE, succeed};

/// Calls the function that `complete` has registered, as bash does on a tab at the end of the line.
const BASH: &str = r#"
    source <("$0" completions bash)
    read -ra COMP_WORDS <<<"$1"
    [[ $1 != *" " ]] || COMP_WORDS+=("")
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    [[ $(complete -p nodegate) =~ -F\ ([^ ]+) ]]
    "${BASH_REMATCH[1]}" nodegate "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    printf '%s\n' "${COMPREPLY[@]}"
"#;
const FISH: &str = "$argv[1] completions fish | source; complete --do-complete $argv[2] | cut -f1";
/// zsh completes only in its line editor, so this types into one, and prints the line once it is run.
const ZSH: &str = r#"
    zmodload zsh/zpty
    zpty shell zsh -f -i
    zpty -w shell "autoload compinit; compinit -u -D; source <(${(q)0} completions zsh)"
    zpty -w shell 'nodegate() { print "<<"nodegate $@">>"; exit }'
    zpty -w shell "$1"$'\t'
    zpty -r shell screen '*<<nodegate*>>*'
    print -r -- ${${screen##*<<}%%>>*}
"#;

/// A line, and the only word that completes it.
const CASES: [(&str, &str); 6] = [
    ("nodegate dem", "demo"),
    ("nodegate config ch", "check"),
    ("nodegate config check --output j", "json"),
    ("nodegate iam --base-r", "--base-role-arn"),
    ("nodegate proxy --masquerade-all --hostname-o", "--hostname-override"),
    ("nodegate proxy --config Cargo.to", "Cargo.toml"),
];

fn offered(shell: &str, script: &str, line: &str) -> String {
    let mut command = Command::new("timeout");
    command.args(["90", shell, "-c", script, NODEGATE, line]).current_dir(env!("CARGO_MANIFEST_DIR"));
    // An empty home folder keeps the shell from reading the user's start-up files.
    let home = tempfile::tempdir().expect("create a folder");
    succeed(command.env("HOME", home.path()).env("TERM", "dumb"))
}

#[test]
fn bash_completes_commands_flags_and_values() {
    for (line, word) in CASES {
        assert_eq!(offered("bash", BASH, line), word);
    }
}

#[test]
fn fish_completes_commands_flags_and_values() {
    for (line, word) in CASES {
        assert_eq!(offered("fish", FISH, line), word);
    }
}

#[test]
fn zsh_completes_commands_flags_and_values() {
    for (line, word) in CASES {
        let completed = offered("zsh", ZSH, line);
        assert_eq!(completed.trim_end_matches('='), format!("{} {word}", line.rsplit_once(' ').unwrap().0));
    }
}

#[test]
fn the_flags_offered_are_those_that_help_shows() {
    let help = succeed(Command::new(NODEGATE).args(["proxy", "--help"]));
    let synopses = help.lines().filter(|line| line.starts_with("  -")).flat_map(str::split_whitespace);
    let mut shown: Vec<_> = synopses.filter(|word| word.starts_with("--")).collect();
    let flags = offered("bash", BASH, "nodegate proxy --");
    let mut flags: Vec<_> = flags.lines().collect();
    shown.sort_unstable();
    flags.sort_unstable();
    assert!(shown.contains(&"--config"));
    assert_eq!(flags, shown);
}

#[test]
fn hidden_commands_are_not_offered() {
    let commands = offered("bash", BASH, "nodegate ");
    assert!(commands.contains("relay") && !commands.contains("on-node"), "{commands}");
}
