//! A pack's worth of elements, in the element type or in f32.

use core::array::from_fn;
use core::marker::PhantomData;

use super::Context;
use crate::abi::Pack;
use crate::abi::stages::Stages;
use crate::hardware::{Element, F32, Thread};

/// As many elements as a pack of the element type holds. Widened to f32 they take both packs. If
/// not, the driver drops all work on the second. A [`Precision`] says which case applies.
#[derive(Clone, Copy)]
pub(crate) struct Elements(pub [Pack; 2]);

impl Elements {
    pub(crate) const ZERO: Self = Self([Pack::ZERO; 2]);

    /// The pack of elements that are in the element type.
    pub(crate) const fn pack(self) -> Pack {
        self.0[0]
    }

    /// Returns the elements unchanged, but hides their values from the compiler.
    pub(crate) fn opaque(self, thread: impl Thread) -> Self {
        Self(self.0.map(|pack| pack.opaque(thread)))
    }
}

impl From<Pack> for Elements {
    fn from(pack: Pack) -> Self {
        Self([pack, Pack::ZERO])
    }
}

/// A value that can be chosen without a branch or an address, and so stays in registers.
pub(crate) trait Select: Copy {
    /// NaN in every element.
    const NAN: Self;

    fn select(is_first: bool, first: Self, second: Self) -> Self;
}

impl Select for Pack {
    const NAN: Self = Self::EMPTY;

    fn select(is_first: bool, first: Self, second: Self) -> Self {
        Self(from_fn(|i| if is_first { first.0[i] } else { second.0[i] }))
    }
}

impl Select for Elements {
    const NAN: Self = Self([Pack::NAN; 2]);

    fn select(is_first: bool, first: Self, second: Self) -> Self {
        Self(from_fn(|i| Pack::select(is_first, first.0[i], second.0[i])))
    }
}

/// `packs` without the first, and with `last` at the end. A rolled loop takes its packs this way, since
/// an index would put them in local memory.
pub(crate) fn queued<P: Copy, const K: usize>(packs: [P; K], last: P) -> [P; K] {
    from_fn(|i| if i + 1 < K { packs[(i + 1) % K] } else { last })
}

/// The type that some [`Elements`] are in: `E`, or else f32.
#[derive(Clone, Copy)]
pub(crate) struct Precision<T, E> {
    thread: T,
    /// Whether the elements are wider than `E`. False when `E` itself is f32.
    pub is_f32: bool,
    element: PhantomData<E>,
}

impl<T: Thread, E: Element> Precision<T, E> {
    /// The precision of the sum, the residual and every value between them, or of a gated row.
    pub(crate) fn of_sums(cx: Context<T>) -> Self {
        Self::f32_with(cx, Stages::F32_RESIDUAL | Stages::NORM_GATE)
    }

    /// The precision of the norms' weights and bias.
    pub(crate) fn of_weights(cx: Context<T>) -> Self {
        Self::f32_with(cx, Stages::F32_WEIGHTS)
    }

    /// The precision of the element type itself.
    pub(crate) fn of_rows(cx: Context<T>) -> Self {
        Self::f32_with(cx, Stages::NONE)
    }

    fn f32_with(cx: Context<T>, stage: Stages) -> Self {
        Self { thread: cx.thread, is_f32: E::PER_PACK == 8 && cx.has(stage), element: PhantomData }
    }

    /// The number of packs that the elements take.
    pub(crate) fn packs(self) -> u32 {
        1 + u32::from(self.is_f32)
    }

    pub(crate) fn widen(self, Elements(packs): Elements) -> E::Values {
        let mut values = E::widen(self.thread, packs[0]);
        if self.is_f32 {
            (0..E::PER_PACK).for_each(|i| values[i] = f32::from_bits(packs[i / 4].0[i % 4]));
        }
        values
    }

    pub(crate) fn round(self, values: E::Values) -> Elements {
        let half = |first: usize| Pack(from_fn(|i| values[(first + i) % E::PER_PACK].to_bits()));
        Elements([if self.is_f32 { half(0) } else { E::round(self.thread, values) }, half(4)])
    }

    /// Adds element by element, and rounds once.
    pub(crate) fn add(self, a: Elements, b: Elements) -> Elements {
        let half = |i: usize| F32::add(self.thread, a.0[i], b.0[i]);
        let first = if self.is_f32 { half(0) } else { E::add(self.thread, a.pack(), b.pack()) };
        Elements([first, half(1)])
    }

    /// Converts a pack of the element type to this precision, exactly.
    pub(crate) fn convert(self, pack: Pack) -> Elements {
        if self.is_f32 { self.round(E::widen(self.thread, pack)) } else { pack.into() }
    }
}
