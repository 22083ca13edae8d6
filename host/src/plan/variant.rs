//! The kernels that a plan can choose from.

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::abi::kernel::{Kernel, Rounds};
use allfuse_kernels::abi::needs::{Buffers, Needs};
use allfuse_kernels::collective::{KERNELS, Listing, Path};

use super::Module;

/// A kernel, by its index in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant(u8);

impl Variant {
    pub(crate) const COUNT: usize = KERNELS.len();

    /// The kernels that a module has, in the table's order.
    pub(crate) fn of(module: Module) -> impl Iterator<Item = Self> + Clone {
        (0..Self::COUNT as u8).map(Self).filter(move |variant| module.has(variant.listing()))
    }

    /// The most warps of a block that carry data.
    pub(super) fn most_warps(self) -> u32 {
        self.needs().most_data_threads() / WARP_SIZE
    }

    pub(crate) fn from_index(index: usize) -> Option<Self> {
        (index < Self::COUNT).then_some(Self(index as u8))
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn listing(self) -> &'static Listing {
        &KERNELS[self.index()]
    }

    pub(crate) fn kernel(self) -> &'static Kernel {
        &self.listing().kernel
    }

    pub(crate) fn path(self) -> Path {
        self.listing().path
    }

    pub(crate) fn needs(self) -> Needs {
        self.kernel().needs
    }

    pub(crate) fn packs(self) -> u32 {
        self.kernel().packs
    }

    /// The number of packs that a warp carries at a time.
    pub(super) fn warp_packs(self) -> u32 {
        WARP_SIZE * self.packs()
    }

    /// Whether the copy engines exchange its addends.
    pub(crate) fn is_copied(self) -> bool {
        self.needs().buffers == Buffers::Copied
    }

    pub(crate) fn is_one_round(self) -> bool {
        self.kernel().rounds == Rounds::One
    }
}

#[test]
fn a_name_stands_for_one_path_as_saved_tunings_assume() {
    use itertools::Itertools;
    assert!(KERNELS.iter().map(|listing| listing.path).unique().map(|path| path.name).all_unique());
}
