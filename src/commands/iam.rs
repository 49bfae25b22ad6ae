//! `nodegate iam`, which also runs when the binary is called `kube2iam`, and `nodegate iam-server`.

use std::process::ExitCode;

use iam::{Action, Options, ServerOptions, ServerSettings, Settings};

use super::{finish, finish_logged, print};

pub fn run(options: Options) -> ExitCode {
    logging::init(&options.logging());
    match (options.action(), Settings::try_from(options)) {
        // These two need no settings, so they work even if other flags are invalid.
        (Action::Version, _) => finish(print(&iam::version_line())),
        (Action::Cleanup, _) => finish_logged(iam::cleanup()),
        (Action::PrintRules | Action::PrintUserData, Err(problems)) => finish(Err(problems.into())),
        (_, Err(problems)) => finish_logged(Err(problems)),
        (Action::PrintRules, Ok(settings)) => finish(print(&iam::rules_text(&settings))),
        (Action::PrintUserData, Ok(settings)) => finish(print(&iam::user_data(&settings))),
        (Action::GuardBoot, Ok(settings)) => finish_logged(iam::guard_boot(&settings)),
        (Action::InitOnly, Ok(settings)) => finish_logged(iam::init_only(&settings)),
        (Action::Serve, Ok(settings)) => finish_logged(iam::run(settings)),
    }
}

pub fn run_server(options: ServerOptions) -> ExitCode {
    logging::init(&options.logging());
    match ServerSettings::try_from(options) {
        Ok(settings) => finish_logged(iam::run_server(&settings)),
        Err(problems) => finish_logged(Err(problems)),
    }
}
