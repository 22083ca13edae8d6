//! The hostile executor: every rank's GPU on one host thread, under a virtual clock.

use std::time::Duration;

use allfuse_kernels::hardware::WARP_SIZE;
use allfuse_kernels::pack::Pack;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::super::machine::{AsyncStore, Order, Request, time};
use super::agenda::Agenda;
use super::atlas::{Atlas, Line};
use super::gpu::Gpu;
use super::memory::{Author, Memory, Words, each_of};
use super::resident::{Resident, lanes_of};
use super::temper::{Stall, Temper};
use crate::Monitor;

/// A run that lasts this long counts as a hang.
const ETERNITY: Duration = Duration::from_secs(30);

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
    EndNap {
        resident: usize,
        warp: usize,
    },
    Land(Line, Words, Author),
    Deliver {
        resident: usize,
        store: AsyncStore,
    },
    Abort {
        rank: usize,
    },
}

pub(super) struct Simulation {
    pub gpus: Vec<Gpu>,
    pub memory: Memory,
    /// The bytes that have been stored to or loaded from another GPU. A multicast counts once.
    pub bytes_sent: u64,
    pub temper: Temper,
    agenda: Agenda<Event>,
    /// `None` once it has finished.
    residents: Vec<Option<Resident>>,
    /// The residents and threads that sleep until a line changes.
    watchers: FxHashMap<Line, Vec<(usize, usize)>>,
    aborter: Option<Monitor>,
}

impl Simulation {
    pub(super) fn new(gpus: Vec<Gpu>, atlas: Atlas, rng: Rng) -> Self {
        let (temper, memory, agenda) =
            (Temper::new(rng, gpus.len()), Memory::new(atlas), Agenda::new());
        let (residents, watchers, aborter) = Default::default();
        Self { gpus, memory, bytes_sent: 0, temper, agenda, residents, watchers, aborter }
    }

    pub(super) fn abort_at(&mut self, time_ns: u64, rank: usize, monitor: Monitor) {
        self.aborter = Some(monitor);
        self.agenda.schedule(time_ns, Event::Abort { rank });
    }

    /// Runs every live GPU's launches to their end, and returns the virtual time that took.
    pub(super) fn run(&mut self) -> Duration {
        (0..self.gpus.len()).for_each(|rank| self.later(rank, Event::Dispatch { rank }));
        let mut elapsed = Duration::ZERO;
        while !self.gpus.iter().all(Gpu::is_done) {
            let event = self.agenda.advance().expect("every thread waits at a barrier");
            elapsed = Duration::from_nanos(self.agenda.now_ns());
            assert!(elapsed < ETERNITY, "a kernel hangs");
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
            Event::EndNap { resident, warp } => {
                let Some(cluster) = &mut self.residents[resident] else { return };
                let now_ns = self.agenda.now_ns();
                if cluster.warps[warp].nap_ends_ns.take_if(|end| *end == now_ns).is_some() {
                    cluster.warps[warp].naps += 1;
                    lanes_of(warp).for_each(|thread| self.wake(resident, thread));
                }
            }
            Event::Land(line, words, author) => {
                self.memory.land(line, words, |flight| flight.author == author);
            }
            Event::Deliver { resident, store } => {
                let cluster = self.residents[resident].as_ref();
                cluster.expect("a store to a block that has exited").troupe.deliver(store);
                self.schedule_warps(resident);
            }
            Event::Abort { rank } => {
                self.aborter.iter().for_each(Monitor::abort);
                self.wake_rank(rank);
            }
        }
    }

    fn dispatch(&mut self, rank: usize) {
        let gpu = &mut self.gpus[rank];
        if gpu.is_dead() {
            return;
        } else if let Some((launch, cluster, kernel)) = gpu.start_any(&mut self.temper.rng) {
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

    /// Runs a warp's lanes, in any order, until each waits or has fallen behind.
    fn run_warp(&mut self, resident: usize, warp: usize) {
        let Some(mut cluster) = self.residents[resident].take() else { return };
        let (rank, now_ns) = (cluster.rank(), self.agenda.now_ns());
        let (gpu, block) = (&mut self.gpus[rank].stalled_until, cluster.stalled_until(warp));
        let stalled_until = (*gpu).max(*block);
        if stalled_until > now_ns {
            let delay_ns = stalled_until - now_ns + self.temper.pause(rank);
            self.agenda.schedule(delay_ns, Event::Run { resident, warp });
            return self.residents[resident] = Some(cluster);
        }
        *gpu = now_ns + self.temper.stall(Stall::Rank);
        *block = now_ns + self.temper.stall(Stall::Block);

        cluster.warps[warp].is_scheduled = false;
        let mut lanes: Vec<_> = lanes_of(warp).collect();
        lanes.rotate_left(self.temper.rng.usize(..WARP_SIZE as usize));
        while lanes.iter().any(|&thread| cluster.can_run(thread)) {
            lanes.retain(|&thread| self.run_lane(&mut cluster, resident, thread));
        }

        if cluster.troupe.has_ended() {
            self.gpus[rank].finish(cluster.launch, cluster.cluster);
            self.later(rank, Event::Dispatch { rank });
        } else {
            self.residents[resident] = Some(cluster);
            self.schedule_warps(resident);
        }
    }

    /// Returns whether the lane is still with its warp.
    fn run_lane(&mut self, cluster: &mut Resident, resident: usize, thread: usize) -> bool {
        let (rank, warp) = (cluster.rank(), thread / WARP_SIZE as usize);
        while !cluster.asleep[thread]
            && let Some(request) = cluster.troupe.request(thread)
        {
            if self.gpus[rank].is_dead() || self.temper.preempts() {
                return false;
            }
            let author = cluster.troupe.author(thread);
            let mut answer = self.memory.perform(author, request);
            match request {
                Request::Load(from, _) => {
                    let (line, _) = self.memory.locate(author, from, false);
                    cluster.polled[thread].push((line, self.memory.peek(line)));
                    if self.memory.atlas.home(line) != rank {
                        self.bytes_sent += 4 * from.words as u64;
                    }
                }
                _ if request.writes() => {
                    cluster.polled[thread].clear();
                    cluster.warps[warp].naps = 0;
                    self.gpus[rank].count_store(self.agenda.now_ns());
                }
                Request::Spin => self.fall_asleep(cluster, resident, thread),
                Request::Clock => answer = time(self.agenda.now_ns()),
                Request::StoreAsync(store) => {
                    let delay_ns = self.temper.latency_in_cluster();
                    self.agenda.schedule(delay_ns, Event::Deliver { resident, store });
                }
                Request::WaitForPreviousGrid
                    if !self.gpus[rank].has_retired_all_before(cluster.launch) =>
                {
                    cluster.asleep[thread] = true;
                    break;
                }
                Request::ReleaseNextGrid
                    if self.gpus[rank].release(cluster.launch, author.block.into()) =>
                {
                    self.later(rank, Event::Dispatch { rank });
                }
                _ => {}
            }
            cluster.troupe.answer(thread, answer);
        }
        true
    }

    fn fall_asleep(&mut self, cluster: &mut Resident, resident: usize, thread: usize) {
        let polled = &mut cluster.polled[thread];
        let is_current = |&(line, seen): &(Line, Pack)| self.memory.peek(line) == seen;
        if !polled.iter().all(is_current) {
            return polled.clear();
        }
        for (line, _) in polled.drain(..) {
            self.watchers.entry(line).or_default().push((resident, thread));
        }
        cluster.asleep[thread] = true;
        let warp = thread / WARP_SIZE as usize;
        if let Some(nap_ns) = cluster.warps[warp].begin_nap(self.agenda.now_ns()) {
            self.agenda.schedule(nap_ns, Event::EndNap { resident, warp });
        }
    }

    fn schedule_landings(&mut self) {
        for flight in self.memory.issued.drain(..) {
            let is_local = self.memory.atlas.home(flight.line) == flight.author.rank();
            if is_local == flight.is_multicast {
                self.bytes_sent += 4 * u64::from(flight.words.count_ones());
            }
            // Nobody may poll for a weak store, so it need not land until the model says so.
            if flight.order == Order::Weak && self.temper.withholds() {
                continue;
            }
            let is_torn = self.temper.tears();
            let mut land = |words| {
                let delay_ns = self.temper.latency(&flight, is_local);
                self.agenda.schedule(delay_ns, Event::Land(flight.line, words, flight.author));
            };
            match is_torn {
                true => each_of(flight.words).for_each(|word| land(1 << word)),
                false => land(flight.words),
            }
        }
    }

    fn wake_watchers(&mut self) {
        while let Some(line) = self.memory.changed.pop() {
            for (resident, thread) in self.watchers.remove(&line).unwrap_or_default() {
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
        let delay_ns = self.temper.pause(rank) + self.temper.stall(Stall::Warp);
        self.agenda.schedule(delay_ns, event);
    }
}
