//! All the ranks of a communicator, driven from one thread.
//!
//! Allocating, freeing or waiting while only some ranks have launched a call would stall them. So
//! tensors are staged first, and each step here covers every rank.

use std::time::Duration;

use allfuse::harness::Producer;
use allfuse::{
    Backend, Broadcast, Buffer, Call, Communicator, Config, Device, DeviceAddress, Graph, Plan,
    Result, Strategy, Stream, TransportKind,
};
use allfuse_reference::{Format, Problem};
use itertools::{Itertools, iproduct};

use super::{Job, STRATEGIES, turn};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Eager,
    Graph,
}

impl Mode {
    pub const ALL: [Self; 2] = [Self::Eager, Self::Graph];
}

pub struct Rank {
    pub index: usize,
    pub communicator: Communicator,
    pub stream: Stream,
    producer: Producer,
}

impl Rank {
    pub fn launch(&self, call: &Call) -> Result<()> {
        // SAFETY: tests pass staged tensors, whose drop waits for the stream, or expect a refusal.
        unsafe { self.communicator.launch(call, self.stream.raw()) }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: tests drop their buffers before their group, and do not suspend it.
        unsafe { self.communicator.allocate(&self.stream, bytes) }
    }

    /// Queues a kernel that lets the next one start at once, and copies only after `delay`.
    pub fn copy_late(
        &self,
        from: DeviceAddress,
        to: DeviceAddress,
        bytes: usize,
        delay: Duration,
    ) -> Result<()> {
        // SAFETY: tests pass buffers of this stream that are at least that long.
        unsafe { self.producer.copy(from, to, bytes, delay, self.stream.raw()) }
    }

    /// Makes this rank late for its next call.
    pub fn delay(&self, delay: Duration) -> Result<()> {
        self.copy_late(0, 0, 0, delay)
    }
}

pub struct Group {
    pub ranks: Vec<Rank>,
}

impl Group {
    pub fn connect(devices: &[Device], config: &Config) -> Self {
        turn::compile_aside(config, devices);
        let communicators = Communicator::connect_all(config, devices).unwrap();
        let rank = |(communicator, device): (Communicator, &Device)| Rank {
            index: communicator.rank(),
            communicator,
            stream: device.stream().unwrap(),
            producer: Producer::new(device).unwrap(),
        };
        Self { ranks: communicators.into_iter().zip_eq(devices).map(rank).collect() }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Rank 0's communicator, for the queries that every rank answers alike.
    pub fn communicator(&self) -> &Communicator {
        &self.ranks[0].communicator
    }

    /// The strategies that this group's plans can have. No plan through host memory is called `Pull`.
    pub fn strategies(&self) -> Vec<Strategy> {
        let is_host = self.communicator().transport().kind == TransportKind::Host;
        STRATEGIES.into_iter().filter(|&it| !(is_host && it == Strategy::Pull)).collect()
    }

    /// A fused job on random values, which differ for each seed and shape.
    pub fn job(&self, format: Format, tokens: usize, hidden: usize, seed: usize) -> Job {
        let seed = (seed << 40 ^ tokens << 20 ^ hidden) as u64;
        let (ranks, elements) = (self.size(), self.size() * tokens * hidden);
        Job::new(turn::aside(elements, || Problem::random(format, ranks, tokens, hidden, seed)))
    }

    /// False if running this plan would only repeat the test's `cpu_unicast` twin: the group is
    /// emulated and has multicast, and the plan does not use it.
    pub fn is_worth_running(&self, plan: Plan) -> bool {
        let communicator = self.communicator();
        communicator.device().backend() != Backend::Cpu
            || communicator.transport().broadcast != Broadcast::Multicast
            || plan.broadcast() == Broadcast::Multicast
    }

    /// Has the other ranks skip a call that `rank` has refused, so that all stay in step.
    pub fn skip_beside(&self, rank: usize) {
        self.ranks
            .iter()
            .filter(|it| it.index != rank)
            .for_each(|it| it.communicator.skip(&it.stream));
    }

    /// Queues some steps on every rank and waits for them.
    pub fn perform(&self, mode: Mode, steps: usize, queue: impl Fn(&Rank, usize) -> Result<()>) {
        let graphs = (mode == Mode::Graph)
            .then(|| self.capture(|rank| (0..steps).try_for_each(|step| queue(rank, step))));
        match &graphs {
            Some(graphs) => self.replay(graphs),
            // Step by step, so that no rank's queue fills up before its peers have begun.
            None => (0..steps).for_each(|step| self.on_each(|rank| queue(rank, step))),
        }
        self.finish();
    }

    /// Runs each group's calls as a busy process would: the ranks start the groups in different orders,
    /// and every other call is on a second stream. The groups need `Config::issue_order`.
    pub fn perform_crosswise(
        groups: &[Self; 2],
        steps: usize,
        call: impl Fn(usize, &Rank, usize) -> Call,
    ) {
        let second_stream = |rank: &Rank| rank.communicator.device().stream().unwrap();
        let streams = groups.each_ref().map(|it| it.ranks.iter().map(second_stream).collect_vec());
        turn::throughout(|| {
            for (step, turn, index) in iproduct!(0..steps, 0..2, 0..groups[0].size()) {
                let which = (turn + index) % 2;
                let rank = &groups[which].ranks[index];
                let stream = [&rank.stream, &streams[which][index]][step % 2];
                // SAFETY: the tensors are staged, and this function waits for the streams.
                unsafe { rank.communicator.launch(&call(which, rank, step), stream.raw()) }
                    .unwrap();
            }
            streams.iter().flatten().for_each(|stream| stream.synchronize().unwrap());
        });
        groups.iter().for_each(Self::finish);
    }

    pub fn on_each(&self, queue: impl Fn(&Rank) -> Result<()>) {
        turn::throughout(|| self.ranks.iter().try_for_each(queue)).unwrap();
    }

    pub fn capture(&self, queue: impl Fn(&Rank) -> Result<()>) -> Vec<Graph> {
        let capture = |rank: &Rank| rank.stream.capture(|| queue(rank)).unwrap();
        turn::throughout(|| self.ranks.iter().map(capture).collect())
    }

    pub fn replay(&self, graphs: &[Graph]) {
        // SAFETY: tests keep the staged tensors for as long as the graphs.
        self.on_each(|rank| unsafe { graphs[rank.index].launch(&rank.stream) });
    }

    /// Waits for every rank. None may have given up.
    pub fn finish(&self) {
        self.on_each(|rank| rank.stream.synchronize());
        for rank in &self.ranks {
            if let Err(fault) = rank.communicator.status() {
                panic!("rank {} of {}: {fault}", rank.index, self.size());
            }
        }
    }
}
