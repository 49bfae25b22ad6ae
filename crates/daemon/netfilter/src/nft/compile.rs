//! Compiles statements into the kernel's expressions, which work on registers.
//!
//! Each expression is written with every attribute that the kernel lists for it, so that a rule which
//! is read back has the same [`fingerprint`].

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::code::{self, data};
use super::expression::{DYNSET_EXPRESSION, fingerprint, write_value, write_verdict};
use super::field::{ending_in, masks};
use super::{CtState, Field, Rule, Set, Side, Statement};
use crate::Family;
use crate::xt::Extension;
use netlink::wire::{Attributes, Writer, address_bytes};

const VERDICT_REGISTER: u32 = 0;
const FIRST_REGISTER: u32 = 1;
/// It holds the input of a hash, beyond the end of the key that is being built.
const LAST_REGISTER: u32 = 4;

const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const EQUAL: u32 = 0;
const NOT_EQUAL: u32 = 1;
const LESS: u32 = 2;

const META_ETHER_TYPE: u32 = 1;
const META_MARK: u32 = 3;
const META_INPUT_NAME: u32 = 6;
const META_OUTPUT_NAME: u32 = 7;
const META_INPUT_TYPE: u32 = 8;
const META_OUTPUT_TYPE: u32 = 9;
const META_PROTOCOL: u32 = 16;
const CONNECTION_STATUS: u32 = 2;
const CONNECTION_MARK: u32 = 3;
const CONNECTION_PROTOCOL: u32 = 10;
const LOOPBACK_HARDWARE: u16 = 772;

/// The number of the register at a byte offset. A register on a 16-byte boundary has two numbers; this returns the
/// lower, which is the one that the kernel lists.
fn register(offset: usize) -> u32 {
    (if offset.is_multiple_of(16) { 1 + offset / 16 } else { 8 + offset / 4 }) as u32
}

pub fn compile(family: Family, rule: &Rule, writer: &mut Writer) {
    let mut program = Program { family, writer };
    for statement in &rule.0 {
        program.statement(statement);
    }
}

impl Rule {
    /// The [`fingerprint`] that the kernel's listing of this rule has.
    pub(crate) fn fingerprint(&self, family: Family) -> u64 {
        let mut expressions = Writer::default();
        compile(family, self, &mut expressions);
        fingerprint(Attributes(expressions.bytes()))
    }
}

struct Program<'a> {
    family: Family,
    writer: &'a mut Writer,
}

/// In these methods, the numbers beside the arguments are the expression's `NFTA_*` attribute types.
impl Program<'_> {
    fn statement(&mut self, statement: &Statement) {
        let family = self.family;
        match statement {
            Statement::AddrIn(side, network) => self.network(*side, *network, EQUAL),
            Statement::AddrNotIn(side, network) => self.network(*side, *network, NOT_EQUAL),
            Statement::DaddrBits { mask, value } => {
                let [mask, value] = [mask, value].map(|it| address_bytes(ending_in(self.family, *it)));
                self.field(Field::Address(Side::Destination), FIRST_REGISTER);
                self.bitwise(FIRST_REGISTER, &mask, &[0; 16][..mask.len()]);
                self.compare(EQUAL, &value);
            }
            Statement::FibTypeLocal(side) => {
                let (address_type, local) = (3, 2u32);
                let side = if *side == Side::Source { 1 } else { 2 };
                self.plain("fib", &[(1, FIRST_REGISTER), (2, address_type), (3, side)]);
                self.compare(EQUAL, &local.to_ne_bytes());
            }
            Statement::Iifname(interface) => self.meta_is(META_INPUT_NAME, EQUAL, &interface.pattern()),
            Statement::IifnameNot(interface) => {
                self.meta_is(META_INPUT_NAME, NOT_EQUAL, &interface.pattern())
            }
            Statement::OifnameNot(interface) => {
                self.meta_is(META_OUTPUT_NAME, NOT_EQUAL, &interface.pattern())
            }
            Statement::MetaProtocol => {
                self.meta_is(META_ETHER_TYPE, EQUAL, &family.choose([0x08, 0x00], [0x86, 0xdd]))
            }
            Statement::Sport(port) => {
                self.field(Field::Sport, FIRST_REGISTER);
                self.compare(EQUAL, &port.to_be_bytes());
            }
            Statement::IiftypeNotLoopback => {
                self.meta_is(META_INPUT_TYPE, NOT_EQUAL, &LOOPBACK_HARDWARE.to_ne_bytes())
            }
            Statement::OiftypeNotLoopback => {
                self.meta_is(META_OUTPUT_TYPE, NOT_EQUAL, &LOOPBACK_HARDWARE.to_ne_bytes())
            }
            Statement::L4proto(protocol) => self.meta_is(META_PROTOCOL, EQUAL, &[*protocol as u8]),
            Statement::Dport(port) => {
                self.field(Field::Dport, FIRST_REGISTER);
                self.compare(EQUAL, &port.to_be_bytes());
            }
            Statement::FibOifMissing => {
                let (output_interface, by_source, by_input, only_presence) = (1, 0x1, 0x8, 0x20);
                let flags = by_source | by_input | only_presence;
                self.plain("fib", &[(1, FIRST_REGISTER), (2, output_interface), (3, flags)]);
                self.compare(EQUAL, &[0; 4]);
            }
            Statement::Ct(condition) => {
                let (state, status) = (0, CONNECTION_STATUS);
                let (key, bits) = match condition {
                    CtState::Invalid => (state, 0x1),
                    CtState::EstablishedOrRelated => (state, 0x6),
                    CtState::New => (state, 0x8),
                    CtState::Related => (state, 0x4),
                    CtState::Assured => (status, 0x4),
                    CtState::Confirmed => (status, 0x8),
                    CtState::Dnat => (status, 0x20),
                };
                self.plain("ct", &[(1, FIRST_REGISTER), (2, key)]);
                self.any_bit(bits);
            }
            Statement::NumgenOneIn(count) => {
                self.field(Field::Numgen(*count), FIRST_REGISTER);
                self.compare(EQUAL, &[0; 4]);
            }
            Statement::Below(field, limit) => {
                self.field(*field, FIRST_REGISTER);
                // `cmp` orders bytes, so the most significant must come first.
                let to_network_order = 1;
                let in_place =
                    [(1, FIRST_REGISTER), (2, FIRST_REGISTER), (3, to_network_order), (4, 4), (5, 4)];
                self.plain("byteorder", &in_place);
                self.compare(LESS, &limit.to_be_bytes());
            }
            Statement::MetaMarkAny(bits) => {
                self.meta(META_MARK, FIRST_REGISTER);
                self.any_bit(*bits);
            }
            Statement::MetaMarkSet(bits) => self.change_mark(*bits, *bits),
            Statement::MetaMarkClear(bits) => self.change_mark(*bits, 0),
            Statement::Lookup(key, set) => self.lookup(key, set, None),
            Statement::Vmap(key, map) => self.lookup(key, map, Some(VERDICT_REGISTER)),
            Statement::UpdateSet(key, set, timeout) => self.dynset(key, set, Some(*timeout), false),
            Statement::CountIn(key, set, timeout) => self.dynset(key, set, Some(*timeout), true),
            Statement::Count(key, set) => self.dynset(key, set, None, true),
            Statement::DnatMap(key, map) => {
                self.lookup(key, map, Some(FIRST_REGISTER));
                self.dnat(register(family.address_len()));
            }
            Statement::Dnat(target) => {
                self.immediate(FIRST_REGISTER, &address_bytes(target.ip()));
                self.immediate(register(16), &target.port().to_be_bytes());
                self.dnat(register(16));
            }
            Statement::Masquerade => {
                let fully_random = 0x10;
                self.plain("masq", &[(1, fully_random)]);
            }
            Statement::Reject => self.expression("reject", |it| {
                let (with_icmp, port_unreachable) = (0, family.choose(3, 4));
                it.number(1, with_icmp).raw(2, &[port_unreachable]);
            }),
            Statement::RejectWithTcpReset => self.plain("reject", &[(1, 1)]),
            Statement::TcpFlags { value, mask } => {
                self.payload(TRANSPORT_HEADER, 13, 1, FIRST_REGISTER);
                self.bitwise(FIRST_REGISTER, &[*mask], &[0]);
                self.compare(EQUAL, &[*value]);
            }
            Statement::CtMark { value, mask } => self.ct_bits(CONNECTION_MARK, *value, *mask),
            Statement::CtStatus { value, mask } => self.ct_bits(CONNECTION_STATUS, *value, *mask),
            Statement::CtProtocol(protocol) => {
                self.plain("ct", &[(1, FIRST_REGISTER), (2, CONNECTION_PROTOCOL)]);
                self.compare(EQUAL, &[*protocol as u8]);
            }
            Statement::CtMarkSet { value, mask } => {
                self.plain("ct", &[(1, FIRST_REGISTER), (2, CONNECTION_MARK)]);
                self.bitwise(FIRST_REGISTER, &(!mask).to_ne_bytes(), &value.to_ne_bytes());
                self.plain("ct", &[(2, CONNECTION_MARK), (4, FIRST_REGISTER)]);
            }
            Statement::MetaMarkAll(bits, are_set) => {
                self.meta(META_MARK, FIRST_REGISTER);
                self.bitwise(FIRST_REGISTER, &bits.to_ne_bytes(), &[0; 4]);
                self.compare(if *are_set { EQUAL } else { NOT_EQUAL }, &bits.to_ne_bytes());
            }
            Statement::Counter => self.plain("counter", &[]),
            Statement::XtMatch(extension) => self.extension("match", extension),
            Statement::XtTarget(extension) => self.extension("target", extension),
            Statement::Accept => self.verdict(data::ACCEPT, None),
            Statement::Drop => self.verdict(data::DROP, None),
            Statement::Return => self.verdict(data::RETURN, None),
            Statement::Jump(chain) => self.verdict(data::JUMP, Some(chain)),
            Statement::Goto(chain) => self.verdict(data::GOTO, Some(chain)),
        }
    }

    fn key(&mut self, key: &[Field]) {
        let mut offset = 0;
        for field in key {
            self.field(*field, register(offset));
            offset += field.padded_len(self.family);
        }
    }

    fn field(&mut self, field: Field, into: u32) {
        let (family, incremental, random) = (self.family, 0, 1);
        match field {
            Field::Address(side) => {
                self.payload(NETWORK_HEADER, side.header_offset(family), family.address_len(), into)
            }
            Field::SourceNetworkStart(prefix_len) => {
                self.masked(Side::Source, masks(family, prefix_len), None, into)
            }
            Field::SourceNetworkEnd(prefix_len) => {
                let network = masks(family, prefix_len);
                self.masked(Side::Source, network, Some(network.hostmask()), into);
            }
            Field::L4proto => self.meta(META_PROTOCOL, into),
            Field::Dport => self.payload(TRANSPORT_HEADER, 2, 2, into),
            Field::Sport => self.payload(TRANSPORT_HEADER, 0, 2, into),
            Field::OriginalDaddr => self.ct_original(family.choose(20, 22), into),
            Field::OriginalDport => self.ct_original(12, into),
            Field::Numgen(modulus) => self.plain("numgen", &[(1, into), (2, modulus), (3, random)]),
            Field::Random { modulus, offset } => {
                self.plain("numgen", &[(1, into), (2, modulus), (3, random), (4, offset)])
            }
            Field::Counter { modulus, offset } => {
                self.plain("numgen", &[(1, into), (2, modulus), (3, incremental), (4, offset)])
            }
            Field::SourceHash { modulus, seed, offset } => {
                self.field(Field::Address(Side::Source), LAST_REGISTER);
                let len = family.address_len() as u32;
                self.plain(
                    "hash",
                    &[(1, LAST_REGISTER), (2, into), (3, len), (4, modulus), (5, seed.get()), (6, offset)],
                );
            }
            Field::Constant(value) => self.plain("numgen", &[(1, into), (2, 1), (3, random), (4, value)]),
            Field::HeaderByte(offset) => self.payload(NETWORK_HEADER, offset, 1, into),
        }
    }

    fn network(&mut self, side: Side, network: IpNet, operator: u32) {
        if network.prefix_len() == network.max_prefix_len() {
            self.field(Field::Address(side), FIRST_REGISTER);
        } else {
            self.masked(side, network, None, FIRST_REGISTER);
        }
        self.compare(operator, &address_bytes(network.network()));
    }

    /// Loads an address with its host part replaced.
    fn masked(&mut self, side: Side, network: IpNet, host_part: Option<IpAddr>, into: u32) {
        self.field(Field::Address(side), into);
        let host_part = host_part.unwrap_or(ending_in(self.family, 0));
        self.bitwise(into, &address_bytes(network.netmask()), &address_bytes(host_part));
    }

    fn change_mark(&mut self, clear: u32, set: u32) {
        self.meta(META_MARK, FIRST_REGISTER);
        self.bitwise(FIRST_REGISTER, &(!clear).to_ne_bytes(), &set.to_ne_bytes());
        self.plain("meta", &[(2, META_MARK), (3, FIRST_REGISTER)]);
    }

    fn ct_bits(&mut self, key: u32, value: u32, mask: u32) {
        self.plain("ct", &[(1, FIRST_REGISTER), (2, key)]);
        self.bitwise(FIRST_REGISTER, &mask.to_ne_bytes(), &[0; 4]);
        self.compare(EQUAL, &value.to_ne_bytes());
    }

    /// `key` is an `NFT_CT_*` that names a part of the connection's original tuple.
    fn ct_original(&mut self, key: u32, into: u32) {
        self.expression("ct", |it| _ = it.number(1, into).number(2, key).raw(3, &[0]));
    }

    fn any_bit(&mut self, bits: u32) {
        self.bitwise(FIRST_REGISTER, &bits.to_ne_bytes(), &[0; 4]);
        self.compare(NOT_EQUAL, &[0; 4]);
    }

    fn meta_is(&mut self, key: u32, operator: u32, value: &[u8]) {
        self.meta(key, FIRST_REGISTER);
        self.compare(operator, value);
    }

    fn meta(&mut self, key: u32, into: u32) {
        self.plain("meta", &[(1, into), (2, key)]);
    }

    fn payload(&mut self, header: u32, offset: u8, len: usize, into: u32) {
        self.plain("payload", &[(1, into), (2, header), (3, offset.into()), (4, len as u32)]);
    }

    fn bitwise(&mut self, register: u32, mask: &[u8], flip: &[u8]) {
        self.expression("bitwise", |it| {
            it.number(1, register).number(2, register).number(3, mask.len() as u32);
            write_value(it, 4, mask);
            write_value(it, 5, flip);
        });
    }

    fn compare(&mut self, operator: u32, value: &[u8]) {
        self.expression("cmp", |it| write_value(it.number(1, FIRST_REGISTER).number(2, operator), 3, value));
    }

    fn lookup(&mut self, key: &[Field], set: &Set, into: Option<u32>) {
        self.key(key);
        self.expression("lookup", |it| {
            it.text(1, &set.kernel_name()).number(2, FIRST_REGISTER);
            if let Some(into) = into {
                it.number(3, into);
            }
        });
    }

    fn dynset(&mut self, key: &[Field], set: &Set, timeout: Option<Duration>, has_counter: bool) {
        self.key(key);
        let (add, update) = (0, 1);
        self.expression("dynset", |it| {
            it.text(1, &set.kernel_name())
                .number(3, timeout.map_or(add, |_| update))
                .number(4, FIRST_REGISTER);
            it.raw(6, &(timeout.unwrap_or_default().as_secs() * 1000).to_be_bytes());
            if has_counter {
                it.nested(DYNSET_EXPRESSION, |it| _ = it.text(code::rule::EXPRESSION_NAME, "counter"));
            }
        });
    }

    fn dnat(&mut self, port: u32) {
        let (destination, address_and_port_given) = (1, 0x3);
        let (family, address) = (self.family.number().into(), FIRST_REGISTER);
        let ranges = [(3, address), (4, address), (5, port), (6, port)];
        self.plain(
            "nat",
            &[&[(1, destination), (2, family), (7, address_and_port_given)], &ranges[..]].concat(),
        );
    }

    fn extension(&mut self, kind: &str, extension: &Extension) {
        self.expression(kind, |it| {
            it.text(1, extension.name).number(2, extension.revision.into()).raw(3, &extension.settings);
        });
    }

    fn immediate(&mut self, into: u32, value: &[u8]) {
        self.expression("immediate", |it| write_value(it.number(1, into), 2, value));
    }

    fn verdict(&mut self, verdict: i32, chain: Option<&str>) {
        self.expression("immediate", |it| write_verdict(it.number(1, VERDICT_REGISTER), 2, verdict, chain));
    }

    /// Writes an expression whose arguments are all numbers.
    fn plain(&mut self, name: &str, arguments: &[(u16, u32)]) {
        self.expression(name, |it| {
            for (kind, value) in arguments {
                it.number(*kind, *value);
            }
        });
    }

    fn expression(&mut self, name: &str, arguments: impl FnOnce(&mut Writer)) {
        self.writer.nested(code::MEMBER, |writer| {
            writer.text(code::rule::EXPRESSION_NAME, name).nested(code::rule::EXPRESSION_DATA, arguments);
        });
    }
}
