//! Starts every rank's work at one moment.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::harness::GateArgs;
use itertools::Itertools;
use parking_lot::Mutex;

use super::load;
use crate::deadline::Deadline;
use crate::platform::{HostWords, Kernel, LaunchShape};
use crate::threads::{Ticker, ticker};
use crate::{Communicator, Device, Error, Graph, Interconnect, Plan, Result, Stream};

/// Holds a stream while the host queues work on every rank, so that launch skew is not timed.
pub struct Gate {
    kernel: Box<dyn Kernel>,
    latch: Arc<Latch>,
    /// Opens the gate at its deadline. The kernel cannot time itself: a GPU runs on while its host
    /// is paused, and would start one rank's calls before the others' were queued.
    _timer: Ticker,
    device: Device,
}

struct Latch {
    word: HostWords,
    /// The deadline of the last hold.
    deadline: Mutex<Option<Deadline>>,
}

impl Latch {
    fn open(&self) {
        // Relaxed: the gate kernel polls this word, which guards no other data.
        self.word.at(0).store(0, Ordering::Relaxed);
    }

    fn open_if_overdue(&self) {
        // The lock is held while opening, so that an old deadline cannot end a new hold.
        if let Some(deadline) = &mut *self.deadline.lock()
            && deadline.next_wait().is_none()
        {
            self.open();
        }
    }
}

impl Gate {
    /// A gate that nobody opens opens by itself after this long.
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    /// A gate for the streams of one device.
    pub fn new(device: &Device) -> Result<Self> {
        let word = HostWords::new(&*device.0, size_of::<u32>() as u32)?;
        let latch = Arc::new(Latch { word, deadline: Mutex::new(None) });
        let (kernel, timed) = (load(device, "gate")?, Arc::clone(&latch));
        let _timer = ticker("gate", move || timed.open_if_overdue())?;
        Ok(Self { kernel, latch, _timer, device: device.clone() })
    }

    /// Closes the gate and makes the stream wait at it.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        self.hold_for(stream, Self::TIMEOUT)
    }

    fn hold_for(&self, stream: &Stream, timeout: Duration) -> Result<()> {
        // `Drop` waits only for this device's streams before it frees the latch.
        if stream.device != self.device {
            return Err(Error::StreamMisuse { reason: "the stream is another device's" });
        }
        *self.latch.deadline.lock() = Some(Deadline::after(timeout));
        self.latch.word.reset();
        let args = GateArgs { latch: self.latch.word.address() };
        let shape =
            LaunchShape { clusters: 1, cluster_size: 1, block_threads: WARP_SIZE, pdl: false };
        // SAFETY: `Drop` keeps the latch until the kernel has ended. The stream is live.
        unsafe { self.kernel.launch(shape, &args, stream.raw()) }
    }

    /// Lets the stream go on.
    pub fn open(&self) {
        self.latch.open();
    }

    /// Replays each rank's graph behind its gate, waits for all, and returns the slowest one's time.
    ///
    /// # Safety
    /// As for [`Graph::launch`].
    pub unsafe fn replay(ranks: &[(&Self, &Stream, &Graph)]) -> Result<Duration> {
        let mut spans = Vec::with_capacity(ranks.len());
        for (gate, stream, graph) in ranks {
            gate.hold(stream)?;
            let start = stream.record()?;
            // SAFETY: the caller's promise.
            unsafe { graph.launch(stream) }?;
            spans.push((start, stream.record()?));
        }
        ranks.iter().for_each(|(gate, ..)| gate.open());
        ranks.iter().try_for_each(|(_, stream, _)| stream.synchronize())?;
        spans.iter().try_fold(Duration::ZERO, |most, (start, end)| Ok(end.since(start)?.max(most)))
    }
}

/// The most calls through the copy engines in a timed graph. Each is a dozen operations or more, and the
/// driver blocks a thread whose stream is full.
pub const MOST_COPIED_CALLS: usize = 2;

/// The most bytes that all ranks' copy engines fetch in one such call, for its graph to fit in a stream.
const MOST_COPIED_BYTES: usize = 192 << 20;

/// Whether a plan can be timed on an input of `bytes`. The launch of a graph that overfills its stream
/// holds up those of the other ranks on its GPU, which it is waiting for. All ranks get the same answer.
pub fn can_time(communicator: &Communicator, plan: Plan, bytes: usize) -> bool {
    let (ranks, transport) = (communicator.world_size(), communicator.transport());
    let share_a_gpu = |(a, b)| transport.interconnect(a, b) == Some(Interconnect::SameGpu);
    !plan.uses_copy_engines()
        || bytes * ranks * (ranks - 1) <= MOST_COPIED_BYTES
        || !(0..ranks).tuple_combinations().any(share_a_gpu)
}

/// Times one rank's graph without a gate, behind which its launch could block. Every rank needs a thread of
/// its own. An untimed replay brings them into step.
///
/// # Safety
/// As for [`Graph::launch`].
pub unsafe fn replay_ungated(stream: &Stream, graph: &Graph) -> Result<Duration> {
    // SAFETY: the caller's promise.
    let replay = || unsafe { graph.launch(stream) };
    // With two replays queued, a rank of the same process could be kept from launching its first.
    replay().and_then(|()| stream.synchronize())?;
    let start = stream.record()?;
    let end = replay().and_then(|()| stream.record())?;
    stream.synchronize()?;
    end.since(&start)
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
        // The kernel must end before the latch is freed. A failed device runs no kernels.
        let _ = self.device.0.synchronize();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Call, Config, CpuOptions, DType, Shape};

    #[test]
    fn long_copies_are_not_timed_among_ranks_of_one_gpu() {
        for (link, is_timed) in [(Interconnect::SameGpu, false), (Interconnect::Pcie, true)] {
            let devices = [(); 2].map(|()| Device::cpu(CpuOptions::new().interconnect(link)));
            let config = Config::new(DType::F32).plain_only().copy_engines();
            let rank = &Communicator::connect_all(&config, &devices).unwrap()[0];
            let plans = rank.plans(&Call::all_reduce(Shape::new(1, 64, DType::F32), 0, 0)).unwrap();
            assert!(plans.iter().all(|&plan| can_time(rank, plan, 1 << 20)));
            assert_eq!(plans.iter().all(|&plan| can_time(rank, plan, 1 << 30)), is_timed);
        }
    }

    #[test]
    fn a_gate_that_nobody_opens_opens_at_its_deadline() {
        let device = Device::cpu(CpuOptions::new());
        let (gate, stream) = (Gate::new(&device).unwrap(), device.stream().unwrap());
        for _ in 0..2 {
            let (start, timeout) = (std::time::Instant::now(), Duration::from_millis(50));
            gate.hold_for(&stream, timeout).unwrap();
            stream.synchronize().unwrap();
            assert!(start.elapsed() >= timeout);
        }
    }
}
