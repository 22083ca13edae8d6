//! Launching messages, which only their two ends take part in.

use std::sync::atomic::{AtomicU32, Ordering};

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::abi::messages::{Direction, MAX_MESSAGES, Message, MessageArgs, most_warps};
use parking_lot::Mutex;

use super::Communicator;
use super::pending::Tally;
use crate::fault::header;
use crate::messages::{self, Grid};
use crate::platform::{LaunchShape, Order, Platform, Shared, Timeline};
use crate::{Config, Error, Messages, RawStream, Result};

/// These fill PCIe, and eight such transfers fit in the quarter of an H100 that no communicator may claim.
const UNCLAIMED_BLOCKS: u32 = 4;

/// A rank's state for messages.
pub(super) struct Messenger {
    /// Runs one transfer at a time, from any streams, unless all calls are in order of issue already.
    order: Option<Mutex<Box<dyn Timeline>>>,
    /// For each peer: how many sends, and how many receives, have been refused.
    refusals: Mutex<Vec<[u8; 2]>>,
    refused: AtomicU32,
}

impl Messenger {
    pub(super) fn new(
        config: &Config,
        platform: &dyn Platform,
        world_size: usize,
        needed_by_replays: Shared,
    ) -> Result<Self> {
        let needs_order = config.has_messages && config.order != Order::OfIssue;
        let order = needs_order.then(|| platform.timeline(Order::OfIssue, needed_by_replays));
        let refusals = Mutex::new(vec![[0; 2]; world_size]);
        Ok(Self { order: order.transpose()?.map(Mutex::new), refusals, refused: AtomicU32::new(0) })
    }

    /// How many lists of messages have been refused, modulo 2^32.
    pub(super) fn refused(&self) -> u32 {
        // Relaxed: pairs with the increment in `skip_messages`, and publishes no other data.
        self.refused.load(Ordering::Relaxed)
    }

    pub(super) fn forget_refusals(&self) {
        self.refusals.lock().fill([0; 2]);
    }
}

impl Communicator {
    /// An empty list of this rank's messages.
    pub fn messages(&self) -> Messages {
        Messages::new(self.rank_info())
    }

    /// Whether [`transfer`](Self::transfer) would take each of the messages. A message to the rank itself
    /// may still lack its other end. Unlike a refusal, asking counts for nothing.
    pub fn check_messages(&self, messages: &Messages) -> Result<()> {
        let reason = if !self.config.has_messages {
            "the communicator was not configured for them: add `Config::messages`"
        } else if (messages.rank.rank, messages.rank.world_size) != (self.rank(), self.world_size())
        {
            "they were listed for another rank"
        } else {
            return messages.check();
        };
        Err(Error::UnsupportedMessages { reason: reason.into() })
    }

    /// Queues messages on a stream, as one launch for up to 96 of them. It can be captured in a graph.
    /// More take several launches, as do fewer with a low [`Config::max_sms`]. The peers must then have
    /// their ends of those messages in one transfer too.
    ///
    /// A rank's transfers run one at a time, in the order of their launches and replays. So a send and a
    /// receive that wait for each other belong in one. A message that never comes is a
    /// [`Fault::Undelivered`](crate::Fault::Undelivered), and one of another size a
    /// [`Fault::WrongMessage`](crate::Fault::WrongMessage). After a fault, received bytes mean nothing.
    ///
    /// # Errors
    /// As for [`launch`](Self::launch). A refusal counts as [skipping](Self::skip_messages) them all.
    ///
    /// # Safety
    /// As for `launch`: sent bytes are inputs, and received ones outputs.
    pub unsafe fn transfer(&self, messages: &Messages, stream: RawStream) -> Result<()> {
        let most = MAX_MESSAGES.min(self.largest_grid().warps() as usize);
        let checked = self.check_ready();
        let launches = checked
            .and_then(|()| self.check_messages(messages))
            .and_then(|()| messages::launches(messages, most));
        let mut launches = launches.inspect_err(|_| self.skip_messages(messages))?;
        let mut launch_all = |tally: &mut Tally| {
            // SAFETY: the caller's promise, and the checks above.
            launches
                .iter_mut()
                .try_for_each(|launch| unsafe { self.launch_messages(launch, stream, tally) })
        };
        // SAFETY: the caller's promise.
        let launched = unsafe {
            self.pending.add(stream, |tally| match &self.messenger.order {
                Some(order) => order.lock().add(stream, &mut |_| launch_all(tally)),
                None => launch_all(tally),
            })
        };
        launched.inspect_err(|_| self.skip_messages(messages))
    }

    /// Counts messages that this rank will not transfer. If their other ends do, the next message between
    /// them is a fault, and is not taken for the earlier one. If both ends skip it, nothing happens.
    pub fn skip_messages(&self, messages: &Messages) {
        // Relaxed: `Messenger::refused` reads the counter, which publishes no other data.
        self.messenger.refused.fetch_add(1, Ordering::Relaxed);
        let refusals = &mut *self.messenger.refusals.lock();
        for end in &messages.ends {
            if let Some(counts) = refusals.get_mut(end.peer) {
                counts[end.direction as usize] = counts[end.direction as usize].wrapping_add(1);
            }
        }
    }

    /// A transfer cannot be admitted, so it takes few blocks if its context has no room for waiting ones.
    fn deal(&self, messages: &mut [Message]) -> Grid {
        let (links, largest) = (self.engine.limits.links, self.largest_grid());
        let grid = Grid::deal(messages, links, largest);
        if self.engine.tenant.claim(grid.blocks) {
            return grid;
        }
        let blocks = (messages.len() as u32).div_ceil(largest.block_warps).max(UNCLAIMED_BLOCKS);
        Grid::deal(messages, links, Grid { blocks: blocks.min(largest.blocks), ..largest })
    }

    fn largest_grid(&self) -> Grid {
        let blocks = self.engine.limits.most_transfer_blocks();
        Grid { blocks, block_warps: most_warps(self.arch().code_on(self.device().0.generation())) }
    }

    /// # Safety
    /// As for `transfer`, whose checks the messages have passed.
    unsafe fn launch_messages(
        &self,
        messages: &mut [Message],
        stream: RawStream,
        tally: &mut Tally,
    ) -> Result<()> {
        let (engine, refusals) = (&self.engine, self.messenger.refusals.lock());
        let links = engine.limits.links;
        let Grid { blocks, block_warps } = self.deal(messages);
        for message in messages.iter_mut().filter(|message| message.direction != Direction::Copy) {
            message.refusals = refusals[usize::from(message.peer)][message.direction as usize];
        }
        let mut common = engine.bare_args(self.memory.window(), !tally.is_captured);
        // Relaxed: the number only names the transfer in a fault's record.
        common.call = header::of_transfer(self.next_call.load(Ordering::Relaxed));
        // The kernel counts one warp beyond those that carry data, as in any other.
        common.tiling.data_threads = (block_warps - 1) * WARP_SIZE;
        common.tiling.clusters = blocks;
        let count = messages.len() as u32;
        let mut args = MessageArgs { common, links, count, messages: [Message::default(); _] };
        args.messages[..messages.len()].copy_from_slice(messages);
        let (block_threads, pdl) = (block_warps * WARP_SIZE, self.has_pdl());
        let shape = LaunchShape { clusters: blocks, cluster_size: 1, block_threads, pdl };
        let kernel = engine.transfer.as_ref().expect("the configuration has messages");
        // SAFETY: the caller's promise, and the grid has every warp that a message names.
        unsafe { kernel.launch(shape, &args, stream) }?;
        tally.blocks += blocks;
        Ok(())
    }
}
