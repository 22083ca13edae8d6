//! How a run of packs is compressed for a slow link.
//!
//! A compressed run keeps its 512 bytes of a flagged buffer, but uses only their start. They are four
//! *planes* with a word for each lane, so that every access of a warp is one whole cache line. PCIe's
//! time goes by the number of lines, and a part of one costs as much as all of it.

mod int8;
mod lossless;

use core::array::from_fn;

pub(crate) use int8::round_addends;

use crate::abi::Pack;
use crate::abi::stages::Stages;
use crate::abi::workspace::LINE_BYTES;
use crate::block::{Context, Select};
use crate::hardware::{Element, ElementKind, Target, Thread};

/// The formats that a run can be compressed in.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Lossless,
    Int8,
}

impl Format {
    /// The format of this kernel's addends or of its sums, or `None` if they travel as they are.
    pub(super) fn of<T: Thread, E: Element>(cx: Context<T>, are_sums: bool) -> Option<Self> {
        let may_be_bf16 = E::KIND == ElementKind::Bf16 || cx.needs().moves_bytes();
        if !cx.compresses() || (are_sums && cx.has(Stages::F32_RESIDUAL)) {
            None
        } else if !are_sums && cx.has(Stages::INT8_WIRE) {
            Some(Self::Int8)
        } else {
            may_be_bf16.then_some(Self::Lossless)
        }
    }

    /// The whole warp: compresses and stores a run.
    pub(super) fn store<T: Thread, E: Element>(self, run: Run<T>, pack: Pack) {
        match self {
            _ if !run.is_used => {}
            Self::Lossless => lossless::store(run, pack),
            Self::Int8 => int8::store::<T, E>(run, pack),
        }
    }

    /// The whole warp: loads and expands runs. `own` fills in wherever no pack is read.
    pub(super) fn load<T: Thread, E: Element, const N: usize>(
        self,
        runs: [Run<T>; N],
        own: [Pack; N],
    ) -> [Pack; N] {
        let packs = match self {
            Self::Lossless => lossless::load(runs),
            Self::Int8 => int8::load::<T, E, N>(runs),
        };
        from_fn(|i| Pack::select(runs[i].is_used & runs[i].has_pack, packs[i], own[i]))
    }
}

/// One lane's view of a run's place in a flagged buffer.
#[derive(Clone, Copy)]
pub(super) struct Run<T> {
    pub cx: Context<T>,
    pub rank: u32,
    /// The offsets of the run and of its spare word in that rank's workspace.
    pub start: u32,
    pub spare: u32,
    /// Whether the run is accessed. All lanes agree.
    pub is_used: bool,
    /// False for a lane past the tile's end, which still carries its part of the planes.
    pub has_pack: bool,
}

impl<T: Thread> Run<T> {
    /// This lane's word of a plane.
    fn plane(self, plane: usize) -> Target {
        let first = self.cx.remote(self.rank, self.start + 4 * self.cx.lane);
        Target::when(self.is_used, first + plane as u64 * u64::from(LINE_BYTES))
    }

    fn spare(self) -> Target {
        Target::when(self.is_used, self.cx.remote(self.rank, self.spare))
    }

    fn store(self, to: Target, word: u32) {
        // SAFETY: a word of this rank's buffer. Relaxed: the fence in `announce` releases it.
        unsafe { self.cx.uncached().store_word_relaxed_sys(to, word) };
    }

    fn load(self, from: Target, otherwise: u32) -> u32 {
        // SAFETY: a word of a peer's buffer. Relaxed: `announce` has acquired it.
        unsafe { self.cx.uncached().load_word_relaxed_sys(from, otherwise) }
    }
}
