//! The result and the size of incremental changes, checked against a model of nftables.

use dataplane::{Dataplane, Layout, OnRefusal};
use netfilter::Family;
use proptest::prelude::*;
use routing::Router;

use crate::history::{Cluster, histories, seeded};
use crate::model::Model;
use crate::objects::{Put, load, pods, scheduled, web};

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn after_any_events_the_rules_equal_a_rebuild(history in histories()) {
        let (mut cluster, mut kernel) = (Cluster::default(), Model::default());
        let mut dataplane = load(&mut kernel, &mut cluster.router, Layout::default());
        for burst in history {
            cluster.apply(burst);
            dataplane.set_layout(&mut kernel, &cluster.layout).unwrap();
            dataplane.apply(&mut kernel, cluster.router.updates()).unwrap();

            let mut rebuilt = Model::default();
            load(&mut rebuilt, &mut cluster.fresh_router(), cluster.layout.clone());
            prop_assert_eq!(kernel.contents(), rebuilt.contents());
        }
    }
}

#[test]
fn a_change_to_a_large_service_touches_at_most_three_elements() {
    let (mut router, mut kernel) = (Router::default(), Model::default());
    router.put_service(&web("big", "198.19.0.1")).put_slice(&pods("big", 10..1000));
    let mut dataplane = load(&mut kernel, &mut router, Layout::default());
    kernel.commits.clear();
    for numbers in [9..1000, 9..999, 10..1000, 10..1000] {
        dataplane.apply(&mut kernel, router.put_slice(&pods("big", numbers)).updates()).unwrap();
    }
    assert_eq!(kernel.commits, [1, 3, 2], "added, removed, replaced, and no change");
}

#[test]
fn with_a_scheduler_a_change_to_a_large_service_touches_few_elements_too() {
    for scheduler in ["round-robin", "source-hash"] {
        let (mut router, mut kernel) = (Router::default(), Model::default());
        router.put_service(&scheduled(web("big", "198.19.0.1"), scheduler)).put_slice(&pods("big", 10..1000));
        let mut dataplane = load(&mut kernel, &mut router, Layout::default());
        kernel.commits.clear();
        for numbers in [9..1000, 9..999, 10..1000] {
            dataplane.apply(&mut kernel, router.put_slice(&pods("big", numbers)).updates()).unwrap();
        }
        assert!(
            kernel.commits.len() == 3 && kernel.commits.iter().all(|it| *it < 40),
            "{scheduler}: {:?}",
            kernel.commits
        );
    }
}

fn many_services(count: u16) -> Router {
    let mut router = Router::default();
    for number in 1..=count {
        let name = format!("web-{number}");
        router
            .put_service(&web(&name, &format!("198.19.{}.{}", number / 256, number % 256)))
            .put_slice(&pods(&name, 1..=5));
    }
    router
}

#[test]
fn a_large_load_goes_in_bounded_transactions_of_whole_services() {
    let mut kernel = Model::default();
    load(&mut kernel, &mut many_services(2000), Layout::default());
    // After the fixed parts of two tables, each Service has an address, a frontend and five endpoints.
    let loads = &kernel.commits[2..];
    assert_eq!(loads.iter().sum::<usize>(), 2000 * 7);
    assert!(loads.iter().all(|steps| *steps < 4000 && steps % 7 == 0), "{loads:?}");
}

#[test]
fn a_large_load_with_affinity_equals_adding_its_services_one_by_one() {
    let (mut router, mut one_by_one) = (Router::default(), Model::default());
    let mut dataplane = load(&mut one_by_one, &mut router, Layout::default());
    for number in 100..200 {
        let name = format!("web-{number}");
        let mut service = web(&name, &format!("198.19.0.{number}"));
        service.spec.session_affinity = if number % 3 == 0 { "None" } else { "ClientIP" }.into();
        // Several Services claim each of these addresses. Some winners are loaded early and some late.
        service.spec.external_ips = vec![format!("198.51.100.{}", number % 30)];
        service.metadata.creation_timestamp = Some(api::Time { seconds: number * 37 % 101 });
        router.put_service(&service).put_slice(&pods(&name, 1..=5));
        dataplane.apply(&mut one_by_one, router.updates()).unwrap();
    }
    let mut at_once = Model::default();
    router.revisit_all();
    load(&mut at_once, &mut router, Layout::default());
    assert_eq!(at_once.contents(), one_by_one.contents());
}

#[test]
fn a_service_that_loses_an_address_to_another_keeps_its_clients() {
    let claimant = |name, address, seconds| {
        let mut service = web(name, address);
        service.spec.session_affinity = "ClientIP".into();
        service.spec.external_ips = vec!["198.51.100.1".into()];
        service.metadata.creation_timestamp = Some(api::Time { seconds });
        service
    };
    let (mut router, mut kernel) = (Router::default(), Model::default());
    router.put_service(&claimant("young", "198.19.0.1", 2)).put_slice(&pods("young", 1..=3));
    let mut dataplane = load(&mut kernel, &mut router, Layout::default());
    router.put_service(&claimant("old", "198.19.0.2", 1)).put_slice(&pods("old", 4..=6));
    dataplane.apply(&mut kernel, router.updates()).unwrap();
    assert_eq!(dataplane.take_released(), [].into());

    dataplane.apply(&mut kernel, router.put_slice(&pods("young", 1..=2)).updates()).unwrap();
    assert_eq!(dataplane.take_released().len(), 1);
}

#[test]
fn a_service_that_the_kernel_refuses_is_set_aside_and_the_rest_go_on() {
    let mut kernel = Model::default();
    kernel.poison = Some("198.19.0.2 ");
    let mut router = many_services(3);
    let nothing = vec![(Family::Ipv4, None)];
    let (mut dataplane, written) = Dataplane::reconcile(
        &mut kernel,
        nothing,
        Layout::default(),
        None,
        router.updates(),
        OnRefusal::SetAside,
    )
    .unwrap();
    assert_eq!(written.refused.iter().map(|(name, _)| name.to_string()).collect::<Vec<_>>(), ["test/web-2"]);
    assert_eq!(kernel.served(), ["test/web-1", "test/web-3"].into());

    router.put_slice(&pods("web-2", 1..3)).put_slice(&pods("web-3", []));
    dataplane.apply(&mut kernel, router.updates()).unwrap();
    assert_eq!(kernel.served(), ["test/web-1"].into());
}

#[test]
fn an_address_that_passes_to_a_service_that_is_set_aside_leaves_its_old_endpoints() {
    let (mut kernel, mut router) = (Model::default(), Router::default());
    kernel.poison = Some("198.19.0.2 ");
    for (name, address) in [("a", "198.19.0.1"), ("b", "198.19.0.2")] {
        let mut service = web(name, address);
        service.spec.external_ips = vec!["198.51.100.1".into()];
        router.put_service(&service).put_slice(&pods(name, 1..=2));
    }
    let (nothing, layout) = (vec![(Family::Ipv4, None)], Layout::default());
    let loaded =
        Dataplane::reconcile(&mut kernel, nothing, layout, None, router.updates(), OnRefusal::SetAside);
    assert_eq!(kernel.served(), ["test/a"].into());
    router.set_service(routing::ServiceName::new("test", "a"), None);
    loaded.unwrap().0.apply(&mut kernel, router.updates()).unwrap();
    assert_eq!(kernel.served(), [].into());
}
