//! Image archives, made from the machine's own programs since there is no registry.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::json;

use super::output_of;
use crate::seal::scratch_folder;

/// The binary under test, as `scripts/image` packs it.
pub const NODEGATE: &str = "nodegate.invalid/nodegate:test";
/// The second tag of [`NODEGATE`], whose entry point is kube2iam.
pub const KUBE2IAM: &str = "nodegate.invalid/nodegate:test-kube2iam";
/// Like [`NODEGATE`], but its binary fails at once.
pub const BROKEN: &str = "nodegate.invalid/nodegate:broken";
/// A shell and its tools. The default command sleeps.
pub const BUSYBOX: &str = "nodegate.invalid/busybox:test";
/// The name in kubeadm's DaemonSet.
pub const KUBE_PROXY: &str = "registry.k8s.io/kube-proxy:v1.34.3";

pub(super) fn nodegate(binary: &Path, name: &str) -> PathBuf {
    let archive = scratch_folder("image").join("image.tar");
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../scripts/image"));
    command.args(["--uncompressed", "--tag", name]).arg("--binary").arg(binary).arg("--output").arg(&archive);
    output_of(&mut command);
    archive
}

pub(super) fn broken() -> PathBuf {
    nodegate(&on_path("false"), BROKEN)
}

pub(super) fn busybox() -> PathBuf {
    let root = Root::new();
    root.add_program("busybox", "/bin");
    for applet in output_of(Command::new("busybox").arg("--list")).lines().filter(|name| *name != "busybox") {
        root.link("busybox", &format!("/bin/{applet}"));
    }
    root.pack(BUSYBOX, &["sleep", "infinity"])
}

/// kube-proxy with nft and with iptables, whose `back_end` is `nft` or `legacy`. It has no shell.
pub(super) fn kube_proxy(back_end: &str) -> PathBuf {
    let (root, xtables) = (Root::new(), format!("xtables-{back_end}-multi"));
    root.add_program("kube-proxy", "/usr/local/bin");
    root.add_program("nft", "/usr/sbin");
    root.add_program(&xtables, "/usr/sbin");
    for program in ["iptables", "ip6tables"] {
        for action in ["", "-save", "-restore"] {
            root.link(&xtables, &format!("/usr/sbin/{program}{action}"));
        }
    }
    let libraries = libraries_of(&[on_path(&xtables)]);
    let beside =
        libraries.iter().filter_map(|library| fs::canonicalize(library.with_file_name("xtables")).ok());
    let extensions = beside.take(1).flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let extensions: Vec<_> = extensions.collect();
    for file in [libraries_of(&extensions), extensions, vec!["/etc/protocols".into()]].concat() {
        root.copy(&file, &file);
    }
    root.pack(KUBE_PROXY, &["kube-proxy"])
}

/// The root file system of an image that is being built.
struct Root(PathBuf);

impl Root {
    fn new() -> Self {
        Self(scratch_folder("root"))
    }

    fn add_program(&self, name: &str, folder: &str) {
        let program = on_path(name);
        self.copy(&program, &Path::new(folder).join(name));
        for library in libraries_of(&[program]) {
            self.copy(&library, &library);
        }
    }

    fn copy(&self, source: &Path, destination: &Path) {
        let file = self.0.join(destination.strip_prefix("/").expect("the path is absolute"));
        fs::create_dir_all(file.parent().expect("a file is in a folder")).expect("create an image's folder");
        fs::copy(source, file).unwrap_or_else(|error| panic!("cannot copy {}: {error}", source.display()));
    }

    fn link(&self, target: &str, path: &str) {
        symlink(target, self.0.join(path.trim_start_matches('/'))).expect("create an image's link");
    }

    /// Makes an archive in the format of `docker save`, which is the simplest that containerd imports.
    fn pack(self, name: &str, command: &[&str]) -> PathBuf {
        let parts = scratch_folder("parts");
        let (layer, archive) = (parts.join("layer.tar"), scratch_folder("image").join("image.tar"));
        tar(&self.0, &layer);
        let digest = format!("sha256:{}", &output_of(Command::new("sha256sum").arg(&layer))[..64]);
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
        for (file, content) in [("config.json", config), ("manifest.json", manifest)] {
            fs::write(parts.join(file), content.to_string()).expect("write an image's description");
        }
        tar(&parts, &archive);
        archive
    }
}

/// Moves a folder's content into an archive.
fn tar(folder: &Path, archive: &Path) {
    output_of(Command::new("tar").arg("-cf").arg(archive).arg("-C").arg(folder).arg("."));
    fs::remove_dir_all(folder).expect("remove a scratch folder");
}

fn on_path(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("there is no {program}, which scripts/prerequisites installs"))
}

fn libraries_of(files: &[PathBuf]) -> Vec<PathBuf> {
    // The exit status is ignored, because ldd fails for a static program.
    let listing = Command::new("ldd").args(files).output().expect("start ldd").stdout;
    let listing = String::from_utf8_lossy(&listing);
    let words = listing.lines().filter(|line| line.starts_with('\t')).flat_map(str::split_whitespace);
    let mut libraries: Vec<_> = words.filter(|word| word.starts_with('/')).map(PathBuf::from).collect();
    libraries.sort();
    libraries.dedup();
    libraries
}
