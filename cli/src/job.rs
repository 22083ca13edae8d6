//! The processes that hold a communicator's ranks between them: this one alone, or one for each.

use std::fmt::Display;
use std::time::Duration;

use allfuse::harness::together;
use allfuse::{Backend, Bootstrap, Communicator, Config, CpuOptions, CudaDriver, Device, Error};
use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::console::{note, say};
use crate::device::DeviceChoice;
use crate::processes;
use crate::signals::take_pause;
use crate::team::Team;

const NO_GPU: &str = "cannot use the GPU (`--device cpu` runs on an emulated one)";
/// Allows for the host work between two exchanges, however short a call's timeout is.
const SLACK: Duration = Duration::from_secs(10);

pub struct Job<'a> {
    pub world_size: usize,
    /// The channel to the other processes, if this one holds only one rank.
    bootstrap: Option<&'a mut dyn Bootstrap>,
    /// This process's number among those of its host.
    local_rank: usize,
    /// How long an exchange between the processes may take.
    timeout: Duration,
}

impl<'a> Job<'a> {
    /// A job whose ranks are all in this process.
    pub fn alone(world_size: usize) -> Self {
        Self { world_size, bootstrap: None, local_rank: 0, timeout: SLACK }
    }

    /// The processes of a bootstrap, whose calls have this timeout.
    pub fn of(bootstrap: &'a mut dyn Bootstrap, local_rank: usize, timeout: Duration) -> Self {
        let (world_size, timeout) = (bootstrap.world_size(), timeout.saturating_add(SLACK));
        Self { world_size, bootstrap: Some(bootstrap), local_rank, timeout }
    }

    /// Does `work` in this process, or in a new one for each rank. Returns each process's result.
    ///
    /// # Safety
    /// With `in_processes`, as for [`processes::run`].
    pub unsafe fn run<T: Serialize + DeserializeOwned>(
        world_size: usize,
        in_processes: bool,
        timeout: Duration,
        work: impl Fn(&mut Job) -> Result<T>,
    ) -> Result<Vec<T>> {
        if !in_processes {
            return Ok(vec![work(&mut Job::alone(world_size))?]);
        }
        let one_rank = |own: &mut dyn Bootstrap, rank| work(&mut Job::of(own, rank, timeout));
        // SAFETY: the caller's promise.
        unsafe { processes::run(world_size, timeout, true, one_rank) }
    }

    /// Whether this process holds rank 0, and so prints and writes for the job.
    pub fn speaks(&self) -> bool {
        self.bootstrap.as_ref().is_none_or(|bootstrap| bootstrap.rank() == 0)
    }

    /// Prints a line once for the whole job.
    pub fn say(&self, line: impl Display) -> Result<()> {
        if self.speaks() { say(line) } else { Ok(()) }
    }

    /// Sets up this process's ranks of a new communicator. A host's processes take its GPUs in turn.
    pub fn connect(&mut self, choice: DeviceChoice, config: &Config) -> Result<Team> {
        let Some(bootstrap) = &mut self.bootstrap else {
            let devices = Device::for_ranks(choice.backend(), self.world_size).context(NO_GPU)?;
            return Team::of(Communicator::connect_all(config, &devices)?);
        };
        let device = match choice.backend() {
            Backend::Cpu => Device::cpu(CpuOptions::new()),
            _ => CudaDriver::probe()
                .and_then(|driver| Device::cuda(self.local_rank % driver.gpus.max(1)))
                .context(NO_GPU)?,
        };
        Team::of(vec![Communicator::connect(config, &device, *bootstrap)?])
    }

    /// Takes a step that needs all ranks at once, such as tuning. Returns the first rank's result.
    pub fn collectively<T: Send>(
        &mut self,
        team: &mut Team,
        step: impl Fn(&mut Communicator, &mut dyn Bootstrap) -> allfuse::Result<T> + Sync,
    ) -> Result<T> {
        if let Some(bootstrap) = &mut self.bootstrap {
            return Ok(step(&mut team.ranks[0].communicator, *bootstrap)?);
        }
        let ranks = team.ranks.iter_mut().map(|rank| &mut rank.communicator);
        Ok(together(ranks, |rank, mut own| step(rank, &mut own))?.swap_remove(0))
    }

    /// Every process's value, in rank order.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, mine: &T) -> Result<Vec<T>> {
        let mut all_gather = |mine: &[u8]| match &mut self.bootstrap {
            Some(others) => {
                others.all_gather(mine, self.timeout).map_err(anyhow::Error::from_boxed)
            }
            None => Ok(mine.to_vec()),
        };
        let mut bytes = postcard::to_allocvec(mine)?;
        // An all-gather takes as many bytes from each process, so all pad theirs to the longest.
        let lengths = all_gather(&bytes.len().to_le_bytes())?;
        let lengths = lengths.as_chunks().0.iter().map(|&length| usize::from_le_bytes(length));
        bytes.resize(lengths.fold(1, usize::max), 0);
        let all = all_gather(&bytes)?;
        Ok(all.chunks(bytes.len()).map(postcard::from_bytes).collect::<Result<_, _>>()?)
    }

    /// Makes some calls, and makes them again if they ended in a fault while a process was paused.
    ///
    /// A GPU runs on while its host is stopped, so a rank whose call was launched just before the
    /// pause times out on one whose call was not.
    pub fn despite_pauses<T>(
        &mut self,
        team: &mut Team,
        mut calls: impl FnMut(&Team) -> Result<T>,
    ) -> Result<T> {
        loop {
            let outcome = match calls(team) {
                Err(error) if !matches!(error.downcast_ref(), Some(Error::Fault(_))) => {
                    return Err(error);
                }
                outcome => outcome,
            };
            let all = match self.gather(&(outcome.is_err(), take_pause())) {
                Ok(all) => all,
                Err(error) => return outcome.and(Err(error)),
            };
            if !(all.iter().any(|&(faulted, _)| faulted) && all.iter().any(|&(_, paused)| paused)) {
                return outcome;
            }
            if self.speaks() {
                note("warning: some calls timed out during a pause, and are made again");
            }
            self.collectively(team, |communicator, bootstrap| communicator.reset(bootstrap))?;
        }
    }
}

/// Compares the digests of every process's outputs.
pub fn same_bits(digests: &[u64]) -> Result<()> {
    match digests.iter().position(|digest| *digest != digests[0]) {
        Some(rank) => bail!("rank {rank}'s bits differ from rank 0's"),
        None => Ok(()),
    }
}
