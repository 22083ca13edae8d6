//! The device memory that only its own rank touches: settings, tickets, turns and inboxes.

use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::abi::epoch::{HAS_RUN, NOBODYS_TURN};
use allfuse_kernels::abi::kernel::MAX_CHANNELS;
use allfuse_kernels::abi::layout::private;
use bytemuck::Pod;

use crate::platform::{Class, Memory, Pool, Queue, Shared};
use crate::{DeviceAddress, Result, Stream};

/// A rank's private memory. No kernel may be running while the host writes all of it.
#[derive(Clone)]
pub(super) struct PrivateMemory {
    memory: Arc<dyn Memory>,
    bytes: usize,
    queue: Arc<dyn Queue>,
    settings: Settings,
}

/// The values in the private memory that kernels only read.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub host_page: DeviceAddress,
    pub lock: DeviceAddress,
    pub owner_id: u32,
    pub timeout: Duration,
}

impl PrivateMemory {
    pub(super) fn new(stream: &Stream, bytes: usize, settings: Settings) -> Result<Self> {
        let memory = Pool::take(&*stream.device.0, Class::Device(bytes))?.into();
        Ok(Self { memory, bytes, queue: Arc::clone(&stream.queue), settings })
    }

    pub(super) fn address(&self) -> DeviceAddress {
        self.memory.address()
    }

    pub(super) fn address_of(&self, offset: u32) -> DeviceAddress {
        self.address() + u64::from(offset)
    }

    /// Keeps the memory allocated.
    pub(super) fn share(&self) -> Shared {
        Arc::new(Arc::clone(&self.memory))
    }

    /// Writes the starting state: each channel's first ticket has the turn, every call has the
    /// usual timeout, and the inboxes are empty.
    pub(super) fn initialise(&self) -> Result<()> {
        self.write_image(|_| ())
    }

    /// Makes a call that is replayed while suspended give up before it touches a workspace.
    pub(super) fn suspend(&self) -> Result<()> {
        self.write_image(|image| {
            put(image, private::UNMAPPED, private::SUSPENDED);
            close(image);
        })
    }

    /// Denies every later call its turn. Replays may be running meanwhile, but no eager call.
    pub(super) fn close_channels(&self) -> Result<()> {
        let mut image = self.read_image()?;
        close(&mut image);
        self.write_bytes(private::tickets(0), &image[private::tickets(0) as usize..])
    }

    pub(super) fn are_channels_closed(&self) -> Result<bool> {
        let image = self.read_image()?;
        let turn = |channel| get::<[u32; 2]>(&image, private::turn(channel));
        Ok((0..MAX_CHANNELS).all(|channel| turn(channel) == NOBODYS_TURN))
    }

    /// Keeps calls that give up away from the workspaces. The channels must be closed.
    pub(super) fn mark_dropped(&self) -> Result<()> {
        self.write(private::UNMAPPED, private::DROPPED)
    }

    /// How many blocks of eager calls have exited, modulo 2^31.
    pub(super) fn exits(&self) -> Result<u32> {
        let image = self.read_image()?;
        let exits = (0..MAX_CHANNELS).map(|channel| get(&image, private::exits(channel)));
        Ok(exits.fold(0, u32::wrapping_add))
    }

    /// Runs `calls`, which must have ended when it returns, under another timeout.
    pub(super) fn with_timeout(
        &self,
        timeout: Duration,
        calls: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.write(private::TIMEOUTS, [nanoseconds(timeout); 2])?;
        calls()?;
        self.write(private::TIMEOUTS, [nanoseconds(self.settings.timeout); 2])
    }

    /// Makes the next call count as the first, which waits for `timeout` instead of the usual time.
    pub(super) fn await_first_call(&self, timeout: Duration) -> Result<()> {
        self.write(private::TIMEOUTS, [self.settings.timeout, timeout].map(nanoseconds))?;
        self.write(private::turn(0), get::<u32>(&self.read_image()?, private::turn(0)) & !HAS_RUN)
    }

    /// Whether a call has run since [`Self::await_first_call`], to its end or to a fault.
    pub(super) fn has_run_a_call(&self) -> Result<bool> {
        let image = self.read_image()?;
        let word = |offset| get::<u32>(&image, offset);
        Ok(word(private::turn(0)) & HAS_RUN != 0 || word(private::LOST_CALLS) != 0)
    }

    /// Rewrites the memory, except the first word, the [`Tenant`](crate::platform::Tenant)'s.
    fn write_image(&self, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let Settings { host_page, lock, owner_id, timeout } = self.settings;
        let mut image = vec![0; self.bytes];
        put(&mut image, private::TIMEOUTS, [nanoseconds(timeout); 2]);
        put(&mut image, private::HOST_PAGE, host_page);
        put(&mut image, private::LOCK, lock);
        put(&mut image, private::OWNER_ID, owner_id);
        change(&mut image);
        self.write_bytes(private::REFUSALS, &image[private::REFUSALS as usize..])
    }

    /// Reads the memory, except the inboxes.
    fn read_image(&self) -> Result<Vec<u8>> {
        let mut image = vec![0; private::BYTES as usize];
        // SAFETY: the memory has at least `private::BYTES` bytes.
        unsafe { self.queue.read(self.address(), &mut image) }?;
        Ok(image)
    }

    fn write(&self, offset: u32, value: impl Pod) -> Result<()> {
        self.write_bytes(offset, bytemuck::bytes_of(&value))
    }

    fn write_bytes(&self, offset: u32, bytes: &[u8]) -> Result<()> {
        assert!(offset as usize + bytes.len() <= self.bytes);
        // SAFETY: the assertion keeps the bytes within the memory.
        unsafe { self.queue.write(self.address_of(offset), bytes) }
    }
}

fn close(image: &mut [u8]) {
    (0..MAX_CHANNELS).for_each(|channel| put(image, private::turn(channel), NOBODYS_TURN));
}

fn put(image: &mut [u8], offset: u32, value: impl Pod) {
    let bytes = bytemuck::bytes_of(&value);
    image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
}

fn get<T: Pod>(image: &[u8], offset: u32) -> T {
    bytemuck::pod_read_unaligned(&image[offset as usize..][..size_of::<T>()])
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
