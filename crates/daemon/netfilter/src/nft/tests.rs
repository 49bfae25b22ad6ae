//! Tests of the encoding, the text and the decoding, without a kernel. The kernel lists objects in the format in which
//! it takes them, so an encoded batch also serves as a listing. The tests of `dataplane` check against a real kernel.

use std::time::Duration;

use netlink::wire::{self, Attributes, Writer};

use super::batch::Batch;
use super::expression::Expression;
use super::set::SetSpec;
use super::snapshot::ListedTable;
use super::*;
use crate::{Family, Protocol};

const TABLE: Table = Table::new(Family::Ipv4, "t");
const DADDR: Field = Field::Address(Side::Destination);
static SET: Set = Set { name: "s", key: &[DADDR, Field::Dport], kind: SetKind::Plain };
static SLOTS: Set = Set { name: "m", key: &[DADDR, Field::Numgen(1)], kind: SetKind::AddrPortMap };
static CLIENTS: Set = Set { name: "d", key: &[DADDR], kind: SetKind::Dynamic };

fn key(last_byte: u8) -> Key {
    Key::default().address([198, 19, 0, last_byte].into())
}

fn slot(last_byte: u8, slot: u32) -> Element {
    Element::new(key(last_byte).number(slot), Value::AddrPort(([198, 18, 0, 1], 8080).into()))
}

fn chain() -> Chain {
    let hook = Some(Hook { kind: ChainKind::Nat, point: HookPoint::Prerouting, priority: -99 });
    let rule = [Statement::DnatMap(vec![DADDR, Field::Numgen(3)], &SLOTS)].into();
    Chain { name: "c".into(), hook, rules: vec![rule] }
}

/// A table with a map, an element and a chain, pushed in the reverse of the order in which they must run.
pub fn sample() -> Transaction {
    let element = Operation::AddElement(&SLOTS, slot(1, 0).with_comment(&"shop/cart".into()));
    let steps =
        [element, Operation::WriteChain(chain()), Operation::AddSet(&SLOTS), Operation::AddTable("v1")];
    Transaction::on(&TABLE, steps)
}

pub fn encode(transaction: &Transaction) -> Vec<u8> {
    Batch::encode(transaction, 100, true).bytes().to_vec()
}

/// The attributes of each message of one type.
fn messages_of(kind: u16, batch: &[u8]) -> Vec<Attributes<'_>> {
    wire::messages(batch).filter(|it| it.kind == kind).map(|it| it.attributes()).collect()
}

fn compiled(family: Family, statements: Vec<Statement>) -> Writer {
    let mut writer = Writer::default();
    compile::compile(family, &Rule(statements), &mut writer);
    writer
}

/// Each expression as its name and its attributes in hexadecimal. A nested constant is shown without its header.
fn expressions(family: Family, statement: Statement) -> Vec<String> {
    let argument = |(kind, value): (u16, &[u8])| {
        let value = Attributes(value).raw(code::data::VALUE).unwrap_or(value);
        format!(" {kind}={}", value.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let text =
        |it: Expression<'_>| it.name.to_owned() + &it.arguments.iter().map(argument).collect::<String>();
    Expression::all(Attributes(compiled(family, vec![statement]).bytes())).map(text).collect()
}

/// A listing of a rule with these statements.
fn listed(statements: Vec<Statement>) -> ListedRule {
    let mut rule = Writer::default();
    rule.raw(code::rule::HANDLE, &7u64.to_be_bytes());
    rule.raw(code::rule::EXPRESSIONS, compiled(Family::Ipv4, statements).bytes());
    ListedRule::decode(Attributes(rule.bytes())).unwrap()
}

#[test]
fn a_network_match_is_a_masked_comparison() {
    assert_eq!(
        expressions(Family::Ipv4, Statement::AddrNotIn(Side::Destination, "198.18.0.0/15".parse().unwrap())),
        [
            "payload 1=00000001 2=00000001 3=00000010 4=00000004",
            "bitwise 1=00000001 2=00000001 3=00000004 4=fffe0000 5=00000000",
            "cmp 1=00000001 2=00000001 3=c6120000",
        ]
    );
}

#[test]
fn the_fields_of_a_key_are_loaded_into_consecutive_registers() {
    let lookup = |family| expressions(family, Statement::Lookup(SET.key.into(), &SET));
    // NFT_REG32_01 follows 4 bytes, and NFT_REG_2 follows 16.
    assert_eq!(lookup(Family::Ipv4)[1], "payload 1=00000009 2=00000002 3=00000002 4=00000002");
    assert_eq!(lookup(Family::Ipv6)[1], "payload 1=00000002 2=00000002 3=00000002 4=00000002");
}

#[test]
fn an_update_has_its_timeout_in_milliseconds() {
    let update = Statement::UpdateSet(vec![DADDR], &CLIENTS, Duration::from_secs(5));
    assert_eq!(
        expressions(Family::Ipv4, update)[1],
        "dynset 1=6400 3=00000001 4=00000001 6=0000000000001388"
    );
}

#[test]
fn reject_sends_port_unreachable_in_each_family() {
    let reject = Family::ALL.map(|family| expressions(family, Statement::Reject));
    assert_eq!(reject, [["reject 1=00000000 2=03"], ["reject 1=00000000 2=04"]]);
}

#[test]
fn a_transaction_prints_as_nft_commands_in_the_order_in_which_they_run() {
    assert_eq!(
        Vec::from_iter(sample().to_string().lines()),
        [
            r#"add table ip t { comment "v1"; }"#,
            "add map ip t m { typeof ip daddr . numgen random mod 1 : ip daddr . th dport; }",
            "add chain ip t c { type nat hook prerouting priority -99; policy accept; }",
            "flush chain ip t c",
            "add rule ip t c dnat ip to ip daddr . numgen random mod 3 map @m",
            r#"add element ip t m { 198.19.0.1 . 0 comment "shop/cart" : 198.18.0.1 . 8080 }"#,
        ]
    );
}

#[test]
fn all_chains_are_flushed_before_any_is_deleted() {
    let transaction = Transaction::on(&TABLE, ["a", "b"].map(|name| Operation::DeleteChain(name.into())));
    let text = "flush chain ip t a\nflush chain ip t b\ndelete chain ip t a\ndelete chain ip t b\n";
    assert_eq!(transaction.to_string(), text);
    let kinds: Vec<_> = wire::messages(&encode(&transaction)).map(|it| it.kind).collect();
    assert_eq!(kinds, [0x10, 0xa08, 0xa08, 0xa05, 0xa05, 0x11]);
}

#[test]
fn a_dry_run_has_no_end_marker() {
    let transaction = sample();
    let last = |commit| wire::messages(Batch::encode(&transaction, 1, commit).bytes()).last().unwrap().kind;
    assert_eq!([last(true), last(false)], [0x11, code::element::NEW]);
}

#[test]
fn a_refused_message_is_named_by_its_text_even_if_sequence_numbers_wrap() {
    let transaction = sample();
    let batch = Batch::encode(&transaction, u32::MAX - 1, true);
    let rule = wire::messages(batch.bytes()).find(|it| it.kind == code::rule::NEW).unwrap();
    assert_eq!(
        batch.describe(rule.sequence),
        "add rule ip t c dnat ip to ip daddr . numgen random mod 3 map @m"
    );
}

#[test]
fn many_elements_are_split_over_messages_and_read_back() {
    let elements: Vec<_> =
        (0..300).map(|number| slot(1, number).with_comment(&"x".repeat(500).into())).collect();
    let batch =
        encode(&Transaction::on(&TABLE, elements.iter().map(|it| Operation::AddElement(&SLOTS, it.clone()))));
    let messages = messages_of(code::element::NEW, &batch);
    assert_eq!(messages.len(), 3);
    assert_eq!(messages.into_iter().flat_map(element::decode_list).collect::<Vec<_>>(), elements);
}

#[test]
fn a_comment_loses_the_characters_that_nft_cannot_load() {
    assert_eq!(slot(1, 0).with_comment(&"a\"b\\é\n".into()).comment(), Some("a?b???"));
}

#[test]
fn only_a_set_with_a_bare_number_in_its_key_has_a_space_in_its_name() {
    assert_eq!([SET.kernel_name(), SLOTS.kernel_name()], ["s", "m "]);
}

/// A snapshot of the table that [`sample`] writes.
fn snapshot() -> Snapshot {
    let batch = encode(&sample());
    let first = |kind| messages_of(kind, &batch)[0];
    let (name, mut listed_chain) = ListedChain::decode(first(code::chain::NEW)).unwrap();
    listed_chain.rules.push(listed(chain().rules.remove(0).0));
    let table = ListedTable::decode(first(code::table::NEW));
    let mut snapshot = Snapshot::new(Family::Ipv4, table, [(name, listed_chain)].into());
    snapshot.set_specs.insert("m ".into(), SetSpec::decode(first(code::set::NEW)));
    snapshot
}

#[test]
fn a_snapshot_equals_what_was_written() {
    let snapshot = snapshot();
    assert_eq!((snapshot.comment(), snapshot.is_dormant()), (Some("v1"), false));
    assert_eq!([snapshot.defines(&SLOTS), snapshot.defines(&SET)], [Some(true), None]);
    assert!(snapshot.chains["c"].equals(Family::Ipv4, &chain()));
}

#[test]
fn a_chain_with_another_rule_or_hook_is_not_equal() {
    let rules = vec![[Statement::DnatMap(vec![DADDR, Field::Numgen(4)], &SLOTS)].into()];
    for other in [Chain { rules, ..chain() }, Chain { hook: None, ..chain() }] {
        assert!(!snapshot().chains["c"].equals(Family::Ipv4, &other));
    }
}

#[test]
fn a_set_that_nft_restored_is_recognised_as_a_copy() {
    let mut snapshot = snapshot();
    assert!(!snapshot.has_only_a_copy_of(&SLOTS));
    let spec = snapshot.set_specs.remove("m ").unwrap();
    snapshot.set_specs.insert("m".into(), spec);
    assert!(snapshot.has_only_a_copy_of(&SLOTS));
}

#[test]
fn stored_elements_are_taken_by_prefix_and_only_once() {
    let mut stored = StoredElements::default();
    [slot(2, 0), slot(1, 1), slot(1, 0), slot(1, 1)].iter().for_each(|element| stored.push(element));
    stored.sort();
    assert_eq!(stored.take(&key(1)), [slot(1, 0), slot(1, 1)]);
    assert_eq!(stored.take(&key(1)), []);
    assert_eq!(Vec::from_iter(stored.remaining()), [slot(2, 0)]);
}

#[test]
fn the_verdict_of_a_listed_rule_is_read() {
    for (statement, verdict) in [
        (Statement::Accept, Verdict::Accept),
        (Statement::Reject, Verdict::Discard),
        (Statement::Goto("next".into()), Verdict::Goto("next".into())),
        (Statement::Vmap(vec![DADDR], &SET), Verdict::Varies),
        (Statement::Masquerade, Verdict::Other),
    ] {
        assert_eq!(listed(vec![Statement::Counter, statement]).verdict, verdict);
    }
}

#[test]
fn a_redirection_is_read_with_its_interface_prefix() {
    let rule = vec![
        Statement::Iifname(Interface::new("cali", true).unwrap()),
        Statement::AddrIn(Side::Destination, "203.0.113.9/32".parse().unwrap()),
        Statement::L4proto(Protocol::Tcp),
        Statement::Dnat(([198, 18, 0, 1], 8181).into()),
    ];
    let expressions = compiled(Family::Ipv4, rule);
    let found = crate::redirect::nft::decode(Family::Ipv4, Attributes(expressions.bytes())).unwrap();
    assert_eq!((found.destination.to_string(), found.port), ("203.0.113.9".to_owned(), 8181));
    assert_eq!([found.covers("cali123"), found.covers("eth0")], [true, false]);
}

#[test]
fn an_interface_that_nft_could_not_print_is_refused() {
    for name in ["", "a\"b", "a*", "a b", "sixteen-bytes-16"] {
        assert_eq!(Interface::new(name, false), None, "{name}");
    }
}
