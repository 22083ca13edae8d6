//! The kinds of path that a user can ask for.

use allfuse_kernels::abi::needs::{Buffers, Needs};

/// How the ranks exchange their data. It never changes a result's bits.
#[derive(Clone, Copy, Debug, Default, strum::Display, PartialEq, Eq, Hash)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Strategy {
    /// The fastest that [`tune`](crate::Communicator::tune) measured, or else by a model of the link.
    #[default]
    Auto,
    /// Every rank sends everything to every rank: one hop, the most bytes.
    OneShot,
    /// Every rank sums a slice and broadcasts it: two hops, fewer bytes.
    TwoShot,
    /// Ranks read from one another after a handshake: the fewest stores, for all but short inputs.
    /// When asked for, it reads a [registered](crate::Communicator::allocate) input where it lies,
    /// which `Auto` may find slower. Any other input is copied first, as is one that is compressed.
    ///
    /// Every plan through host memory pulls, and so do the other [`Collective`](crate::Collective)s' for all but short
    /// inputs. This one allows any of those.
    Pull,
}

impl Strategy {
    pub(super) fn of(needs: Needs) -> Self {
        match needs.buffers {
            Buffers::Staging | Buffers::Ring => Self::Pull,
            Buffers::Lamport | Buffers::Flagged if needs.has_second_hop => Self::TwoShot,
            Buffers::Lamport | Buffers::Flagged | Buffers::Copied => Self::OneShot,
        }
    }
}
