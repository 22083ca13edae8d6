//! The host's view of a rank's running kernels.

use std::array::from_fn;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfuse_kernels::abi::fault::{Cause, Finding, Header, Record};
use allfuse_kernels::abi::layout::host_page;
use allfuse_kernels::abi::{Pack, SENTINEL};
use parking_lot::Mutex;

use super::{Fault, header, message};
use crate::copies::Gates;
use crate::plan::Module;
use crate::platform::{HostWords, Platform};
use crate::{DeviceAddress, Error, Result};

/// Watches and aborts one rank of a communicator, from any thread and without calling the driver.
#[derive(Clone, Debug)]
pub struct Monitor {
    page: Arc<HostWords>,
    past: Arc<Mutex<Past>>,
    rank: usize,
    world_size: u32,
    /// What the headers in the kernels' reports refer to.
    modules: Arc<[Module]>,
    /// Where the rank's copies wait, if it has copy engines.
    gates: Arc<OnceLock<Gates>>,
}

/// What the page no longer holds.
#[derive(Debug, Default)]
struct Past {
    lost_calls: u64,
    /// False while the page holds what has been counted already, or set-up's own calls.
    is_counting: bool,
    /// What the abort word stands for, if not an abort.
    fault: Option<Fault>,
    /// The peer for whose departure waits were made to expire.
    departed: Option<usize>,
}

impl Monitor {
    pub(crate) fn new(
        platform: &dyn Platform,
        rank: u32,
        world_size: u32,
        modules: Arc<[Module]>,
    ) -> Result<Self> {
        let page = Arc::new(HostWords::new(platform, host_page::BYTES)?);
        let (past, gates) = Default::default();
        Ok(Self { page, past, rank: rank as usize, world_size, modules, gates })
    }

    /// From now on, whatever ends the kernels' waits ends those at these gates too.
    pub(crate) fn watch(&self, gates: Gates) {
        self.gates.set(gates).expect("a rank has one set of gates");
    }

    pub(crate) fn gates(&self) -> Option<&Gates> {
        self.gates.get()
    }

    pub(crate) fn cancel_copies(&self) {
        self.gates().into_iter().for_each(Gates::cancel);
    }

    /// Gives the copies' waits their deadline, when it is called regularly.
    pub(super) fn end_vain_copies(&self) {
        if self.gates().is_some_and(Gates::are_waits_vain) {
            self.expire();
        }
        if self.is_reported() || self.word(host_page::STOP).is_some() {
            self.cancel_copies();
        }
    }

    /// Reports a [`Fault`] of any call that has run so far.
    pub fn status(&self) -> Result<()> {
        self.fault().map_or(Ok(()), |fault| Err(Error::Fault(Box::new(fault))))
    }

    /// As [`Communicator::lost_calls`](crate::Communicator::lost_calls), also after its drop.
    pub fn lost_calls(&self) -> u64 {
        let past = self.past.lock();
        past.lost_calls + if past.is_counting { self.lost_calls_on_page() } else { 0 }
    }

    /// Makes this rank's kernels stop waiting, and its communicator refuse calls. Ranks that are in
    /// the same call stop too; the others give up in their next one.
    pub fn abort(&self) {
        // Relaxed: this word guards no other data.
        self.page.at(host_page::STOP).store(host_page::ABORT, Ordering::Relaxed);
        self.cancel_copies();
    }

    /// Has every wait time out now, because `peer` has left.
    pub(super) fn expire_for(&self, peer: usize) {
        self.past.lock().departed.get_or_insert(peer);
        self.expire();
    }

    /// Has every wait time out now. An abort takes precedence.
    fn expire(&self) {
        // Relaxed: this word guards no other data.
        let (stop, order) = (self.page.at(host_page::STOP), Ordering::Relaxed);
        let _ = stop.compare_exchange(SENTINEL, host_page::EXPIRE, order, order);
    }

    pub(crate) fn address(&self) -> DeviceAddress {
        self.page.address()
    }

    /// No rank may be running a call.
    pub(crate) fn reset(&self) {
        self.reset_to(None);
        self.gates().into_iter().for_each(Gates::reset);
    }

    /// Clears the page of what kernels have written, but goes on reporting `fault`.
    pub(crate) fn reset_to(&self, fault: Option<Fault>) {
        let mut past = self.past.lock();
        (past.fault, past.departed) = (fault, None);
        // The abort comes first, so that another thread never finds the fault gone.
        if past.fault.is_some() {
            self.abort();
        }
        self.page.reset_except(past.fault.is_some().then_some(host_page::STOP));
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.reported_fault().or_else(|| {
            self.word(host_page::STOP).filter(|&word| word == host_page::ABORT)?;
            Some(self.past.lock().fault.clone().unwrap_or(Fault::Aborted { rank: self.rank }))
        })
    }

    /// The fault that kernels have written to the page.
    pub(super) fn reported_fault(&self) -> Option<Fault> {
        self.is_reported().then(|| self.diagnose().unwrap_or(Fault::Aborted { rank: self.rank }))
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    /// The peers that a call has long been waiting for, and for how long.
    pub(crate) fn waits(&self) -> impl Iterator<Item = (usize, Duration)> {
        (0..self.world_size).filter_map(|peer| {
            let in_kernel = self.word(host_page::waiting_for(peer));
            let in_kernel = in_kernel.map(|waited| Duration::from_nanos(u64::from(waited) << 20));
            let at_gates = self.gates().and_then(|gates| gates.wait_for(peer));
            Some((peer as usize, in_kernel.max(at_gates)?))
        })
    }

    pub(super) fn is_counting(&self) -> bool {
        self.past.lock().is_counting
    }

    pub(super) fn start_counting(&self) {
        self.past.lock().is_counting = true;
    }

    /// Takes the count off the page, which may then be reset.
    pub(super) fn stop_counting(&self) {
        let mut past = self.past.lock();
        past.lost_calls += self.lost_calls_on_page();
        past.is_counting = false;
    }

    /// Kernels count the calls whose first block gave up. That count misses at most one call, in which
    /// only other blocks gave up, and this rank's record names it.
    pub(super) fn lost_calls_on_page(&self) -> u64 {
        let own_record = self.is_reported().then(|| self.record(self.rank as u32)).flatten();
        let counted =
            self.word(host_page::LOST_CALLS).map_or(0, |less_one| u64::from(less_one) + 1);
        let first_counted = self.word(host_page::FIRST_LOST_CALL).filter(|_| counted > 0);
        let is_uncounted = |(call, _): (Header, _)| Some(call.call().0[0]) != first_counted;
        counted + u64::from(own_record.is_some_and(is_uncounted))
    }

    fn is_reported(&self) -> bool {
        // Acquire: pairs with the fence between the kernel's records and this word.
        self.page.at(host_page::REPORTED).load(Ordering::Acquire) != SENTINEL
    }

    /// A word of the page, if it has been written.
    fn word(&self, offset: u32) -> Option<u32> {
        // Relaxed: these words guard no other data.
        Some(self.page.at(offset).load(Ordering::Relaxed)).filter(|&word| word != SENTINEL)
    }

    /// Stands in for the kernels' stores to the page.
    #[cfg(test)]
    pub(crate) fn overwrite(&self, words: &[u32]) {
        for (offset, &word) in (0..).step_by(size_of::<u32>()).zip(words) {
            // Relaxed: the same thread reads them.
            self.page.at(offset).store(word, Ordering::Relaxed);
        }
    }

    #[cold]
    fn diagnose(&self) -> Option<Fault> {
        let records: Vec<_> = (0..self.world_size).map(|rank| self.record(rank)).collect();
        let answered =
            records.iter().enumerate().filter_map(|(rank, &record)| Some((rank, record?)));
        // Causes are ordered so that the likeliest root cause is the lowest.
        let (rank, (call, finding)) = answered.min_by_key(|(_, (_, finding))| finding.cause)?;
        if header::is_of_transfer(call) {
            return Some(message::diagnose(rank, finding, self.past.lock().departed));
        }
        let call = header::decode(call, &self.modules)?;
        let peer = finding.peer as usize;
        Some(match finding.cause {
            Cause::Mismatch => Fault::Mismatch {
                rank,
                call,
                peer,
                peer_call: header::decode(finding.header, &self.modules)?,
            },
            Cause::ExpertIndex => {
                let [token, slot, index, rows] = finding.header.call().0.map(|word| word as usize);
                Fault::ExpertIndex { rank, call, token, slot, index: index as i32, rows }
            }
            Cause::Suspended => Fault::Suspended { rank, call },
            Cause::Overlap => Fault::Overlap { rank, call },
            Cause::Abort => Fault::Aborted { rank },
            Cause::Timeout | Cause::Alarm => {
                let mut missing: Vec<_> =
                    (0..records.len()).filter(|&r| records[r].is_none()).collect();
                // A rank that came just after the deadline has left a record too, so name the peer
                // that the wait was for.
                if missing.is_empty() && finding.peer != Finding::NOBODY {
                    missing.push(peer);
                }
                Fault::Timeout { rank, call, missing, departed: self.past.lock().departed }
            }
        })
    }

    fn record(&self, rank: u32) -> Option<(Header, Finding)> {
        // Relaxed: `is_reported` has acquired the records.
        let word =
            |i: usize| self.page.at(host_page::record(rank) + 4 * i as u32).load(Ordering::Relaxed);
        Record(from_fn(|pack| Pack(from_fn(|i| word(4 * pack + i))))).decode()
    }
}
