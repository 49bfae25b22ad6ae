//! Chooses a context, and finds the cluster and the user that it names.

use std::path::{Path, PathBuf};

use crate::error::{Error, Problem};
use crate::file::{Cluster, Context, File, User};

/// The chosen context. It has no `Debug`, because it may hold credentials.
pub struct Chosen {
    /// `None` if the file gives no cluster. A daemon then uses its pod's ServiceAccount, unless it has `--master`.
    pub cluster: Option<Cluster>,
    /// Has no field set if the context names no user, or one that is not defined.
    pub user: User,
    /// The context's name.
    pub context_name: String,
    /// The name of the context's cluster.
    pub cluster_name: String,
    /// The context's default namespace, or empty.
    pub namespace: String,
    /// Why `cluster` is `None`. client-go does not treat that as an error.
    pub missing_cluster: Option<Problem>,
    /// Set if the context names a user that is not defined. client-go then sends no credentials.
    pub missing_user: Option<Problem>,
}

/// Chooses the current context of a kubeconfig, as a daemon does. Errors call the file `name`.
pub fn choose(bytes: &[u8], name: &str) -> Result<Chosen, Error> {
    current_context(File::parse(bytes, name)?)
        .map_err(|problem| Error::Invalid { name: name.to_owned(), problem })
}

/// Like [`choose`], for a file on disk.
pub fn read(path: &Path) -> Result<Chosen, Error> {
    current_context(File::read(path)?)
        .map_err(|problem| Error::Invalid { name: path.display().to_string(), problem })
}

/// Merges files as kubectl does: the first file that defines a name, or sets the current context, wins.
///
/// `context` replaces the current context. Unlike in [`choose`], a missing cluster or user is an error.
pub fn read_merged(paths: &[PathBuf], context: Option<&str>) -> Result<Chosen, Error> {
    let mut merged = File::default();
    // The last entry with a name is the one that is found, so the first file goes last.
    for path in paths.iter().rev() {
        let file = File::read(path)?;
        if !file.current_context.is_empty() {
            merged.current_context = file.current_context;
        }
        merged.contexts.extend(file.contexts);
        merged.clusters.extend(file.clusters);
        merged.users.extend(file.users);
    }
    if let Some(context) = context {
        merged.current_context = context.to_owned();
    }
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let invalid = |problem| Error::Invalid { name: names.join(":"), problem };
    let mut chosen = current_context(merged).map_err(invalid)?;
    match chosen.missing_cluster.take().or(chosen.missing_user.take()) {
        Some(problem) => Err(invalid(problem)),
        None => Ok(chosen),
    }
}

/// As in client-go, a name that is left out is the empty string, which matches an entry that has no name.
fn current_context(file: File) -> Result<Chosen, Problem> {
    let is_empty = file.contexts.is_empty() && file.clusters.is_empty() && file.users.is_empty();
    let contexts = file.contexts.into_iter().map(|entry| (entry.name, entry.context));
    let (context, missing_context) = match find(contexts, "context", &file.current_context) {
        Ok(context) => (context, None),
        Err(Problem::Undefined { defined, .. }) if file.current_context.is_empty() => (
            Context::default(),
            Some(if is_empty { Problem::Empty } else { Problem::NoCurrentContext(defined) }),
        ),
        Err(problem) => return Err(problem),
    };
    let cluster =
        find(file.clusters.into_iter().map(|it| (it.name, it.cluster)), "cluster", &context.cluster);
    let user = find(file.users.into_iter().map(|it| (it.name, it.user)), "user", &context.user);
    Ok(Chosen {
        missing_cluster: cluster
            .as_ref()
            .err()
            .map(|problem| missing_context.unwrap_or_else(|| problem.clone())),
        missing_user: user.as_ref().err().filter(|_| !context.user.is_empty()).cloned(),
        cluster: cluster.ok(),
        user: user.unwrap_or_default(),
        context_name: file.current_context,
        cluster_name: context.cluster,
        namespace: context.namespace,
    })
}

/// The last entry with this name.
fn find<T>(entries: impl Iterator<Item = (String, T)>, kind: &'static str, name: &str) -> Result<T, Problem> {
    let (defined, mut values): (Vec<_>, Vec<_>) = entries.unzip();
    match defined.iter().rposition(|candidate| candidate == name) {
        Some(index) => Ok(values.swap_remove(index)),
        None => Err(Problem::Undefined { kind, name: name.to_owned(), defined }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_CLUSTERS: &str = "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n\
        clusters: [{name: j, cluster: {server: 'https://j'}}, {name: k, cluster: {server: 'https://k'}}]\n\
        users: [{name: u, user: {token: hunter2}}]";

    fn chosen(text: &str) -> Chosen {
        choose(text.as_bytes(), "kubeconfig").unwrap()
    }

    fn error(text: &str) -> String {
        choose(text.as_bytes(), "kubeconfig").err().unwrap().to_string()
    }

    #[test]
    fn the_current_context_selects_the_cluster_and_the_user() {
        let Chosen { cluster, user, .. } = chosen(TWO_CLUSTERS);
        assert_eq!([cluster.unwrap().server, user.token], ["https://k", "hunter2"]);
    }

    fn utf_16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn a_file_with_a_byte_order_mark_and_crlf_is_read() {
        let text = format!("\u{feff}{TWO_CLUSTERS}\n").replace('\n', "\r\n");
        for bytes in [utf_16(&text), text.into_bytes()] {
            assert_eq!(choose(&bytes, "kubeconfig").unwrap().user.token, "hunter2");
        }
    }

    #[test]
    fn any_other_encoding_is_an_error_that_names_the_fix() {
        let latin_1 = [TWO_CLUSTERS.as_bytes(), b"\npreferences: {note: caf\xe9}"].concat();
        for bytes in [utf_16(TWO_CLUSTERS), latin_1] {
            let message = choose(&bytes, "kubeconfig").err().unwrap().to_string();
            assert!(message.contains("byte-order mark") && message.contains("as UTF-8"), "{message}");
        }
    }

    #[test]
    fn null_means_not_set() {
        let text = "current-context: null\ncontexts: null\nclusters: [{cluster: {server: a, extensions: null}}]\n\
            users: [{name: null, user: {token: , exec: {command: b, args: null, env: null, provideClusterInfo: ~}}}]";
        let Chosen { cluster, user, .. } = chosen(text);
        assert_eq!([cluster.unwrap().server, user.token], ["a", ""]);
    }

    #[test]
    fn an_empty_file_gives_no_cluster() {
        for text in ["", "# nothing yet\n"] {
            assert_eq!(chosen(text).missing_cluster, Some(Problem::Empty));
        }
    }

    #[test]
    fn a_file_without_a_current_context_gives_no_cluster() {
        let missing = chosen("kind: Config\ncontexts: [{name: c}]").missing_cluster;
        assert_eq!(missing, Some(Problem::NoCurrentContext(vec!["c".to_owned()])));
    }

    #[test]
    fn an_undefined_user_gives_no_credentials() {
        let Chosen { user, missing_user, .. } = chosen(&TWO_CLUSTERS.replace("name: u", "name: v"));
        assert!(user.token.is_empty() && missing_user.unwrap().to_string().contains("the user \"u\""));
    }

    #[test]
    fn an_undefined_context_is_an_error() {
        assert!(error(&TWO_CLUSTERS.replace("name: c", "name: d")).contains("the context \"c\""));
    }

    #[test]
    fn another_kind_of_file_is_an_error() {
        assert!(error("kind: KubeProxyConfiguration").contains("--config takes that file"));
        assert!(error("kind: Secret").contains("not a kubeconfig"));
    }

    #[test]
    fn a_field_of_the_wrong_type_is_not_quoted() {
        for field in ["token: [hunter2]", "exec: hunter2"] {
            let message = error(&TWO_CLUSTERS.replace("token: hunter2", field));
            assert!(message.starts_with("kubeconfig") && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn the_first_merged_file_wins_and_each_entry_keeps_its_directory() {
        let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let paths = directories.each_ref().map(|directory| directory.path().join("config"));
        std::fs::write(&paths[0], "users: [{name: u, user: {token: first}}]").unwrap();
        std::fs::write(&paths[1], TWO_CLUSTERS).unwrap();
        let Chosen { cluster, user, .. } = read_merged(&paths, None).unwrap();
        assert_eq!((user.token.as_str(), user.directory.as_path()), ("first", directories[0].path()));
        assert_eq!(cluster.unwrap().directory, directories[1].path());
    }
}
