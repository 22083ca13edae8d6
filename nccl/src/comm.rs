//! One rank of a communicator.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use allfuse::{
    Bootstrap, Communicator, Config, DType, Factor, Monitor, RawStream, Stream, bootstrap,
};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::backend::ClientDevice;
use crate::error::{Error, Result};
use crate::{log, settings};

pub(crate) type Channel = Box<dyn Bootstrap + Send>;

pub(crate) struct Comm {
    /// Suspending and resuming lock it for writing.
    communicator: RwLock<Communicator>,
    /// These answer without that lock, which a suspension holds while it waits for the peers.
    monitor: Monitor,
    rank: usize,
    world_size: usize,
    /// The results of `ncclRedOpCreatePreMulSum`, by their numbers.
    pub factors: Mutex<BTreeMap<u32, (DType, Factor)>>,
    /// The emulator's stream, since it ignores the client's. Each call on it is waited for.
    own_stream: Option<Mutex<Stream>>,
    fault_report: Arc<Once>,
    is_finalized: AtomicBool,
    /// The bootstrap, the settings and the device are kept for splits.
    pub channel: Mutex<Channel>,
    pub config: Config,
    pub device: ClientDevice,
}

impl Comm {
    /// Waits for the other ranks.
    pub(crate) fn connect(
        device: ClientDevice,
        config: Config,
        mut channel: Channel,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Self> {
        log::print_warnings();
        let opened = device.open();
        let own_stream = device.streams().is_none().then(|| opened.stream()).transpose()?;
        let (rank, size) = (channel.rank(), channel.world_size());
        let communicator =
            Communicator::connect(&config, &opened, &mut cancellable(&mut channel, is_cancelled))?;
        let fault_report = Arc::new(Once::new());
        let once = Arc::clone(&fault_report);
        communicator.on_fault(move |report| once.call_once(|| print_fault(rank, &report.fault)))?;
        if settings::is_verbose() {
            let (version, transport) = (env!("CARGO_PKG_VERSION"), communicator.transport());
            log::print(&format!("{version}, rank {rank} of {size} on {opened}, {transport}"));
        }
        Ok(Self {
            monitor: communicator.monitor(),
            communicator: RwLock::new(communicator),
            rank,
            world_size: size,
            factors: Mutex::default(),
            own_stream: own_stream.map(Mutex::new),
            fault_report,
            is_finalized: AtomicBool::new(false),
            channel: Mutex::new(channel),
            config,
            device,
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn world_size(&self) -> usize {
        self.world_size
    }

    pub(crate) fn communicator(&self) -> RwLockReadGuard<'_, Communicator> {
        self.communicator.read()
    }

    /// Takes a step with the other ranks, such as suspending.
    pub(crate) fn together(
        &self,
        is_cancelled: &dyn Fn() -> bool,
        step: impl FnOnce(&mut Communicator, &mut dyn Bootstrap) -> allfuse::Result<()>,
    ) -> Result<()> {
        let channel = &mut self.channel.lock();
        Ok(step(&mut self.communicator.write(), &mut cancellable(channel, is_cancelled))?)
    }

    /// Has `launch` queue its work on `stream` of a GPU, or run it to its end on the emulator.
    pub(crate) fn launch(
        &self,
        stream: RawStream,
        launch: impl FnOnce(&Communicator, RawStream) -> allfuse::Result<()>,
    ) -> Result<()> {
        let own_stream = self.own_stream.as_ref().map(Mutex::lock);
        let launched =
            launch(&self.communicator(), own_stream.as_ref().map_or(stream, |own| own.raw()));
        let ended = own_stream.map_or(Ok(()), |own| own.synchronize());
        self.status().and(Ok(launched.and(ended)?))
    }

    /// Counts a call that this rank will not make on `stream`.
    ///
    /// # Safety
    /// `stream` is live.
    pub(crate) unsafe fn skip(&self, stream: RawStream) {
        let stream = match &self.own_stream {
            Some(own) => Ok(own.lock().clone()),
            // SAFETY: the caller's promise.
            None => unsafe { self.communicator().device().borrow_stream(stream) },
        };
        stream.map_or_else(|_| self.abort(), |stream| self.communicator().skip(&stream));
    }

    /// Returns any fault. Prints a new one too, since the client may exit before the callback runs.
    pub(crate) fn status(&self) -> Result<()> {
        let print = |fault: &allfuse::Error| {
            self.fault_report.call_once(|| print_fault(self.rank(), fault))
        };
        Ok(self.monitor.status().inspect_err(print)?)
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        self.status()?;
        // Relaxed: pairs with the store in `finalize`, and publishes no other data.
        match self.is_finalized.load(Ordering::Relaxed) {
            true => Err(Error::usage("the communicator has been finalized")),
            false => Ok(()),
        }
    }

    /// Refuses new calls, and waits for those that are queued unless `is_cancelled`.
    pub(crate) fn finalize(&self, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        // Relaxed: `check_usable` reads the flag, which publishes no other data.
        self.is_finalized.store(true, Ordering::Relaxed);
        while !self.communicator().is_idle()? && !is_cancelled() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.status()
    }

    /// Ends this rank's waits. It takes no lock, so a call may be under way on another thread.
    pub(crate) fn abort(&self) {
        // Print an earlier fault, but not the abort, which the client has asked for.
        let _ = self.status();
        self.fault_report.call_once(|| ());
        self.monitor.abort();
    }
}

fn cancellable<'a>(channel: &'a mut Channel, is_cancelled: &'a dyn Fn() -> bool) -> impl Bootstrap {
    let (rank, size) = (channel.rank(), channel.world_size());
    bootstrap::from_fn(rank, size, move |mine: &[u8], timeout| {
        channel.all_gather_unless(is_cancelled, mine, timeout)
    })
}

fn print_fault(rank: usize, fault: &dyn std::fmt::Display) {
    log::print(&format!("rank {rank}'s communicator has failed: {fault}"));
}
