//! Typed device memory.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::Stream;
use crate::platform::Memory;
use crate::{DeviceAddress, Error, Result};

/// Device memory that belongs to a stream. Copies and `Drop` wait for that stream's work.
///
/// Do not copy or drop a buffer while its stream is being captured. On CUDA either makes the
/// capture fail, and the dropped buffer is leaked.
#[derive(Debug)]
pub struct Buffer<T> {
    memory: ManuallyDrop<Box<dyn Memory>>,
    len: usize,
    stream: Stream,
    element: PhantomData<T>,
}

impl Stream {
    /// Copies `values` into a new buffer that belongs to this stream.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let memory = self.device.0.allocate(size_of_val(values).max(1))?;
        let mut buffer = Buffer::in_memory(self, memory, values.len());
        buffer.write(values).map(|()| buffer)
    }

    /// A new buffer of zeros that belongs to this stream. Nothing is copied from the host.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::filled(self, len, 0)
    }
}

impl<T: Pod> Buffer<T> {
    /// Wraps `memory`, which must have room for `len` elements.
    pub(crate) fn in_memory(stream: &Stream, memory: Box<dyn Memory>, len: usize) -> Self {
        let (memory, stream) = (ManuallyDrop::new(memory), stream.clone());
        Self { memory, len, stream, element: PhantomData }
    }

    /// A buffer in which every 32-bit word is `word`.
    pub(crate) fn filled(stream: &Stream, len: usize, word: u32) -> Result<Self> {
        let words = len.saturating_mul(size_of::<T>()).div_ceil(size_of::<u32>()).max(1);
        let memory = stream.device.0.allocate(words.saturating_mul(size_of::<u32>()))?;
        // SAFETY: the allocation has room for `words` words.
        unsafe { stream.queue.fill(memory.address(), word, words) }?;
        Ok(Self::in_memory(stream, memory, len))
    }

    /// The address of the first element, aligned to 256 bytes.
    pub fn address(&self) -> DeviceAddress {
        self.memory.address()
    }

    /// The stream that the buffer belongs to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Replaces all the elements.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        let (found, expected) = (values.len(), self.len);
        if found != expected {
            return Err(Error::Length { tensor: "values", found, expected });
        }
        // SAFETY: the allocation has room for `self.len` elements, which `values` has too.
        unsafe { self.stream.queue.write(self.address(), bytemuck::cast_slice(values)) }
    }

    /// Copies the elements to the host.
    pub fn read(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len);
        // SAFETY: the allocation has room for `self.len` elements, which `values` has too.
        unsafe { self.stream.queue.read(self.address(), bytemuck::cast_slice_mut(&mut values)) }?;
        Ok(values)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // Queued work may still use the memory. If the wait fails, as in a capture, leak it.
        match self.stream.synchronize() {
            // SAFETY: the memory is dropped only here.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.memory) },
            Err(error) => tracing::warn!(%error, "could not wait for a buffer, so it is leaked"),
        }
    }
}
