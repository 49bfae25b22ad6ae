//! Makes a profile of a kubeconfig's cluster and user.

use std::path::{Path, PathBuf};

use http::{HeaderMap, HeaderName, HeaderValue};
use kubeconfig::{Cluster, User};

use super::exec::Plugin;
use super::profile::{Profile, Source};

/// Reads a daemon's kubeconfig. Also returns why it gives no cluster, and why no user.
pub fn read(
    path: &Path,
) -> Result<(Profile, Option<kubeconfig::Problem>, Option<kubeconfig::Problem>), String> {
    let chosen = kubeconfig::read(path).map_err(|error| format!("cannot use the kubeconfig: {error}"))?;
    let profile = profile(chosen.cluster.unwrap_or_default(), chosen.user);
    let profile = profile.map_err(|cause| format!("the kubeconfig {} {cause}", path.display()))?;
    Ok((profile, chosen.missing_cluster, chosen.missing_user))
}

pub fn profile(cluster: Cluster, user: User) -> Result<Profile, String> {
    let given = |text: String| (!text.is_empty()).then_some(text);
    let file = |folder: &Path, path: String| given(path).map(|path| Source::File(folder.join(path)));
    let inline_or = |field, data, file| given(data).map(|data| Source::Base64(field, data)).or(file);
    if user.auth_provider.is_some() {
        return Err("uses auth-provider, which Kubernetes has retired; use exec, tokenFile or a certificate"
            .to_owned());
    }
    let cluster_config = cluster.exec_config().cloned();
    let impersonation =
        impersonation(&user).ok_or("has an `as` setting that cannot be sent as a header; correct it")?;
    let authority = inline_or(
        "certificate-authority-data",
        cluster.certificate_authority_data,
        file(&cluster.directory, cluster.certificate_authority),
    );
    if authority.is_some() && cluster.insecure_skip_tls_verify {
        return Err(
            "sets both a certificate authority and insecure-skip-tls-verify; remove the latter".to_owned()
        );
    }
    let folder = user.directory.as_path();
    let chain = inline_or(
        "client-certificate-data",
        user.client_certificate_data,
        file(folder, user.client_certificate),
    );
    let key = inline_or("client-key-data", user.client_key_data, file(folder, user.client_key));
    if chain.is_some() && key.is_none() {
        return Err("has a client-certificate but no client-key; give both".to_owned());
    }
    if user
        .exec
        .as_ref()
        .is_some_and(|exec| exec.command.as_os_str().is_empty() || exec.api_version.is_empty())
    {
        return Err("has an exec plugin that lacks its command or apiVersion; give both".to_owned());
    }
    let plugin = user.exec.map(|mut exec| {
        // A bare name is looked up on PATH.
        if exec.command.components().count() > 1 {
            exec.command = PathBuf::from_iter([folder, &exec.command]);
        }
        Plugin { exec, is_attended: false, cluster_config }
    });
    let inline_token = given(user.token).map(|token| Source::Text("token", token));
    let (token, spare_token) = match file(folder, user.token_file) {
        Some(file) => (Some(file), inline_token),
        None => (inline_token, None),
    };
    Ok(Profile {
        server: given(cluster.server),
        server_name: given(cluster.tls_server_name),
        proxy_url: given(cluster.proxy_url),
        skips_verification: cluster.insecure_skip_tls_verify,
        is_verification_waived: false,
        authority,
        certificate: chain.zip(key),
        token,
        spare_token,
        basic: given(user.username).map(|name| format!("{name}:{}", user.password)),
        plugin,
        impersonation,
    })
}

/// Ignoring these would run the daemon with more rights than it was given.
fn impersonation(user: &User) -> Option<HeaderMap> {
    let mut pairs = vec![("user".to_owned(), &user.r#as), ("uid".to_owned(), &user.as_uid)];
    pairs.extend(user.as_groups.iter().map(|group| ("group".to_owned(), group)));
    for (key, values) in &user.as_user_extra {
        let key = form_urlencoded::byte_serialize(key.as_bytes()).collect::<String>().replace('+', "%20");
        pairs.extend(values.iter().map(|value| (format!("extra-{key}"), value)));
    }
    let mut headers = HeaderMap::new();
    for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let name = HeaderName::try_from(format!("impersonate-{name}")).ok()?;
        headers.try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?).ok()?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(cluster: &str, user: &str) -> String {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
             clusters: [{{name: k, cluster: {{server: 'https://a', {cluster}}}}}]\nusers: [{{name: u, user: {{{user}}}}}]"
        )
    }

    fn interpreted(text: &str) -> Result<Profile, String> {
        let chosen = kubeconfig::choose(text.as_bytes(), "kubeconfig").unwrap();
        let (mut cluster, mut user) = (chosen.cluster.unwrap(), chosen.user);
        (cluster.directory, user.directory) = ("/etc/proxy".into(), "/etc/proxy".into());
        profile(cluster, user)
    }

    #[test]
    fn paths_are_relative_to_the_file_and_a_token_file_beats_a_token() {
        let user = "token: inline, tokenFile: ../token, exec: {command: ./plugin, apiVersion: v1}";
        let profile = interpreted(&with("certificate-authority: ca.crt", user)).unwrap();
        assert_eq!(profile.authority.unwrap().to_string(), "/etc/proxy/ca.crt");
        assert_eq!(profile.token.unwrap().to_string(), "/etc/proxy/../token");
        assert_eq!(profile.plugin.unwrap().exec.command, Path::new("/etc/proxy/plugin"));
    }

    #[test]
    fn impersonation_becomes_headers() {
        let profile =
            interpreted(&with("", "as: ann, as-groups: [a, b], as-user-extra: {x.io/y: [z]}")).unwrap();
        let headers: Vec<_> =
            profile.impersonation.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        let expected = [r#"user="ann""#, r#"group="a""#, r#"group="b""#, r#"extra-x.io%2fy="z""#];
        assert_eq!(headers, expected.map(|header| format!("impersonate-{header}")));
    }

    #[test]
    fn each_mistake_is_named_and_no_secret_is_quoted() {
        for (text, expected) in [
            (with("", "client-certificate: chain.pem"), "give both"),
            (with("", "exec: {command: plugin}"), "apiVersion"),
            (with("", "auth-provider: {name: oidc}"), "auth-provider"),
            (with("", "as: \"a\\nb\""), "header"),
            (with("insecure-skip-tls-verify: true, certificate-authority: ca", ""), "remove the latter"),
        ] {
            let message = interpreted(&text).err().unwrap();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
