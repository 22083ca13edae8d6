//! What a call in two halves needs.

use std::ops::Range;

use allfuse::{Buffer, Call, Config, Flight, Pattern, Result, Shape, TransportKind};

use super::{GUARD_BYTES, Group, Machine, POISON, Rank};

/// Runs a test with copy engines on each transport.
pub fn on_both_transports(
    machine: &Machine,
    ranks: usize,
    config: Config,
    test: impl Fn(&mut Group),
) {
    for transport in [TransportKind::Peer, TransportKind::Host] {
        let mut group = machine.connect(ranks, config.clone().copy_engines().transport(transport));
        test(&mut group);
    }
}

/// Every rank's scratch for one call in flight, of the size that the library asks for, between guards.
pub struct Scratch(Vec<Buffer<u8>>);

impl Scratch {
    pub fn new(group: &Group, pattern: Pattern, shape: Shape) -> Self {
        let bytes =
            vec![POISON; group.communicator().scratch_bytes(pattern, shape) + 2 * GUARD_BYTES];
        Self(group.ranks.iter().map(|rank| rank.stream.upload(&bytes).unwrap()).collect())
    }

    pub fn of(&self, rank: &Rank) -> Range<u64> {
        let buffer = &self.0[rank.index];
        buffer.address() + GUARD_BYTES as u64
            ..buffer.address() + (buffer.len() - GUARD_BYTES) as u64
    }

    pub fn begin<'a>(&self, rank: &'a Rank, call: &Call) -> Result<Flight<'a>> {
        // SAFETY: tests pass staged tensors, and end their flights before they drop those or the scratch.
        unsafe { rank.communicator.begin(call, self.of(rank), rank.stream.raw()) }
    }

    pub fn begin_band<'a>(
        &self,
        rank: &'a Rank,
        call: &Call,
        band: Range<usize>,
    ) -> Result<Flight<'a>> {
        // SAFETY: as in `begin`.
        unsafe { rank.communicator.begin_band(call, band, self.of(rank), rank.stream.raw()) }
    }

    pub fn assert_guards_hold(&self) {
        for bytes in self.0.iter().map(|buffer| buffer.read().unwrap()) {
            let mut guards = bytes[..GUARD_BYTES].iter().chain(&bytes[bytes.len() - GUARD_BYTES..]);
            assert!(guards.all(|&byte| byte == POISON), "a stray write beside the scratch");
        }
    }
}
