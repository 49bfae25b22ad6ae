//! Following a machine's addresses.

use std::net::IpAddr;

use netfilter::route::LocalAddresses;
use netns::Namespace;

#[test]
fn after_the_first_listing_addresses_are_followed_by_their_events() {
    testbed::sealed(|| {
        let node = Namespace::new().unwrap();
        let mut addresses = node.run(LocalAddresses::open).unwrap().unwrap();
        let before = addresses.current().unwrap();
        for number in 1..=20 {
            let (link, address) = (format!("bridge-{number}"), IpAddr::from([198, 18, 0, number]));
            node.add_bridge(&link).unwrap();
            node.add_address(&link, address.into()).unwrap();
            assert!(addresses.current().unwrap().contains(&address));
            let mut delete = std::process::Command::new("ip");
            assert!(node.spawn(delete.args(["link", "delete", &link])).unwrap().wait().unwrap().success());
            assert_eq!(addresses.current().unwrap(), before);
        }
        assert_eq!(addresses.dumps(), 1);
    });
}
