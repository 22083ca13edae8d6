//! Device memory that no peer maps, and that keeps its addresses through suspending and resuming.

use std::sync::Arc;

use super::scratch::Scratch;
use crate::Result;
use crate::platform::sharing::{HandleKind, Held, Sharing};

/// Mapped device memory. Unlike an ordinary allocation, it is freed without waiting for kernels.
pub(crate) struct LocalMemory {
    /// `None` while suspended. The mapping and the scratch must be dropped before the addresses.
    mapping: Option<Held<()>>,
    scratch: Scratch,
    addresses: Held<u64>,
    bytes: usize,
    sharing: Arc<dyn Sharing>,
}

impl LocalMemory {
    pub(crate) fn new(sharing: Arc<dyn Sharing>, bytes: usize) -> Result<Self> {
        let granularity = sharing.granularity()?;
        let bytes = bytes.next_multiple_of(granularity);
        let (addresses, scratch) = (sharing.reserve(bytes, granularity)?, Scratch::default());
        let mut memory = Self { mapping: None, scratch, addresses, bytes, sharing };
        memory.resume().map(|()| memory)
    }

    pub(crate) fn address(&self) -> u64 {
        self.addresses.get()
    }

    /// Releases the memory. Its addresses stay accessible, with meaningless contents.
    pub(crate) fn suspend(&mut self) -> Result<()> {
        self.scratch = Scratch::default();
        let released = self.mapping.take().map_or(Ok(()), Held::release);
        // SAFETY: the range is our reservation, now unmapped. The scratch is dropped before the
        // addresses, and before anything else is mapped there.
        let scratch = unsafe { Scratch::cover(&*self.sharing, self.address(), 0..self.bytes) };
        released.and(scratch.map(|scratch| self.scratch = scratch))
    }

    /// Puts new memory behind the addresses.
    pub(crate) fn resume(&mut self) -> Result<()> {
        (self.mapping, self.scratch) = Default::default();
        let memory = self.sharing.allocate(self.bytes, HandleKind::InProcess)?;
        // SAFETY: the range is our reservation, now unmapped, and outlives the mapping.
        self.mapping = Some(unsafe { self.sharing.map(&memory, self.address(), self.bytes) }?);
        Ok(())
    }
}
