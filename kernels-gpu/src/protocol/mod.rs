//! How ranks exchange packs: the Lamport protocol, its two strategies, and its safeguards.
//!
//! A block works in rounds, a tile in each. Its data warps push packs into the peers' slots and poll
//! their own through a `Link`. Meanwhile its control warp checks that the peers are making the same
//! call. All then meet at one barrier, which gives the round's verdict.

mod control;
pub mod fault;
mod link;
mod one_shot;
mod patience;
mod two_shot;

pub(crate) use control::Control;
pub(crate) use link::{Link, WIDTH};
pub use one_shot::OneShot;
pub use two_shot::TwoShot;

use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::tile::Tile;

/// A way to turn every rank's tile into their sum, added in rank order and rounded once.
pub trait Strategy {
    /// The number of slots that a tile with room for `capacity` packs needs.
    fn slots(capacity: u32, world_size: u32) -> u32;

    /// The number of packs that a thread polls for one step of adding.
    fn polls(packs_per_thread: u32, world_size: u32) -> u32;

    /// Sends this thread's packs, which are [sendable](Pack::sendable). It never waits.
    fn send<T: Thread, const K: usize>(link: &Link<T>, tile: Tile<T, K>, own: [Pack; K]);

    /// Waits for the sums of those packs. They mean nothing until the round's verdict is good.
    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K];
}
