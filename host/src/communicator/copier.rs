//! Setting up a rank's copy engines: their memory, their lanes and a test of both.

use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::abi::copies::state;
use allfuse_kernels::abi::workspace::LINE_BYTES;
use parking_lot::Mutex;

use super::engine::Engine;
use super::estate::Estate;
use crate::copies::{CHUNK_BYTES, Gates, Lanes, Map, SLOT_BYTES, SLOTS, Transfer};
use crate::platform::{Class, Memory, Order, Pool, Shared, Timeline};
use crate::setup::{Attempt, Group, SharedMemory};
use crate::{Config, DeviceAddress, Error, Result, TransportKind};

const LONGEST_TEST: Duration = Duration::from_secs(10);
/// The ranks of one process and GPU share its 32 hardware queues. With more ranks, a lane that waits
/// comes to lie in a queue before the work of the rank that it waits for.
const MOST_SHARERS: usize = 4;

pub(super) struct Copier {
    pub lanes: Mutex<Lanes>,
    /// Keeps two ordinary calls from using the communicator's scratch at once, from any streams.
    pub scratch_users: Mutex<Box<dyn Timeline>>,
    scratch: Arc<dyn Memory>,
    /// The room for the ranks' states, at the start of any scratch.
    pub states_bytes: usize,
}

impl Copier {
    /// Returns, on every rank, the reason if the configuration has no copy engines or they do not work.
    pub(super) fn connect(
        config: &Config,
        engine: &Engine,
        estate: &Arc<Estate>,
        group: &mut Group,
        attempt: &Attempt,
    ) -> Result<Result<Self, String>> {
        if !config.has_copy_engines {
            return Ok(Err("add them with `Config::copy_engines`".into()));
        }
        match Self::new(config, engine, estate, group, attempt) {
            Err(error @ (Error::Setup { .. } | Error::Unavailable { .. })) => {
                tracing::warn!(%error, rank = group.rank(), "the ranks have no copy engines");
                Ok(Err(error.to_string()))
            }
            outcome => outcome.map(Ok),
        }
    }

    fn new(
        config: &Config,
        engine: &Engine,
        estate: &Arc<Estate>,
        group: &mut Group,
        attempt: &Attempt,
    ) -> Result<Self> {
        let sharers = group.ranks_on_my_device(&*engine.stream.device.0.sharing())?;
        let reason =
            format!("{sharers} ranks of one process share a GPU, and at most {MOST_SHARERS} may");
        let has_queues =
            (sharers <= MOST_SHARERS).then_some(()).ok_or(Error::Unavailable { reason });
        group.confirm("counting its GPU's queues", has_queues)?;
        let pages = SharedMemory::beside(attempt, group, TransportKind::Host, Map::PAGE_BYTES)?;
        let slots = SharedMemory::beside(attempt, group, attempt.kind, SLOTS * SLOT_BYTES)?;
        let map = Map { pages: pages.window(), rank: engine.rank, world_size: engine.world_size };
        let timeouts = [config.first_timeout(), config.usual_timeout()];
        // SAFETY: the pages are host memory, mapped at the window's addresses.
        engine.monitor.watch(unsafe { Gates::new(map, timeouts, Arc::new(pages)) });

        let (platform, needed_by_replays) =
            (&*engine.stream.device.0, Arc::clone(estate) as Shared);
        let states_bytes = (map.world_size * state::BYTES).next_multiple_of(LINE_BYTES) as usize;
        let own = Lanes::new(platform, map, slots.window(), &needed_by_replays).and_then(|lanes| {
            let scratch = Pool::take(platform, Class::Device(2 * (states_bytes + CHUNK_BYTES)))?;
            let users = platform.timeline(Order::OfIssue, needed_by_replays)?;
            let (lanes, scratch_users) = (Mutex::new(lanes), Mutex::new(users));
            Ok(Self { lanes, scratch_users, scratch: scratch.into(), states_bytes })
        });
        let copier = group.confirm("preparing its copy engines", own)?;
        // A replay's copies run even after a fault, a suspension or a drop.
        estate.keep(Arc::new((slots, Arc::clone(&copier.scratch))));
        let tested = copier.test(engine, map, LONGEST_TEST.min(config.setup_timeout / 2));
        group.confirm("testing its copy engines", tested)?;
        // The test must not count as the first call.
        engine.monitor.reset();
        group.confirm("closing its gates", Ok(copier))
    }

    /// The start of one of the two scratch buffers of ordinary calls.
    pub(super) fn scratch(&self, buffer: usize) -> DeviceAddress {
        self.scratch.address() + (buffer % 2 * (self.states_bytes + CHUNK_BYTES)) as u64
    }

    /// Exchanges the ranks' numbers. Some GPUs cannot wait for a word, and some links drop copies.
    fn test(&self, engine: &Engine, map: Map, limit: Duration) -> Result<()> {
        let (queue, lanes) = (&engine.stream.queue, &mut *self.lanes.lock());
        let (from, states) = (self.scratch(0), self.scratch(1));
        let to = states + self.states_bytes as u64;
        let mut found = vec![u32::MAX; map.peers().count()];
        let _undisturbed = super::quiet::begin_self_test(&engine.stream.device);
        // SAFETY: the addresses lie in the scratch, which the estate keeps, and the stream is live.
        unsafe {
            queue.fill(to, u32::MAX, found.len() + 1)?;
            queue.fill(from, map.rank, 1)?;
            let transfer = Transfer { name: 0, from, to, states, bytes: size_of::<u32>() };
            let landing = lanes.start(transfer, queue.raw(), false);
            let joined = landing.and_then(|landing| lanes.join(landing, queue.raw(), false));
            if joined.is_err() || !queue.synchronize_within(limit)? {
                engine.monitor.cancel_copies();
            }
            joined?;
            queue.read(to, bytemuck::cast_slice_mut(&mut found))?;
        }
        let reason = "a peer's copy did not arrive".into();
        found.into_iter().eq(map.peers()).then_some(()).ok_or(Error::Unavailable { reason })
    }
}
