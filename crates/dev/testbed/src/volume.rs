//! Files laid out and replaced as the kubelet does it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount, mount_bind};

use crate::seal::scratch_folder;

const CURRENT: &str = "..data";

/// A ConfigMap or projected volume. Each file is a link through `..data`, itself a link to a folder that
/// holds one generation of all the files.
#[derive(Debug)]
pub struct Volume {
    root: PathBuf,
    generation: u32,
}

impl Volume {
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let mut volume = Self { root: scratch_folder("volume"), generation: 0 };
        for (name, content) in files {
            volume.write(name, content);
        }
        volume
    }

    /// Where the test sees the volume. Writing there in place imitates a non-atomic update.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// The present content of the file `name`.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.root.join(name)).expect("read a file of the volume")
    }

    /// Adds or replaces the file `name` by writing a new generation and swapping `..data` over to it.
    pub fn write(&mut self, name: &str, content: &str) {
        self.swap_in(name, content).expect("update a volume");
    }

    fn swap_in(&mut self, name: &str, content: &str) -> std::io::Result<()> {
        let old = self.root.join(format!("..{}", self.generation));
        self.generation += 1;
        let new_name = format!("..{}", self.generation);
        let new = self.root.join(&new_name);
        fs::create_dir(&new)?;
        for file in fs::read_dir(&old).into_iter().flatten() {
            let file = file?;
            fs::copy(file.path(), new.join(file.file_name()))?;
        }
        fs::write(new.join(name), content)?;

        symlink(new_name, self.root.join("..data_tmp"))?;
        fs::rename(self.root.join("..data_tmp"), self.root.join(CURRENT))?;
        if !self.root.join(name).is_symlink() {
            symlink(Path::new(CURRENT).join(name), self.root.join(name))?;
        }
        if old.exists() { fs::remove_dir_all(old) } else { Ok(()) }
    }
}

/// Bind-mounts in a new mount namespace of the calling thread. Processes that the thread starts inherit it.
pub(crate) fn mount_for_this_thread(mounts: &[(&Path, &str)]) {
    netns::isolate_mounts().expect("give a daemon mounts of its own");
    for (source, target) in mounts {
        let created = match source.is_dir() {
            true => fs::create_dir_all(target),
            false => fs::File::options().append(true).create(true).open(target).map(drop),
        };
        created.expect("create a mount point");
        mount_bind(*source, *target).expect("mount a volume");
    }
}

/// An empty scratch folder on overlayfs, for code that refuses to keep files on a tmpfs.
pub(crate) fn overlay_folder() -> PathBuf {
    let [lower, upper, work, merged] = ["lower", "upper", "work", "merged"].map(scratch_folder);
    let options =
        format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
    let options = std::ffi::CString::new(options).expect("paths hold no zero byte");
    mount("overlay", &merged, "overlay", MountFlags::empty(), &*options).expect("mount an overlay");
    merged
}
