//! The kernels that a plan can choose from.

use allfuse_kernels::protocol::{OneShot, TwoShot};

use super::Module;
use crate::{DType, Strategy};

/// The way that packs travel in a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Path {
    OneShot,
    TwoShot,
    PullOneStage,
    PullTwoStage,
}

impl Path {
    pub(super) const ALL: [Self; 4] =
        [Self::OneShot, Self::TwoShot, Self::PullOneStage, Self::PullTwoStage];

    pub(super) fn serves(self, strategy: Strategy) -> bool {
        strategy == Strategy::Auto || strategy == self.strategy()
    }

    pub(crate) fn strategy(self) -> Strategy {
        match self {
            Self::OneShot => Strategy::OneShot,
            Self::TwoShot => Strategy::TwoShot,
            Self::PullOneStage | Self::PullTwoStage => Strategy::Pull,
        }
    }

    /// The Lamport slots that a tile needs.
    pub(super) fn slots(self, tile_packs: u32, world_size: u32) -> u32 {
        match self {
            Self::OneShot => OneShot::slots(tile_packs, world_size),
            Self::TwoShot => TwoShot::slots(tile_packs, world_size),
            Self::PullOneStage | Self::PullTwoStage => 0,
        }
    }
}

/// A kernel within its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant(u8);

impl Variant {
    /// Each path and its packs per thread.
    const ALL: [(Path, u32); 9] = [
        (Path::OneShot, 1),
        (Path::OneShot, 2),
        (Path::TwoShot, 1),
        (Path::TwoShot, 2),
        (Path::PullOneStage, 4),
        (Path::PullTwoStage, 4),
        (Path::OneShot, 4),
        (Path::TwoShot, 4),
        (Path::PullTwoStage, 8),
    ];
    /// The plain kernels have this one in the place of the other two-stage kernel.
    const LONG: Self = Self(8);
    const SHORT: Self = Self(5);

    /// The kernels of a module, in the order of their indices. Only f32 pushes four packs.
    pub(crate) fn of(module: Module) -> impl Iterator<Item = Self> + Clone {
        let count = if module.dtype == DType::F32 { 8 } else { 6 };
        let two_stage = if module.has_rows() { Self::SHORT } else { Self::LONG };
        (0..count).map(Self).map(move |each| if each == Self::SHORT { two_stage } else { each })
    }

    /// Four bits.
    pub(super) fn to_bits(self) -> u32 {
        self.0.into()
    }

    pub(super) fn from_bits(bits: u32) -> Option<Self> {
        ((bits as usize) < Self::ALL.len()).then_some(Self(bits as u8))
    }

    /// Its place in its module.
    pub(crate) fn index(self) -> usize {
        if self == Self::LONG { Self::SHORT } else { self }.0.into()
    }

    pub(crate) fn path(self) -> Path {
        Self::ALL[usize::from(self.0)].0
    }

    pub(crate) fn packs(self) -> u32 {
        Self::ALL[usize::from(self.0)].1
    }

    /// Its name in the catalog.
    pub(crate) fn name(self) -> String {
        let path = match self.path() {
            Path::OneShot => "one_shot",
            Path::TwoShot => "two_shot",
            Path::PullOneStage => "pull_one",
            Path::PullTwoStage => "pull_two",
        };
        format!("{path}_x{}", self.packs())
    }
}
