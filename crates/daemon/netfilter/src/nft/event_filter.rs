//! The classic BPF program that discards events in the kernel, so that they neither wake a monitor nor fill its queue.

use socket2::SockFilter;

use super::PortId;
use super::code::element;

/// Offsets in a message: of its length, of its type, of its author's port id, and of the name of its table.
const MESSAGE_LEN: u32 = 0;
const KIND: u32 = 4;
const AUTHOR: u32 = 12;
const TABLE_NAME: u32 = 24;
/// The most element events in one datagram, with pages of 4 KiB. A longer datagram is kept.
const MAX_MESSAGES: usize = 68;

/// Opcodes, from `linux/filter.h`. `A` and `X` are the two registers.
const LOAD_NUMBER: u16 = 0x00;
const LOAD_WORD: u16 = 0x20;
const LOAD_HALF: u16 = 0x28;
const LOAD_BYTE: u16 = 0x30;
const LOAD_WORD_AFTER_X: u16 = 0x40;
const LOAD_CELL: u16 = 0x60;
const LOAD_CELL_TO_X: u16 = 0x61;
const STORE_CELL: u16 = 0x02;
const A_TO_X: u16 = 0x07;
const ADD_X: u16 = 0x0c;
const XOR_X: u16 = 0xac;
const SHIFT_LEFT: u16 = 0x64;
const IF_EQUAL: u16 = 0x15;
const IF_EQUAL_X: u16 = 0x1d;
const RETURN: u16 = 0x06;

/// The cells of scratch memory.
const LEN: u32 = 0;
const OFFSET: u32 = 1;
const FIRST_SIGNATURE: u32 = 2;
const TEMPORARY: u32 = 3;

const KEEP: SockFilter = SockFilter::new(RETURN, 0, 0, u32::MAX);
const DISCARD: SockFilter = SockFilter::new(RETURN, 0, 0, 0);

fn op(code: u16, operand: u32) -> SockFilter {
    SockFilter::new(code, 0, 0, operand)
}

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
pub fn by_author_and_table(authors: &[PortId], tables: &[&str]) -> Vec<SockFilter> {
    let mut program = discard_authors(authors);
    program.extend([
        op(LOAD_HALF, KIND),
        SockFilter::new(IF_EQUAL, 2, 0, element::NEW.to_be().into()),
        SockFilter::new(IF_EQUAL, 1, 0, element::DELETE.to_be().into()),
        KEEP,
        op(LOAD_WORD, TABLE_NAME),
    ]);
    for name in tables {
        let start = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
        program.extend([SockFilter::new(IF_EQUAL, 0, 1, u32::from_be_bytes(start)), KEEP]);
    }
    program.extend(discard_if_all_alike());
    program
}

/// The kernel packs a transaction's events into datagrams, so one that matters may follow one that does not. This
/// steps through a datagram by the length of its first message, and keeps it unless each message has the same length
/// and the same start of a table name. A load past the end stops the program, and discards the datagram. The program
/// must fit in `net.core.optmem_max`, which is 20 KiB on older kernels, so it loads only two words of each message.
fn discard_if_all_alike() -> Vec<SockFilter> {
    let (low, high) = if cfg!(target_endian = "little") { (0, 1) } else { (3, 2) };
    let signature = || {
        [
            op(LOAD_CELL_TO_X, OFFSET),
            op(LOAD_WORD_AFTER_X, MESSAGE_LEN),
            op(STORE_CELL, TEMPORARY),
            op(LOAD_WORD_AFTER_X, TABLE_NAME),
            op(LOAD_CELL_TO_X, TEMPORARY),
            op(XOR_X, 0),
        ]
    };
    let mut program =
        vec![op(LOAD_BYTE, high), op(SHIFT_LEFT, 8), op(A_TO_X, 0), op(LOAD_BYTE, low), op(ADD_X, 0)];
    program.extend([op(STORE_CELL, LEN), op(LOAD_NUMBER, 0), op(STORE_CELL, OFFSET)]);
    program.extend(signature());
    program.push(op(STORE_CELL, FIRST_SIGNATURE));
    // Classic BPF has no loops.
    for _ in 0..MAX_MESSAGES {
        program.extend([
            op(LOAD_CELL_TO_X, OFFSET),
            op(LOAD_CELL, LEN),
            op(ADD_X, 0),
            op(STORE_CELL, OFFSET),
        ]);
        program.extend(signature());
        program.extend([op(LOAD_CELL_TO_X, FIRST_SIGNATURE), SockFilter::new(IF_EQUAL_X, 1, 0, 0), KEEP]);
    }
    program.push(KEEP);
    program
}
