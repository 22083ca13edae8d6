//! Which calls may run at the same time.

use std::ops::Range;

use super::{Call, Factor};
use crate::DeviceAddress;
use crate::shape::RankInfo;

/// Some bytes that a call reads or writes.
struct Access {
    bytes: Range<DeviceAddress>,
    writes: bool,
}

/// Cuts checked calls into the longest ranges in which none touches what another writes.
pub(crate) fn independent_parts(calls: &[Call], rank: RankInfo) -> Vec<Range<usize>> {
    let (mut parts, mut start, mut earlier) = (Vec::new(), 0, Vec::<Access>::new());
    for (index, call) in calls.iter().enumerate() {
        let count = earlier.len();
        earlier.extend(call.accesses(rank));
        let (others, own) = earlier.split_at(count);
        if own.iter().any(|own| others.iter().any(|other| own.conflicts(other))) {
            parts.push(std::mem::replace(&mut start, index)..index);
            earlier.drain(..count);
        }
    }
    parts.push(start..calls.len());
    parts
}

impl Call {
    fn accesses(&self, rank: RankInfo) -> impl Iterator<Item = Access> {
        let access = |start: DeviceAddress, bytes, writes| Access {
            bytes: start..start.saturating_add(bytes),
            writes,
        };
        let tensors = self.parts.tensors().filter_map(move |(operand, address)| {
            let layout = self.recipe().layout(operand, rank)?;
            Some(access(address, layout.bytes(), layout.is_output()))
        });
        let element_bytes = self.recipe().extent.element_bytes() as u64;
        let factor = match self.recipe().factor {
            Some(Factor::At(address)) => Some(access(address, element_bytes, false)),
            _ => None,
        };
        tensors.chain(factor)
    }
}

impl Access {
    fn conflicts(&self, other: &Self) -> bool {
        let shared = self.bytes.start.max(other.bytes.start)..self.bytes.end.min(other.bytes.end);
        (self.writes || other.writes) && !shared.is_empty()
    }
}

#[test]
fn a_call_starts_a_part_if_it_shares_a_byte_that_is_written() {
    let sum = |from, to| Call::flat_all_reduce(4, crate::DType::F32, crate::Op::Sum, from, to);
    let cuts =
        |calls: &[Call]| independent_parts(calls, RankInfo { rank: 0, world_size: 2 }).len() - 1;
    assert_eq!(cuts(&[sum(16, 32), sum(16, 48), sum(64, 64)]), 0);
    for later in [sum(44, 64), sum(64, 4), sum(64, 32), sum(64, 64).factor(Factor::At(44))] {
        assert_eq!(cuts(&[sum(16, 32), sum(96, 96), later, sum(96, 96)]), 1, "{later:?}");
    }
}
