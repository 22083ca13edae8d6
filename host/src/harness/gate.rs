//! Starts every rank's work at one moment.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::harness::GateArgs;
use parking_lot::Mutex;

use super::load;
use crate::deadline::Deadline;
use crate::platform::{HostWords, Kernel, LaunchShape};
use crate::threads::{Ticker, ticker};
use crate::{Device, Error, Graph, Result, Stream};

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
    use crate::CpuOptions;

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
