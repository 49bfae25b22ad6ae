//! Reads one context of a kubeconfig.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::exec::Plugin;
use super::profile::{Profile, Source};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Kubeconfig {
    current_context: String,
    contexts: Vec<NamedContext>,
    clusters: Vec<NamedCluster>,
    users: Vec<NamedUser>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedContext {
    name: String,
    context: Context,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedCluster {
    name: String,
    cluster: Cluster,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedUser {
    name: String,
    user: User,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: String,
    user: String,
    namespace: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Cluster {
    server: String,
    tls_server_name: String,
    insecure_skip_tls_verify: bool,
    certificate_authority: String,
    certificate_authority_data: String,
    proxy_url: String,
    extensions: Vec<Extension>,
    /// What its paths are relative to.
    #[serde(skip)]
    folder: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Extension {
    name: String,
    extension: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct User {
    client_certificate: String,
    client_certificate_data: String,
    client_key: String,
    client_key_data: String,
    token: String,
    #[serde(rename = "tokenFile")]
    token_file: String,
    username: String,
    password: String,
    exec: Option<Plugin>,
    auth_provider: Option<AuthProvider>,
    r#as: String,
    as_uid: String,
    as_groups: Vec<String>,
    as_user_extra: BTreeMap<String, Vec<String>>,
    /// What its paths are relative to.
    #[serde(skip)]
    folder: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthProvider {
    config: OpenIdConnect,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct OpenIdConnect {
    id_token: String,
}

/// The context that was chosen, by its names.
pub struct Chosen {
    pub profile: Profile,
    pub context: String,
    pub cluster: String,
    pub namespace: String,
    /// Why it gives no cluster, which client-go does not take for an error.
    pub cluster_gap: Option<String>,
    /// Likewise for the user that it names.
    pub user_gap: Option<String>,
}

pub fn read(path: &Path) -> Result<Chosen, String> {
    let (documents, folder) = open(path)?;
    interpret(&documents, &folder).map_err(|cause| format!("the kubeconfig {} {cause}", path.display()))
}

/// Merges files as kubectl does: the first to define a name, or the current context, wins.
pub fn read_merged(paths: &[PathBuf], context: Option<&str>) -> Result<Chosen, String> {
    let mut merged = Kubeconfig::default();
    for path in paths.iter().rev() {
        let (documents, folder) = open(path)?;
        if documents.is_empty() {
            continue;
        }
        let file = load(&documents, &folder);
        let file = file.map_err(|cause| format!("the kubeconfig {} {cause}", path.display()))?;
        if !file.current_context.is_empty() {
            merged.current_context = file.current_context;
        }
        merged.contexts.extend(file.contexts);
        merged.clusters.extend(file.clusters);
        merged.users.extend(file.users);
    }
    if let Some(context) = context {
        merged.current_context = context.to_owned();
    }
    for User { auth_provider, token, .. } in merged.users.iter_mut().map(|entry| &mut entry.user) {
        // kubectl renews this token in the file, so a person's copy is usually fresh.
        if let Some(provider) = auth_provider.take_if(|provider| !provider.config.id_token.is_empty()) {
            *token = provider.config.id_token;
        }
    }
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let complete =
        |mut chosen: Chosen| chosen.cluster_gap.take().or(chosen.user_gap.take()).map_or(Ok(chosen), Err);
    choose(merged).and_then(complete).map_err(|cause| format!("the kubeconfig {} {cause}", names.join(":")))
}

fn open(path: &Path) -> Result<(Vec<yaml::Node>, PathBuf), String> {
    let documents = yaml::read(path).map_err(|error| format!("cannot use the kubeconfig: {error}"))?;
    let folder =
        std::path::absolute(path).ok().and_then(|path| path.parent().map(Path::to_owned)).unwrap_or_default();
    Ok((documents, folder))
}

fn interpret(documents: &[yaml::Node], folder: &Path) -> Result<Chosen, String> {
    choose(load(documents, folder)?)
}

fn load(documents: &[yaml::Node], folder: &Path) -> Result<Kubeconfig, String> {
    let kind = |document: &yaml::Node| document.get("kind").and_then(yaml::Node::as_str).map(str::to_owned);
    let Some(document) = documents.iter().find(|it| kind(it).is_none_or(|kind| kind == "Config")) else {
        return Err(match documents.first().and_then(kind).as_deref() {
            None => return Ok(Kubeconfig::default()),
            Some("KubeProxyConfiguration") => "is a KubeProxyConfiguration, not a kubeconfig: --config takes that \
                file, and --kubeconfig or clientConnection.kubeconfig takes the one with the server and credentials"
                .to_owned(),
            Some(other) => format!("is a {other:?} object, not a kubeconfig; name a file of kind Config"),
        });
    };
    let mut file: Kubeconfig = document.deserialize().map_err(|error| format!("is not valid: {error}"))?;
    for entry in file.clusters.iter_mut() {
        folder.clone_into(&mut entry.cluster.folder);
    }
    for entry in file.users.iter_mut() {
        folder.clone_into(&mut entry.user.folder);
    }
    Ok(file)
}

/// As in client-go, a name that is left out is the empty name, and an entry may bear that one.
fn choose(file: Kubeconfig) -> Result<Chosen, String> {
    let is_empty = file.contexts.is_empty() && file.clusters.is_empty() && file.users.is_empty();
    let names: Vec<_> = file.contexts.iter().map(|entry| entry.name.clone()).collect();
    let contexts = file.contexts.into_iter().map(|entry| (entry.name, entry.context));
    let (context, context_gap) = match find(contexts, "context", &file.current_context) {
        Ok(context) => (context, None),
        Err(gap) if !file.current_context.is_empty() => return Err(gap),
        Err(_) if is_empty => {
            (Context::default(), Some("is empty; fill it in, or name no kubeconfig".to_owned()))
        }
        Err(_) => (
            Context::default(),
            Some(format!("has no current-context; set it to one of its contexts, which are {names:?}")),
        ),
    };
    let cluster =
        find(file.clusters.into_iter().map(|it| (it.name, it.cluster)), "cluster", &context.cluster);
    let user = find(file.users.into_iter().map(|it| (it.name, it.user)), "user", &context.user);
    Ok(Chosen {
        cluster_gap: cluster.as_ref().err().map(|gap| context_gap.unwrap_or_else(|| gap.clone())),
        user_gap: user.as_ref().err().filter(|_| !context.user.is_empty()).cloned(),
        profile: profile(cluster.unwrap_or_default(), user.unwrap_or_default())?,
        context: file.current_context,
        cluster: context.cluster,
        namespace: context.namespace,
    })
}

fn find<T>(entries: impl Iterator<Item = (String, T)>, kind: &str, name: &str) -> Result<T, String> {
    let (names, mut values): (Vec<_>, Vec<_>) = entries.unzip();
    names.iter().rposition(|it| it == name).map(|index| values.swap_remove(index)).ok_or_else(|| {
        format!("refers to the {kind} {name:?} but does not define it; add it, or use one of {names:?}")
    })
}

fn profile(cluster: Cluster, user: User) -> Result<Profile, String> {
    let given = |text: String| (!text.is_empty()).then_some(text);
    let file = |folder: &Path, path: String| given(path).map(|path| Source::File(folder.join(path)));
    let inline_or = |field, data, file| given(data).map(|data| Source::Base64(field, data)).or(file);
    if user.auth_provider.is_some() {
        return Err("uses auth-provider, which Kubernetes has retired; use exec, tokenFile or a certificate"
            .to_owned());
    }
    let impersonation =
        impersonation(&user).ok_or("has an `as` setting that cannot be sent as a header; correct it")?;
    let authority = inline_or(
        "certificate-authority-data",
        cluster.certificate_authority_data,
        file(&cluster.folder, cluster.certificate_authority),
    );
    if authority.is_some() && cluster.insecure_skip_tls_verify {
        return Err(
            "sets both a certificate authority and insecure-skip-tls-verify; remove the latter".to_owned()
        );
    }
    let folder = user.folder.as_path();
    let chain = inline_or(
        "client-certificate-data",
        user.client_certificate_data,
        file(folder, user.client_certificate),
    );
    let key = inline_or("client-key-data", user.client_key_data, file(folder, user.client_key));
    if chain.is_some() && key.is_none() {
        return Err("has a client-certificate but no client-key; give both".to_owned());
    }
    if user.exec.as_ref().is_some_and(|plugin| !plugin.is_complete()) {
        return Err("has an exec plugin that lacks its command or apiVersion; give both".to_owned());
    }
    let for_plugin = cluster.extensions.into_iter().find(|it| it.name == "client.authentication.k8s.io/exec");
    let plugin = user.exec.map(|mut plugin| {
        // A bare name is looked up on PATH.
        if plugin.command.components().count() > 1 {
            plugin.command = PathBuf::from_iter([folder, &plugin.command]);
        }
        plugin.cluster_config = for_plugin.map(|it| it.extension);
        plugin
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
        let chosen =
            interpret(&yaml::parse(text.as_bytes(), "kubeconfig").unwrap(), Path::new("/etc/proxy"))?;
        chosen.cluster_gap.or(chosen.user_gap).map_or(Ok(chosen.profile), Err)
    }

    #[test]
    fn paths_are_relative_to_the_file_and_a_token_file_beats_a_token() {
        let user = "token: inline, tokenFile: ../token, exec: {command: ./plugin, apiVersion: v1}";
        let profile = interpreted(&with("certificate-authority: ca.crt", user)).unwrap();
        assert_eq!(profile.authority.unwrap().to_string(), "/etc/proxy/ca.crt");
        assert_eq!(profile.token.unwrap().to_string(), "/etc/proxy/../token");
        assert_eq!(profile.plugin.unwrap().command, Path::new("/etc/proxy/plugin"));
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
            (String::new(), "is empty"),
            ("# nothing yet\n".to_owned(), "is empty"),
            ("kind: KubeProxyConfiguration".to_owned(), "--config takes that file"),
            ("kind: Secret".to_owned(), "not a kubeconfig"),
            ("kind: Config\ncontexts: [{name: c}]".to_owned(), "has no current-context"),
            (with("", "").replace("name: u", "name: v"), "the user \"u\""),
            (with("", "token: [hunter2]"), "is not valid"),
            (with("", "client-certificate: chain.pem"), "give both"),
            (with("", "exec: {command: plugin}"), "apiVersion"),
            (with("", "").replace("name: c", "name: d"), "the context \"c\""),
            (with("", "auth-provider: {name: oidc}"), "auth-provider"),
            (with("", "as: \"a\\nb\""), "header"),
            (with("insecure-skip-tls-verify: true, certificate-authority: ca", ""), "remove the latter"),
        ] {
            let message = interpreted(&text).err().unwrap();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
