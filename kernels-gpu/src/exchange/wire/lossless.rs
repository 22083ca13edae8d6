//! bf16 in 12 bits an element, with every bit pattern kept.
//!
//! Nearly all of a run's exponents lie in a window of seven. Planes 0 and 1 hold each element's sign
//! and mantissa. Plane 2 holds three bits for each: how far its exponent is below the window's top,
//! or that it is an *escape*. That leaves a *side byte* in each lane, for a tag, the top, and the
//! exponents of up to 30 escapes.
//!
//! A run with more escapes travels as it is, in all four planes, and costs its reader a second trip.
//! If its own bits look like a tag, that word moves to the run's spare.

use core::array::from_fn;

use super::Run;
use crate::abi::{Pack, WARP_SIZE};
use crate::block::Select;
use crate::hardware::{Thread, rarely};

/// The tags in the side byte of lane 0. Any other byte there belongs to a plain run.
const CODED: u32 = 0xA4;
const DISPLACED: u32 = 0xA5;
/// The lanes whose side bytes hold the window's top, and the first escape.
const TOP_LANE: u32 = 1;
const FIRST_ESCAPE_LANE: u32 = 2;
const ESCAPE: u32 = 7;
/// Plane 2 has the side byte below the codes, where a plain run has random bits of a mantissa.
const CODES_SHIFT: usize = 8;

pub(super) fn store<T: Thread>(run: Run<T>, pack: Pack) {
    let (coded, fits) = encode(run, pack);
    let Pack(mut words) = Pack::select(fits, coded, pack);
    if !fits & (run.cx.lane == 0) & matches!(words[2] & 0xFF, CODED | DISPLACED) {
        rarely();
        run.store(run.spare(), core::mem::replace(&mut words[2], DISPLACED));
    }
    for plane in 0..4 {
        run.store(run.plane(plane).only_if((plane < 3) | !fits), words[plane]);
    }
}

/// Starts each trip's loads for all runs before it waits for any.
pub(super) fn load<T: Thread, const N: usize>(runs: [Run<T>; N]) -> [Pack; N] {
    let first_trip = |run: Run<T>| Pack(from_fn(|i| run.load(run.plane(i).only_if(i < 3), 0)));
    let (mut packs, mut is_coded) = (runs.map(first_trip), [false; N]);
    for i in 0..N {
        let (run, Pack(words)) = (runs[i], &mut packs[i]);
        if run.is_used {
            let tag = run.cx.thread.shuffle(words[2], 0) & 0xFF;
            is_coded[i] = tag == CODED;
            words[3] = run.load(run.plane(3).only_if(tag != CODED), 0);
            words[2] =
                run.load(run.spare().only_if((tag == DISPLACED) & (run.cx.lane == 0)), words[2]);
        }
    }
    for i in 0..N {
        if is_coded[i] {
            packs[i] = decode(runs[i], packs[i]);
        }
    }
    packs
}

/// Returns this lane's words of the three planes, and whether the side bytes held every escape.
fn encode<T: Thread>(run: Run<T>, Pack(words): Pack) -> (Pack, bool) {
    let (thread, lane) = (run.cx.thread, run.cx.lane);
    let [low, high] = [[words[0], words[1]], [words[2], words[3]]].map(split);
    let exponents = u64::from(high.exponents) << 32 | u64::from(low.exponents);
    let top = choose_top(thread, (0..8).fold(0, |most, i| most.max(byte(exponents, i))));
    let code = |i: u32| top.wrapping_sub(byte(exponents, i)).min(ESCAPE);
    let codes =
        if run.has_pack { (0..8).fold(0, |codes, i| codes | code(i) << (3 * i)) } else { 0 };

    let mut side = if lane == 0 { CODED } else { top };
    let fits = for_each_escape(thread, codes, |pass| {
        let exponent = pass.element.map_or(0, |i| byte(exponents, i));
        let index = lane.wrapping_sub(pass.first_lane);
        let carried = thread.shuffle(exponent, nth_set_bit(pass.owners, index));
        side = if index < pass.owners.count_ones() { carried } else { side };
    });
    (Pack([low.rest, high.rest, codes << CODES_SHIFT | side, 0]), fits)
}

fn decode<T: Thread>(run: Run<T>, Pack([low, high, word, _]): Pack) -> Pack {
    let (thread, codes, side) = (run.cx.thread, word >> CODES_SHIFT, word & 0xFF);
    let top = thread.shuffle(side, TOP_LANE);
    let in_window = |i: u32| u64::from(top.wrapping_sub(codes >> (3 * i) & 7) & 0xFF) << (8 * i);
    let mut exponents = (0..8).fold(0, |all, i| all | in_window(i));
    for_each_escape(thread, codes, |pass| {
        let earlier = (pass.owners & !(u32::MAX << run.cx.lane)).count_ones();
        let exponent = thread.shuffle(side, (pass.first_lane + earlier) % WARP_SIZE);
        if let Some(i) = pass.element {
            exponents ^= u64::from(byte(exponents, i) ^ exponent) << (8 * i);
        }
    });
    let [a, b] = join(Split { exponents: exponents as u32, rest: low });
    let [c, d] = join(Split { exponents: (exponents >> 32) as u32, rest: high });
    Pack([a, b, c, d])
}

/// One more than the largest exponent that four adjacent lanes all reach, which ignores outliers.
fn choose_top(thread: impl Thread, largest: u32) -> u32 {
    let of_two = largest.min(thread.shuffle_xor(largest, 1));
    (thread.warp_max(of_two.min(thread.shuffle_xor(of_two, 2))) + 1).min(0xFF)
}

/// One pass over a run's escapes, in which each lane has its next one, if any.
#[derive(Clone, Copy)]
struct Pass {
    /// The index of this lane's escape in its pack.
    element: Option<u32>,
    /// A bit for each lane that has an escape.
    owners: u32,
    /// The pass's exponents are in the side bytes from this lane on, in the order of their owners.
    first_lane: u32,
}

/// The whole warp: visits the passes. Returns false as soon as the side bytes run out.
fn for_each_escape(thread: impl Thread, codes: u32, mut visit: impl FnMut(Pass)) -> bool {
    let (mut escapes, mut first_lane) =
        (codes & codes >> 1 & codes >> 2 & 0o1111_1111, FIRST_ESCAPE_LANE);
    loop {
        let owners = thread.ballot(escapes != 0);
        if owners == 0 || first_lane + owners.count_ones() > WARP_SIZE {
            return owners == 0;
        }
        let element = (escapes != 0).then(|| escapes.trailing_zeros() / 3);
        visit(Pass { element, owners, first_lane });
        escapes &= escapes.wrapping_sub(1);
        first_lane += owners.count_ones();
    }
}

/// The position of the set bit that has `n` others below it, or else 31.
fn nth_set_bit(bits: u32, n: u32) -> u32 {
    (0..5).fold(0, |position, step| {
        let further = position + (16 >> step);
        if (bits & !(u32::MAX << further)).count_ones() <= n { further } else { position }
    })
}

fn byte(bytes: u64, i: u32) -> u32 {
    (bytes >> (8 * i)) as u32 & 0xFF
}

/// Four elements as two bytes each: the exponent, and the sign with the mantissa.
#[derive(Clone, Copy)]
struct Split {
    exponents: u32,
    rest: u32,
}

fn split(words: [u32; 2]) -> Split {
    let [a, b] = words.map(|word| word >> 7 & 0x00FF_00FF);
    let [c, d] = words.map(|word| word & 0x007F_007F | word >> 8 & 0x0080_0080);
    Split { exponents: a | b << 8, rest: c | d << 8 }
}

fn join(Split { exponents, rest }: Split) -> [u32; 2] {
    [0, 8].map(|shift| {
        let (exponents, rest) = (exponents >> shift, rest >> shift);
        (exponents & 0x00FF_00FF) << 7 | rest & 0x007F_007F | (rest & 0x0080_0080) << 8
    })
}
