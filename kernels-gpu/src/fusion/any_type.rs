//! A flat tensor of any element type, which a rank may multiply by a factor of its own.

use super::bytes::Bytes;
use super::{Epilogue, Flat, Fusion, Prologue};
use crate::abi::Pack;
use crate::abi::numbers::{FactorKind, NumberArgs};
use crate::abi::spans::Operation;
use crate::block::{Context, Elements, Numbers, PackOfNumbers, Tile, queued};
use crate::hardware::{Element, Thread, rarely};

/// [`Flat`], with each element multiplied by the call's factor and rounded to its type.
#[derive(Clone, Copy)]
pub(crate) struct AnyType;

impl Prologue for AnyType {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let (mut queue, thread) = (Prologue::load(Flat, tile), tile.cx.thread);
        let NumberArgs { factor_kind, number_type: of, .. } = tile.cx.args.numbers;
        if factor_kind == FactorKind::None {
            return queue;
        }
        rarely();
        let factors = Numbers::widen(thread, of, factors(tile.cx));
        // Unrolling would repeat the code of every type for each pack.
        for _ in 0..tile.cx.rolled(K) {
            let own = PackOfNumbers::ZERO.fold(thread, of, queue[0], |_, own| own);
            let scaled =
                own.narrow(thread, of, |own| own.combine(thread, factors, of, Operation::Product));
            queue = queued(queue, scaled);
        }
        queue
    }
}

impl Epilogue for AnyType {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Elements; K],
        (): (),
    ) {
        Flat.store(tile, packs, ());
    }
}

impl Fusion for AnyType {}

/// Two words whose every element is the factor.
fn factors<T: Thread>(cx: Context<T>) -> [u32; 2] {
    let NumberArgs { factor, factor_kind, number_type } = cx.args.numbers;
    let (bytes, is_address) = (number_type.bytes(), factor_kind == FactorKind::Address);
    // SAFETY: the address is that of one element, and without an address no byte is loaded.
    let element = unsafe { Bytes::new(factor, if is_address { bytes.into() } else { 0 }) };
    let Pack([low, high, ..]) = element.load(cx.thread);
    let (low, high) = if is_address { (low, high) } else { (factor as u32, (factor >> 32) as u32) };
    let low = low.wrapping_mul(if bytes == 1 {
        0x0101_0101
    } else if bytes == 2 {
        0x1_0001
    } else {
        1
    });
    [low, if bytes == 8 { high } else { low }]
}
