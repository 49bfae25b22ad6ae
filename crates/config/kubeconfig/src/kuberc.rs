//! The credential plugin policy of kubectl's preferences file, kuberc. Only operators' commands follow it.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use path_clean::clean;
use serde::Deserialize;

/// The only version of kuberc that has a policy.
const API_VERSION: &str = "kubectl.config.k8s.io/v1beta1";

/// Why an exec plugin may not run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum PolicyError {
    #[error("cannot read kuberc, which may forbid the kubeconfig's exec plugin: {0}")]
    Unreadable(yaml::Error),
    #[error(
        "{0}: credentialPluginPolicy must be AllowAll, DenyAll, or Allowlist together with a \
         credentialPluginAllowlist whose entries each have one `command` in normalized form"
    )]
    Invalid(PathBuf),
    #[error(
        "{kuberc} forbids the exec plugin {command}, because its credentialPluginPolicy is DenyAll; change that"
    )]
    DenyAll { kuberc: PathBuf, command: PathBuf },
    #[error(
        "{kuberc} forbids the exec plugin {command}; if you trust it, add it to credentialPluginAllowlist"
    )]
    NotListed { kuberc: PathBuf, command: PathBuf },
    #[error("the kubeconfig's exec plugin {0} is not in PATH; install it")]
    NotFound(PathBuf),
}

/// Which exec plugins may run. The default allows all.
#[derive(Debug, Default)]
pub struct PluginPolicy {
    kuberc: PathBuf,
    /// `None` allows every command, and an empty list denies every command.
    allowlist: Option<Vec<PathBuf>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Preference {
    api_version: Option<String>,
    credential_plugin_policy: Option<String>,
    credential_plugin_allowlist: Option<Vec<AllowlistEntry>>,
}

#[derive(Deserialize)]
struct AllowlistEntry {
    /// kubectl 1.35 calls this field `name`.
    #[serde(alias = "name", default)]
    command: PathBuf,
}

impl PluginPolicy {
    /// Reads `$KUBERC`, or else `~/.kube/kuberc` if it exists. `KUBERC=off` and `KUBECTL_KUBERC=false` turn both off.
    ///
    /// kubectl only warns if it cannot parse `~/.kube/kuberc`. Here that is an error, because kubectl's parser may
    /// accept the same file and find a policy in it.
    pub fn from_kuberc() -> Result<Self, PolicyError> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let default = std::env::home_dir().map(|home| home.join(".kube/kuberc")).filter(|path| path.exists());
        let is_off = variable("KUBECTL_KUBERC").is_some_and(|value| value.eq_ignore_ascii_case("false"));
        match variable("KUBERC").map(PathBuf::from).or(default) {
            Some(path) if !is_off && path.as_os_str() != "off" => {
                Self::parse(&yaml::read_file(&path).map_err(PolicyError::Unreadable)?, path)
            }
            _ => Ok(Self::default()),
        }
    }

    fn parse(bytes: &[u8], kuberc: PathBuf) -> Result<Self, PolicyError> {
        let documents = yaml::documents::<Preference>(bytes, &kuberc.display().to_string());
        let mut documents = documents.map_err(PolicyError::Unreadable)?.into_iter();
        let Some(preference) = documents.find(|it| it.api_version.as_deref() == Some(API_VERSION)) else {
            return Ok(Self::default());
        };
        let commands = preference
            .credential_plugin_allowlist
            .map(|list| Vec::from_iter(list.into_iter().map(|it| it.command)));
        let is_normalized = |command: &PathBuf| clean(command).as_os_str() == command.as_os_str();
        let allowlist = match (preference.credential_plugin_policy.as_deref(), commands) {
            (None | Some("" | "AllowAll"), None) => None,
            (Some("DenyAll"), None) => Some(Vec::new()),
            (Some("Allowlist"), Some(list)) if !list.is_empty() && list.iter().all(is_normalized) => {
                Some(list)
            }
            _ => return Err(PolicyError::Invalid(kuberc)),
        };
        Ok(Self { kuberc, allowlist })
    }

    /// Returns the program to run for `command`, if the policy allows it.
    ///
    /// Run the returned path and not `command`. Otherwise a `PATH` in the kubeconfig's `env`, or `..` after a symbolic
    /// link, could select another program than the one that was checked.
    pub fn authorize(self, command: &Path) -> Result<PathBuf, PolicyError> {
        let Self { kuberc, allowlist } = self;
        let command = clean(command);
        match (allowlist, look_path(&command)) {
            (None, program) => Ok(program.unwrap_or(command)),
            (Some(list), _) if list.is_empty() => Err(PolicyError::DenyAll { kuberc, command }),
            (Some(list), Some(program)) if list.iter().any(|it| look_path(it).as_ref() == Some(&program)) => {
                Ok(program)
            }
            (Some(list), None) if list.contains(&command) => Err(PolicyError::NotFound(command)),
            _ => Err(PolicyError::NotListed { kuberc, command }),
        }
    }
}

/// Finds a bare name in this process's `PATH`, like Go's `exec.LookPath`. Any other command is returned as it is.
fn look_path(command: &Path) -> Option<PathBuf> {
    if command.components().count() > 1 {
        return Some(command.to_owned());
    }
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let directories = std::env::var_os("PATH")?;
    std::env::split_paths(&directories)
        .map(|it| it.join(command))
        .find(|it| it.is_absolute() && is_executable(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authorize(fields: &str, command: &str) -> Result<PathBuf, PolicyError> {
        let text = format!("{{apiVersion: {API_VERSION}, kind: Preference, {fields}}}");
        PluginPolicy::parse(text.as_bytes(), "kuberc".into())?.authorize(command.as_ref())
    }

    fn allowing(entries: &str) -> String {
        format!("credentialPluginPolicy: Allowlist, credentialPluginAllowlist: [{entries}]")
    }

    #[test]
    fn no_policy_allows_every_plugin() {
        for fields in ["aliases: [{name: a, command: get}]", "credentialPluginPolicy: AllowAll"] {
            assert_eq!(authorize(fields, "/a/login").unwrap(), Path::new("/a/login"));
        }
    }

    #[test]
    fn the_policy_is_taken_from_the_v1beta1_document() {
        let text = format!(
            "apiVersion: kubectl.config.k8s.io/v1alpha1\n---\napiVersion: {API_VERSION}\ncredentialPluginPolicy: DenyAll"
        );
        let policy = PluginPolicy::parse(text.as_bytes(), "kuberc".into()).unwrap();
        assert!(matches!(policy.authorize("/a/login".as_ref()), Err(PolicyError::DenyAll { .. })));
    }

    #[test]
    fn an_entry_may_have_either_field_name() {
        for entry in ["{name: /a/login}", "{command: /a/login}"] {
            assert!(authorize(&allowing(entry), "/a/login").is_ok());
        }
    }

    #[test]
    fn the_same_name_in_another_directory_is_not_allowed() {
        assert!(matches!(authorize(&allowing("{command: sh}"), "/a/sh"), Err(PolicyError::NotListed { .. })));
    }

    #[test]
    fn the_normalized_path_is_the_one_to_run() {
        assert_eq!(
            authorize(&allowing("{command: /a/login}"), "/b/../a/login").unwrap(),
            Path::new("/a/login")
        );
    }

    #[test]
    fn an_allowed_name_that_is_not_in_path_is_not_run() {
        let result = authorize(&allowing("{command: not-installed}"), "not-installed");
        assert!(matches!(result, Err(PolicyError::NotFound(_))));
    }

    #[test]
    fn a_misconfigured_policy_allows_nothing() {
        let list = "credentialPluginAllowlist: [{command: /a/login}]";
        for fields in [
            "credentialPluginPolicy: denyall",
            "credentialPluginPolicy: Allowlist",
            list,
            &format!("credentialPluginPolicy: AllowAll, {list}"),
            &allowing(""),
            &allowing("{command: /a/login}, {}"),
            &allowing("{command: /a//login}"),
        ] {
            assert!(matches!(authorize(fields, "/a/login"), Err(PolicyError::Invalid(_))), "{fields}");
        }
    }
}
