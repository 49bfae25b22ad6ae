//! Reads the Kubernetes objects in the files, folders and standard input that `-f` names.
//!
//! A file is cut into documents (`split`), and each document gives its objects (`reader`). A large list is
//! read an item at a time (`list`), and each object is kept as JSON text (`object`), so that the dump of a
//! large cluster takes about twice its own size in memory. `patches` keeps kustomize patches from hiding
//! the objects that they patch.

mod error;
mod folder;
mod list;
mod object;
mod patches;
mod reader;
mod split;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub use error::{Error, Problem};
pub use object::{Object, Place};

use reader::{Contents, Kindless};

/// The largest file that is read: room for `kubectl get -o yaml` of 5,000 Nodes and their pods.
pub const MAX_BYTES: usize = 256 << 20;

/// What `-f` named.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// The objects, in the order of the input. Of two with one group, kind, namespace and name, the later counts.
    pub objects: Vec<Object>,
    /// The kustomize patches. They are not complete objects, and were not applied.
    pub skipped_patches: Vec<Place>,
}

impl Files {
    /// Puts the objects that name no namespace in `namespace`, as `kubectl apply` does.
    pub fn default_to(&mut self, namespace: &str) {
        let unnamed = self.objects.iter_mut().filter(|it| it.namespace.is_empty());
        unnamed.for_each(|it| namespace.clone_into(&mut it.namespace));
        self.objects = patches::deduplicate(std::mem::take(&mut self.objects), &mut self.skipped_patches);
    }
}

/// Reads the objects of each file, folder or `-`, in order. It is an error if one of them is empty.
///
/// A folder gives its `.yaml`, `.yml` and `.json` files at any depth, by name. Hidden files are ignored,
/// and so are files in which nothing has a kind, such as a chart's values.
pub fn read(arguments: &[PathBuf]) -> Result<Files, Error> {
    let paths = arguments.iter().map(|it| folder::files_in(it)).collect::<Result<Vec<_>, _>>()?;
    let patch_files = patches::named_by_kustomizations(paths.iter().flatten())?;
    let mut all = Contents::default();
    for (argument, paths) in arguments.iter().zip(&paths) {
        let mut contents = Contents::default();
        for path in paths {
            contents.append(read_file(path, path == argument, &patch_files)?);
        }
        if contents.is_empty() && !paths.iter().any(|it| patches::is_kustomization_file(it)) {
            return Err(Error::Empty { name: name_of(argument) });
        }
        all.append(contents);
    }
    finish(all)
}

/// Reads the objects in `bytes`. Errors and places call the input `name`.
pub fn parse(bytes: &[u8], name: &str) -> Result<Files, Error> {
    let contents = reader::read(bytes, name, Kindless::Refuse)?;
    if contents.is_empty() { Err(Error::Empty { name: name.to_owned() }) } else { finish(contents) }
}

/// `is_named` tells a file that the user named from one that was found in a folder.
fn read_file(path: &Path, is_named: bool, patch_files: &HashSet<PathBuf>) -> Result<Contents, Error> {
    let name = name_of(path);
    if path.canonicalize().is_ok_and(|path| patch_files.contains(&path)) {
        return Ok(Contents::of_patch(Place { file: name.into(), line: 1 }));
    }
    let bytes =
        yaml::read_file_up_to(if path == "-" { Path::new("/dev/stdin") } else { path }, &name, MAX_BYTES)?;
    // A kustomization need not have a kind.
    let needs_kind = is_named && !patches::is_kustomization_file(path);
    reader::read(&bytes, &name, if needs_kind { Kindless::Refuse } else { Kindless::IgnoreFile })
}

fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

fn finish(Contents { objects, mut patches, has_list, .. }: Contents) -> Result<Files, Error> {
    if objects.is_empty() && !has_list {
        return Err(Error::OnlyPatches);
    }
    let objects = patches::deduplicate(objects, &mut patches);
    Ok(Files { objects, skipped_patches: patches })
}
