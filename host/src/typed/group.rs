//! Several calls at once.

use std::marker::PhantomData;

use crate::{Call, Communicator, Result, Stream};

/// A call that can be part of a [`Group`]: a [`Reduction`](super::Reduction) or a
/// [`Movement`](super::Movement).
pub trait Groupable<'a>: sealed::Resolve<'a> {}

pub(super) mod sealed {
    use super::{Call, Communicator, Result, Stream};

    pub trait Resolve<'a> {
        /// The raw call. Its tensors are long enough, belong to the stream, and are borrowed for `'a`.
        fn resolve(self, communicator: &Communicator, stream: &Stream) -> Result<Call>;
    }
}

impl<'a, C: sealed::Resolve<'a>> Groupable<'a> for C {}

/// The calls of [`Communicator::launch_group`], whose short ones share a launch.
///
/// It borrows their tensors until it is launched. From then on their stream orders their uses.
///
/// ```
/// # use allfuse::{Buffer, Communicator, Stream, typed::{Group, Reduction}};
/// # fn sum(rank: &Communicator, stream: &Stream, tensors: &mut [Buffer<f32>]) -> allfuse::Result<()> {
/// let sums = tensors.iter_mut().map(Reduction::all_in_place);
/// sums.fold(Group::new(rank, stream), Group::call).launch()
/// # }
/// ```
#[must_use = "nothing happens until it is launched"]
pub struct Group<'a> {
    communicator: &'a Communicator,
    stream: &'a Stream,
    calls: Vec<Result<Call>>,
    /// A tensor may be tied to its thread, as one on a per-thread stream is.
    tensors: PhantomData<*const ()>,
}

impl<'a> Group<'a> {
    /// No calls yet, for the stream that their tensors belong to.
    pub fn new(communicator: &'a Communicator, stream: &'a Stream) -> Self {
        Self { communicator, stream, calls: Vec::new(), tensors: PhantomData }
    }

    /// Adds a call.
    pub fn call(mut self, call: impl Groupable<'a>) -> Self {
        self.calls.push(call.resolve(self.communicator, self.stream));
        self
    }

    /// Queues the calls.
    ///
    /// # Errors
    /// As for [`Communicator::launch_group`], and if a tensor has the wrong length or stream.
    pub fn launch(self) -> Result<()> {
        let Self { communicator, stream, calls, .. } = self;
        let count = calls.len();
        let calls: Result<Vec<_>> = calls.into_iter().collect();
        let calls = calls.inspect_err(|_| (0..count).for_each(|_| communicator.skip(stream)))?;
        // SAFETY: a call has found that the stream is this device's, or there is none to launch. Every
        // tensor is long enough and belongs to the stream, so by `DeviceSlice`'s contract it outlasts
        // the calls and nothing races with it.
        unsafe { communicator.launch_group(&calls, stream.raw()) }
    }
}
