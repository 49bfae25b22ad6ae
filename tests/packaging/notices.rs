//! `scripts/notices`.

use std::fs;
use std::sync::LazyLock;

use tempfile::tempdir;

use crate::{assert_refused, script, shell, succeed};

static NOTICES: LazyLock<String> = LazyLock::new(|| {
    let folder = tempdir().expect("create a folder");
    succeed(script("notices", folder.path()).arg("--output=."));
    fs::read_to_string(folder.path().join("THIRD-PARTY-NOTICES")).expect("the script writes this file")
});

/// The licence text under the first label that begins with the name of `package` and ends with `file`.
#[track_caller]
fn text_of(package: &str, file: &str) -> &'static str {
    let rule = format!("{}\n", "-".repeat(100));
    let is_label =
        |line: &str| line.starts_with(&format!("{package} ")) && line.ends_with(&format!(": {file}"));
    let mut sections = NOTICES.split(&rule).skip_while(|section| !section.lines().any(is_label));
    sections.nth(1).unwrap_or_else(|| panic!("the notices lack {file} of {package}"))
}

#[test]
fn every_linked_crate_has_a_licence_text() {
    let tree = "cargo tree --locked --package nodegate --edges normal,no-proc-macro --prefix none";
    let tree = shell(env!("CARGO_MANIFEST_DIR").as_ref(), tree);
    let crates: Vec<_> = tree.lines().filter(|line| !line.starts_with("nodegate")).collect();
    assert!(crates.len() > 50, "{tree}");
    for line in crates {
        let label = line.trim_end_matches(" (*)").replace(" v", " ");
        assert!(NOTICES.contains(&format!("\n{label}: ")), "the notices have no text for {label}");
    }
}

#[test]
fn a_licence_file_is_copied_with_its_copyright_line() {
    let text = text_of("tokio", "LICENSE");
    assert!(text.contains("Tokio Contributors") && text.contains("Permission is hereby granted"), "{text}");
}

#[test]
fn a_crate_without_a_licence_file_gets_the_standard_text() {
    assert!(text_of("kube", "the standard text of Apache-2.0").contains("Apache License"));
}

#[test]
fn the_c_code_in_aws_lc_is_covered() {
    let text = text_of("aws-lc-sys", "aws-lc/LICENSE");
    assert!(text.contains("BoringSSL") && text.contains("OpenSSL"), "{text}");
}

#[test]
fn dependencies_of_tests_are_left_out() {
    assert!(!NOTICES.contains("libtest-mimic") && !NOTICES.contains("proptest"));
}

#[test]
fn glibc_has_its_version_its_licence_and_the_way_to_relink() {
    let version = shell(".".as_ref(), "getconf GNU_LIBC_VERSION");
    for expected in [&version, "GNU LESSER GENERAL PUBLIC LICENSE", "scripts/static-binary"] {
        assert!(NOTICES.contains(expected), "the notices lack {expected:?}");
    }
}

#[test]
fn no_path_of_the_build_machine_appears() {
    assert!(!NOTICES.contains(env!("CARGO_MANIFEST_DIR")) && !NOTICES.contains("/registry/src/"));
}

#[test]
fn the_output_folder_is_required() {
    assert_refused(&mut script("notices", tempdir().unwrap().path()), 2, "--output is missing");
}
