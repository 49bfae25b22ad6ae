//! Files as people save them, and files that must be refused.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;

use files::{Error, Files};
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use tempfile::TempDir;

fn parse(text: impl AsRef<[u8]>) -> Files {
    files::parse(text.as_ref(), "a.yaml").unwrap()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    files::parse(text.as_ref(), "a.yaml").unwrap_err().to_string()
}

/// `KIND/NAME:LINE` of each object.
fn summary(files: &Files) -> Vec<String> {
    files.objects.iter().map(|it| format!("{}/{}:{}", it.kind, it.name, it.place.line)).collect()
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

/// The places of the objects and of the skipped patches, relative to `folder`.
fn places(folder: &TempDir, arguments: &[&str]) -> [Vec<String>; 2] {
    let files = files::read(&Vec::from_iter(arguments.iter().map(|it| folder.path().join(it)))).unwrap();
    let relative =
        |place: &files::Place| place.to_string().replace(&format!("{}/", folder.path().display()), "");
    [
        files.objects.iter().map(|it| relative(&it.place)).collect(),
        files.skipped_patches.iter().map(relative).collect(),
    ]
}

#[test]
fn folders_documents_and_lists_are_flattened() {
    let list = "kind: Pod\n---\nkind: List\nitems:\n- kind: Node\n- {kind: ServiceList, apiVersion: v1, items: [{a: 1}]}";
    let folder = folder(&[
        ("b.YML", list),
        ("a/c.json", r#"[{"kind": "ConfigMap"}]"#),
        ("none.yaml", "kind: List\nitems: null"),
        ("values.yaml", "replicas: 2"),
        (".git/d.yaml", "kind: ["),
        ("README.md", "kind: ["),
    ]);
    std::os::unix::fs::symlink(folder.path(), folder.path().join("loop")).unwrap();
    assert_eq!(places(&folder, &[""])[0], ["a/c.json:1", "b.YML:1", "b.YML:5", "b.YML:6"]);
    let objects = files::read(&[folder.path().to_owned()]).unwrap().objects;
    assert_eq!(Vec::from_iter(objects.iter().map(|it| &it.kind)), ["ConfigMap", "Pod", "Node", "Service"]);
    assert_eq!(objects[3].json(), r#"{"apiVersion":"v1","kind":"Service","a":1}"#);
}

#[test]
fn a_file_in_a_folder_may_not_mix_objects_with_documents_that_have_no_kind() {
    let folder = folder(&[("a.yaml", "metadata: {name: a}\n---\nkind: Pod")]);
    let error = files::read(&[folder.path().to_owned()]).unwrap_err();
    assert!(error.to_string().contains("a.yaml: line 1: this is not a Kubernetes object"), "{error}");
}

#[test]
fn an_empty_list_is_an_answer() {
    assert!(parse("apiVersion: v1\nitems: []\nkind: List\n").objects.is_empty());
}

#[test]
fn every_way_of_separating_yaml_documents_is_read() {
    let text = "%YAML 1.1\n# a\n---\nkind: Pod\n...\nkind: Node\n--- # b\n\n---\r\nkind: Secret\n\u{feff}--- {kind: Service}\n---";
    assert_eq!(summary(&parse(text)), ["Pod/:4", "Node/:6", "Secret/:10", "Service/:11"]);
}

#[test]
fn documents_have_the_same_lines_with_any_line_end() {
    for line_end in ["\n", "\r\n", "\r"] {
        let text = "kind: Pod\n...\nkind: Node\n---\nkind: Secret\n".replace('\n', line_end);
        assert_eq!(summary(&parse(text)), ["Pod/:1", "Node/:3", "Secret/:5"], "{line_end:?}");
    }
}

#[test]
fn json_objects_one_after_another_are_read() {
    let text = "{\"kind\": \"Pod\"}{\"kind\": \"Node\"}\n{\n\t\"kind\": \"Service\"\n}\r\n\u{feff}[{\"kind\": \"Secret\"}]\n";
    assert_eq!(summary(&parse(text)), ["Pod/:1", "Node/:1", "Service/:2", "Secret/:5"]);
}

/// A log with invalid bytes, text that looks like objects, and no final newline.
const LOG: &[u8] = b"==== START logs for container c of pod n/p ====\n\xff\0\n---\n{\"kind\": \"Secret\"}\
                     ==== END logs for container c of pod n/p ====\n";

#[test]
fn a_cluster_info_dump_in_json_is_read_without_its_logs() {
    let list = |kind| {
        format!(r#"{{"kind": "{kind}List", "apiVersion": "v1", "items": [{{"metadata": {{"name": "a"}}}}]}}"#)
            + "\n"
    };
    let dump =
        [list("Node").as_bytes(), list("Pod").as_bytes(), LOG, LOG, list("Service").as_bytes(), LOG].concat();
    assert_eq!(summary(&parse(dump)), ["Node/a:1", "Pod/a:2", "Service/a:11"]);
}

#[test]
fn a_cluster_info_dump_in_yaml_is_read_without_its_logs() {
    let list = |kind| format!("---\napiVersion: v1\nitems:\n- metadata:\n    name: a\nkind: {kind}List\n");
    let dump = [list("Pod").as_bytes(), LOG, list("Service").as_bytes(), &LOG[..60]].concat();
    assert_eq!(summary(&parse(dump)), ["Pod/a:4", "Service/a:14"]);
}

#[test]
fn nulls_and_managed_fields_are_dropped() {
    let files = parse(
        "kind: Pod\nmetadata: {name: a, namespace: b, labels: ~, managedFields: [{}]}\nspec: {a: [~, 010]}",
    );
    assert_eq!(
        files.objects[0].json(),
        r#"{"kind":"Pod","metadata":{"name":"a","namespace":"b"},"spec":{"a":[null,8]}}"#
    );
    assert_eq!(files.objects[0].namespace, "b");
}

fn daemon_set(selector: &str, container: &str) -> String {
    format!(
        "apiVersion: apps/v1\nkind: DaemonSet\nmetadata: {{name: a}}\n\
         spec: {{{selector} template: {{spec: {{containers: [{{name: c, {container}}}]}}}}}}\n"
    )
}

fn complete() -> String {
    daemon_set("selector: {},", "image: a")
}

#[test]
fn the_later_of_two_objects_with_one_name_counts() {
    let others =
        "{apiVersion: other/v1, kind: DaemonSet, metadata: {name: a}}\n---\n[{kind: Pod}, {kind: Pod}]";
    let files = parse(format!("{0}---\n{0}---\n{others}", complete()));
    assert_eq!(summary(&files), ["DaemonSet/a:6", "DaemonSet/a:11", "Pod/:13", "Pod/:13"]);
    assert_eq!(files.skipped_patches, []);
}

#[test]
fn a_partial_workload_never_replaces_a_complete_one() {
    for patch in [daemon_set("", "image: b"), daemon_set("selector: {},", "args: []")] {
        let folder = folder(&[("base.yaml", &complete()), ("patch.yaml", &patch)]);
        for order in [["base.yaml", "patch.yaml"], ["patch.yaml", "base.yaml"]] {
            assert_eq!(places(&folder, &order), [["base.yaml:1"], ["patch.yaml:1"]]);
        }
    }
}

#[test]
fn the_files_that_a_kustomization_names_as_patches_are_skipped() {
    let overlay = "resources: [../base]\npatches: [{path: a.yaml}, {patch: inline}]\n\
                   patchesStrategicMerge: [./more/b.yaml]\npatchesJson6902: [{path: c.json}]";
    let folder = folder(&[
        ("base/kustomization.yaml", "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component"),
        ("base/proxy.yaml", &complete()),
        ("overlay/kustomization.yaml", overlay),
        ("overlay/a.yaml", &complete()),
        ("overlay/more/b.yaml", &complete()),
        ("overlay/c.json", r#"[{"op": "remove", "path": "/spec"}]"#),
    ]);
    let [objects, patches] = places(&folder, &[""]);
    assert_eq!(objects, ["base/proxy.yaml:1"]);
    assert_eq!(patches, ["overlay/a.yaml:1", "overlay/c.json:1", "overlay/more/b.yaml:1"]);
    let named = ["base", "overlay/a.yaml", "overlay/kustomization.yaml"];
    assert_eq!(places(&folder, &named), [["base/proxy.yaml:1"], ["overlay/a.yaml:1"]]);
}

#[test]
fn an_overlay_without_its_base_is_refused() {
    let folder = folder(&[("Kustomization", "patches: [{path: a.yaml}]"), ("a.yaml", &complete())]);
    assert!(matches!(files::read(&[folder.path().to_owned()]), Err(Error::OnlyPatches)));
}

#[test]
fn an_object_with_a_patch_directive_is_skipped_unless_it_came_from_a_server() {
    let files = parse(
        "{kind: Pod, spec: {containers: [{$patch: delete}]}}\n---\n\
         {kind: ControllerRevision, metadata: {uid: u}, data: {$patch: replace}}",
    );
    assert_eq!((summary(&files), files.skipped_patches.len()), (vec!["ControllerRevision/:3".to_owned()], 1));
}

/// Items with more values than one tree may hold, and more bytes than a configuration file.
fn many_items(kind: &str) -> String {
    format!("- {{{kind} metadata: {{}}, a: [{}], b: {}}}\n", "10, ".repeat(100), "x".repeat(2000))
        .repeat(2100)
}

#[test]
fn a_large_list_is_read() {
    let list = format!("items:\n{}kind: List\n", many_items("kind: Node,"));
    assert!(list.len() > yaml::MAX_BYTES);
    let objects = parse(list).objects;
    assert_eq!((objects.len(), objects[2099].place.line), (2100, 2101));
}

#[test]
fn the_items_of_a_large_typed_list_take_the_kind_that_follows_them() {
    let objects = parse(format!("apiVersion: v1\nitems:\n{}kind: PodList\n", many_items(""))).objects;
    assert_eq!(objects.iter().filter(|it| it.kind == "Pod" && it.api_version == "v1").count(), 2100);
}

#[test]
fn a_large_list_joined_to_another_without_a_separator_is_refused() {
    let error = refusal(format!("items:\n{}kind: List\nitems: []", many_items("kind: Node,")));
    assert!(error.contains("line 2103: items comes twice"), "{error}");
}

#[test]
fn a_long_run_of_numbers_is_refused() {
    let zeros = "0,".repeat(yaml::MAX_NODES + 1);
    for (text, phrase) in [
        (format!("[{zeros}0]"), "line 1: this is not a Kubernetes object"),
        (zeros.clone(), "line 1: this is not a Kubernetes object"),
        (
            format!("{{kind: Pod, a: [{zeros}0]}}"),
            "an object with more than the limit of 200000 keys and values",
        ),
    ] {
        let error = refusal(text);
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn aliases_cannot_blow_an_object_up() {
    let levels =
        (1..7).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10)));
    let error = refusal(format!("kind: Pod\na0: &a0 x\n{}", String::from_iter(levels)));
    assert!(error.contains("limit of 200000 keys and values"), "{error}");
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_fix() {
    for (content, phrase) in [
        ("# nothing", "a.yaml: holds no Kubernetes object"),
        ("NAME READY", "a.yaml: line 1: this is not a Kubernetes object"),
        ("kind: PodList\nitems: [7]", "line 2: this is not a Kubernetes object"),
        ("kind: daemonset", "write DaemonSet"),
        ("kind: Pod\n\"\\e\": 1\n\"\\e\": 2", "line 3: \\u{1b} comes twice"),
        ("kind: Pod\n---\nkind: Pod\na: b: c", "a.yaml:4: is not valid YAML"),
    ] {
        let error = refusal(content);
        assert!(error.contains(phrase), "{error}");
    }
}

fn field_error<T: serde::de::DeserializeOwned + std::fmt::Debug>(kind: &str, field: &str) -> String {
    let text = format!("apiVersion: v1\nkind: {kind}\nstatus:\n\n{field}");
    let object = &parse(text).objects[0];
    object.error(object.tree().deserialize::<T>().unwrap_err()).to_string()
}

#[test]
fn a_field_of_the_wrong_type_is_named_with_its_line_and_without_its_value() {
    let service = |field| field_error::<Service>("Service", field);
    for (error, expected) in [
        (
            service("spec:\n  ports:\n  - port: '80'"),
            "7: spec.ports[0].port: expected a whole number without quotes, found a string",
        ),
        (
            service("spec: {ports: [{port: 8000000000}]}"),
            "5: spec.ports[0].port: expected a whole number, found one that is out of range",
        ),
        (
            service("spec: {ports: [{targetPort: []}]}"),
            "5: spec.ports[0].targetPort: expected a whole number or a string, found a list",
        ),
        (service("spec: hunter2"), "5: spec: expected a mapping, found a string"),
        (
            service("metadata: {labels: {a: 1}}"),
            "5: metadata.labels.a: expected a string, found a number; put it in quotes",
        ),
        (
            field_error::<Pod>("Pod", "metadata: {creationTimestamp: hunter2}"),
            "5: metadata.creationTimestamp: expected a time, such as 2024-01-31T12:00:00Z",
        ),
        (
            field_error::<Secret>("Secret", "data: {a: hunter2!}"),
            "5: data.a: expected a base64-encoded string",
        ),
    ] {
        assert_eq!(error, format!("a.yaml: line {expected}"));
    }
}
