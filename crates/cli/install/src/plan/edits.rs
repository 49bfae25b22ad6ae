//! `--set`, and the flags that would change nothing.

use manifests::Settings;
use model::Component;
use proxy_config::Edit;

use super::arguments::{has_flag, without};
use crate::error::{Error, Result};

/// Applies each `FIELD=VALUE` where the daemon reads that setting: in the proxy's file, or else in a flag.
pub fn apply(assignments: &[(String, String)], settings: &mut Settings) -> Result<()> {
    for (field, value) in assignments {
        if settings.component == Component::Iam {
            set_flag(settings, field, value);
            continue;
        }
        let edit = Edit::parse(field, value)?;
        match (&settings.config, edit.flag()) {
            (Some(text), flag) => {
                // The file may be a ConfigMap or kubeadm's. The path of the kubeconfig is replaced later.
                let text = proxy_config::standalone(text, &settings.config_name, "kubeconfig")
                    .map_err(Error::stopped)?;
                settings.config = Some(Edit::apply_all(&[edit], &text, &settings.config_name)?);
                // A few flags, such as -v, win over the file.
                flag.inspect(|flag| set_flag(settings, flag, ""));
            }
            (None, Some(flag)) => set_flag(settings, flag, value),
            (None, None) => {
                return Err(Error::stopped(format_args!(
                    "--set: the proxy has no configuration file, and no flag sets {field} alone; pass a file as --config"
                )));
            }
        }
    }
    Ok(())
}

/// An empty value removes the flag.
fn set_flag(settings: &mut Settings, name: &str, value: &str) {
    settings.arguments = without(&settings.arguments, &[name.to_owned()]);
    settings.arguments.extend((!value.is_empty()).then(|| format!("--{name}={value}")));
}

/// Fails if the file overrides one of the `given` flags, since every node would restart for nothing.
pub fn refuse_overridden_flags(settings: &Settings, given: &[String]) -> Result<()> {
    let is_given = |it: &proxy_config::Warning| it.flag.as_ref().is_some_and(|flag| has_flag(given, flag));
    match settings.overridden_flags().into_iter().find(is_given) {
        Some(warning) => Err(Error::stopped(format_args!("{warning}, with `--set FIELD=VALUE`"))),
        None => Ok(()),
    }
}
