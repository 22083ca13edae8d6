//! The ranks that share a context's SMs, and how they avoid starving one another of SMs.
//!
//! A call either *waits in place* for its peers, holding its SMs, or is *admitted*: one warp waits
//! until every rank has come and holds its context's lock. An admitted call only needs some free
//! SMs to run to its end. So the calls that wait in place must together leave those free.
//!
//! A graph can replay a call at any time, so the most SMs that a rank has ever waited on in place
//! stay claimed for as long as the rank lives.

use std::sync::Arc;

use allfuse_kernels::abi::PACK_BYTES;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Class, Memory, Platform, Pool, Queue};
use crate::{DeviceAddress, Result};

/// The ranks of one context.
#[derive(Default)]
pub(crate) struct Tenancy {
    /// The context's lock, a device word that an admitted call holds. The first rank allocates it.
    lock: Mutex<Option<Box<dyn Memory>>>,
    claims: Mutex<Vec<Claim>>,
    /// For each rank, the device word that tells its kernels whether the context has other ranks.
    /// The list has its own mutex, so that no launch waits while these words are written.
    crowding_flags: Mutex<Vec<DeviceAddress>>,
}

/// A rank's name in every process.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankId {
    /// A random number that the communicator's ranks share.
    pub communicator: u128,
    pub rank: u32,
}

/// The SMs that one rank may hold while it waits in place.
#[derive(Clone, Copy)]
struct Claim {
    id: RankId,
    /// Whether the communicator has other ranks in this context.
    has_sharers: bool,
    sms: u32,
}

/// One rank's membership of a [`Tenancy`], which ends on drop.
pub(crate) struct Tenant {
    pub id: RankId,
    tenancy: Arc<Tenancy>,
    context_sms: u32,
    lock: DeviceAddress,
    crowding_flag: Option<DeviceAddress>,
    queue: Arc<dyn Queue>,
}

impl Tenant {
    /// `queue` is the rank's own stream. It must be idle here, in `watch_for_company` and on drop.
    pub(crate) fn join(
        platform: &dyn Platform,
        queue: Arc<dyn Queue>,
        id: RankId,
        has_sharers: bool,
    ) -> Result<Self> {
        let tenancy = Arc::clone(platform.tenancy());
        let lock = tenancy.lock_address(platform, &*queue)?;
        tenancy.claims.lock().push(Claim { id, has_sharers, sms: 0 });
        let context_sms = platform.sm_count();
        Ok(Self { id, tenancy, context_sms, lock, crowding_flag: None, queue })
    }

    pub(crate) fn is_on(&self, platform: &dyn Platform) -> bool {
        Arc::ptr_eq(&self.tenancy, platform.tenancy())
    }

    pub(crate) fn lock_address(&self) -> DeviceAddress {
        self.lock
    }

    /// Whether other communicators, while they were alone in the context, claimed more SMs than the
    /// shared budget. This rank's calls must then leave SMs free for them.
    pub(crate) fn must_leave_room(&self) -> bool {
        let claims = self.tenancy.claims.lock();
        let others = claims.iter().filter(|claim| !self.is_beside(claim));
        others.map(|claim| claim.sms).sum::<u32>() > self.budget(&claims)
    }

    /// Whether a call may wait in place on this many SMs. If so, the rank claims them.
    pub(crate) fn claim(&self, sms: u32) -> bool {
        let mut claims = self.tenancy.claims.lock();
        let own =
            claims.iter().position(|claim| claim.id == self.id).expect("a tenant has a claim");
        let raise = sms.saturating_sub(claims[own].sms);
        let is_alone = claims.iter().all(|claim| self.is_beside(claim));
        let total = raise + claims.iter().map(|claim| claim.sms).sum::<u32>();
        let is_granted = is_alone || total <= self.budget(&claims);
        claims[own].sms += if is_granted { raise } else { 0 };
        is_granted
    }

    /// From now on, keeps the word at `flag` nonzero exactly while the context has several ranks.
    ///
    /// # Safety
    /// `flag` must point to a word of the device's memory that outlives the tenant.
    pub(crate) unsafe fn watch_for_company(&mut self, flag: DeviceAddress) -> Result<()> {
        let mut flags = self.tenancy.crowding_flags.lock();
        flags.push(*self.crowding_flag.insert(flag));
        // The second rank sets the first one's flag too. Later ranks set only their own.
        let changed = if flags.len() <= 2 { &flags[..] } else { &[flag] };
        self.set_flags(changed, flags.len() > 1)
    }

    /// The SMs that calls waiting in place may hold in all, when communicators share the context.
    fn budget(&self, claims: &[Claim]) -> u32 {
        // The GPU starts one grid after another, so an admitted call of ranks that share the context
        // needs nearly all its SMs before the last rank's first block starts.
        let has_sharers = claims.iter().any(|claim| claim.has_sharers);
        if has_sharers { 0 } else { self.context_sms - self.context_sms.div_ceil(4) }
    }

    /// Whether the claim is of this rank's communicator.
    fn is_beside(&self, claim: &Claim) -> bool {
        claim.id.communicator == self.id.communicator
    }

    fn set_flags(&self, flags: &[DeviceAddress], is_crowded: bool) -> Result<()> {
        // SAFETY: the promise of `watch_for_company`. The caller holds the list's lock.
        flags.iter().try_for_each(|&flag| unsafe { self.queue.fill(flag, is_crowded.into(), 1) })
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.tenancy.claims.lock().retain(|claim| claim.id != self.id);
        let Some(own) = self.crowding_flag else { return };
        let mut flags = self.tenancy.crowding_flags.lock();
        flags.retain(|&flag| flag != own);
        if flags.len() == 1 {
            // A failure is harmless: a stale flag only delays the release of the next kernel.
            let _ = self.set_flags(&flags, false);
        }
    }
}

impl Tenancy {
    fn lock_address(&self, platform: &dyn Platform, queue: &dyn Queue) -> Result<DeviceAddress> {
        let mut lock = self.lock.lock();
        if let Some(word) = &*lock {
            return Ok(word.address());
        }
        let word = Pool::take(platform, Class::Device(PACK_BYTES as usize))?;
        // SAFETY: the allocation holds a word.
        unsafe { queue.fill(word.address(), 0, 1) }?;
        Ok(lock.insert(word).address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuOptions, Device};

    fn join(device: &Device, communicator: u128, rank: u32, has_sharers: bool) -> Tenant {
        let queue = device.stream().unwrap().queue;
        Tenant::join(&*device.0, queue, RankId { communicator, rank }, has_sharers).unwrap()
    }

    #[test]
    fn communicators_wait_in_place_on_three_quarters_of_the_sms_at_most() {
        let device = Device::cpu(CpuOptions::new().sm_count(132));
        let first = join(&device, 1, 0, false);
        assert!(first.claim(64) && first.claim(8));
        let second = join(&device, 2, 0, false);
        assert!(!second.must_leave_room());
        assert_eq!([36, 35, 8].map(|sms| second.claim(sms)), [false, true, true]);
        assert_eq!([65, 64].map(|sms| first.claim(sms)), [false, true]);
        drop(first);
        assert!(second.claim(66));
    }

    #[test]
    fn a_newcomer_leaves_room_for_calls_that_were_made_alone() {
        for (sms, has_sharers) in [(16, false), (1, true)] {
            let device = Device::cpu(CpuOptions::new().sm_count(16));
            let first = join(&device, 1, 0, has_sharers);
            assert!(!join(&device, 2, 0, false).must_leave_room());
            assert!(first.claim(sms));
            let second = join(&device, 2, 0, false);
            assert!(second.must_leave_room() && !second.claim(1) && !first.claim(1));
        }
    }

    #[test]
    fn the_flags_say_whether_a_rank_has_company() {
        let device = Device::cpu(CpuOptions::new());
        let flags = device.stream().unwrap().upload(&[7_u32; 3]).unwrap();
        let mut tenants = Vec::new();
        for (rank, expected) in (0..).zip([[0, 7, 7], [1, 1, 7], [1, 1, 1]]) {
            let mut tenant = join(&device, 1, rank, true);
            // SAFETY: the buffer outlives the tenants.
            unsafe { tenant.watch_for_company(flags.address() + 4 * u64::from(rank)) }.unwrap();
            tenants.push(tenant);
            assert_eq!(flags.read().unwrap(), expected);
        }
        tenants.truncate(1);
        assert_eq!(flags.read().unwrap()[0], 0);
    }
}
