//! Messages between pairs of ranks, and the collectives that are made of them.

mod grid;
mod order;

use std::ops::Range;

use allfuse_kernels::abi::messages::Direction;

pub(crate) use self::grid::Grid;
pub(crate) use self::order::launches;
use crate::shape::RankInfo;
use crate::{DeviceAddress, Error, Result};

/// The longest message: far above any GPU's memory, and short enough to count its chunks in 31 bits.
const MAX_BYTES: usize = 1 << 39;

/// One rank's sends and receives that make progress together, for
/// [`Communicator::transfer`](crate::Communicator::transfer). So a ring or an exchange of any length
/// cannot deadlock. Start with [`Communicator::messages`](crate::Communicator::messages).
///
/// The messages from one rank to another meet in their order, however the two have grouped them. No other
/// rank takes part. Bytes arrive bit for bit, and may lie at any address. A send may end before its
/// receive has begun.
///
/// ```
/// # use allfuse::{Backend, Communicator, Config, DType, Device};
/// let devices = Device::for_ranks(Backend::Cpu, 2)?;
/// let ranks = Communicator::connect_all(&Config::new(DType::F32).messages(), &devices)?;
/// let [from, to] = [devices[0].stream()?.upload(&[7_u8; 5])?, devices[1].stream()?.zeros(5)?];
/// // SAFETY: each buffer has five bytes, and its drop waits for its stream.
/// unsafe {
///     ranks[0].transfer(&ranks[0].messages().send(1, from.address(), 5), from.stream().raw())?;
///     ranks[1].transfer(&ranks[1].messages().receive(0, to.address(), 5), to.stream().raw())?;
/// }
/// assert_eq!(to.read()?, [7; 5]);
/// # Ok::<(), allfuse::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until they are transferred"]
pub struct Messages {
    pub(crate) rank: RankInfo,
    pub(crate) ends: Vec<End>,
    /// The first mistake that left no end to show it.
    mistake: Option<String>,
}

/// This rank's end of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    /// Never `Copy`: a message to the rank itself has both ends in the list.
    pub direction: Direction,
    pub peer: usize,
    pub address: DeviceAddress,
    pub bytes: usize,
}

impl Messages {
    pub(crate) fn new(rank: RankInfo) -> Self {
        Self { rank, ends: Vec::new(), mistake: None }
    }

    /// Sends `bytes` to `peer`. A message to the rank itself needs its receive in the same transfer.
    pub fn send(self, peer: usize, from: DeviceAddress, bytes: usize) -> Self {
        self.with(Direction::Send, peer, from, bytes)
    }

    /// Receives `bytes` from `peer`, which must send just as many.
    pub fn receive(self, peer: usize, to: DeviceAddress, bytes: usize) -> Self {
        self.with(Direction::Receive, peer, to, bytes)
    }

    /// Sends part `r` of `input` to each rank `r`, whose own part for this rank becomes part `r` of
    /// `output`. Every part has `bytes`.
    pub fn all_to_all(self, bytes: usize, input: DeviceAddress, output: DeviceAddress) -> Self {
        let sizes = vec![bytes; self.rank.world_size];
        self.all_to_all_uneven(&sizes, input, &sizes, output)
    }

    /// As [`all_to_all`](Self::all_to_all), with a size for each rank's part. The parts lie end to end.
    pub fn all_to_all_uneven(
        self,
        sent: &[usize],
        input: DeviceAddress,
        received: &[usize],
        output: DeviceAddress,
    ) -> Self {
        self.with_parts(Direction::Send, sent, input).with_parts(
            Direction::Receive,
            received,
            output,
        )
    }

    /// Joins every rank's `bytes` in the `gathered` of `root`, in rank order. There `input` may be the
    /// root's own part. The other ranks' `gathered` is ignored.
    pub fn gather(
        self,
        bytes: usize,
        root: usize,
        input: DeviceAddress,
        gathered: DeviceAddress,
    ) -> Self {
        self.send(root, input, bytes).on_root(root, Direction::Receive, bytes, gathered)
    }

    /// Gives each rank its `bytes` of the `whole` of `root`. There `output` may be the root's own part.
    /// The other ranks' `whole` is ignored.
    pub fn scatter(
        self,
        bytes: usize,
        root: usize,
        whole: DeviceAddress,
        output: DeviceAddress,
    ) -> Self {
        self.on_root(root, Direction::Send, bytes, whole).receive(root, output, bytes)
    }

    /// Adds the messages of `later`, which must be of the same rank.
    pub fn and(mut self, later: Self) -> Self {
        self.ends.extend(later.ends);
        Self { mistake: self.mistake.or(later.mistake), ..self }
    }

    /// Refuses a peer that is no rank, a size beyond the limit, and a null address.
    pub(crate) fn check(&self) -> Result<()> {
        let ranks = self.rank.world_size;
        let refuse = |reason| Err(Error::UnsupportedMessages { reason });
        self.mistake.clone().map_or(Ok(()), refuse)?;
        self.ends.iter().try_for_each(|&End { direction, peer, address, bytes }| {
            let tensor = if direction == Direction::Send { "sent" } else { "received" };
            if peer >= ranks {
                refuse(format!("a peer or a root is {peer}, but there are {ranks} ranks"))
            } else if bytes > MAX_BYTES {
                refuse(format!("one has {bytes} bytes, and the most is 512 GiB"))
            } else if bytes > 0 && address == 0 {
                Err(Error::NullAddress { tensor })
            } else {
                Ok(())
            }
        })
    }

    fn with(
        mut self,
        direction: Direction,
        peer: usize,
        address: DeviceAddress,
        bytes: usize,
    ) -> Self {
        self.ends.push(End { direction, peer, address, bytes });
        self
    }

    fn on_root(
        self,
        root: usize,
        direction: Direction,
        bytes: usize,
        whole: DeviceAddress,
    ) -> Self {
        let RankInfo { rank, world_size } = self.rank;
        if rank == root {
            self.with_parts(direction, &vec![bytes; world_size], whole)
        } else {
            self
        }
    }

    /// A message for each rank's part of `whole`.
    fn with_parts(mut self, direction: Direction, sizes: &[usize], whole: DeviceAddress) -> Self {
        let (count, ranks) = (sizes.len(), self.rank.world_size);
        if count != ranks {
            self.mistake.get_or_insert(format!("there are {count} sizes for {ranks} ranks"));
        }
        // Every part of a null tensor is null, and so is refused.
        let address = |part: &Range<usize>| {
            if whole == 0 { 0 } else { whole.wrapping_add(part.start as u64) }
        };
        let mut part = 0..0;
        (0..ranks).fold(self, |messages, peer| {
            let bytes = sizes.get(peer).copied().unwrap_or(0);
            part = part.end..usize::saturating_add(part.end, bytes);
            messages.with(direction, peer, address(&part), bytes)
        })
    }
}
