//! Checks the flags against each other, and turns them into [`Settings`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::Parser;
use clap::error::ErrorKind;

use crate::options::{ApiOptions, RoleOptions};
use crate::session::is_external_id;
use crate::settings::{
    AnnotationKeys, ApiSettings, CallerSettings, Discoverable, Lifetimes, NamespaceWatch, Redirect,
    Restrictions, RoleSettings, ServerAccess, ServerSettings, Settings,
};
use crate::{
    Action, Base, Error, Interfaces, Options, PatternFormat, Problem, Problems, Scope, ServerOptions,
    SessionSettings,
};

/// EC2's metadata service answers at both addresses, so naming either redirects both.
const EC2_ADDRESSES: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), 80),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), 80),
];
/// STS grants sessions of 15 minutes to 12 hours, and is asked for twice `--iam-role-session-ttl`.
const SESSION_TTLS: RangeInclusive<Duration> = Duration::from_secs(450)..=Duration::from_secs(6 * 3600);
const MAX_POD_WAIT: Duration = Duration::from_secs(300);

/// A server publishes each certificate one rotation before it uses it, so two rotations must fit its validity.
const KEY_ROTATIONS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(48);
const MAX_CHAINED_SESSION: Duration = Duration::from_hours(1);
const MAX_PREFIX_LEN: usize = 256;
/// For how long a server waits for its watches to show what an agent's have.
const SERVER_WAIT: Duration = Duration::from_secs(2);

/// Parses and validates the words after `nodegate iam`, for tools that check a DaemonSet's arguments.
pub fn parse(words: &[String]) -> Result<(Action, Settings), Error> {
    let options: Options = parse_options("nodegate iam", words)?;
    let action = options.action();
    let settings = Settings::try_from(options).map_err(|problems| Error::Invalid { action, problems })?;
    Ok((action, settings))
}

/// The same for the words after `nodegate iam-server`.
pub fn parse_server(words: &[String]) -> Result<ServerSettings, Error> {
    let options: ServerOptions = parse_options("nodegate iam-server", words)?;
    ServerSettings::try_from(options).map_err(|problems| Error::Invalid { action: Action::Serve, problems })
}

/// Whether the command with these options has the flag `--name`.
pub fn has_flag<T: Parser>(name: &str) -> bool {
    T::command().get_arguments().any(|it| it.get_long() == Some(name))
}

fn parse_options<T: Parser>(program: &str, words: &[String]) -> Result<T, Error> {
    let arguments = std::iter::once(program).chain(words.iter().map(String::as_str));
    T::try_parse_from(arguments).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp => Error::Help,
        _ => Error::Syntax(error),
    })
}

impl TryFrom<Options> for Settings {
    type Error = Problems;

    fn try_from(options: Options) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let servers = non_empty(&options.iam_server_namespace)
            .map(|namespace| ServerAccess { namespace, token_file: options.iam_server_token_file.clone() });
        let redirect = redirect(&options, &mut problems);
        let roles = roles(&options.roles, servers.is_some(), &mut problems);
        let lifetimes = lifetimes(&options.roles, &mut problems);
        problems.add_if(options.backoff_max_elapsed_time > MAX_POD_WAIT, Problem::PodWaitTooLong);
        problems.add_if(options.app_port == 0 || options.metrics_port == 0, Problem::ZeroPort);
        let format = &options.roles.namespace_restriction_format;
        let warnings = Vec::from_iter(PatternFormat::named(format).is_none().then(|| {
            let format = format.escape_debug();
            format!("--namespace-restriction-format={format} is taken for glob; the other is regexp")
        }));
        // clap never leaves `--metadata-addr` empty.
        let (Some(&upstream), []) = (options.metadata_addr.first(), &problems.0[..]) else {
            return Err(problems);
        };
        let mut callers = callers(&options.api, &options.roles, options.backoff_max_elapsed_time);
        callers.trusted_namespaces.extend(all_non_empty(&options.trusted_namespace).map(str::to_owned));
        if options.debug && callers.namespaces == NamespaceWatch::Off {
            callers.namespaces = NamespaceWatch::Optional;
        }
        Ok(Self {
            upstream,
            api: api(&options.api),
            node: non_empty(&options.api.node),
            startup_taint: non_empty(&options.startup_taint),
            state_dir: options.api.state_dir,
            callers,
            roles,
            servers,
            lifetimes,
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

impl TryFrom<ServerOptions> for ServerSettings {
    type Error = Problems;

    fn try_from(options: ServerOptions) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let roles = roles(&options.roles, true, &mut problems);
        let lifetimes = lifetimes(&options.roles, &mut problems);
        let (node, host_ips) =
            (non_empty(&options.api.node), host_ips(&options.host_ip, true, &mut problems));
        let has_address = all_non_empty(&options.host_ip).count() > 0;
        problems.add_if(node.is_none() || !has_address, Problem::UnknownServerNode);
        let (port, status_port) = (options.listen_port, options.status_port);
        problems.add_if(port == status_port || port.min(status_port) == 0, Problem::InvalidServerPorts);
        problems.add_if(!KEY_ROTATIONS.contains(&options.key_rotation), Problem::KeyRotationOutOfRange);
        let (Some(node), Some(&upstream), []) = (node, options.metadata_addr.first(), &problems.0[..]) else {
            return Err(problems);
        };
        Ok(Self {
            api: api(&options.api),
            callers: callers(&options.api, &options.roles, SERVER_WAIT),
            state_dir: options.api.state_dir,
            namespace: options.namespace,
            agent_account: options.agent_service_account,
            sts_rate: options.sts_rate,
            key_rotation: options.key_rotation,
            node,
            roles,
            lifetimes,
            upstream,
            host_ips,
            port,
            status_port,
        })
    }
}

fn api(options: &ApiOptions) -> ApiSettings {
    ApiSettings {
        kubeconfig: non_empty(&options.kubeconfig).map(Into::into),
        servers: all_non_empty(&options.api_server).map(str::to_owned).collect(),
        token: non_empty(&options.api_token),
        is_insecure: options.insecure,
        discovers_servers: options.api_discovery,
    }
}

fn callers(api: &ApiOptions, roles: &RoleOptions, wait: Duration) -> CallerSettings {
    let restricts = roles.namespace_restrictions != Some(false);
    CallerSettings {
        keys: AnnotationKeys {
            role: roles.iam_role_key.clone(),
            external_id: roles.iam_external_id.clone(),
            allowed_roles: roles.namespace_key.clone(),
        },
        wait,
        max_staleness: api.max_staleness,
        namespaces: if restricts { NamespaceWatch::Required } else { NamespaceWatch::Off },
        watches_accounts: roles.service_account_roles,
        trusted_namespaces: Vec::new(),
    }
}

fn lifetimes(options: &RoleOptions, problems: &mut Problems) -> Lifetimes {
    problems.add_if(!SESSION_TTLS.contains(&options.iam_role_session_ttl), Problem::SessionTtlOutOfRange);
    let session = options.iam_role_session_ttl.saturating_mul(2);
    let is_chained = non_empty(&options.hub_role).is_some();
    problems.add_if(is_chained && session > MAX_CHAINED_SESSION, Problem::ChainedSessionTooLong);
    Lifetimes { session, failure: options.iam_role_error_ttl }
}

fn host_ips(values: &[String], must_be_valid: bool, problems: &mut Problems) -> Vec<IpAddr> {
    let mut host_ips = Vec::new();
    for text in all_non_empty(values) {
        let address = api::parse_address(text).filter(|it| !it.is_loopback() && !it.is_unspecified());
        problems.add_if(must_be_valid && address.is_none(), Problem::InvalidHostIp(text.to_owned()));
        host_ips.extend(address);
    }
    let ipv4_count = host_ips.iter().filter(|address| address.is_ipv4()).count();
    problems.add_if(ipv4_count > 1 || host_ips.len() - ipv4_count > 1, Problem::TooManyHostIps);
    host_ips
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
    let host_ips = host_ips(&options.host_ip, installs_dnat, problems);
    problems.add_if(installs_dnat && all_non_empty(&options.host_ip).count() == 0, Problem::MissingHostIp);
    problems.add_if(
        options.container_credentials && !installs_dnat && host_ips.is_empty(),
        Problem::ContainerCredentialsWithoutHostIp,
    );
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
        container_credentials: match options.container_credentials {
            true => options.container_credentials_addr.clone(),
            false => Vec::new(),
        },
        host_ips,
        port: options.app_port,
        interfaces,
        installs_dnat,
        verifies_source: options.verify_source,
    }
}

fn roles(options: &RoleOptions, has_server: bool, problems: &mut Problems) -> RoleSettings {
    use Discoverable::{Discover, Given};

    let (base, default) = (non_empty(&options.base_role_arn), non_empty(&options.default_role));
    problems.add_if(options.auto_discover_base_arn && base.is_some(), Problem::ConflictingBase);
    problems.add_if(options.auto_discover_default_role && default.is_some(), Problem::ConflictingDefaultRole);
    problems.add_if(options.auto_discover_default_role && has_server, Problem::NodeRoleWithServer);
    problems.add_if(!options.pod_roles && !options.service_account_roles, Problem::NoRoleSource);
    let base = base.and_then(|text| problems.check(Base::parse(&text)));
    let discovers_base = options.auto_discover_base_arn || options.auto_discover_default_role;
    // Any base that is discovered is as good as this one.
    let likely_base = if discovers_base { Base::parse("arn:aws:iam::1:role/").ok() } else { base.clone() };
    let hub = non_empty(&options.hub_role).map(|name| likely_base.unwrap_or_default().expand(&name));
    problems.add_if(hub.is_some_and(|arn| !crate::is_role_arn(&arn)), Problem::InvalidHubRole);
    RoleSettings {
        base: if discovers_base { Discover } else { Given(base.unwrap_or_default()) },
        default: if options.auto_discover_default_role { Discover } else { Given(default) },
        restrictions: options.namespace_restrictions.unwrap_or(true).then_some(Restrictions {
            format: PatternFormat::named(&options.namespace_restriction_format)
                .unwrap_or(PatternFormat::Glob),
            is_by_default: options.namespace_restrictions.is_none(),
        }),
        allows_pod_roles: options.pod_roles,
        serves_static_pods: !has_server,
        hub: non_empty(&options.hub_role),
        session: session(options, problems),
    }
}

fn session(options: &RoleOptions, problems: &mut Problems) -> SessionSettings {
    let prefix = non_empty(&options.external_id_prefix);
    let is_invalid = |it: &String| it.len() > MAX_PREFIX_LEN || !is_external_id(&format!("{it}/"));
    problems.add_if(prefix.as_ref().is_some_and(is_invalid), Problem::InvalidExternalIdPrefix);
    let (cluster_name, cluster_arn) = (non_empty(&options.cluster_name), non_empty(&options.cluster_arn));
    let has_cluster = cluster_name.is_some() || cluster_arn.is_some();
    problems.add_if(has_cluster && options.session_tags == Scope::Off, Problem::ClusterWithoutTags);
    SessionSettings {
        naming: options.iam_role_session_name.clone(),
        tags: options.session_tags,
        cluster_name,
        cluster_arn,
        source_identity: options.source_identity,
        external_id_prefix: prefix,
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
    fn flags_that_cannot_work_together_are_refused() {
        for (line, problem) in [
            ("--hub-role=arn:aws:iam::1:role/hub --iam-role-session-ttl=31m", Problem::ChainedSessionTooLong),
            ("--pod-roles=false --service-account-roles=false", Problem::NoRoleSource),
            ("--iam-server-namespace=a --auto-discover-default-role", Problem::NodeRoleWithServer),
            ("--hub-role=hub", Problem::InvalidHubRole),
            ("--external-id-prefix=a&b", Problem::InvalidExternalIdPrefix),
            ("--cluster-name=a", Problem::ClusterWithoutTags),
            ("--container-credentials", Problem::ContainerCredentialsWithoutHostIp),
        ] {
            assert_eq!(parse_line(line).err().unwrap().to_string(), problem.to_string());
        }
    }

    #[test]
    fn help_is_not_a_syntax_error() {
        assert!(matches!(parse_line("--help"), Err(Error::Help)));
    }
}
