//! The command line, spelled as Go programs accept it.

use std::ffi::OsString;
use std::iter::Peekable;
use std::path::PathBuf;

use routing::Scheduler;

use crate::draft::Draft;
use crate::fields::Fields;
use crate::flags::{Argument, Control, Effect, Flag};
use crate::load::{Loaded, load};
use crate::own_flags::EndpointHealth;
use crate::report::{Error, UsageError};
use crate::suggest;
use crate::value::FieldType;

/// The default of `--state-dir`.
pub const DEFAULT_STATE_DIR: &str = "/var/lib/nodegate";

/// What the command line asks for. Of several requests, the one listed first here wins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Print [`help`](crate::help).
    Help,
    /// Print the version.
    Version {
        /// `--version=raw` asks for the details of the build.
        raw: bool,
    },
    /// Write [`Config::to_yaml`](crate::Config::to_yaml) to this file.
    WriteConfigTo(PathBuf),
    /// Remove the rules.
    Cleanup,
    /// Do the privileged set-up only.
    InitOnly,
    /// Run the proxy.
    Run,
}

/// A parsed command line.
#[derive(Clone, Debug, PartialEq)]
pub struct Invocation {
    /// What to do.
    pub action: Action,
    /// `--config`.
    pub config_file: Option<PathBuf>,
    /// `--master`.
    pub master: Option<String>,
    /// Every `--api-server`, split at commas and otherwise unchecked.
    pub api_servers: Vec<String>,
    /// False with `--no-api-discovery`.
    pub api_discovery: bool,
    /// `--state-dir`.
    pub state_dir: PathBuf,
    /// `--reload-config`.
    pub reload_config: bool,
    arguments: Vec<Argument>,
}

impl Invocation {
    /// Parses the arguments after the program's name, or after `proxy`. Reads no file.
    pub fn parse(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Error> {
        let words: Result<Vec<_>, _> = words.into_iter().map(|word| word.into().into_string()).collect();
        let words =
            words.map_err(|word| Error::Usage(vec![UsageError::NotUtf8(word.display().to_string())]))?;
        let (mut arguments, mut problems) = (Vec::new(), Vec::new());
        let mut words = words.iter().map(String::as_str).peekable();
        while let Some(word) = words.next() {
            match word {
                // A Helm template often leaves an empty argument in place of a flag that is not set.
                "" => {}
                "--" => problems.extend(words.by_ref().filter(|word| !word.is_empty()).map(positional)),
                _ => match read_argument(word, &mut words) {
                    Ok(argument) => arguments.push(argument),
                    Err(problem) => problems.push(problem),
                },
            }
        }
        if problems.is_empty() { Ok(Self::from_arguments(arguments)) } else { Err(Error::Usage(problems)) }
    }

    /// Reads the file, if there is one, and applies the flags. Call it again when the file changes.
    pub fn load(&self) -> Result<Loaded, Error> {
        match &self.config_file {
            Some(path) => self.load_bytes(&yaml::read_file(path)?, &path.display().to_string()),
            None => load(Draft::default(), &self.arguments),
        }
    }

    /// Like [`load`](Self::load), with `bytes` in place of the file. Messages call the file `name`.
    pub fn load_bytes(&self, bytes: &[u8], name: &str) -> Result<Loaded, Error> {
        load(Draft::from_file(bytes, name)?, &self.arguments)
    }

    fn from_arguments(arguments: Vec<Argument>) -> Self {
        let values = |control| {
            let uses =
                arguments.iter().filter(move |argument| argument.flag.effect == Effect::Controls(control));
            uses.map(|argument| argument.value.as_str())
        };
        let last = |control| values(control).next_back().filter(|value| !value.is_empty());
        let is_on = |control| last(control).and_then(bool::from_flag) == Some(true);
        let raw = last(Control::Version) == Some("raw");
        let action = match last(Control::WriteConfigTo) {
            _ if is_on(Control::Help) => Action::Help,
            _ if raw || is_on(Control::Version) => Action::Version { raw },
            Some(path) => Action::WriteConfigTo(path.into()),
            None if is_on(Control::Cleanup) => Action::Cleanup,
            None if is_on(Control::InitOnly) => Action::InitOnly,
            None => Action::Run,
        };
        let api_servers = values(Control::ApiServer).flat_map(|list| list.split(',')).map(str::trim);
        Self {
            action,
            config_file: last(Control::Config).map(PathBuf::from),
            master: last(Control::Master).map(str::to_owned),
            api_servers: api_servers.filter(|url| !url.is_empty()).map(str::to_owned).collect(),
            api_discovery: !is_on(Control::NoApiDiscovery),
            state_dir: last(Control::StateDir).unwrap_or(DEFAULT_STATE_DIR).into(),
            reload_config: is_on(Control::ReloadConfig),
            arguments,
        }
    }
}

/// The name of the flag that a word sets, if it sets one, with hyphens for underscores.
///
/// As in Go, a single dash goes only with a single letter: `-v=2` sets `v`, and `-config` nothing.
pub fn flag_name(word: &str) -> Option<String> {
    let spelling = word.split('=').next()?.strip_prefix('-')?;
    let name = spelling.strip_prefix('-').or((spelling.len() == 1).then_some(spelling))?;
    Some(name.replace('_', "-"))
}

fn read_argument<'a>(
    word: &'a str,
    rest: &mut Peekable<impl Iterator<Item = &'a str>>,
) -> Result<Argument, UsageError> {
    if !word.starts_with('-') {
        return Err(positional(word));
    }
    let (spelling, inline) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
    let (name, inline) = match (spelling, spelling.strip_prefix("-v")) {
        ("-h", _) => ("--help", inline),
        ("-v", _) => ("--v", inline),
        (_, Some(level)) if inline.is_none() && u32::from_flag(level).is_some() => ("--v", Some(level)),
        _ => (spelling, inline),
    };
    let Some(flag) = name.strip_prefix("--").and_then(|name| Flag::named(&name.replace('_', "-"))) else {
        // The next word is most likely the unknown flag's value, so it gets no error of its own.
        rest.next_if(|next| inline.is_none() && !next.starts_with('-'));
        return Err(unknown(spelling));
    };
    let placeholder = flag.placeholder();
    let value = match inline {
        Some(value) => value,
        None if placeholder.is_empty() => "true",
        None => rest.next().ok_or(UsageError::MissingValue { flag: flag.name, placeholder })?,
    };
    match unmet_expectation(flag, value) {
        Some(expected) => {
            Err(UsageError::InvalidValue { flag: flag.name, value: value.to_owned(), expected })
        }
        None => Ok(Argument { flag, value: value.to_owned() }),
    }
}

/// What the value must be, if it is not of the flag's type.
fn unmet_expectation(flag: &Flag, value: &str) -> Option<&'static str> {
    if let Some(&field) = flag.fields().first() {
        let mut scratch = Fields::default();
        let slot = scratch.get_mut(field);
        let expected = if slot.placeholder().contains('=') { slot.placeholder() } else { slot.expectation() };
        return (!slot.read_flag(value)).then_some(expected);
    }
    match flag.effect {
        Effect::Port(_) => i32::from_flag(value).is_none().then_some("a port number"),
        Effect::Controls(Control::Scheduler) => {
            (!value.is_empty() && Scheduler::named(value).is_none()).then_some(Scheduler::CHOICES)
        }
        Effect::Controls(Control::EndpointHealth) => {
            EndpointHealth::named(value).is_none().then_some(EndpointHealth::CHOICES)
        }
        Effect::Controls(Control::MaxConnectionSeries) => {
            value.parse::<u16>().is_err().then_some("a number from 0 to 65535")
        }
        // Distributions relabel kube-proxy with --version=v1.2.3-suffix, which does not make it exit.
        Effect::Controls(Control::Version) if value == "raw" || value.starts_with('v') => None,
        _ => (flag.placeholder().is_empty() && bool::from_flag(value).is_none()).then_some(bool::EXPECTATION),
    }
}

fn positional(word: &str) -> UsageError {
    let variant =
        if bool::from_flag(word).is_some() { UsageError::DetachedBoolean } else { UsageError::Positional };
    variant(word.to_owned())
}

fn unknown(spelling: &str) -> UsageError {
    let fix = match suggest::closest(spelling, Flag::listed().map(|flag| flag.name)) {
        _ if spelling.contains(' ') => "join a flag and its value with an equals sign".to_owned(),
        Some(name) => format!("did you mean --{name}?"),
        None => "see --help".to_owned(),
    };
    UsageError::UnknownFlag { spelling: spelling.to_owned(), fix }
}
