//! `missing-permission`: what a daemon needs, against what the API server says that it may do.

use manifests::{Component, Right, STARTUP_TAINT_RIGHT};
use ops::Api;
use ops::daemons::Program;
use ops::json::{items, text};
use serde_json::{Value, json};

use crate::inventory::Kind;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;
use crate::subject::Subject;
use crate::subject::identity::Identity;
use crate::{Report, Scene};

const ID: Id = Id::MissingPermission;
pub const OFFLINE: &str = "only an API server knows what an identity may do";

/// Asks whether an identity may make each request. An answer is the server's reason if it may.
pub fn review(api: &Api, identity: &Identity, requests: &[Value]) -> Result<Vec<Option<String>>, String> {
    let (user, groups) = identity.user()?;
    let ask = |request: &Value| {
        let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": request}});
        let answer = api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review);
        let status = answer.map_err(|error| error.to_string())?["status"].take();
        Ok((status["allowed"] == true).then(|| text(&status["reason"]).to_owned()))
    };
    ops::parallel(requests, ask).into_iter().collect()
}

pub fn needs(subject: &Subject<'_>) -> Vec<Right> {
    let (program, taint) = (subject.daemon.program, subject.daemon.flag("startup-taint"));
    let mut rights = match program {
        Program::KubeProxy | Program::NodegateProxy => Component::Proxy.rights().to_vec(),
        Program::Kube2iam | Program::NodegateIam => Component::Iam.rights().to_vec(),
        Program::Kiam | Program::Other => Vec::new(),
    };
    rights.retain(|right| program != Program::Kube2iam || right.optional_for.is_none());
    rights.extend(
        taint.filter(|key| !key.is_empty() && program == Program::NodegateIam).map(|_| STARTUP_TAINT_RIGHT),
    );
    rights
}

/// The commands that give `identity` what the daemon needs, and no more.
pub fn grant(scene: &Scene<'_>, subject: &Subject<'_>, identity: &Identity) -> Vec<Command> {
    let (mender, rights) = (&scene.mender, needs(subject));
    let (holder, name) = match identity {
        _ if rights.is_empty() => return Vec::new(),
        Identity::Account { namespace, name } => {
            let namespace = if namespace.is_empty() { subject.home() } else { namespace };
            (format!("--serviceaccount={namespace}:{name}"), format!("nodegate:{namespace}:{name}"))
        }
        Identity::User { name, .. } => (format!("--user={name}"), format!("nodegate:{name}")),
        _ => return Vec::new(),
    };
    let mut commands = Vec::new();
    let role = if subject.daemon.program.is_proxy() {
        Component::Proxy.cluster_role()
    } else {
        let role = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": name},
            "rules": Value::from_iter(rights.iter().map(Right::rule)),
        });
        commands.push(Command::new("printf %s").json(&role).pipe(mender.kubectl("", "apply -f -")));
        &name
    };
    let create = mender.kubectl("", "create clusterrolebinding").word(&name);
    commands.push(mender.ensure(create.word(format!("--clusterrole={role}")).word(holder)));
    commands
}

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, is_borrowed: bool, report: &mut Report) {
    let (label, identity, mender) = (&subject.label, &subject.access.identity, &scene.mender);
    let mut rights = needs(subject);
    if subject.daemon.program == Program::Other {
        return report.skip(&[ID], label, "what it needs is not known");
    } else if rights.is_empty() {
        return;
    } else if *identity == Identity::None {
        let mount = mender.merge(subject, json!({"automountServiceAccountToken": true}));
        let evidence = "No kubeconfig gives it a cluster, and no ServiceAccount token is mounted.";
        let mend = mender.change(subject, "Give it an identity.", [mount]);
        return report.add(label.finding(ID, Severity::Critical, evidence).so("It cannot start.", mend));
    }
    let Some(api) = report.need(&[ID], label, scene.inventory.api.as_deref().ok_or(OFFLINE)) else { return };
    if let Identity::Account { namespace, name } = identity
        && !is_borrowed
        && report.need(&[ID], label, scene.inventory.get(Kind::SERVICE_ACCOUNT, namespace, name))
            == Some(None)
    {
        let mend = Mend::new("Create it.", [mender.kubectl(namespace, "create serviceaccount").word(name)]);
        let finding =
            label.finding(ID, Severity::Critical, format!("Its ServiceAccount {name} does not exist."));
        report.add(finding.so("No new pod is created, and the tokens of those that run are refused.", mend));
    }
    rights.retain(|right| right.optional_for.is_none() || is_served(api, right));
    let wanted: Vec<_> =
        rights.iter().flat_map(|right| right.verbs.iter().map(move |verb| (right, *verb))).collect();
    let request = |(right, verb): &(&Right, &str)| {
        let Right { group, resource, name, .. } = right;
        json!({"verb": verb, "group": group, "resource": resource, "name": name})
    };
    let answers = review(api, identity, &Vec::from_iter(wanted.iter().map(request)));
    let Some(answers) = report.need(&[ID], label, answers) else { return };
    let denied: Vec<_> =
        wanted.iter().zip(answers).filter(|(_, it)| it.is_none()).map(|(it, _)| *it).collect();
    let lacks: Vec<_> = denied.chunk_by(|one, other| one.0 == other.0).collect();
    if lacks.is_empty() {
        return;
    }
    let describe = |lack: &&[(&Right, &str)]| {
        format!("{} {}", Vec::from_iter(lack.iter().map(|(_, verb)| *verb)).join(" or "), lack[0].0.resource)
    };
    let (user, list) =
        (identity.user().unwrap_or_default().0, Vec::from_iter(lacks.iter().map(describe)).join("; "));
    let (severity, consequence) =
        match lacks.iter().map(|lack| lack[0].0.optional_for).collect::<Option<Vec<_>>>() {
            Some(losses) => (Severity::Note, format!("It works, but without {}.", losses.join(" or "))),
            None if subject.daemon.program.is_proxy() => (
                Severity::Critical,
                "It cannot follow the cluster, so Services go stale or never work.".to_owned(),
            ),
            None => (Severity::Critical, "It cannot start its work, so pods get no credentials.".to_owned()),
        };
    let mend = match () {
        _ if is_borrowed => {
            Mend::advice("Do not widen a borrowed identity. The mend of borrowed-identity grants these.")
        }
        _ if identity.is_anonymous() => {
            mender.edit(subject, "Give it a kubeconfig with credentials, or drop --master.")
        }
        _ => Mend::new("Grant what it needs.", grant(scene, subject, identity)),
    };
    report.add(label.finding(ID, severity, format!("{user} may not {list}.")).so(consequence, mend));
}

/// An older cluster lacks some resources, and its stock roles lack them too.
fn is_served(api: &Api, right: &Right) -> bool {
    let has_it = |listing: Value| items(&listing["resources"]).iter().any(|it| it["name"] == right.resource);
    api.get(&format!("/apis/{}/v1", right.group)).map_or(true, |listing| listing.is_some_and(has_it))
}
