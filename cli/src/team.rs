//! The ranks that this process holds: all of a communicator's, or only some.

use std::fmt::{self, Display};

use allfuse::{Arch, Buffer, Communicator, Graph, Stream};
use anyhow::Result;

pub struct Rank {
    // Fields drop in order, and the communicator must go before its stream.
    pub communicator: Communicator,
    pub stream: Stream,
}

impl Rank {
    pub fn index(&self) -> usize {
        self.communicator.rank()
    }

    /// Moves a buffer to this rank's registered memory, where peers can pull from it.
    ///
    /// # Safety
    /// The buffer must be dropped before the communicator.
    pub unsafe fn register(&self, buffer: &mut Buffer<u8>) -> allfuse::Result<()> {
        let bytes = buffer.read()?;
        // SAFETY: the caller's promise. The program suspends no communicator that has tensors.
        *buffer = unsafe { self.communicator.allocate(&self.stream, bytes.len()) }?;
        buffer.write(&bytes)
    }
}

/// At least one rank, in rank order.
pub struct Team {
    pub ranks: Vec<Rank>,
}

impl Team {
    /// Gives each communicator a stream.
    pub fn of(communicators: Vec<Communicator>) -> Result<Self> {
        let rank = |communicator: Communicator| {
            Ok(Rank { stream: communicator.device().stream()?, communicator })
        };
        Ok(Self { ranks: communicators.into_iter().map(rank).collect::<Result<_>>()? })
    }

    /// Any rank's communicator, for the questions that all answer alike.
    pub fn communicator(&self) -> &Communicator {
        &self.ranks[0].communicator
    }

    /// Has `queue` launch some calls on each rank, given its index in the team, and then
    /// [finishes](Self::finish). If a launch fails, all ranks are aborted, since the others would
    /// wait for it until their deadline.
    pub fn run(&self, mut queue: impl FnMut(usize, &Rank) -> allfuse::Result<()>) -> Result<()> {
        let abort = |_: &_| self.ranks.iter().for_each(|rank| rank.communicator.monitor().abort());
        let mut ranks = self.ranks.iter().enumerate();
        ranks.try_for_each(|(index, rank)| queue(index, rank)).inspect_err(abort)?;
        self.finish()
    }

    /// Captures what `queue` launches on each rank, as a graph for each.
    pub fn capture(
        &self,
        queue: impl Fn(usize, &Rank) -> allfuse::Result<()>,
    ) -> Result<Vec<Graph>> {
        let ranks = self.ranks.iter().enumerate();
        ranks.map(|(index, rank)| Ok(rank.stream.capture(|| queue(index, rank))?)).collect()
    }

    /// Replays a graph on each rank, after calls that bring the ranks `into_step`. Returns the slowest
    /// rank's microseconds.
    ///
    /// # Safety
    /// As for `Graph::launch`.
    pub unsafe fn time(
        &self,
        graphs: &[Graph],
        into_step: impl Fn(usize, &Rank) -> allfuse::Result<()>,
    ) -> Result<f64> {
        let mut spans = Vec::new();
        self.run(|index, rank| {
            into_step(index, rank)?;
            let start = rank.stream.record()?;
            // SAFETY: the caller's promise.
            unsafe { graphs[index].launch(&rank.stream) }?;
            spans.push((start, rank.stream.record()?));
            Ok(())
        })?;
        spans.iter().try_fold(0.0, |most: f64, (start, end)| {
            Ok(most.max(end.since(start)?.as_secs_f64() * 1e6))
        })
    }

    /// Waits for everything launched, and reports a call that gave up.
    pub fn finish(&self) -> Result<()> {
        self.ranks.iter().try_for_each(|rank| rank.stream.synchronize())?;
        Ok(self.ranks.iter().try_for_each(|rank| rank.communicator.status())?)
    }
}

impl Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let communicator = self.communicator();
        write!(
            f,
            "ranks: {}, each on {}; {}; {:.1} MiB of workspace a rank",
            communicator.world_size(),
            communicator.device(),
            communicator.transport(),
            communicator.workspace_bytes() as f64 / f64::from(1 << 20),
        )?;
        match communicator.arch() {
            arch if arch < Arch::Sm90 => write!(f, "; code for {arch}, without PDL"),
            _ => Ok(()),
        }
    }
}
