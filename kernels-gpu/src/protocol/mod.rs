//! How ranks exchange packs: the strategies, and the safeguards that they share.
//!
//! A block works in rounds. Its data warps move a tile in each, while its control warp checks that
//! the peers are making the same call. All then meet at a barrier, which gives the verdict.

mod board;
mod control;
pub mod fault;
mod link;
mod one_shot;
mod patience;
mod posted;
mod pull;
mod reduce;
mod slices;
mod turn;
mod two_shot;

pub(crate) use control::Control;
pub(crate) use link::Link;
pub use one_shot::OneShot;
pub use posted::{PostedOneStage, PostedTwoStage};
pub(crate) use pull::ring_packs;
pub use pull::{PullOneStage, PullTwoStage};
pub use reduce::WIDTH;
pub(crate) use turn::Turn;
pub use two_shot::TwoShot;

use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::tile::Tile;

/// A way to turn every rank's tile into their sum, added in rank order and rounded once.
pub trait Strategy {
    /// Whether it is for long tensors, which should leave the L2 cache to the exchange.
    const STREAMS: bool = false;
    /// Whether it is a pipeline, with a [`lead`](Self::lead), which can read a registered input.
    const IS_PIPELINE: bool = false;
    /// How often in a round the data warps stop for a handshake, up to twice. Otherwise it runs
    /// beside their work.
    const ANNOUNCEMENTS: u32 = 0;
    /// Whether peers may be reading this rank's addends until their last verdict, so that the call
    /// must end with a second handshake.
    const PEERS_READ_TO_THE_END: bool = false;

    /// The number of packs that a thread fetches for one step of [`Self::receive`].
    fn fetches(packs_per_thread: u32, world_size: u32) -> u32;

    /// The number of rounds from sending a tile to receiving its sum.
    fn lead<T: Thread>(_: Context<T>) -> u32 {
        0
    }

    /// Whether a round needs a handshake. One comes no later than the first sum.
    fn shakes_hands<T: Thread>(_: Context<T>, _round: u32) -> bool {
        true
    }

    /// Sends this thread's packs of the round's tile, without waiting. A pipeline's last are empty.
    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    );

    /// Does this rank's part for its peers, if that needs registers which [`Self::receive`] can
    /// spare. Takes what this round sent, and returns what is to be kept.
    fn relay<T: Thread, E: Element, const K: usize>(
        _: &mut Link<T>,
        _: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K] {
        own
    }

    /// Gets the sums of a tile, which mean nothing until the round's verdict is good. `own` is what
    /// [`Self::relay`] kept.
    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K];
}
