//! A discrete-event simulation of every rank's GPU, on one host thread, under one random schedule.

pub mod delays;
mod event_queue;
mod resident;

use std::time::Duration;

use allfuse_emulator::{AsyncStore, Order, Request, Span, pack_of};
use allfuse_kernels::abi::{Pack, WARP_SIZE};
use fastrand::Rng;
use rustc_hash::FxHashMap;

use self::delays::{Delays, Stall};
use self::event_queue::EventQueue;
use self::resident::{Resident, lanes_of};
use crate::model::address_map::{AddressMap, Location};
use crate::model::gpu::Gpu;
use crate::model::memory::{Issuer, Memory, Words, each_of};

/// A run that lasts this long counts as a hang.
const HANG_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Event {
    /// A GPU starts a cluster or ends a launch, if it can.
    Dispatch {
        rank: usize,
    },
    Run {
        resident: usize,
        warp: usize,
    },
    EndBackoff {
        resident: usize,
        warp: usize,
    },
    Land(Location, Words, Issuer),
    Deliver {
        resident: usize,
        store: AsyncStore,
    },
    Abort {
        rank: usize,
    },
}

pub struct Simulation {
    pub gpus: Vec<Gpu>,
    pub memory: Memory,
    /// The bytes that have been stored to or loaded from another GPU. A multicast counts once.
    pub bytes_sent: u64,
    /// Whether a block has let the next launch start before its peers' blocks had started.
    pub has_released_ahead: bool,
    pub delays: Delays,
    events: EventQueue<Event>,
    /// Every cluster that has started. One becomes `None` when it finishes.
    residents: Vec<Option<Resident>>,
    /// The residents and threads that sleep until a location changes.
    watchers: FxHashMap<Location, Vec<(usize, usize)>>,
    /// What the host does at [`Event::Abort`].
    aborter: Option<Box<dyn Fn()>>,
}

impl Simulation {
    pub fn new(gpus: Vec<Gpu>, address_map: AddressMap, rng: Rng) -> Self {
        let (delays, memory, events) =
            (Delays::new(rng, gpus.len()), Memory::new(address_map), EventQueue::new());
        let (bytes_sent, has_released_ahead, residents, watchers, aborter) = Default::default();
        Self {
            gpus,
            memory,
            bytes_sent,
            has_released_ahead,
            delays,
            events,
            residents,
            watchers,
            aborter,
        }
    }

    pub fn abort_at(&mut self, time_ns: u64, rank: usize, abort: impl Fn() + 'static) {
        self.aborter = Some(Box::new(abort));
        self.events.schedule(time_ns, Event::Abort { rank });
    }

    /// Runs every live GPU's launches to their end, and returns the virtual time that took.
    pub fn run(&mut self) -> Duration {
        (0..self.gpus.len()).for_each(|rank| self.later(rank, Event::Dispatch { rank }));
        let mut elapsed = Duration::ZERO;
        while !self.gpus.iter().all(Gpu::is_done) {
            let event = self.events.advance().expect("every thread waits at a barrier");
            elapsed = Duration::from_nanos(self.events.now_ns());
            assert!(elapsed < HANG_LIMIT, "a kernel hangs");
            self.handle(event);
            self.schedule_landings();
            self.wake_watchers();
        }
        elapsed
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Dispatch { rank } => self.dispatch(rank),
            Event::Run { resident, warp } => self.run_warp(resident, warp),
            Event::EndBackoff { resident, warp } => {
                let Some(cluster) = &mut self.residents[resident] else { return };
                let now_ns = self.events.now_ns();
                if cluster.warps[warp].backoff_ends_ns.take_if(|end| *end == now_ns).is_some() {
                    cluster.warps[warp].backoffs += 1;
                    lanes_of(warp).for_each(|thread| self.wake(resident, thread));
                }
            }
            Event::Land(location, words, issuer) => {
                self.memory.land(location, words, |store| store.issuer == issuer);
            }
            Event::Deliver { resident, store } => {
                let cluster = self.residents[resident].as_ref();
                cluster.expect("a store to a block that has exited").threads.deliver(store);
                self.schedule_warps(resident);
            }
            Event::Abort { rank } => {
                self.aborter.iter().for_each(|abort| abort());
                self.wake_rank(rank);
            }
        }
    }

    fn dispatch(&mut self, rank: usize) {
        let gpu = &mut self.gpus[rank];
        if gpu.is_dead() {
            return;
        } else if let Some((launch, cluster, kernel)) = gpu.start_any(&mut self.delays.rng) {
            self.residents.push(Some(Resident::new(kernel, launch, cluster)));
            self.schedule_warps(self.residents.len() - 1);
        } else if let Some(launch) = gpu.retire_any() {
            self.memory.retire(launch);
            self.wake_rank(rank);
        } else {
            return;
        }
        self.later(rank, Event::Dispatch { rank });
    }

    /// Runs a warp's lanes, in any order, until each waits or is preempted.
    fn run_warp(&mut self, resident: usize, warp: usize) {
        let Some(mut cluster) = self.residents[resident].take() else { return };
        let (rank, now_ns) = (cluster.rank(), self.events.now_ns());
        let (gpu, block) = (&mut self.gpus[rank].stalled_until, cluster.stalled_until(warp));
        let stalled_until = (*gpu).max(*block);
        if stalled_until > now_ns {
            let delay_ns = stalled_until - now_ns + self.delays.step_delay(rank);
            self.events.schedule(delay_ns, Event::Run { resident, warp });
            return self.residents[resident] = Some(cluster);
        }
        *gpu = now_ns + self.delays.stall(Stall::Rank);
        *block = now_ns + self.delays.stall(Stall::Block);

        cluster.warps[warp].is_scheduled = false;
        let mut lanes: Vec<_> = lanes_of(warp).collect();
        lanes.rotate_left(self.delays.rng.usize(..WARP_SIZE as usize));
        while lanes.iter().any(|&thread| cluster.can_run(thread)) {
            lanes.retain(|&thread| self.run_lane(&mut cluster, resident, thread));
        }

        if cluster.threads.has_ended() {
            self.gpus[rank].finish(cluster.launch, cluster.cluster);
            self.later(rank, Event::Dispatch { rank });
        } else {
            self.residents[resident] = Some(cluster);
            self.schedule_warps(resident);
        }
    }

    /// Runs a lane until it waits. Returns false if it was preempted, or its GPU crashed, first.
    fn run_lane(&mut self, cluster: &mut Resident, resident: usize, thread: usize) -> bool {
        let (rank, warp) = (cluster.rank(), thread / WARP_SIZE as usize);
        while !cluster.asleep[thread]
            && let Some(request) = cluster.threads.request(thread)
        {
            if self.gpus[rank].is_dead() || self.delays.preempts() {
                return false;
            }
            let issuer = cluster.threads.issuer(thread);
            let mut answer = self.memory.perform(issuer, request);
            match request {
                // The deadline's check reads the word that relays an abort. A change of that word
                // must not wake the thread, since its poll would fail again.
                _ if request.reads().is_some_and(|from| self.is_relay(issuer, from)) => {}
                _ if let Some(from) = request.reads()
                    && !matches!(request, Request::Increment(_)) =>
                {
                    let (location, _) = self.memory.locate(issuer, from, false);
                    cluster.polled[thread].push((location, self.memory.peek(location)));
                    let is_remote = self.memory.address_map.home(location) != rank;
                    if is_remote && matches!(request, Request::Load(..)) {
                        self.bytes_sent += 4 * from.words as u64;
                    }
                }
                // A long wait keeps reporting to the host. Those stores must not reset the backoff.
                Request::Store(to, ..) if self.is_for_the_host(issuer, to) => {}
                _ if request.writes() => {
                    cluster.polled[thread].clear();
                    cluster.warps[warp].backoffs = 0;
                    self.gpus[rank].count_store(self.events.now_ns());
                }
                Request::Spin => self.fall_asleep(cluster, resident, thread),
                Request::Clock => answer = pack_of(self.events.now_ns()),
                Request::StoreAsync(store) => {
                    let delay_ns = self.delays.latency_in_cluster();
                    self.events.schedule(delay_ns, Event::Deliver { resident, store });
                }
                Request::WaitForPreviousGrid
                    if !self.gpus[rank].has_retired_all_before(cluster.launch) =>
                {
                    cluster.asleep[thread] = true;
                    break;
                }
                Request::ReleaseNextGrid
                    if self.gpus[rank].release(cluster.launch, issuer.block.into()) =>
                {
                    let has_started = |gpu: &Gpu| gpu.has_started(cluster.launch, cluster.cluster);
                    self.has_released_ahead |= !self.gpus.iter().all(has_started);
                    self.later(rank, Event::Dispatch { rank });
                }
                _ => {}
            }
            cluster.threads.answer(thread, answer);
        }
        true
    }

    fn is_for_the_host(&self, issuer: Issuer, to: Span) -> bool {
        self.memory.address_map.is_host_page(self.memory.locate(issuer, to, true).0)
    }

    fn is_relay(&self, issuer: Issuer, from: Span) -> bool {
        self.memory.address_map.is_stop_relay(issuer.rank(), from.address)
    }

    /// Parks a thread whose poll failed, unless something that it read has changed since.
    fn fall_asleep(&mut self, cluster: &mut Resident, resident: usize, thread: usize) {
        let polled = &mut cluster.polled[thread];
        let is_current = |&(location, seen): &(Location, Pack)| self.memory.peek(location) == seen;
        if !polled.iter().all(is_current) {
            return polled.clear();
        }
        for (location, _) in polled.drain(..) {
            self.watchers.entry(location).or_default().push((resident, thread));
        }
        cluster.asleep[thread] = true;
        let warp = thread / WARP_SIZE as usize;
        if let Some(backoff_ns) = cluster.warps[warp].begin_backoff(self.events.now_ns()) {
            self.events.schedule(backoff_ns, Event::EndBackoff { resident, warp });
        }
    }

    /// Picks a time at which each newly issued store becomes visible.
    fn schedule_landings(&mut self) {
        for store in self.memory.issued.drain(..) {
            let is_local = self.memory.address_map.home(store.location) == store.issuer.rank();
            if is_local == store.is_multicast {
                self.bytes_sent += 4 * u64::from(store.words.count_ones());
            }
            // Nobody may poll for a weak store, so it need not land until the model says so.
            if store.order == Order::Weak && self.delays.withholds() {
                continue;
            }
            let is_torn = store.order != Order::RelaxedU64 && self.delays.tears();
            let mut land = |words| {
                let delay_ns = self.delays.latency(&store, is_local);
                self.events.schedule(delay_ns, Event::Land(store.location, words, store.issuer));
            };
            match is_torn {
                true => each_of(store.words).for_each(|word| land(1 << word)),
                false => land(store.words),
            }
        }
    }

    fn wake_watchers(&mut self) {
        while let Some(location) = self.memory.changed.pop() {
            for (resident, thread) in self.watchers.remove(&location).unwrap_or_default() {
                self.wake(resident, thread);
            }
        }
    }

    fn wake_rank(&mut self, rank: usize) {
        for resident in 0..self.residents.len() {
            if let Some(cluster) = self.residents[resident].as_mut().filter(|it| it.rank() == rank)
            {
                cluster.asleep.fill(false);
                self.schedule_warps(resident);
            }
        }
    }

    fn wake(&mut self, resident: usize, thread: usize) {
        let Some(cluster) = &mut self.residents[resident] else { return };
        if std::mem::take(&mut cluster.asleep[thread]) {
            self.schedule_warp(resident, thread / WARP_SIZE as usize);
        }
    }

    fn schedule_warps(&mut self, resident: usize) {
        let warps = self.residents[resident].as_ref().map_or(0, |cluster| cluster.warps.len());
        (0..warps).for_each(|warp| self.schedule_warp(resident, warp));
    }

    fn schedule_warp(&mut self, resident: usize, warp: usize) {
        let Some(cluster) = &mut self.residents[resident] else { return };
        let rank = cluster.rank();
        let is_idle = !cluster.warps[warp].is_scheduled && !self.gpus[rank].is_dead();
        if is_idle && lanes_of(warp).any(|lane| cluster.can_run(lane)) {
            cluster.warps[warp].is_scheduled = true;
            self.later(rank, Event::Run { resident, warp });
        }
    }

    fn later(&mut self, rank: usize, event: Event) {
        let delay_ns = self.delays.step_delay(rank) + self.delays.stall(Stall::Warp);
        self.events.schedule(delay_ns, event);
    }
}
