//! Ranks that are threads of one process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Bootstrap, BoxError, cancelled, no_answer};
use crate::deadline::Deadline;

/// A bootstrap for ranks that are threads of one process.
///
/// Dropping a member, as a panic does, makes the others' set-up fail at once.
#[derive(Debug)]
pub struct Threads {
    rank: usize,
    world_size: usize,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    round: u64,
    arrived: Vec<Option<Vec<u8>>>,
    /// The last round's result. No round can replace it until every rank has read it.
    gathered: Vec<u8>,
    /// The first failure, so that every rank reports the same cause.
    failure: Option<String>,
}

impl Threads {
    /// One member for each rank, in rank order. Move each to its rank's thread.
    pub fn group(world_size: usize) -> Vec<Self> {
        let shared = Arc::<Shared>::default();
        shared.state.lock().arrived.resize(world_size, None);
        (0..world_size).map(|rank| Self { rank, world_size, shared: shared.clone() }).collect()
    }
}

impl Bootstrap for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<u8>, BoxError> {
        self.all_gather_unless(&|| false, mine, timeout)
    }

    fn all_gather_unless(
        &mut self,
        is_cancelled: &dyn Fn() -> bool,
        mine: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, BoxError> {
        let changed = &self.shared.changed;
        let note_cancellation = |state: &mut State| {
            if state.failure.is_none() && is_cancelled() {
                state.failure = Some(cancelled(self.rank));
            }
        };
        let mut state = self.shared.state.lock();
        note_cancellation(&mut state);
        let round = state.round;
        state.arrived[self.rank] = Some(mine.to_vec());
        if state.failure.is_none() && state.arrived.iter().all(Option::is_some) {
            state.gathered = state.arrived.iter_mut().flat_map(Option::take).flatten().collect();
            state.round += 1;
            changed.notify_all();
        }
        let mut deadline = Deadline::after(timeout);
        while state.round == round
            && state.failure.is_none()
            && let Some(wait) = deadline.next_wait()
        {
            changed.wait_for(&mut state, wait);
            note_cancellation(&mut state);
        }
        if state.round != round {
            return Ok(state.gathered.clone());
        }
        let State { arrived, failure, .. } = &mut *state;
        let missing = (0..self.world_size).filter(|&rank| arrived[rank].is_none());
        changed.notify_all();
        Err(failure.get_or_insert_with(|| no_answer(missing, timeout)).as_str().into())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared
            .state
            .lock()
            .failure
            .get_or_insert_with(|| format!("rank {} has left", self.rank));
        self.shared.changed.notify_all();
    }
}
