//! One rank's set-up, with stand-ins for the kernels that prove that memory is really shared.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::machine::{Machine, Spec};
use crate::bootstrap::{Bootstrap, from_fn};
use crate::plan::Link;
use crate::platform::cpu::multicast_members;
use crate::platform::sharing::Window;
use crate::setup::{Group, Policy, SharedMemory, first_that_works};
use crate::{Arch, Error, Result};

pub(super) const ALL_GATHER: &str = "all-gather";
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Rank {
    pub machine: Arc<Machine>,
    pub timeout: Duration,
    /// Differs between groups, so that a group that maps another's memory is found out.
    pub mark: u64,
    pub bytes: usize,
    pub arch: Arch,
    /// The links that the rank would have compiled kernels for.
    pub links: Mutex<Vec<Link>>,
}

impl Rank {
    pub(super) fn on(spec: Spec) -> Self {
        let (machine, links) = (Machine::new(spec), Mutex::default());
        Self { machine, timeout: LONG_TIMEOUT, mark: 1, bytes: 1000, arch: Arch::Sm90, links }
    }

    pub(super) fn establish(
        &self,
        bootstrap: &mut dyn Bootstrap,
        policy: Policy,
    ) -> Result<SharedMemory> {
        let (rank, world_size) = (bootstrap.rank(), bootstrap.world_size());
        let mut bootstrap = from_fn(rank, world_size, |mine, timeout| {
            self.machine.step(ALL_GATHER)?;
            bootstrap.all_gather(mine, timeout)
        });
        let group = &mut Group::new(&mut bootstrap, self.timeout)?;
        let memory = first_that_works(self.machine.clone(), group, policy, |group, attempt| {
            self.links.lock().push(attempt.link());
            SharedMemory::establish(
                attempt,
                group,
                self.bytes,
                self.arch,
                &|window| self.initialise(window, rank, world_size),
                &|window| self.self_test(window, rank, world_size),
            )
        })?;
        self.assert_all_stores_arrived(memory.window(), rank, world_size);
        Ok(memory)
    }

    pub(super) fn resume(
        &self,
        memory: &mut SharedMemory,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<()> {
        let (rank, world_size) = (bootstrap.rank(), bootstrap.world_size());
        memory.resume(
            &mut Group::new(bootstrap, self.timeout)?,
            &|window| self.initialise(window, rank, world_size),
            &|window| self.self_test(window, rank, world_size),
        )?;
        self.assert_all_stores_arrived(memory.window(), rank, world_size);
        Ok(())
    }

    /// Wipes a word for each sender, and signs the one after them.
    fn initialise(&self, window: Window, rank: usize, world_size: usize) -> Result<()> {
        self.machine.step("initialise")?;
        let own = base_of(window, rank);
        (0..world_size).for_each(|sender| word(own, sender).store(0, Relaxed));
        word(own, world_size).store(self.mark + rank as u64, Relaxed);
        Ok(())
    }

    /// Checks every rank's signature, and stores to every rank.
    fn self_test(&self, window: Window, rank: usize, world_size: usize) -> Result<()> {
        self.machine.step("self-test")?;
        let bases = match window.multicast {
            Some(address) => multicast_members(address).expect("multicast is mapped").1,
            None => (0..world_size).map(|peer| base_of(window, peer)).collect(),
        };
        for (peer, base) in bases.into_iter().enumerate() {
            if word(base, world_size).load(Relaxed) != self.mark + peer as u64 {
                return Err(Error::Unavailable { reason: format!("nothing from rank {peer}") });
            }
            word(base, rank).store(self.mark + rank as u64, Relaxed);
        }
        Ok(())
    }

    fn assert_all_stores_arrived(&self, window: Window, rank: usize, world_size: usize) {
        for sender in 0..world_size {
            assert_eq!(
                word(base_of(window, rank), sender).load(Relaxed),
                self.mark + sender as u64
            );
        }
    }
}

pub(super) fn base_of(window: Window, rank: usize) -> u64 {
    window.base + rank as u64 * window.stride
}

/// Relaxed accesses suffice: the bootstrap's exchanges are what must order them.
pub(super) fn word<'a>(base: u64, index: usize) -> &'a AtomicU64 {
    // SAFETY: callers pass the base of a mapped workspace, which has room for 125 words.
    unsafe { AtomicU64::from_ptr((base as *mut u64).add(index)) }
}

/// The transport with all that was declined, or the error.
pub(super) fn describe(outcome: &Result<SharedMemory>) -> Result<String, String> {
    let transport = outcome.as_ref().map_err(Error::to_string)?.transport();
    Ok([&[transport.to_string()], &transport.declined[..]].concat().join(" | "))
}
