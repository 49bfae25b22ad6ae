//! Finds the YAML and JSON files in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::patches::is_kustomization_file;

/// The deepest that folders are searched.
const MAX_DEPTH: usize = 32;

/// The files that an argument of `-f` stands for: those in it if it is a folder, or else itself.
pub(crate) fn files_in(argument: &Path) -> Result<Vec<PathBuf>, Error> {
    if argument != "-" && argument.is_dir() { search(argument, 0) } else { Ok(vec![argument.to_owned()]) }
}

fn search(folder: &Path, depth: usize) -> Result<Vec<PathBuf>, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::FolderTooDeep { folder: folder.to_owned(), limit: MAX_DEPTH });
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries =
        entries.map_err(|cause| Error::UnreadableFolder { folder: folder.to_owned(), cause })?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.path();
        let has_extension = |wanted| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(wanted));
        // Links to folders are not followed, since they can form a loop.
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            files.extend(search(&path, depth + 1)?);
        } else if ["yaml", "yml", "json"].into_iter().any(has_extension) || is_kustomization_file(&path) {
            files.push(path);
        }
    }
    Ok(files)
}
