//! The operands of a transfer of messages between pairs of ranks, and the layout of their links.
//!
//! A rank has some *links* from each peer. A link is a queue of two slots in the receiver's workspace,
//! with a credit for each in the sender's. A message is cut into *chunks*, dealt to the links in turn.

use super::args::Args;
use super::workspace::{LINE_BYTES, RUN_BYTES};
use super::{Address, Generation};

/// The most messages of one launch. The arguments of a kernel must fit in 4 KiB.
pub const MAX_MESSAGES: usize = 96;
/// The most runs in a chunk.
pub const CHUNK_RUNS: u32 = 16;
/// A slot has a line with a tag for each lane, and then a chunk.
const SLOT_BYTES: u32 = LINE_BYTES + CHUNK_RUNS * RUN_BYTES;
/// The two slots, and a line for the credits of the link that goes the other way.
const LINK_BYTES: u32 = 2 * SLOT_BYTES + LINE_BYTES;

/// The most warps of a block. Older GPUs' code needs the registers of a smaller one.
pub fn most_warps(generation: Generation) -> u32 {
    if generation < Generation::HOPPER { 12 } else { 16 }
}

/// The arguments of the kernel that transfers messages.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MessageArgs {
    /// What every kernel needs. The tensors are unused.
    pub common: Args,
    /// Where the links lie.
    pub links: Links,
    /// How many of `messages` there are.
    pub count: u32,
    /// Messages with the same peer and direction have the same warps, which take them in order.
    pub messages: [Message; MAX_MESSAGES],
}

const _: () = assert!(size_of::<MessageArgs>() <= 4096);

/// Which end of a message a rank is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Direction {
    /// The sender.
    #[default]
    Send,
    /// The receiver.
    Receive,
    /// Both, so the message is copied.
    Copy,
}

/// One rank's end of a message.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub struct Message {
    /// The bytes to send or copy.
    pub from: Address,
    /// Where received or copied bytes go.
    pub to: Address,
    /// The size, which both ends compare.
    pub bytes: u64,
    /// Which end this is.
    pub direction: Direction,
    /// The other end.
    pub peer: u8,
    /// How many earlier messages of this peer and direction were refused, which both ends compare.
    pub refusals: u8,
    /// The number of runs in a chunk, on which both ends must agree.
    pub chunk_runs: u8,
    /// The first of the grid's warps that move the message.
    pub first_warp: u16,
    /// How many warps do. It divides the number of links, so that each link has one warp.
    pub warps: u16,
}

/// The offsets of the links, which are the same on every rank.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Links {
    /// The number of links from each peer: a power of two.
    pub per_peer: u32,
    /// The start of the links in a workspace.
    pub start: u32,
    /// The start of their counters in the private memory.
    pub counters: u32,
}

impl Links {
    /// The slot that `sender` fills in a link, in the receiver's workspace. `slot` is 0 or 1.
    pub const fn slot(self, sender: u32, link: u32, slot: u32) -> u32 {
        self.start + (sender * self.per_peer + link) * LINK_BYTES + slot * SLOT_BYTES
    }

    /// The word by which `receiver` frees a slot, in the sender's workspace.
    pub const fn credit(self, receiver: u32, link: u32, slot: u32) -> u32 {
        self.slot(receiver, link, 2) + 4 * slot
    }

    /// The word that counts the chunks that this rank has sent or received on a link.
    pub const fn counter(self, peer: u32, link: u32, is_sender: bool) -> u32 {
        self.counters + 4 * ((2 * peer + is_sender as u32) * self.per_peer + link)
    }

    /// The end of the links in a workspace.
    pub const fn end(self, world_size: u32) -> u32 {
        self.slot(world_size, 0, 0)
    }

    /// The end of the counters in the private memory.
    pub const fn end_of_counters(self, world_size: u32) -> u32 {
        self.counter(world_size, 0, false)
    }
}

/// A size travels in two parts of this many bits, in tags and in a fault's record.
pub const SIZE_PART_BITS: u32 = 24;

/// The two parts of a size, the lower first.
pub const fn size_parts(bytes: u64) -> [u32; 2] {
    [bytes as u32 % (1 << SIZE_PART_BITS), (bytes >> SIZE_PART_BITS) as u32]
}
