//! Who serves a communicator that NVIDIA's NCCL has made.
//!
//! Only NCCL can find ranks on other hosts, so with `ALLFUSE_NCCL` it makes every communicator, and the
//! client holds NCCL's own handle. The ranks then compare their hosts through it. If they have one,
//! allfuse connects too and takes over the calls, and NCCL keeps the functions that allfuse lacks.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfuse::bootstrap::{Rendezvous, UniqueId};
use allfuse::{Buffer, Config};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::backend::ClientDevice;
use crate::comm::Comm;
use crate::error::{Code, Error, Result};
use crate::handles::Handle;
use crate::lifetime::Lifetime;
use crate::nvidia::{self, Nvidia, call};
use crate::{log, settings};

const NCCL_UINT8: u32 = 1;
const POLL_EVERY: Duration = Duration::from_millis(1);

/// The buffers of past adoptions, each with its context's id. Freeing one would wait for every running kernel.
static SPARES: Mutex<Vec<(u64, Buffer<u8>)>> = Mutex::new(Vec::new());

/// One of NCCL's communicators, while the client has yet to use it.
pub(crate) struct Adoption<'a> {
    pub nvidia: &'a Nvidia,
    pub handle: Handle,
    pub lifetime: &'a Arc<Lifetime>,
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl Adoption<'_> {
    /// Waits for NCCL's set-up, and then gives the communicator to allfuse or leaves it to NCCL.
    pub(crate) fn run(&self, config: Config) -> Result<()> {
        let Self { nvidia, handle, .. } = *self;
        self.settle()?;
        let (mut rank, mut size, mut ordinal): (c_int, c_int, c_int) = (0, 0, 0);
        // SAFETY: the handle is live, and each query writes one integer.
        self.unless_aborted(|| unsafe {
            call!(nvidia, ncclCommUserRank(handle, &raw mut rank))?;
            call!(nvidia, ncclCommCount(handle, &raw mut size))?;
            call!(nvidia, ncclCommCuDevice(handle, &raw mut ordinal))
        })?;
        let (rank, size, device) = (rank as usize, size as usize, ClientDevice::numbered(ordinal)?);
        let mine = [&settings::host().to_ne_bytes()[..], UniqueId::new()?.as_bytes()].concat();
        let all = self.all_gather(&device, &mine, rank, size)?;
        let (hosts, ids): (Vec<_>, Vec<_>) =
            all.chunks(mine.len()).map(|bytes| bytes.split_at(size_of::<u64>())).unzip();
        let reason = if !hosts.iter().all_equal() {
            "its ranks span hosts".into()
        } else {
            let id = UniqueId::from_bytes(ids[0].try_into().expect("the rest is an id"));
            // A failure of set-up is one on every rank, so all leave the communicator to NCCL.
            let connected =
                Rendezvous::with_id(&id, rank, size).map_err(Error::from).and_then(|channel| {
                    Comm::connect(device, config, Box::new(channel), self.is_cancelled)
                });
            match connected {
                Ok(comm) => {
                    self.lifetime.fill(comm);
                    return Ok(());
                }
                Err(error) if (self.is_cancelled)() || error.code == Code::RemoteError => {
                    return Err(error);
                }
                Err(error) => error.message,
            }
        };
        if settings::is_verbose() {
            log::print(&format!("rank {rank} of {size} is served by NVIDIA's NCCL: {reason}"));
        }
        self.lifetime.leave_to_nvidia();
        Ok(())
    }

    /// Waits until a non-blocking communicator is no longer busy.
    pub(crate) fn settle(&self) -> Result<()> {
        loop {
            let mut state: c_int = 0;
            // SAFETY: the handle is live, and the query writes one integer.
            self.unless_aborted(|| unsafe {
                call!(self.nvidia, ncclCommGetAsyncError(self.handle, &raw mut state))
            })?;
            match nvidia::check("set-up", state) {
                Err(error) if error.code == Code::InProgress => std::thread::sleep(POLL_EVERY),
                outcome => return outcome,
            }
        }
    }

    fn all_gather(
        &self,
        device: &ClientDevice,
        mine: &[u8],
        rank: usize,
        size: usize,
    ) -> Result<Vec<u8>> {
        let (bytes, context) = (mine.len() * size, device.context_id()?);
        let fits = |(id, buffer): &mut (u64, Buffer<u8>)| *id == context && buffer.len() >= bytes;
        let spare = SPARES.lock().extract_if(.., fits).next().map(|(_, buffer)| buffer);
        let new = || device.open().stream()?.zeros(bytes.next_power_of_two());
        // After a failure NCCL may still use the buffer and its stream, so they are leaked.
        let mut buffer = ManuallyDrop::new(spare.map_or_else(new, Ok)?);
        let mut all = mine.repeat(size);
        all.resize(buffer.len(), 0);
        buffer.write(&all)?;

        let (start, stream) = (buffer.address(), buffer.stream().raw().as_ptr().cast::<c_void>());
        let own = start + (rank * mine.len()) as u64;
        // SAFETY: the handle is live, and the buffer and its stream are never freed.
        let queue = || unsafe {
            call!(
                self.nvidia,
                ncclAllGather(own, start, mine.len(), NCCL_UINT8, self.handle, stream)
            )
        };
        // On a new thread the CUDA runtime, which NCCL calls, would make a context on GPU 0.
        match self.unless_aborted(|| device.enter(queue)) {
            Err(error) if error.code == Code::InProgress => self.settle(),
            queued => queued,
        }?;
        let (start, timeout) = (Instant::now(), settings::timeout()?);
        while !buffer.stream().synchronize_within(POLL_EVERY)? {
            self.settle()?;
            if start.elapsed() > timeout {
                return Err(Error::new(Code::RemoteError, "a rank has not named its host in time"));
            }
        }
        self.settle()?;
        let all = buffer.read()?[..bytes].to_vec();
        SPARES.lock().push((context, ManuallyDrop::into_inner(buffer)));
        Ok(all)
    }

    /// Uses NCCL's handle, which an abort on another thread would free.
    fn unless_aborted(&self, use_handle: impl FnOnce() -> Result<()>) -> Result<()> {
        let _in_use = self.lifetime.nvidias_handle.lock();
        if (self.is_cancelled)() {
            return Err(Error::new(Code::RemoteError, "the set-up was aborted"));
        }
        use_handle()
    }
}
