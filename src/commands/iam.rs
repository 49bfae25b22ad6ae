//! `nodegate iam`.

use std::process::ExitCode;

use iam::{Action, Options, Settings};

use super::{finish, finish_logged, print};

pub fn run(options: Options) -> ExitCode {
    let action = options.action();
    logging::init(&options.logging());
    let settings = || Settings::try_from(options).map_err(iam::Error::from);
    match action {
        Action::Version => finish(print(&iam::version_line())),
        Action::Cleanup => finish_logged(iam::cleanup()),
        Action::PrintRules => {
            finish(settings().map_err(Into::into).and_then(|it| print(&iam::rules_text(&it))))
        }
        Action::PrintUserData => {
            finish(settings().map_err(Into::into).and_then(|it| print(&iam::user_data(&it))))
        }
        Action::GuardBoot => finish_logged(settings().and_then(|it| iam::guard_boot(&it))),
        Action::InitOnly => finish_logged(settings().and_then(|it| iam::init_only(&it))),
        Action::Serve => finish_logged(settings().and_then(iam::run)),
    }
}
