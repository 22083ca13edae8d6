//! A call that [shares its launch](crate::abi::grouped).

use crate::abi::Pack;
use crate::abi::fault::{Cause, Finding};
use crate::block::{Elements, Tile};
use crate::fusion::{Epilogue, Fusion, Prologue};
use crate::hardware::{Element, Thread};
use crate::sync::has_given_up;

/// The flat fusion `F`, for a block that sends no header once its rank has given up.
///
/// After a mismatch on another channel, a peer's block may still wait on this one for an earlier group.
/// If the ranks compare no numbers, it could not tell this call from that group's.
#[derive(Clone, Copy)]
pub(super) struct Member<F>(pub F);

impl<F: Prologue> Prologue for Member<F> {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        self.0.load(tile)
    }
}

impl<F: Epilogue> Epilogue for Member<F> {
    type Operands<const K: usize> = F::Operands<K>;

    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> F::Operands<K> {
        self.0.load(tile)
    }

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Elements; K],
        operands: F::Operands<K>,
    ) {
        self.0.store(tile, packs, operands);
    }
}

impl<F: Prologue + Epilogue> Fusion for Member<F> {
    fn inspect<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
    ) -> Option<Finding> {
        has_given_up(tile.cx).then_some(Finding::of(Cause::Alarm))
    }
}
