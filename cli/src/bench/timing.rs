//! Replays every rank's graph at once and takes the time.

use std::time::Duration;

use allfuse::harness::{
    Flush, Gate, MOST_COPIED_CALLS, Producer, each_on_a_thread, replay_ungated,
};
use allfuse::{Buffer, Cache, Graph};
use anyhow::Result;

use crate::task::tile;
use crate::team::{Rank, Team};

/// How much is run for one figure.
#[derive(Clone, Copy)]
pub struct Method {
    /// The number of calls in a graph.
    pub calls: usize,
    warm_ups: usize,
    replays: usize,
    /// The microseconds of one flush, which are taken off each call's time.
    flush_micros: f64,
    replay: fn(&Rig, &mut [Graph]) -> Result<Duration>,
}

/// The least time that is printed. Noise can make a call seem to add nothing to a flush.
const LEAST_MICROS: f64 = 0.001;

impl Method {
    /// The emulator runs just enough to exercise the method.
    pub const EMULATED: Self =
        Self { calls: 2, warm_ups: 1, replays: 3, flush_micros: 0.0, replay: behind_gates };

    /// The method of the published figures, by which the other libraries are timed too.
    pub fn on_gpu(calls: usize) -> Self {
        Self { calls, warm_ups: 2, replays: 7, flush_micros: 0.0, replay: behind_gates }
    }

    /// The number of calls in a graph of the published figures.
    pub fn calls_for(tokens: usize) -> usize {
        match tokens {
            ..=64 => 120,
            65..=256 => 36,
            _ => 6,
        }
    }

    /// The method for calls through the copy engines.
    pub fn for_copies(self) -> Self {
        Self { calls: MOST_COPIED_CALLS, replay: on_threads, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Time {
    /// Microseconds a call.
    pub micros: f64,
    /// How many replays `micros` is the median of. With none, it is the best warm-up.
    pub replays: usize,
}

/// A rank with the kernels that timing needs.
pub struct Station<'a> {
    pub rank: &'a Rank,
    producer: Producer,
    gate: Gate,
    /// With a cold cache, the kernel that flushes it and the memory which that kernel reads.
    flush: Option<(Flush, Buffer<u8>)>,
}

impl Station<'_> {
    /// Queues this rank's part of a flush, if the cache is to be cold.
    pub fn flush(&self) -> allfuse::Result<()> {
        let Some((flush, memory)) = &self.flush else { return Ok(()) };
        // SAFETY: the buffer has the size that the flush asked for, and dropping it waits for the stream.
        unsafe { flush.launch(memory.address(), self.rank.stream.raw()) }
    }

    /// Whether the producer kernel can copy this many bytes, or from this offset.
    pub fn can_copy(bytes: usize) -> bool {
        bytes.is_multiple_of(16)
    }

    /// # Safety
    /// The ranges must lie apart, in buffers of the rank's stream.
    unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> allfuse::Result<()> {
        // SAFETY: the caller's promise. Dropping a buffer waits for its stream.
        unsafe { self.producer.copy(from, to, bytes, Duration::ZERO, self.rank.stream.raw()) }
    }

    /// Queues copies of `block` until they fill `to` from the offset `start` to its end.
    pub fn fill(&self, to: &Buffer<u8>, start: usize, block: &Buffer<u8>) -> allfuse::Result<()> {
        (start..to.len()).step_by(block.len()).try_for_each(|offset| {
            let bytes = block.len().min(to.len() - offset);
            // SAFETY: both buffers have that many bytes there.
            unsafe { self.copy(block.address(), to.address() + offset as u64, bytes) }
        })
    }

    /// A buffer of `len` bytes that repeats `block`. Where it can, only the block crosses the bus.
    pub fn repeat(&self, block: &[u8], len: usize) -> Result<Buffer<u8>> {
        let stream = &self.rank.stream;
        if block.is_empty() {
            return Ok(stream.zeros(len)?);
        }
        if len <= block.len() || ![len, block.len()].into_iter().all(Self::can_copy) {
            return Ok(stream.upload(&tile(block, len))?);
        }
        let buffer = stream.zeros(len)?;
        self.fill(&buffer, 0, &stream.upload(block)?)?;
        Ok(buffer)
    }

    /// Reads a buffer from the offset `start` to its end. Only those bytes cross the bus.
    pub fn read(&self, buffer: &Buffer<u8>, start: usize) -> allfuse::Result<Vec<u8>> {
        if start == 0 {
            return buffer.read();
        }
        let tail = self.rank.stream.zeros(buffer.len() - start)?;
        // SAFETY: both buffers have that many bytes there.
        unsafe { self.copy(buffer.address() + start as u64, tail.address(), tail.len()) }?;
        tail.read()
    }
}

/// A station for each rank of a team.
pub struct Rig<'a> {
    pub team: &'a Team,
    pub stations: Vec<Station<'a>>,
}

impl<'a> Rig<'a> {
    pub fn new(team: &'a Team, cache: Cache) -> Result<Self> {
        let devices =
            Vec::from_iter(team.ranks.iter().map(|rank| rank.communicator.device().clone()));
        let stations = each_on_a_thread(&team.ranks, |rank| {
            let device = rank.communicator.device();
            let flush = (cache == Cache::Cold).then(|| {
                let flush = Flush::new(device, &devices)?;
                rank.stream.zeros(flush.bytes()).map(|memory| (flush, memory))
            });
            let flush = flush.transpose()?;
            let (producer, gate) = (Producer::new(device)?, Gate::new(device)?);
            anyhow::Ok(Station { rank, producer, gate, flush })
        })?;
        Ok(Self { team, stations })
    }

    /// Times the flushes by themselves, and returns a method that leaves their time out.
    pub fn discount_flushes(&self, method: Method) -> Result<Method> {
        if self.stations[0].flush.is_none() {
            return Ok(method);
        }
        let mut graphs = each_on_a_thread(&self.stations, |station| {
            let flushes = || (0..method.calls).try_for_each(|_| station.flush());
            station.rank.stream.capture(flushes)
        })?;
        Ok(Method { flush_micros: self.time(&mut graphs, method, f64::INFINITY)?.micros, ..method })
    }

    /// Times one graph per rank. Stops after the warm-ups if each is over `give_up` microseconds.
    pub fn time(&self, graphs: &mut [Graph], method: Method, give_up: f64) -> Result<Time> {
        let mut sorted_micros = |count| {
            let micros = |time: Duration| {
                let each = time.as_secs_f64() * 1e6 / method.calls as f64;
                (each - method.flush_micros).max(LEAST_MICROS)
            };
            let times = (0..count).map(|_| (method.replay)(self, graphs).map(micros));
            let mut times = times.collect::<Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            anyhow::Ok(times)
        };
        let warm = sorted_micros(method.warm_ups)?[0];
        if warm > give_up {
            return Ok(Time { micros: warm, replays: 0 });
        }
        let Method { replays, .. } = method;
        Ok(Time { micros: sorted_micros(replays)?[replays / 2], replays })
    }
}

fn behind_gates(rig: &Rig, graphs: &mut [Graph]) -> Result<Duration> {
    let ranks = rig.stations.iter().zip(&*graphs);
    let ranks = Vec::from_iter(ranks.map(|(own, graph)| (&own.gate, &own.rank.stream, graph)));
    // SAFETY: the buffers that the graphs use outlive this wait for them.
    let time = unsafe { Gate::replay(&ranks) }?;
    rig.team.finish().map(|()| time)
}

fn on_threads(rig: &Rig, graphs: &mut [Graph]) -> Result<Duration> {
    let times = each_on_a_thread(rig.team.ranks.iter().zip(graphs), |(rank, graph)| {
        // SAFETY: the buffers that the graphs use outlive this wait for them.
        unsafe { replay_ungated(&rank.stream, graph) }
    })?;
    rig.team.finish().map(|()| times.into_iter().max().unwrap_or_default())
}
