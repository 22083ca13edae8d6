//! Finds the moment for what the driver does only once a context's kernels have ended: loading
//! kernels, and unpinning host memory.
//!
//! While the driver waits for that, it blocks every thread's launches. If a call were waiting for a
//! peer just then, it could be waiting for one of those launches, or for a rank that is connecting.
//! So the driver is only asked while every rank is idle, and its launches are locked.

use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::{MutexGuard, RwLock};
use serde::{Deserialize, Serialize};

use super::pending::{Launches, Pending};
use crate::deadline::poll_until;
use crate::platform::{Entry, RankId};
use crate::setup::{Group, take_overdue_views};
use crate::{Device, Error, Result, threads};

/// Longer than the time between a kernel's reports of its wait.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A launch's lock is waited for only this long, since its holder may be waiting for a launch of a
/// rank that is locked already.
const LOCK_PATIENCE: Duration = Duration::from_millis(10);
/// After this long a load stops waiting for graphs, whose replays no lock holds back, to pause.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
/// How long another thread gets to launch the call that a load is held up by.
const GRACE: Duration = Duration::from_secs(3);

/// Whoever is about to call the driver holds this for reading, so that nothing new starts meanwhile.
static CALLERS: RwLock<Callers> =
    RwLock::new(Callers { ranks: Vec::new(), self_tests: Vec::new() });

/// All that makes calls in this process.
struct Callers {
    ranks: Vec<Weak<Pending>>,
    self_tests: Vec<Weak<Device>>,
}

pub(super) fn register(rank: &Arc<Pending>) {
    enlist(&mut CALLERS.write().ranks, rank);
}

/// Returns once no load or unpinning can touch the rank any more.
pub(super) fn unregister(rank: &Arc<Pending>) {
    CALLERS.write().ranks.retain(|other| other.as_ptr() != Arc::as_ptr(rank));
}

/// Keeps loads and unpinning away from the device's context, until the result is dropped.
pub(super) fn begin_self_test(device: &Device) -> Arc<Device> {
    let device = Arc::new(device.clone());
    enlist(&mut CALLERS.write().self_tests, &device);
    device
}

fn enlist<T>(list: &mut Vec<Weak<T>>, member: &Arc<T>) {
    list.retain(|other| other.strong_count() > 0);
    list.push(Arc::downgrade(member));
}

/// Runs `step` on the locked ranks of the devices that it `disturbs`, unless one is launching or testing.
fn with_locked_ranks<R>(
    disturbs: impl Fn(&Device) -> bool,
    step: impl FnOnce(&mut Locked) -> Result<Option<R>>,
) -> Result<Option<R>> {
    let callers = CALLERS.read();
    if callers.self_tests.iter().filter_map(Weak::upgrade).any(|device| disturbs(&device)) {
        return Ok(None);
    }
    let ranks = callers.ranks.iter().filter_map(Weak::upgrade);
    let ranks = ranks.filter(|rank| disturbs(&rank.device)).collect_vec();
    let locks =
        ranks.iter().map(|rank| Some((&**rank, rank.launches.try_lock_for(LOCK_PATIENCE)?)));
    locks.collect::<Option<_>>().map_or(Ok(None), |locked| step(&mut Locked(locked)))
}

/// Ranks that can launch nothing, though their graphs can still be replayed.
struct Locked<'a>(Vec<(&'a Pending, MutexGuard<'a, Launches>)>);

impl Locked<'_> {
    fn are_idle(&mut self) -> Result<bool> {
        let mut answers = self.0.iter_mut().map(|(rank, launches)| rank.is_idle_with(launches));
        answers.try_fold(true, |are_idle, is_idle| Ok(are_idle & is_idle?))
    }

    fn wait_for_a_peer(&self) -> bool {
        self.0.iter().any(|(rank, _)| rank.waits_for_a_peer())
    }

    fn have_graphs(&self) -> bool {
        self.0.iter().any(|(_, launches)| launches.timeline.has_graphs())
    }

    /// Whether one thread's replay could wait for another's, which the driver would block.
    fn may_replay_against_each_other(&self) -> bool {
        let mut communicators = self.0.iter().map(|(rank, _)| rank.tenant.id.communicator);
        self.have_graphs() && !communicators.all_unique()
    }

    /// Waits for the calls so far, for at most `limit`. Returns whether the driver can be asked.
    fn drain(&mut self, limit: Duration) -> Result<bool> {
        poll_until(limit, || Ok(self.are_idle()? || self.wait_for_a_peer()))?;
        let pause = if self.may_replay_against_each_other() { LOOK_EVERY } else { Duration::ZERO };
        Ok(!poll_until(pause, || Ok(!self.are_idle()?))?)
    }
}

/// What the other communicators' ranks on a device are doing.
#[derive(Default, Serialize, Deserialize)]
struct Activity {
    has_loaded: bool,
    /// The ranks that have no call queued.
    idle: Vec<RankId>,
    /// The peers that calls have waited for, for longer than [`GRACE`].
    overdue: Vec<RankId>,
}

impl Activity {
    fn of(device: &Device, has_loaded: bool) -> Result<Self> {
        let mut activity = Self { has_loaded, ..Self::default() };
        let callers = CALLERS.read();
        for rank in callers
            .ranks
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|rank| rank.tenant.is_on(&*device.0))
        {
            let id = rank.tenant.id;
            // A rank that is locked is launching, or is held by another load.
            let launches = rank.launches.try_lock_for(LOCK_PATIENCE);
            if launches.map_or(Ok(false), |mut launches| rank.is_idle_with(&mut launches))? {
                activity.idle.push(id);
                continue;
            }
            let overdue = rank.monitor.waits().filter(|&(_, waited)| waited > GRACE);
            activity.overdue.extend(overdue.map(|(peer, _)| RankId { rank: peer as u32, ..id }));
        }
        Ok(activity)
    }
}

/// Returns once every rank of the group has run `load`, which loads its `entries`.
///
/// Fails on every rank if a call on one rank's device waits for a call that has not been made on
/// another's. That one will be made after this set-up, so waiting would end only at a deadline.
pub(super) fn load_when_quiet<T>(
    device: &Device,
    entries: &[Entry],
    group: &mut Group,
    load: impl Fn() -> Result<T>,
) -> Result<T> {
    // No launch should be held back for as long as compiling takes.
    group.confirm("compiling its kernels", device.0.compile(entries))?;
    let (start, timeout, mut loaded, mut suspect) = (Instant::now(), group.timeout(), None, None);
    loop {
        let mut try_loading = || {
            if loaded.is_none() {
                loaded = try_load(device, entries, start.elapsed(), timeout, &load)?;
            }
            Activity::of(device, loaded.is_some())
        };
        let all = group.exchange("loading its kernels", try_loading())?;
        if let Some(loaded) = loaded.take_if(|_| all.iter().all(|activity| activity.has_loaded)) {
            return Ok(loaded);
        }
        let host_of = |peer| all.iter().position(|activity| activity.idle.contains(peer));
        let deadlock = (all.iter().enumerate())
            .find_map(|(rank, own)| Some((rank, own.overdue.iter().find_map(host_of)?)));
        // Ranks look at different moments, so a call that has just ended can seem stuck once.
        match std::mem::replace(&mut suspect, deadlock) {
            Some((rank, peer)) if suspect == Some((rank, peer)) => {
                return Err(Error::LoadBlocked { rank, peer });
            }
            // With even pauses, every attempt could strike the same phase of a periodic caller.
            _ => {
                let jitter = 0.5 + (start.elapsed().subsec_nanos() % 997) as f32 / 2000.0;
                sleep((start.elapsed() / 4).min(LOOK_EVERY).mul_f32(jitter));
            }
        }
    }
}

/// Runs `load` if that can stall no call.
fn try_load<T>(
    device: &Device,
    entries: &[Entry],
    waited: Duration,
    timeout: Duration,
    load: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    if !device.0.waits_to_load(entries) {
        return load().map(Some);
    }
    let shares_context = |other: &Device| std::ptr::eq(other.0.pool(), device.0.pool());
    let loaded = with_locked_ranks(shares_context, |ranks| {
        // Launches that are held back would only have queued up behind the calls that are drained.
        let is_quiet = ranks.drain((waited / 2).min(timeout / 4))?;
        let never_pauses = waited > LONGEST_SEARCH && ranks.have_graphs();
        let stalls_nothing = !ranks.wait_for_a_peer() && !ranks.may_replay_against_each_other();
        (is_quiet || (never_pauses && stalls_nothing)).then(load).transpose()
    })?;
    if loaded.is_none() && waited > timeout {
        let reason = "other communicators of its context made no pause in which a load would stall \
                      no call: they wait for a peer, or replay graphs against each other";
        return Err(Error::Unavailable { reason: reason.into() });
    }
    Ok(loaded)
}

/// If dropped communicators have left too much host memory pinned, has a thread unpin it.
pub(super) fn unpin_in_background() {
    let Some(mut views) = take_overdue_views() else { return };
    let unpin = move || {
        while !views.is_empty() {
            sleep(LOOK_EVERY);
            // A context that cannot tell whether it is idle runs no kernel.
            let unpin_if_quiet = |ranks: &mut Locked| {
                Ok(ranks.drain(Duration::ZERO).unwrap_or(true).then(|| views.clear()))
            };
            let _ = with_locked_ranks(|_| true, unpin_if_quiet);
        }
    };
    // If no thread can be started, the views are unpinned here as the closure is dropped.
    let _ = threads::spawn("release", unpin);
}
