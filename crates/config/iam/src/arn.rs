//! Role names and ARNs.

const MAX_ARN_LEN: usize = 2048;

/// The base ARN: the prefix that turns a role name into an ARN. It is empty, or ends in a slash.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Base(String);

/// Text that cannot be a [`Base`].
#[derive(Debug, thiserror::Error)]
pub enum InvalidBase {
    /// From [`Base::parse`].
    #[error("{0:?} is not the start of a role's ARN; write arn:aws:iam::123456789012:role/")]
    NotRolePrefix(String),
    /// From [`Base::of_instance_profile`].
    #[error("{0:?} is no instance profile")]
    NotInstanceProfile(String),
}

impl Base {
    /// Parses the start of a role's ARN, with or without the final slash.
    pub fn parse(text: &str) -> Result<Self, InvalidBase> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte);
        match resource(text).and_then(|resource| resource.strip_prefix("role")) {
            Some(path) if path.bytes().all(is_plain) => {
                Ok(Self(format!("{}/", text.strip_suffix('/').unwrap_or(text))))
            }
            _ => Err(InvalidBase::NotRolePrefix(text.to_owned())),
        }
    }

    /// The base of the account that an instance profile is in. The profile's path is dropped: roles need not share it.
    pub fn of_instance_profile(arn: &str) -> Result<Self, InvalidBase> {
        let (account, _) = arn
            .split_once(":instance-profile/")
            .ok_or_else(|| InvalidBase::NotInstanceProfile(arn.to_owned()))?;
        Self::parse(&format!("{account}:role/"))
    }

    /// The base of the account that a role is in.
    pub fn of_role(arn: &str) -> Option<Self> {
        Self::parse(&format!("{}:role/", arn.split_once(":role/")?.0)).ok()
    }

    /// The prefix as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The ARN of a role that is given by its name or its ARN. As in kiam, a name may start with its path's slash.
    pub fn expand(&self, name: &str) -> String {
        if is_absolute(name) {
            name.to_owned()
        } else {
            format!("{}{}", self.0, name.strip_prefix('/').unwrap_or(name))
        }
    }

    /// A role's name if the role is under this base, and otherwise its whole ARN.
    pub fn shorten<'a>(&self, arn: &'a str) -> &'a str {
        arn.strip_prefix(&self.0).unwrap_or(arn)
    }
}

/// Whether a role is given by its ARN rather than by its name.
pub fn is_absolute(name: &str) -> bool {
    name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("arn:"))
}

/// Whether the text has the form of a role's ARN, in any partition.
pub fn is_role_arn(arn: &str) -> bool {
    let name = resource(arn).and_then(|resource| resource.strip_prefix("role/"));
    arn.len() <= MAX_ARN_LEN
        && name
            .is_some_and(|name| !role_name(name).is_empty() && name.bytes().all(|it| it.is_ascii_graphic()))
}

/// The name in a role's ARN, without the path.
pub fn role_name(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or_default()
}

/// What follows `arn:PARTITION:iam::ACCOUNT:`.
fn resource(arn: &str) -> Option<&str> {
    let (partition, rest) = arn.get(4..).filter(|_| is_absolute(arn))?.split_once(":iam::")?;
    let (account, resource) = rest.split_once(':')?;
    let is_partition =
        !partition.is_empty() && partition.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    (is_partition && !account.is_empty() && account.bytes().all(|it| it.is_ascii_digit())).then_some(resource)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_has_bases_and_roles() {
        for partition in
            ["aws", "aws-cn", "aws-us-gov", "aws-eusc", "aws-iso", "aws-iso-b", "aws-iso-e", "aws-iso-f"]
        {
            let base =
                Base::of_instance_profile(&format!("arn:{partition}:iam::1:instance-profile/a/b")).unwrap();
            assert_eq!(base, Base::parse(&format!("arn:{partition}:iam::1:role")).unwrap());
            let arn = base.expand("team/app");
            assert_eq!(arn, format!("arn:{partition}:iam::1:role/team/app"));
            assert!(is_role_arn(&arn));
            assert_eq!(base.shorten(&arn), "team/app");
        }
    }

    #[test]
    fn a_whole_arn_keeps_its_own_account() {
        let base = Base::parse("arn:aws:iam::1:role/").unwrap();
        for arn in ["arn:aws:iam::2:role/app", "ARN:aws:iam::2:role/app"] {
            assert_eq!(base.shorten(&base.expand(arn)), arn);
        }
    }

    #[test]
    fn near_misses_are_refused() {
        for text in ["", "app", "arn:aws:iam::x:role/", "arn:aws:s3::1:role/", "arn:aws:iam::1:user/", "arné"]
        {
            assert!(Base::parse(text).is_err() && !is_role_arn(&format!("{text}app")), "{text}");
        }
        for name in ["", "app/", " app", "app\n", "ä", &"a".repeat(MAX_ARN_LEN)] {
            assert!(!is_role_arn(&format!("arn:aws:iam::1:role/{name}")), "{name}");
        }
    }
}
