//! Values that are fixed when a kernel is loaded, so that one piece of PTX serves them all.

use super::Divisor;
use super::stages::Stages;

/// The values that the loader writes into a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Constants {
    /// The newest instruction set that the kernel may use.
    pub generation: Generation,
    /// The number of ranks.
    pub world_size: u32,
    /// Divides by the number of ranks.
    pub per_rank: Divisor,
    /// The stages that the kernel runs. The driver compiles no others.
    pub stages: Stages,
    /// Whether the kernel compresses what it posts in flagged buffers.
    pub compresses: bool,
}

impl Constants {
    /// `world_size` must not be zero.
    pub const fn new(generation: Generation, world_size: u32, stages: Stages) -> Self {
        Self {
            generation,
            world_size,
            per_rank: Divisor::new(world_size),
            stages,
            compresses: false,
        }
    }
}

/// An instruction set: the number in a PTX target such as `sm_90`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(pub u32);

impl Generation {
    /// The oldest generation that the PTX can be loaded for.
    pub const AMPERE: Self = Self(80);
    /// Adds conversions to FP8.
    pub const ADA: Self = Self(89);
    /// Adds clusters, multicast and dependent launch. The kernels use nothing newer.
    pub const HOPPER: Self = Self(90);

    /// Whether blocks can form clusters, and store to one another's shared memory.
    pub const fn has_clusters(self) -> bool {
        self.0 >= Self::HOPPER.0
    }

    /// Whether the GPU has multicast stores.
    pub const fn has_multicast(self) -> bool {
        self.0 >= Self::HOPPER.0
    }

    /// Whether a kernel can start early, and wait for the previous one itself.
    pub const fn has_dependent_launch(self) -> bool {
        self.0 >= Self::HOPPER.0
    }
}
