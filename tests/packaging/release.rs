//! `scripts/release`.

use tempfile::tempdir;

use crate::{NODEGATE, VERSION, assert_refused, script, shell, succeed};

#[test]
fn the_archive_installs_a_binary_a_kubectl_plugin_completions_and_notices() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let archive = succeed(script("release", folder).args(["--output=.", "--binary", NODEGATE]));
    assert!(archive.starts_with(&format!("./nodegate-{VERSION}-linux-")), "{archive}");
    shell(
        folder,
        &format!(
            "sha256sum --check {archive}.sha256; mkdir local; tar -xzf {archive} -C local --strip-components=1"
        ),
    );

    assert_eq!(
        shell(folder, "PATH=$PWD/local/bin:$PATH kubectl nodegate --version"),
        format!("nodegate {VERSION}")
    );
    for (name, file) in [
        ("bash", "bash-completion/completions/nodegate"),
        ("zsh", "zsh/site-functions/_nodegate"),
        ("fish", "fish/vendor_completions.d/nodegate.fish"),
    ] {
        shell(folder, &format!("local/bin/nodegate completions {name} | cmp - local/share/{file}"));
    }
    shell(folder, "grep 'Apache License' local/share/doc/nodegate/LICENSE");
    shell(folder, "grep 'aws-lc/LICENSE' local/share/doc/nodegate/THIRD-PARTY-NOTICES");
    shell(folder, "grep 'Rust Standard Library' local/share/doc/nodegate/RUST-STANDARD-LIBRARY.html");
}

#[test]
fn another_program_is_refused() {
    let folder = tempdir().unwrap();
    let mut command = script("release", folder.path());
    assert_refused(command.args(["--output=.", "--binary=/bin/true"]), 1, "does not run here as nodegate");
    assert_eq!(shell(folder.path(), "ls"), "");
}
