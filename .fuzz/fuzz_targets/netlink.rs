//! No datagram makes a reader of kernel messages panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| netfilter::fuzz::read_arbitrary(datagram));
