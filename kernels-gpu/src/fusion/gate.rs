//! The gate of a shared expert, `rn(rn(sigmoid(gate)) * shared)`, and the sigmoid of any gate.

use crate::abi::Pack;
use crate::block::Tile;
use crate::hardware::{Element, Target, Thread};

/// Starts loading the token's gate.
pub(super) fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> u32 {
    let (thread, gates) = (tile.cx.thread, tile.cx.args.more.gate);
    let from = |bytes: u64| Target::when(tile.len != 0, gates + bytes * u64::from(tile.row));
    // SAFETY: the gates have an element for each token.
    unsafe {
        if E::PER_PACK == 8 { thread.load_half(from(2)) } else { thread.load_word(from(4), 0) }
    }
}

pub(super) fn apply<E: Element, const K: usize>(
    thread: impl Thread,
    gate: u32,
    shared: [Pack; K],
) -> [Pack; K] {
    let mut values = E::widen(thread, Pack([gate; 4]));
    values[0] = sigmoid(thread, values[0]);
    let weight = E::widen(thread, E::round(thread, values))[0];
    shared.map(|pack| E::round(thread, E::map(E::widen(thread, pack), |value| weight * value)))
}

pub(super) fn sigmoid(thread: impl Thread, x: f32) -> f32 {
    1.0 / (1.0 + exp(thread, -x))
}

/// `e^x` from IEEE operations alone, so that every GPU and the emulator give the same bits.
fn exp(thread: impl Thread, x: f32) -> f32 {
    /// Adding this 1.5 * 2^23 rounds a small number to an integer, which lands in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// ln 2 as two terms. The first has nine bits, so its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // Beyond these bounds the sigmoid is 1 or 0. A NaN stays NaN.
    let x = x.clamp(-32.0, 89.0);
    let rounded = thread.fma(x, core::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = thread.fma(-n, LN_2[1], thread.fma(-n, LN_2[0], x));
    let series = (0..TAYLOR.len()).fold(1.0 / 5040.0, |sum, i| thread.fma(sum, r, TAYLOR[i]));
    // Builds 2^(n - 1), since 2^n may be too large for an f32.
    let half_power = f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
    series * half_power * 2.0
}
