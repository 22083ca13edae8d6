//! The kernels that a plan can choose from.

use allfuse_kernels::abi::kernel::{Kernel, Path, Rounds};
use allfuse_kernels::collective::KERNELS;
use allfuse_kernels::hardware::WARP_SIZE;

use super::{Link, Module};
use crate::Strategy;

/// As plans print it. Tuning files hold these.
pub(crate) fn path_name(path: Path) -> &'static str {
    match path {
        Path::OneShot => "one-shot",
        Path::TwoShot => "two-shot",
        Path::PostedOneStage => "one-stage posted pull",
        Path::PostedTwoStage => "two-stage posted pull",
        Path::PullOneStage => "one-stage pull",
        Path::PullTwoStage => "two-stage pull",
        Path::FlaggedOneStage => "flagged one-shot",
        Path::FlaggedTwoStage => "flagged two-shot",
        Path::Scatter => "scatter",
        Path::Sharded => "scatter and gather",
        Path::Gather => "gather",
        Path::Summary => "summary",
        Path::PushedScatter => "pushed scatter",
        Path::PushedGather => "pushed gather",
        Path::PushedSummary => "pushed summary",
    }
}

pub(super) fn strategy_of(path: Path) -> Strategy {
    match path {
        Path::OneShot | Path::FlaggedOneStage => Strategy::OneShot,
        Path::Scatter | Path::Gather | Path::Summary => Strategy::OneShot,
        Path::PushedScatter | Path::PushedGather | Path::PushedSummary => Strategy::OneShot,
        Path::TwoShot | Path::FlaggedTwoStage | Path::Sharded => Strategy::TwoShot,
        Path::PostedOneStage | Path::PostedTwoStage => Strategy::Pull,
        Path::PullOneStage | Path::PullTwoStage => Strategy::Pull,
    }
}

/// A kernel, by its place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant(u8);

impl Variant {
    pub(crate) const COUNT: usize = KERNELS.len();
    pub(super) const BITS: u32 = 5;

    /// The kernels that a module has, in the table's order.
    pub(crate) fn of(module: Module) -> impl Iterator<Item = Self> + Clone {
        (0..Self::COUNT as u8).map(Self).filter(move |variant| module.has(variant.kernel()))
    }

    /// Those of them that are loaded for a link.
    pub(crate) fn over(link: Link, module: Module) -> impl Iterator<Item = Self> + Clone {
        Self::of(module).filter(move |variant| link.carries(variant.kernel()))
    }

    pub(super) fn from_index(index: usize) -> Option<Self> {
        const { assert!(Self::COUNT <= 1 << Self::BITS) };
        (index < Self::COUNT).then_some(Self(index as u8))
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn kernel(self) -> &'static Kernel {
        &KERNELS[self.index()]
    }

    pub(crate) fn path(self) -> Path {
        self.kernel().path
    }

    pub(crate) fn packs(self) -> u32 {
        self.kernel().packs
    }

    /// The number of packs that a warp carries at a time.
    pub(super) fn warp_packs(self) -> u32 {
        WARP_SIZE * self.packs()
    }

    pub(crate) fn is_one_round(self) -> bool {
        self.kernel().rounds == Rounds::One
    }
}
