//! `scripts/image`. Any program will do as the binary, and small ones are quick. The tests on real nodes run
//! nodegate's own image.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{VERSION, assert_refused, script, shell, succeed};

fn image(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = script("image", folder);
    command.args(["--binary=/bin/true", "--output=image.tar"]).args(arguments);
    command
}

#[test]
fn skopeo_reads_both_tags_and_the_files_are_in_place() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    assert_eq!(succeed(&mut image(folder, &[])), "image.tar");
    for (tag, program) in [(VERSION.to_owned(), "nodegate"), (format!("{VERSION}-kube2iam"), "kube2iam")] {
        // Copying checks every digest.
        shell(folder, &format!("skopeo --insecure-policy copy oci-archive:image.tar:{tag} dir:{program}"));
        for source in [format!("dir:{program}"), format!("docker-archive:image.tar:localhost/nodegate:{tag}")]
        {
            let config: Value = shell(folder, &format!("skopeo inspect --config {source}")).parse().unwrap();
            assert_eq!(config["config"]["Entrypoint"], json!([format!("/usr/local/bin/{program}")]));
            assert_eq!(config["config"]["Env"], json!(["PATH=/usr/local/bin"]));
        }
    }

    shell(
        folder,
        "tar -xzf nodegate/$(jq -r '.layers[0].digest[7:]' nodegate/manifest.json) --one-top-level=root",
    );
    for link in ["kube-proxy", "kube2iam"] {
        assert_eq!(
            fs::read_link(folder.join("root/usr/local/bin").join(link)).unwrap(),
            Path::new("nodegate")
        );
    }
    let roots = "openssl crl2pkcs7 -nocrl -certfile root/etc/ssl/certs/ca-certificates.crt | openssl pkcs7 -print_certs";
    assert!(shell(folder, roots).contains("Amazon Root CA 1"), "STS would not be trusted");
    shell(folder, "unshare --map-root-user --root root /usr/local/bin/kube-proxy");
}

#[test]
fn the_archive_does_not_depend_on_times_modes_or_paths() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    succeed(&mut image(folder, &[]));
    shell(folder, "install -m 700 /bin/true 'a copy'; touch -d 2001-02-03 'a copy'");
    let again = image(folder, &["--binary", "a copy", "--output", "new folder/image.tar"]);
    let mut strict = Command::new("sh");
    strict.args(["-c", r#"umask 077; exec "$0" "$@""#]).arg(again.get_program()).args(again.get_args());
    succeed(strict.current_dir(folder).env_remove("SOURCE_DATE_EPOCH").env("TZ", "XYZ-9"));
    shell(folder, "cmp image.tar 'new folder/image.tar'");
    assert_eq!(
        shell(folder, "TZ=UTC tar -tvf image.tar | awk '{ print $2, $4 }' | sort -u"),
        "0/0 1970-01-01"
    );
}

#[test]
fn names_are_written_as_containerd_looks_them_up() {
    let folder = tempdir().unwrap();
    for (given, full) in [
        ("nodegate:1", "docker.io/library/nodegate:1-kube2iam"),
        ("team/nodegate:1", "docker.io/team/nodegate:1-kube2iam"),
        ("registry.example:5000/a/b-c:v1.2", "registry.example:5000/a/b-c:v1.2-kube2iam"),
    ] {
        succeed(&mut image(folder.path(), &["--tag", given, "--only=kube2iam", "--uncompressed"]));
        let names =
            r#"tar -xOf image.tar index.json | jq -r '.manifests[].annotations["io.containerd.image.name"]'"#;
        assert_eq!(shell(folder.path(), names), full);
    }
}

/// Builds the image with `arguments`, and returns the folder that holds its unpacked files under `root`.
fn unpack(setup: &str, arguments: &[&str]) -> TempDir {
    let folder = tempdir().expect("create a folder");
    shell(folder.path(), setup);
    succeed(&mut image(folder.path(), arguments));
    let layer = "$(tar -xOf image.tar manifest.json | jq -r '.[0].Layers[0]')";
    shell(folder.path(), &format!("mkdir root; tar -xOf image.tar {layer} | tar -xzC root"));
    folder
}

const NOTICES: &str = "root/usr/share/doc/nodegate/THIRD-PARTY-NOTICES";

#[test]
fn the_image_holds_the_third_party_notices() {
    let folder = unpack("", &[]);
    for text in ["aws-lc/LICENSE", "GNU C Library", "Mozilla Public License Version 2.0"] {
        shell(folder.path(), &format!("grep '{text}' {NOTICES}"));
    }
    shell(
        folder.path(),
        "grep 'Rust Standard Library' root/usr/share/doc/nodegate/RUST-STANDARD-LIBRARY.html",
    );
}

#[test]
fn other_ca_roots_are_not_credited_to_mozilla() {
    let folder = unpack("echo '-----BEGIN CERTIFICATE-----' >roots", &["--ca-roots=roots"]);
    let notices = fs::read_to_string(folder.path().join(NOTICES)).unwrap();
    assert!(notices.contains("GNU C Library") && !notices.contains("Mozilla's CA certificates"));
}

/// Each refusal leaves the previous archive as it was.
mod refuses {
    use super::*;

    const NAME: &str = "a lower-case name and a tag";

    #[track_caller]
    fn check(setup: &str, arguments: &[&str], status: i32, message: &str) {
        let folder = tempdir().expect("create a folder");
        shell(folder.path(), &format!("echo earlier >image.tar; {setup}"));
        assert_refused(&mut image(folder.path(), arguments), status, message);
        assert_eq!(shell(folder.path(), "cat image.tar"), "earlier");
    }

    #[test]
    fn a_name_without_a_tag() {
        check("", &["--tag=nodegate"], 2, NAME);
    }

    #[test]
    fn a_registry_port_in_place_of_a_tag() {
        check("", &["--tag=registry.example:5000/nodegate"], 2, NAME);
    }

    #[test]
    fn a_name_with_invalid_characters() {
        check("", &["--tag=Node\"gate:1"], 2, NAME);
    }

    #[test]
    fn an_option_without_its_value() {
        check("", &["--tag", "--uncompressed"], 2, "--tag needs a value");
    }

    #[test]
    fn an_unknown_entry_point() {
        check("", &["--only=proxy"], 2, "nodegate or kube2iam");
    }

    #[test]
    fn an_unknown_option() {
        check("", &["--push"], 2, "unknown option --push");
    }

    #[test]
    fn a_missing_binary() {
        check("", &["--binary=absent"], 1, "there is no file absent");
    }

    #[test]
    fn a_binary_that_is_not_a_program() {
        check("echo text >text", &["--binary=text"], 1, "text is not a Linux program");
    }

    #[test]
    fn an_image_over_the_size_limit() {
        check(
            "head -c 15000000 /dev/urandom | cat /bin/true - >large",
            &["--binary=large"],
            1,
            "the limit is 15000000",
        );
    }

    #[test]
    fn ca_roots_that_are_not_pem() {
        check("echo text >text", &["--ca-roots=text"], 1, "not a file of PEM certificates");
    }

    #[test]
    fn ca_roots_with_a_private_key() {
        check(
            "printf -- '-----%s-----\n' 'BEGIN CERTIFICATE' 'BEGIN PRIVATE KEY' >pair",
            &["--ca-roots=pair"],
            1,
            "holds a private key",
        );
    }

    #[test]
    fn a_folder_as_the_output() {
        check("", &["--output=."], 1, "is a folder");
    }
}
