//! Messages between pairs of ranks, and all-to-all, gather and scatter.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::DeviceSlice;
use crate::{Communicator, DeviceAddress, Error, Messages, Result, Stream};

/// [`Messages`] of elements of any type.
///
/// It borrows its tensors until it is launched. From then on their stream orders their uses.
///
/// ```
/// # use allfuse::{Buffer, Communicator, Stream, typed::Transfer};
/// # fn ring(rank: &Communicator, stream: &Stream, own: &Buffer<i64>, next: &mut Buffer<i64>) -> allfuse::Result<()> {
/// let [ahead, behind] = [1, rank.world_size() - 1].map(|step| (rank.rank() + step) % rank.world_size());
/// Transfer::new(rank, stream).send(ahead, own).receive(behind, next).launch()
/// # }
/// ```
#[must_use = "nothing happens until it is launched"]
pub struct Transfer<'a> {
    communicator: &'a Communicator,
    stream: &'a Stream,
    messages: Messages,
    /// The first tensor that was wrong.
    checked: Result<()>,
    /// A tensor may be tied to its thread, as one on a per-thread stream is.
    tensors: PhantomData<*const ()>,
}

impl<'a> Transfer<'a> {
    /// No messages yet, for the stream that their tensors belong to.
    pub fn new(communicator: &'a Communicator, stream: &'a Stream) -> Self {
        let reason = "the stream was not made by the communicator's device";
        let is_ours = stream.device == *communicator.device();
        let checked = is_ours.then_some(()).ok_or(Error::StreamMisuse { reason });
        Self {
            communicator,
            stream,
            messages: communicator.messages(),
            checked,
            tensors: PhantomData,
        }
    }

    /// [`Messages::send`].
    pub fn send<T: Pod>(mut self, peer: usize, sent: &'a impl DeviceSlice<T>) -> Self {
        let from = self.address("sent", sent, sent.element_count());
        self.with(|messages| messages.send(peer, from, bytes_of(sent)))
    }

    /// [`Messages::receive`], of as many elements as `received` has.
    pub fn receive<T: Pod>(mut self, peer: usize, received: &'a mut impl DeviceSlice<T>) -> Self {
        let to = self.address("received", received, received.element_count());
        self.with(|messages| messages.receive(peer, to, bytes_of(received)))
    }

    /// [`Messages::all_to_all`]. Both tensors have an equal part for each rank.
    pub fn all_to_all<T: Pod>(
        self,
        input: &'a impl DeviceSlice<T>,
        output: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        let ranks = self.communicator.world_size();
        let counts = vec![input.element_count().div_ceil(ranks); ranks];
        self.all_to_all_uneven(&counts, input, &counts, output)
    }

    /// [`Messages::all_to_all_uneven`], with each part's number of elements.
    pub fn all_to_all_uneven<T: Pod>(
        mut self,
        sent: &[usize],
        input: &'a impl DeviceSlice<T>,
        received: &[usize],
        output: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        let total = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
        let (from, to) = (
            self.address("input", input, total(sent)),
            self.address("output", output, total(received)),
        );
        let [sent, received] = [sent, received].map(|counts| {
            Vec::from_iter(counts.iter().map(|count| count.saturating_mul(size_of::<T>())))
        });
        self.with(|messages| messages.all_to_all_uneven(&sent, from, &received, to))
    }

    /// [`Messages::gather`]. The other ranks' `gathered` is ignored, and may be empty.
    pub fn gather<T: Pod>(
        mut self,
        input: &'a impl DeviceSlice<T>,
        root: usize,
        gathered: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        let from = self.address("input", input, input.element_count());
        let to = self.address_on_root(root, "gathered", gathered, input.element_count());
        self.with(|messages| messages.gather(bytes_of(input), root, from, to))
    }

    /// [`Messages::scatter`]. The other ranks' `whole` is ignored, and may be empty.
    pub fn scatter<T: Pod>(
        mut self,
        whole: &'a impl DeviceSlice<T>,
        root: usize,
        output: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        let from = self.address_on_root(root, "whole", whole, output.element_count());
        let to = self.address("output", output, output.element_count());
        self.with(|messages| messages.scatter(bytes_of(output), root, from, to))
    }

    /// Queues the messages.
    ///
    /// # Errors
    /// As for [`Communicator::transfer`], and if a tensor has the wrong length or stream.
    pub fn launch(self) -> Result<()> {
        let Self { communicator, stream, messages, checked, .. } = self;
        checked.inspect_err(|_| communicator.skip_messages(&messages))?;
        // SAFETY: the stream is live and this device's. Every tensor is long enough and belongs
        // to it, so by `DeviceSlice`'s contract it outlasts the transfer and nothing races with it.
        unsafe { communicator.transfer(&messages, stream.raw()) }
    }

    fn with(self, add: impl FnOnce(Messages) -> Messages) -> Self {
        Self { messages: add(self.messages), ..self }
    }

    /// Notes an error unless the slice belongs to the stream and has this many elements.
    fn address<T>(
        &mut self,
        tensor: &'static str,
        slice: &impl DeviceSlice<T>,
        expected: usize,
    ) -> DeviceAddress {
        let found = slice.element_count();
        if self.checked.is_ok() && !slice.belongs_to(self.stream) {
            self.checked = Err(Error::OtherStream { tensor });
        } else if self.checked.is_ok() && found != expected {
            self.checked = Err(Error::Length { tensor, found, expected });
        }
        slice.address()
    }

    /// The same for the root's tensor, which has `part` elements for each rank.
    fn address_on_root<T>(
        &mut self,
        root: usize,
        tensor: &'static str,
        slice: &impl DeviceSlice<T>,
        part: usize,
    ) -> DeviceAddress {
        let (rank, ranks) = (self.communicator.rank(), self.communicator.world_size());
        if rank == root { self.address(tensor, slice, part.saturating_mul(ranks)) } else { 0 }
    }
}

fn bytes_of<T>(slice: &impl DeviceSlice<T>) -> usize {
    slice.element_count() * size_of::<T>()
}
