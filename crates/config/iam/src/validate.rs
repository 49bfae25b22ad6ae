//! Checks the flags against each other, and turns them into [`Settings`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::Parser;
use clap::error::ErrorKind;

use crate::settings::{
    AnnotationKeys, ApiSettings, CallerSettings, Discoverable, Lifetimes, NamespaceWatch, Redirect,
    Restrictions, RoleSettings, Settings,
};
use crate::{Action, Base, Error, Interfaces, Options, PatternFormat, Problem, Problems};

/// EC2's metadata service answers at both addresses, so naming either redirects both.
const EC2_ADDRESSES: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), 80),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), 80),
];
/// STS grants sessions of 15 minutes to 12 hours, and is asked for twice `--iam-role-session-ttl`.
const SESSION_TTLS: RangeInclusive<Duration> = Duration::from_secs(450)..=Duration::from_secs(6 * 3600);
const MAX_POD_WAIT: Duration = Duration::from_secs(300);

/// Parses and validates the words after `nodegate iam`, for tools that check a DaemonSet's arguments.
pub fn parse(words: &[String]) -> Result<(Action, Settings), Error> {
    let arguments = std::iter::once("nodegate iam").chain(words.iter().map(String::as_str));
    let options = Options::try_parse_from(arguments).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp => Error::Help,
        _ => Error::Syntax(error),
    })?;
    let action = options.action();
    let settings = Settings::try_from(options).map_err(|problems| Error::Invalid { action, problems })?;
    Ok((action, settings))
}

impl TryFrom<Options> for Settings {
    type Error = Problems;

    fn try_from(options: Options) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let (redirect, roles) = (redirect(&options, &mut problems), roles(&options, &mut problems));
        problems.add_if(!SESSION_TTLS.contains(&options.iam_role_session_ttl), Problem::SessionTtlOutOfRange);
        problems.add_if(options.backoff_max_elapsed_time > MAX_POD_WAIT, Problem::PodWaitTooLong);
        problems.add_if(options.app_port == 0 || options.metrics_port == 0, Problem::ZeroPort);
        let format = &options.namespace_restriction_format;
        let warnings = Vec::from_iter(PatternFormat::named(format).is_none().then(|| {
            let format = format.escape_debug();
            format!("--namespace-restriction-format={format} is taken for glob; the other is regexp")
        }));
        // clap never leaves `--metadata-addr` empty.
        let (Some(&upstream), []) = (options.metadata_addr.first(), &problems.0[..]) else {
            return Err(problems);
        };
        Ok(Self {
            upstream,
            api: ApiSettings {
                kubeconfig: non_empty(&options.kubeconfig).map(Into::into),
                servers: all_non_empty(&options.api_server).map(str::to_owned).collect(),
                token: non_empty(&options.api_token),
                is_insecure: options.insecure,
                discovers_servers: options.api_discovery,
            },
            node: non_empty(&options.node),
            startup_taint: non_empty(&options.startup_taint),
            state_dir: options.state_dir,
            callers: CallerSettings {
                keys: AnnotationKeys {
                    role: options.iam_role_key,
                    external_id: options.iam_external_id,
                    allowed_roles: options.namespace_key,
                },
                wait: options.backoff_max_elapsed_time,
                max_staleness: options.max_staleness,
                namespaces: match (roles.restrictions, options.debug) {
                    (Some(_), _) => NamespaceWatch::Required,
                    (None, true) => NamespaceWatch::Optional,
                    (None, false) => NamespaceWatch::Off,
                },
                trusted_namespaces: all_non_empty(&options.trusted_namespace).map(str::to_owned).collect(),
            },
            roles,
            lifetimes: Lifetimes {
                session: options.iam_role_session_ttl * 2,
                failure: options.iam_role_error_ttl,
            },
            redirect,
            boot_report: options.boot_report,
            is_named_kube2iam: options.is_named_kube2iam,
            metrics_port: options.metrics_port,
            allowed_paths: options.allow_route,
            tokens: options.require_imdsv2,
            rate_limit: options.rate_limit,
            serves_debug: options.debug,
            warnings,
        })
    }
}

/// An empty value counts as absent, because chart templates pass one for a flag that is not set.
fn non_empty(value: &Option<String>) -> Option<String> {
    value.clone().filter(|text| !text.is_empty())
}

fn all_non_empty(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().map(|text| text.trim()).filter(|text| !text.is_empty())
}

fn redirect(options: &Options, problems: &mut Problems) -> Redirect {
    let installs_dnat =
        options.iptables || [Action::InitOnly, Action::PrintRules].contains(&options.action());
    let mut host_ips = Vec::new();
    for text in all_non_empty(&options.host_ip) {
        let address = api::parse_address(text).filter(|it| !it.is_loopback() && !it.is_unspecified());
        problems.add_if(installs_dnat && address.is_none(), Problem::InvalidHostIp(text.to_owned()));
        host_ips.extend(address);
    }
    problems.add_if(installs_dnat && all_non_empty(&options.host_ip).count() == 0, Problem::MissingHostIp);
    let ipv4_count = host_ips.iter().filter(|address| address.is_ipv4()).count();
    problems.add_if(ipv4_count > 1 || host_ips.len() - ipv4_count > 1, Problem::TooManyHostIps);
    let mut metadata = options.metadata_addr.clone();
    if metadata.iter().any(|address| EC2_ADDRESSES.contains(address)) {
        metadata.extend(EC2_ADDRESSES);
    }
    metadata.sort();
    metadata.dedup();
    let interfaces = match Interfaces::parse(all_non_empty(&options.host_interface)) {
        result if installs_dnat => problems.check(result).unwrap_or_default(),
        // Another program's DNAT rules select their own interfaces, so only the exemptions apply.
        result => Interfaces { included: Vec::new(), ..result.unwrap_or_default() },
    };
    problems.add_if(
        options.action() == Action::PrintUserData && interfaces.exempts_a_prefix(),
        Problem::ExemptPrefixInUserData,
    );
    Redirect {
        metadata,
        host_ips,
        port: options.app_port,
        interfaces,
        installs_dnat,
        verifies_source: options.verify_source,
    }
}

fn roles(options: &Options, problems: &mut Problems) -> RoleSettings {
    use Discoverable::{Discover, Given};

    let (base, default) = (non_empty(&options.base_role_arn), non_empty(&options.default_role));
    problems.add_if(options.auto_discover_base_arn && base.is_some(), Problem::ConflictingBase);
    problems.add_if(options.auto_discover_default_role && default.is_some(), Problem::ConflictingDefaultRole);
    let base = base.and_then(|text| problems.check(Base::parse(&text)));
    let discovers_base = options.auto_discover_base_arn || options.auto_discover_default_role;
    RoleSettings {
        base: if discovers_base { Discover } else { Given(base.unwrap_or_default()) },
        default: if options.auto_discover_default_role { Discover } else { Given(default) },
        restrictions: options.namespace_restrictions.unwrap_or(true).then_some(Restrictions {
            format: PatternFormat::named(&options.namespace_restriction_format)
                .unwrap_or(PatternFormat::Glob),
            is_by_default: options.namespace_restrictions.is_none(),
        }),
        naming: options.iam_role_session_name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Result<(Action, Settings), Error> {
        parse(&Vec::from_iter(line.split(' ').map(str::to_owned)))
    }

    #[test]
    fn valid_flags_give_the_action_and_the_settings() {
        let (action, settings) = parse_line("--app-port=81 --metrics-port 82").unwrap();
        assert_eq!((action, settings.ports()), (Action::Serve, (81, 82)));
    }

    #[test]
    fn each_problem_has_a_line_of_its_own() {
        let message = parse_line("--iptables --app-port=0").err().unwrap().to_string();
        assert_eq!(message, format!("{}\n{}", Problem::MissingHostIp, Problem::ZeroPort));
    }

    #[test]
    fn a_syntax_error_is_one_line_with_the_tip_and_without_the_usage() {
        let message = parse_line("--iptabels").err().unwrap().to_string();
        assert!(message.starts_with("unexpected argument '--iptabels'"), "{message}");
        assert!(message.contains("'--iptables'") && !message.contains(['\n', '[']), "{message}");
    }

    #[test]
    fn help_is_not_a_syntax_error() {
        assert!(matches!(parse_line("--help"), Err(Error::Help)));
    }
}
