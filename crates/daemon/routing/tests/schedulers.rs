//! Which scheduler a Service gets, and what it is told when that is not the one it asked for.
#![allow(clippy::unwrap_used)]

use routing::{NodeContext, Notice, Router, Schedule, Scheduler, Service, Slice};
use serde_json::json;

/// The schedule and the notices of a Service with this annotation.
fn outcome(annotation: Option<&str>, context: NodeContext) -> (Schedule, Vec<Notice>) {
    let labels = json!({"kubernetes.io/service-name": "web"});
    let annotations = annotation.map_or(json!({}), |value| json!({Scheduler::ANNOTATION: value}));
    let object = json!({
        "metadata": {"namespace": "test", "name": "web", "labels": labels, "annotations": annotations},
        "spec": {"clusterIP": "198.19.0.1", "ports": [{"port": 80}]},
        "addressType": "IPv4",
        "ports": [{"port": 80}],
        "endpoints": [{"addresses": ["198.18.0.1"]}],
    });
    let mut router = Router::default();
    router.replace_services(Vec::from_iter(Service::new(&serde_json::from_value(object.clone()).unwrap())));
    router.replace_slices(Vec::from_iter(Slice::new(&serde_json::from_value(object).unwrap(), "here")));
    router.updates().for_each(drop);
    router.set_node_context(context);
    let update = router.updates().next().expect("the new context concerns the Service");
    let schedule = update.routes.iter().find_map(|(_, route)| Some(route.as_ref()?.forward()?.schedule));
    (schedule.unwrap(), update.notices)
}

fn by_default(scheduler: Scheduler) -> NodeContext {
    NodeContext { scheduler, ..NodeContext::default() }
}

#[test]
fn the_annotation_comes_before_the_nodes_default() {
    let context = || by_default(Scheduler::SourceHash);
    assert_eq!(outcome(None, context()), (Schedule::SourceHash, vec![]));
    assert_eq!(outcome(Some("random"), context()), (Schedule::Random, vec![]));
}

#[test]
fn a_wrong_annotation_gets_the_default_and_a_short_notice_without_control_characters() {
    for wrong in ["", "rr", "Round-Robin", "random\n", &"é\u{1b}".repeat(50_000)] {
        let (schedule, notices) = outcome(Some(wrong), by_default(Scheduler::LeastConnections));
        assert_eq!((schedule, notices[0].reason()), (Schedule::LeastConnections, "InvalidScheduler"));
        let text = notices[0].to_string();
        assert!(text.len() < 300 && !text.contains(char::is_control), "{text}");
    }
}

#[test]
fn a_kernel_that_cannot_hash_costs_only_the_hash() {
    let context = NodeContext { cannot_hash: true, ..NodeContext::default() };
    assert_eq!(outcome(Some("source-hash"), context), (Schedule::Random, vec![Notice::CannotHash]));
}

#[test]
fn nodes_begin_round_robin_at_different_endpoints() {
    let on =
        |last: u8| NodeContext { node_addresses: vec![[203, 0, 113, last].into()], ..NodeContext::default() };
    assert_ne!(outcome(Some("round-robin"), on(1)), outcome(Some("round-robin"), on(2)));
}
