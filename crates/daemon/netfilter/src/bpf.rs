//! Classic BPF, the language of socket filters.

use socket2::SockFilter;

/// Opcodes, from `linux/filter.h`. `A` and `X` are the two registers.
pub const LOAD_NUMBER: u16 = 0x00;
pub const LOAD_NUMBER_TO_X: u16 = 0x01;
pub const LOAD_WORD: u16 = 0x20;
pub const LOAD_WORD_AFTER_X: u16 = 0x40;
pub const LOAD_HALF_AFTER_X: u16 = 0x48;
pub const LOAD_BYTE_AFTER_X: u16 = 0x50;
pub const LOAD_CELL: u16 = 0x60;
pub const LOAD_CELL_TO_X: u16 = 0x61;
pub const STORE_CELL: u16 = 0x02;
pub const ADD_X: u16 = 0x0c;
pub const XOR_X: u16 = 0xac;
pub const SHIFT_LEFT: u16 = 0x64;
pub const COPY_TO_X: u16 = 0x07;
pub const JUMP: u16 = 0x05;
pub const IF_EQUAL: u16 = 0x15;
pub const IF_EQUAL_X: u16 = 0x1d;
pub const RETURN: u16 = 0x06;

pub const KEEP: SockFilter = SockFilter::new(RETURN, 0, 0, u32::MAX);
pub const DISCARD: SockFilter = SockFilter::new(RETURN, 0, 0, 0);

pub fn op(code: u16, operand: u32) -> SockFilter {
    SockFilter::new(code, 0, 0, operand)
}
