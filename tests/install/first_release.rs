//! A cluster as the first release's `install` left it.

use serde_json::Value;

use crate::kubelets::FIRST_RELEASE;
use crate::world::{DAEMON_SETS, KUBE_PROXY, V2, with_world};

/// The objects that `nodegate install` of commit 10b444c made or changed in a cluster of this suite.
const OBJECTS: &str = include_str!("10b444c.json");

#[test]
fn its_record_upgrades_rolls_back_and_uninstalls() {
    with_world(2, |world| {
        let stock = world.snapshot();
        world.cluster.api().delete(&world.get(&format!("{DAEMON_SETS}/kube-proxy")));
        serde_json::from_str::<Vec<Value>>(OBJECTS)
            .expect("it is JSON")
            .into_iter()
            .for_each(|it| drop(world.cluster.api().apply(it)));
        world.await_daemons(&[FIRST_RELEASE; 2]);
        let (template, config) = (world.proxy()["spec"]["template"].take(), world.config());

        world.install(V2, &["--set=conntrack.min=7"]).expect(0, &["2/2"]);
        assert!(world.config().contains("min: 7\n") && world.config_of(&template) == config);
        world.change("rollback").expect(0, &["2/2"]);
        assert_eq!((&world.proxy()["spec"]["template"], world.config()), (&template, config));
        world.uninstall(&[]).expect(0, &[]);
        world.await_daemons(&[KUBE_PROXY; 2]);
        world.assert_unchanged(&stock);
    });
}
