//! Memory that the peers can read directly: a region after each rank's workspace.
//!
//! A workspace in host memory is no place for tensors. The region then stays on the device, where
//! no peer reads it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use super::Communicator;
use crate::call::Operand;
use crate::fault::header::MAX_PAGES;
use crate::plan::RegisteredInput;
use crate::platform::sharing::{Held, Sharing};
use crate::setup::LocalMemory;
use crate::{Buffer, Call, DeviceAddress, Error, Result, Stream};

const ALIGNMENT: usize = 256;

/// A rank's registered memory, handed out in pages.
pub(super) struct Registry {
    start: usize,
    page_bytes: usize,
    pages: usize,
    free: Arc<Mutex<RangeAllocator<usize>>>,
    has_lent_memory: AtomicBool,
    /// The region, if it does not follow the workspace.
    pub local: Option<LocalMemory>,
}

impl Registry {
    pub(super) fn new(workspace_bytes: usize, bytes: usize) -> Self {
        let page_bytes = bytes.div_ceil(MAX_PAGES).next_multiple_of(ALIGNMENT).max(ALIGNMENT);
        let pages = bytes.div_ceil(page_bytes);
        let free = Arc::new(Mutex::new(RangeAllocator::new(0..pages)));
        let start = workspace_bytes.next_multiple_of(ALIGNMENT);
        Self {
            start,
            page_bytes,
            pages,
            free,
            has_lent_memory: AtomicBool::new(false),
            local: None,
        }
    }

    /// Takes the region out of the window. No input in it counts as registered from then on.
    pub(super) fn keep_on_device(&mut self, sharing: Arc<dyn Sharing>) -> Result<()> {
        self.local =
            (self.pages > 0).then(|| LocalMemory::new(sharing, self.bytes())).transpose()?;
        Ok(())
    }

    /// Whether [`Communicator::allocate`] has ever handed any out.
    pub(super) fn has_lent_memory(&self) -> bool {
        // Relaxed: those who act on it have the communicator to themselves.
        self.has_lent_memory.load(Ordering::Relaxed)
    }

    pub(super) fn bytes(&self) -> usize {
        self.pages * self.page_bytes
    }

    /// Of the rank's part of the window, from the start of the workspace.
    pub(super) fn end(&self) -> usize {
        self.start + if self.local.is_some() { 0 } else { self.bytes() }
    }

    /// What lies in the window, from the start of the workspace.
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.end()
    }

    pub(super) fn first_page(&self) -> Option<RegisteredInput> {
        (!self.range().is_empty()).then_some(RegisteredInput { page: 0, offset: self.start as u32 })
    }

    /// Where the call's input lies, if it starts a page and ends within the region.
    pub(super) fn find_input(
        &self,
        call: &Call,
        workspace: DeviceAddress,
    ) -> Option<RegisteredInput> {
        let offset =
            call.address(Operand::Input).checked_sub(workspace + self.start as u64)? as usize;
        let room = self.range().len().checked_sub(offset)?;
        let shape = call.recipe().extent.shape();
        let fits = (1..=room).contains(&(shape.tokens * shape.row_bytes()));
        (fits && offset.is_multiple_of(self.page_bytes) && call.recipe().has_contiguous_addend())
            .then(|| RegisteredInput {
                page: (offset / self.page_bytes) as u32,
                offset: (self.start + offset) as u32,
            })
    }
}

impl Communicator {
    /// Allocates `len` zeroed elements of registered memory, which
    /// [`Config::registered_bytes`](crate::Config::registered_bytes) set aside.
    ///
    /// With [`Strategy::Pull`](crate::Strategy::Pull), peers read a call's input straight from the
    /// start of such a buffer. Once the call has completed on this rank's stream, the buffer may be
    /// overwritten. Every rank must allocate and drop the same buffers in the same order.
    ///
    /// With [`TransportKind::Host`](crate::TransportKind::Host) it is device memory all the same,
    /// and calls treat it as any other input.
    ///
    /// # Safety
    /// The buffer must not be used while the communicator is suspended, except by a graph's calls,
    /// which then end in a fault. Suspending loses its contents. It keeps its memory past the
    /// communicator's drop, and must itself outlive work on other streams than its own.
    pub unsafe fn allocate<T: Pod>(&self, stream: &Stream, len: usize) -> Result<Buffer<T>> {
        self.check_awake()?;
        if stream.device != *self.device() {
            return Err(Error::StreamMisuse { reason: "the stream is another device's" });
        }
        let Registry { page_bytes, ref free, .. } = self.registry;
        let bytes = len.saturating_mul(size_of::<T>());
        let mut allocator = free.lock();
        let pages = allocator.allocate_range(bytes.div_ceil(page_bytes).max(1)).map_err(|_| {
            Error::RegisteredMemory { bytes, free: allocator.total_available() * page_bytes }
        })?;
        drop(allocator);
        // Relaxed: see `has_lent_memory`.
        self.registry.has_lent_memory.store(true, Ordering::Relaxed);

        let address = self.registered_start() + (pages.start * page_bytes) as u64;
        let (free, estate) = (Arc::clone(free), Arc::clone(&self.estate));
        let memory = Box::new(Held::infallible(address, move || {
            free.lock().free_range(pages);
            // Until now the estate has kept the pages mapped, even after the communicator's drop.
            drop(estate);
        }));
        // SAFETY: the pages hold that many bytes, rounded up to words.
        unsafe { stream.queue.fill(address, 0, bytes.div_ceil(size_of::<u32>())) }?;
        Ok(Buffer::in_memory(stream, memory, len))
    }

    /// Where two registered inputs of this size could lie: apart, if there is room.
    pub(crate) fn registered_pair(&self, bytes: usize) -> [DeviceAddress; 2] {
        let next = bytes.next_multiple_of(self.registry.page_bytes);
        let second = if next + bytes <= self.registry.bytes() { next } else { 0 };
        [0, second].map(|offset| self.registered_start() + offset as u64)
    }

    fn registered_start(&self) -> DeviceAddress {
        let Registry { local, start, .. } = &self.registry;
        local.as_ref().map_or(self.workspace() + *start as u64, LocalMemory::address)
    }

    pub(super) fn workspace(&self) -> DeviceAddress {
        self.memory.window().of_rank(self.engine.rank)
    }
}
