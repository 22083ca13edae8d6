//! Finds the moment for what the driver does only once a context's kernels have ended: loading
//! kernels, and unpinning host memory.
//!
//! While the driver waits for that, it blocks every thread's launches. If a call were waiting for a
//! peer just then, it could be waiting for one of those launches, or for a rank that is connecting.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::pending::Pending;
use crate::platform::{Entry, Platform, RankId};
use crate::setup::{Group, take_overdue_views};
use crate::{Error, Result, threads};

/// Longer than the time between a kernel's reports of its wait.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A server's calls may never pause for long, so after this a shorter lull will do.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
/// How long another thread gets to launch the call that a load is held up by.
const GRACE: Duration = Duration::from_secs(3);

/// The calls of every communicator in the process.
static RANKS: Mutex<Vec<Arc<Pending>>> = Mutex::new(Vec::new());

/// Each self-test holds this for reading, since its calls are not among [`RANKS`].
pub(super) static SELF_TESTS: RwLock<()> = RwLock::new(());

pub(super) fn register(rank: &Arc<Pending>) {
    RANKS.lock().push(Arc::clone(rank));
}

pub(super) fn unregister(rank: &Arc<Pending>) {
    RANKS.lock().retain(|other| !Arc::ptr_eq(other, rank));
}

/// What the other communicators' ranks on a device are doing.
#[derive(Default, Serialize, Deserialize)]
struct Activity {
    can_load: bool,
    /// The ranks that have no call queued.
    idle: Vec<RankId>,
    /// The peers that calls have waited for, for longer than [`GRACE`].
    overdue: Vec<RankId>,
}

impl Activity {
    fn of(platform: &dyn Platform, since: Instant) -> Result<Self> {
        let mut activity = Self { can_load: true, ..Self::default() };
        for rank in RANKS.lock().iter().filter(|rank| rank.tenant.is_on(platform)) {
            let id = rank.tenant.id;
            if rank.is_idle()? {
                activity.idle.push(id);
                continue;
            }
            activity.can_load &= since.elapsed() > LONGEST_SEARCH && !rank.waits_for_a_peer();
            let overdue = rank.monitor.waits().filter(|&(_, waited)| waited > GRACE);
            activity.overdue.extend(overdue.map(|(peer, _)| RankId { rank: peer as u32, ..id }));
        }
        Ok(activity)
    }
}

/// Returns once every rank of the group can load its `entries`.
///
/// Fails on every rank if a call on one rank's device waits for a call that has not been made on
/// another's. That one will be made after this set-up, so waiting would end only at a deadline.
pub(super) fn await_loading(
    platform: &dyn Platform,
    entries: &[Entry],
    group: &mut Group,
) -> Result<()> {
    const STEP: &str = "waiting for its GPU";
    let must_wait = group.exchange(STEP, Ok(platform.waits_to_load(entries)))?;
    let (start, mut suspect) = (Instant::now(), None);
    while must_wait.contains(&true) {
        let all = group.exchange(STEP, Activity::of(platform, start))?;
        let mut loaders = all.iter().enumerate().filter(|&(rank, _)| must_wait[rank]);
        if loaders.clone().all(|(_, activity)| activity.can_load) {
            break;
        }
        let host_of = |peer| all.iter().position(|activity| activity.idle.contains(peer));
        let deadlock =
            loaders.find_map(|(rank, own)| Some((rank, own.overdue.iter().find_map(host_of)?)));
        // Ranks look at different moments, so a call that has just ended can seem stuck once.
        match std::mem::replace(&mut suspect, deadlock) {
            Some((rank, peer)) if suspect == Some((rank, peer)) => {
                return Err(Error::LoadBlocked { rank, peer });
            }
            _ => sleep((start.elapsed() / 4).min(LOOK_EVERY)),
        }
    }
    Ok(())
}

/// If dropped communicators have left too much host memory pinned, has a thread unpin it.
pub(super) fn unpin_in_background() {
    let Some(mut views) = take_overdue_views() else { return };
    let unpin = move || {
        let (start, mut earlier_calls) = (Instant::now(), Vec::new());
        while !views.is_empty() {
            sleep(LOOK_EVERY);
            let Some(_no_self_test) = SELF_TESTS.try_write() else { continue };
            let ranks = RANKS.lock();
            // With the launches locked, none comes between this look and the driver's wait. A lock is
            // only tried, since its holder may be waiting for a launch of a rank that is locked here.
            let launches: Option<Vec<_>> =
                ranks.iter().map(|rank| rank.launches.try_lock()).collect();
            let Some(mut launches) = launches else { continue };
            let calls: Vec<_> = launches.iter().map(|launches| launches.calls).collect();
            let have_paused = std::mem::replace(&mut earlier_calls, calls) == earlier_calls;
            let are_idle = (ranks.iter().zip(&mut launches))
                .all(|(rank, launches)| rank.is_idle_with(launches).unwrap_or(true));
            if are_idle && (have_paused || start.elapsed() > LONGEST_SEARCH) {
                views.clear();
            }
        }
    };
    // If no thread can be started, the views are unpinned here as the closure is dropped.
    let _ = threads::spawn("release", unpin);
}
