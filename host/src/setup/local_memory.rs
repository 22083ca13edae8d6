//! Device memory that no peer maps, and that keeps its addresses through suspending and resuming.

use std::sync::Arc;

use super::scratch;
use crate::Result;
use crate::platform::sharing::{HandleKind, Held, Sharing};

/// Mapped device memory. Unlike an ordinary allocation, it is freed without waiting for kernels.
pub(crate) struct LocalMemory {
    /// Of the memory, or of scratch while suspended. They must be dropped before the addresses.
    mappings: Vec<Held<()>>,
    addresses: Held<u64>,
    bytes: usize,
    sharing: Arc<dyn Sharing>,
}

impl LocalMemory {
    pub(crate) fn new(sharing: Arc<dyn Sharing>, bytes: usize) -> Result<Self> {
        let granularity = sharing.granularity()?;
        let bytes = bytes.next_multiple_of(granularity);
        let addresses = sharing.reserve(bytes, granularity)?;
        let mut memory = Self { mappings: Vec::new(), addresses, bytes, sharing };
        memory.resume().map(|()| memory)
    }

    pub(crate) fn address(&self) -> u64 {
        self.addresses.get()
    }

    /// Releases the memory. Its addresses stay accessible, with meaningless contents.
    pub(crate) fn suspend(&mut self) -> Result<()> {
        let released = self.mappings.drain(..).try_for_each(Held::release);
        // SAFETY: the range is our reservation, now unmapped. The scratch is dropped before the
        // addresses, and before anything else is mapped there.
        let scratch = unsafe { scratch::cover(&*self.sharing, self.address(), 0..self.bytes) };
        released.and(scratch.map(|scratch| self.mappings = scratch))
    }

    /// Puts new memory behind the addresses.
    pub(crate) fn resume(&mut self) -> Result<()> {
        self.mappings.clear();
        let memory = self.sharing.allocate(self.bytes, HandleKind::InProcess)?;
        // SAFETY: the range is our reservation, now unmapped, and outlives the mapping.
        self.mappings.push(unsafe { self.sharing.map(&memory, self.address(), self.bytes) }?);
        Ok(())
    }
}
