//! The classic BPF program that discards events in the kernel, so that they neither wake a monitor nor fill its queue.

use socket2::SockFilter;

use super::PortId;
use super::code::element;
use crate::bpf::*;

/// Offsets in a message: of its length, of its type, of its author's port id, and of the name of its table.
const MESSAGE_LEN: u32 = 0;
const KIND: u32 = 4;
const AUTHOR: u32 = 12;
const TABLE_NAME: u32 = 24;
/// The most element events in one datagram, with pages of 4 KiB. A longer datagram is kept.
const MAX_MESSAGES: u32 = 68;

/// The cells of scratch memory. `LENS` and `SIGNATURES` take two each.
const OFFSET: u32 = 0;
const TEMPORARY: u32 = 1;
const LENS: u32 = 2;
const SIGNATURES: u32 = 4;

/// Discards the events of `authors`.
pub fn by_author(authors: &[PortId]) -> Vec<SockFilter> {
    discard_authors(authors).into_iter().chain([KEEP]).collect()
}

fn discard_authors(authors: &[PortId]) -> Vec<SockFilter> {
    // BPF loads in network byte order, while netlink's headers are in host order.
    let discard = |PortId(port): &PortId| [SockFilter::new(IF_EQUAL, 0, 1, port.to_be()), DISCARD];
    [op(LOAD_WORD, AUTHOR)].into_iter().chain(authors.iter().flat_map(discard)).collect()
}

/// Also discards the events about the elements of tables other than `tables`.
///
/// The kernel packs a transaction's events into datagrams, so one that matters may follow one that does not. The
/// program must fit in `net.core.optmem_max`, which is 20 KiB on older kernels. So it checks only the first two
/// messages in full, and keeps a datagram unless the rest repeat their lengths and the start of their tables' names.
/// Two, because the start and the end of an interval differ in length. A load past the end stops the program, and
/// discards the datagram.
pub fn by_author_and_table(authors: &[PortId], tables: &[&str]) -> Vec<SockFilter> {
    let mut program = discard_authors(authors);
    program.extend([op(LOAD_NUMBER, 0), op(STORE_CELL, OFFSET)]);
    for which in 0..2 {
        program.extend(keep_unless_foreign_element(tables));
        program.extend(load_len());
        program.push(op(STORE_CELL, LENS + which));
        program.extend(load_signature());
        program.push(op(STORE_CELL, SIGNATURES + which));
        program.extend(step_over(which));
    }
    // Classic BPF has no loops.
    for which in (2..MAX_MESSAGES).map(|number| number % 2) {
        program.extend(load_signature());
        program.extend([op(LOAD_CELL_TO_X, SIGNATURES + which), SockFilter::new(IF_EQUAL_X, 1, 0, 0), KEEP]);
        program.extend(step_over(which));
    }
    // This load succeeds only if there is a further message, which nothing has checked.
    program.extend(load_signature());
    program.push(KEEP);
    program
}

fn keep_unless_foreign_element(tables: &[&str]) -> Vec<SockFilter> {
    let mut program = vec![
        op(LOAD_CELL_TO_X, OFFSET),
        op(LOAD_HALF_AFTER_X, KIND),
        SockFilter::new(IF_EQUAL, 2, 0, element::NEW.to_be().into()),
        SockFilter::new(IF_EQUAL, 1, 0, element::DELETE.to_be().into()),
        KEEP,
        op(LOAD_WORD_AFTER_X, TABLE_NAME),
    ];
    for name in tables {
        let start = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
        program.extend([SockFilter::new(IF_EQUAL, 0, 1, u32::from_be_bytes(start)), KEEP]);
    }
    program
}

/// Loads the length of the current message, which is in host order.
fn load_len() -> [SockFilter; 7] {
    let (low, high) = if cfg!(target_endian = "little") { (0, 1) } else { (3, 2) };
    [
        op(LOAD_CELL_TO_X, OFFSET),
        op(LOAD_BYTE_AFTER_X, high),
        op(SHIFT_LEFT, 8),
        op(STORE_CELL, TEMPORARY),
        op(LOAD_BYTE_AFTER_X, low),
        op(LOAD_CELL_TO_X, TEMPORARY),
        op(ADD_X, 0),
    ]
}

/// Loads a word that combines the current message's length with the start of its table's name.
fn load_signature() -> [SockFilter; 6] {
    [
        op(LOAD_CELL_TO_X, OFFSET),
        op(LOAD_WORD_AFTER_X, MESSAGE_LEN),
        op(STORE_CELL, TEMPORARY),
        op(LOAD_WORD_AFTER_X, TABLE_NAME),
        op(LOAD_CELL_TO_X, TEMPORARY),
        op(XOR_X, 0),
    ]
}

/// Moves on by the length of the first or the second message.
fn step_over(which: u32) -> [SockFilter; 4] {
    [op(LOAD_CELL_TO_X, OFFSET), op(LOAD_CELL, LENS + which), op(ADD_X, 0), op(STORE_CELL, OFFSET)]
}
