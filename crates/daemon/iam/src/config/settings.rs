//! The flags, checked against each other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use client::Kube2iamSources;

use super::{Action, Options};
use crate::Error;
use crate::callers::{AnnotationKeys, CallerSettings, Namespaces};
use crate::credentials::Lifetimes;
use crate::metadata::{Opening, TokenRequirement};
use crate::redirect::{Interfaces, Redirect};
use crate::roles::{Base, Choice, PatternFormat, Restrictions, RoleSettings};

/// EC2 answers at both, so to redirect one and leave the other would be no protection.
const EC2_ADDRESSES: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), 80),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), 80),
];
/// Half of what STS grants.
const SESSION_TTLS: RangeInclusive<Duration> = Duration::from_secs(450)..=Duration::from_secs(6 * 3600);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// All that the daemon was told, known to be usable.
pub struct Settings {
    pub(crate) identity: Kube2iamSources,
    pub(crate) discovers_api_servers: bool,
    pub(crate) node: Option<String>,
    pub(crate) startup_taint: Option<String>,
    pub(crate) state_dir: PathBuf,
    pub(crate) callers: CallerSettings,
    pub(crate) roles: RoleSettings,
    pub(crate) lifetimes: Lifetimes,
    pub(crate) redirect: Redirect,
    pub(crate) boot_report: Option<PathBuf>,
    /// Whether it runs as kube2iam and has not been told whether to restrict roles.
    pub(crate) is_undecided: bool,
    pub(crate) is_named_kube2iam: bool,
    pub(crate) upstream: SocketAddr,
    pub(crate) metrics_port: u16,
    pub(crate) openings: Vec<Opening>,
    pub(crate) tokens: TokenRequirement,
    pub(crate) rate_limit: u32,
    pub(crate) serves_debug: bool,
    /// What is taken as kube2iam takes it, but is probably a mistake.
    pub warnings: Vec<String>,
}

impl Settings {
    /// The port for pods and health checks, and the one for metrics.
    pub fn ports(&self) -> (u16, u16) {
        (self.redirect.port, self.metrics_port)
    }
}

/// Every fault that was found, so that one attempt shows them all.
#[derive(Default)]
struct Problems(Vec<String>);

impl Problems {
    fn note_if(&mut self, is_wrong: bool, problem: &str) {
        self.0.extend(is_wrong.then(|| problem.to_owned()));
    }

    fn take<T>(&mut self, flag: &str, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|cause| self.0.push(format!("{flag}: {cause}"))).ok()
    }
}

/// Templates pass an empty value for a flag that is not set.
fn given(value: &Option<String>) -> Option<String> {
    value.clone().filter(|text| !text.is_empty())
}

fn all_given(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().map(|text| text.trim()).filter(|text| !text.is_empty())
}

impl TryFrom<Options> for Settings {
    type Error = Error;

    fn try_from(options: Options) -> Result<Self, Error> {
        let mut problems = Problems::default();
        let (redirect, roles) = (redirect(&options, &mut problems), roles(&options, &mut problems));
        problems.note_if(
            !SESSION_TTLS.contains(&options.iam_role_session_ttl),
            "--iam-role-session-ttl must be from 7m30s to 6h, since STS is asked for twice as long",
        );
        problems.note_if(
            options.backoff_max_elapsed_time > LONGEST_WAIT,
            "--backoff-max-elapsed-time must be 5m or less",
        );
        problems.note_if(
            options.app_port == 0 || options.metrics_port == 0,
            "--app-port and --metrics-port must be from 1 to 65535",
        );
        let format = &options.namespace_restriction_format;
        let warnings = Vec::from_iter(PatternFormat::named(format).is_none().then(|| {
            format!(
                "--namespace-restriction-format={} is taken for glob; the other is regexp",
                format.escape_debug()
            )
        }));
        let upstream = options.metadata_addr.first().copied().filter(|_| problems.0.is_empty());
        Ok(Self {
            upstream: upstream.ok_or(Error::Flags(problems.0))?,
            identity: Kube2iamSources {
                kubeconfig: given(&options.kubeconfig).map(Into::into),
                api_servers: all_given(&options.api_server).map(str::to_owned).collect(),
                token: given(&options.api_token),
                is_insecure: options.insecure,
            },
            discovers_api_servers: options.api_discovery,
            node: given(&options.node),
            startup_taint: given(&options.startup_taint),
            state_dir: options.state_dir,
            callers: CallerSettings {
                keys: AnnotationKeys {
                    role: options.iam_role_key,
                    external_id: options.iam_external_id,
                    allowed_roles: options.namespace_key,
                },
                wait: options.backoff_max_elapsed_time,
                staleness: options.max_staleness,
                namespaces: match (roles.restrictions, options.debug) {
                    (Some(_), _) => Namespaces::Needed,
                    (None, true) => Namespaces::ForDebugging,
                    (None, false) => Namespaces::Ignored,
                },
                trusted: all_given(&options.trusted_namespace).map(str::to_owned).collect(),
            },
            roles,
            lifetimes: Lifetimes {
                session: options.iam_role_session_ttl * 2,
                failure: options.iam_role_error_ttl,
            },
            redirect,
            boot_report: options.boot_report,
            is_undecided: options.is_named_kube2iam && options.namespace_restrictions.is_none(),
            is_named_kube2iam: options.is_named_kube2iam,
            metrics_port: options.metrics_port,
            openings: options.allow_route,
            tokens: options.require_imdsv2,
            rate_limit: options.rate_limit,
            serves_debug: options.debug,
            warnings,
        })
    }
}

fn redirect(options: &Options, problems: &mut Problems) -> Redirect {
    let parse = |text: &str| {
        let address = api::parse_address(text).filter(|it| !it.is_loopback() && !it.is_unspecified());
        address.ok_or_else(|| format!("{text:?} is not an address that pods can reach; pass the node's own"))
    };
    let is_used = options.iptables || [Action::InitOnly, Action::PrintRules].contains(&options.action());
    let mut host_ips = Vec::new();
    for outcome in all_given(&options.host_ip).map(parse).filter(|outcome| is_used || outcome.is_ok()) {
        host_ips.extend(problems.take("--host-ip", outcome));
    }
    problems.note_if(
        is_used && all_given(&options.host_ip).next().is_none(),
        "the redirect needs --host-ip; in a pod, take it from status.hostIPs or status.podIP",
    );
    let ipv4_count = host_ips.iter().filter(|address| address.is_ipv4()).count();
    problems.note_if(
        ipv4_count > 1 || host_ips.len() - ipv4_count > 1,
        "--host-ip takes at most one address of each IP family",
    );
    let mut metadata = options.metadata_addr.clone();
    if metadata.iter().any(|address| EC2_ADDRESSES.contains(address)) {
        metadata.extend(EC2_ADDRESSES);
    }
    metadata.sort();
    metadata.dedup();
    let interfaces = match Interfaces::parse(all_given(&options.host_interface)) {
        outcome if is_used => problems.take("--host-interface", outcome).unwrap_or_default(),
        // Another program's redirect names its own interfaces, so only exemptions count.
        outcome => Interfaces { named: Vec::new(), ..outcome.unwrap_or_default() },
    };
    problems.note_if(
        options.action() == Action::PrintUserData
            && interfaces.exempt.iter().any(|it| it.exact_name().is_none()),
        "--host-interface: a routing rule cannot match a prefix, so --print-user-data needs each exempt \
         interface by its whole name, as in !docker0",
    );
    Redirect {
        metadata,
        host_ips,
        port: options.app_port,
        interfaces,
        translates: is_used,
        verifies_source: options.verify_source,
    }
}

fn roles(options: &Options, problems: &mut Problems) -> RoleSettings {
    let (base, default) = (given(&options.base_role_arn), given(&options.default_role));
    problems.note_if(
        options.auto_discover_base_arn && base.is_some(),
        "--auto-discover-base-arn cannot go with --base-role-arn; drop one",
    );
    problems.note_if(
        options.auto_discover_default_role && default.is_some(),
        "--auto-discover-default-role cannot go with --default-role; drop one",
    );
    let base = base.and_then(|text| problems.take("--base-role-arn", Base::parse(&text)));
    let discovers_base = options.auto_discover_base_arn || options.auto_discover_default_role;
    let format = PatternFormat::named(&options.namespace_restriction_format);
    RoleSettings {
        base: if discovers_base { Choice::Discover } else { Choice::Given(base.unwrap_or_default()) },
        default: if options.auto_discover_default_role { Choice::Discover } else { Choice::Given(default) },
        restrictions: options.namespace_restrictions.unwrap_or(true).then_some(Restrictions {
            format: format.unwrap_or(PatternFormat::Glob),
            is_by_default: options.namespace_restrictions.is_none(),
        }),
        naming: options.iam_role_session_name,
    }
}
