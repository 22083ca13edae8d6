//! The kernels that a plan can choose from.

use allfuse_kernels::protocol::{OneShot, TwoShot};

use super::Module;
use crate::{DType, Strategy};

/// The way that packs travel in a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Path {
    OneShot,
    TwoShot,
    PostedOneStage,
    PostedTwoStage,
    PullOneStage,
    PullTwoStage,
}

impl Path {
    pub(crate) const ALL: [Self; 6] = [
        Self::OneShot,
        Self::TwoShot,
        Self::PostedOneStage,
        Self::PostedTwoStage,
        Self::PullOneStage,
        Self::PullTwoStage,
    ];

    pub(crate) fn strategy(self) -> Strategy {
        match self {
            Self::OneShot => Strategy::OneShot,
            Self::TwoShot => Strategy::TwoShot,
            Self::PostedOneStage | Self::PostedTwoStage => Strategy::Pull,
            Self::PullOneStage | Self::PullTwoStage => Strategy::Pull,
        }
    }

    /// Whether peers read a registered input where it lies. Other paths copy it like any input.
    pub(crate) fn reads_in_place(self) -> bool {
        matches!(self, Self::PullOneStage | Self::PullTwoStage)
    }

    /// The boards are too small for the widest rows of f32.
    pub(super) fn is_for(self, dtype: DType) -> bool {
        dtype != DType::F32 || !self.is_posted()
    }

    pub(crate) fn is_posted(self) -> bool {
        matches!(self, Self::PostedOneStage | Self::PostedTwoStage)
    }

    /// As plans print it. Tuning files hold these.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::PostedOneStage => "one-stage posted pull",
            Self::PostedTwoStage => "two-stage posted pull",
            Self::PullOneStage => "one-stage pull",
            Self::PullTwoStage => "two-stage pull",
        }
    }

    /// The Lamport slots that a tile needs.
    pub(super) fn slots(self, tile_packs: u32, world_size: u32) -> u32 {
        match self {
            Self::OneShot => OneShot::slots(tile_packs, world_size),
            Self::TwoShot => TwoShot::slots(tile_packs, world_size),
            Self::PostedOneStage | Self::PostedTwoStage => 0,
            Self::PullOneStage | Self::PullTwoStage => 0,
        }
    }
}

/// A kernel within its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant(u8);

impl Variant {
    /// Each path, its packs per thread, and its [index](Self::index) in the modules that have it.
    const ALL: [(Path, u32, usize); 11] = [
        (Path::OneShot, 1, 0),
        (Path::OneShot, 2, 1),
        (Path::TwoShot, 1, 2),
        (Path::TwoShot, 2, 3),
        (Path::PullOneStage, 4, 4),
        (Path::PullTwoStage, 4, 5),
        (Path::PullTwoStage, 8, 5),
        (Path::OneShot, 4, 6),
        (Path::PostedOneStage, 2, 6),
        (Path::TwoShot, 4, 7),
        (Path::PostedTwoStage, 4, 7),
    ];

    /// The kernels of a module, in the order of their indices.
    pub(crate) fn of(module: Module) -> impl Iterator<Item = Self> + Clone {
        (0..Self::ALL.len() as u8).map(Self).filter(move |variant| variant.is_in(module))
    }

    pub(super) fn is_in(self, module: Module) -> bool {
        match (self.path(), self.packs()) {
            (Path::OneShot | Path::TwoShot, 4) => module.dtype == DType::F32,
            (Path::PullTwoStage, packs) => packs == if module.has_rows() { 4 } else { 8 },
            (path, _) => path.is_for(module.dtype),
        }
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
        Self::ALL[usize::from(self.0)].2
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
            Path::PostedOneStage => "posted_one",
            Path::PostedTwoStage => "posted_two",
            Path::PullOneStage => "pull_one",
            Path::PullTwoStage => "pull_two",
        };
        format!("{path}_x{}", self.packs())
    }
}
