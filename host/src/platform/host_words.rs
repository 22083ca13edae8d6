//! Words through which the host and running kernels talk.

use std::sync::atomic::{AtomicU32, Ordering};

use allfuse_kernels::abi::SENTINEL;

use super::{Class, Memory, Platform, Pool, Shared};
use crate::{DeviceAddress, Result};

/// Host memory that a device can reach. Every word starts as the sentinel.
#[derive(derive_more::Debug)]
#[debug("{memory:?}")]
pub(crate) struct HostWords {
    memory: Box<dyn Memory>,
    len: usize,
    /// Keeps the memory valid, since a monitor can outlive its communicator and its device.
    _context: Option<Shared>,
}

impl HostWords {
    pub(crate) fn new(platform: &dyn Platform, bytes: u32) -> Result<Self> {
        let bytes = bytes as usize;
        let words = Self {
            memory: Pool::take(platform, Class::Host(bytes))?,
            len: bytes / size_of::<u32>(),
            _context: platform.own_context(),
        };
        words.reset();
        Ok(words)
    }

    pub(crate) fn address(&self) -> DeviceAddress {
        self.memory.address()
    }

    /// The word at this offset in bytes.
    pub(crate) fn at(&self, offset: u32) -> &AtomicU32 {
        &self.words()[offset as usize / size_of::<u32>()]
    }

    /// Puts the sentinel back in every word.
    pub(crate) fn reset(&self) {
        self.reset_except(None);
    }

    /// Puts the sentinel back in every word but the one at the byte offset `kept`.
    pub(crate) fn reset_except(&self, kept: Option<u32>) {
        for (offset, word) in (0..).step_by(size_of::<u32>()).zip(self.words()) {
            if Some(offset) != kept {
                // Relaxed: the next launch orders these stores before its kernel's loads.
                word.store(SENTINEL, Ordering::Relaxed);
            }
        }
    }

    fn words(&self) -> &[AtomicU32] {
        let start = std::ptr::with_exposed_provenance(self.address() as usize);
        // SAFETY: the allocation holds `len` aligned words, and every access to it is atomic.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}
