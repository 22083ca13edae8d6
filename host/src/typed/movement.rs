//! The collectives that only move data.

use bytemuck::Pod;

use super::DeviceSlice;
use super::draft::{Draft, typed_call};
use super::group::sealed::Resolve;
use crate::call::{Builder, Operand, Parts};
use crate::shape::Extent;
use crate::{Call, Collective, Communicator, Result, Stream};

/// An all-gather or a broadcast, of elements of any type. They arrive bit for bit.
///
/// It borrows its tensors until it is launched. From then on their stream orders their uses.
#[must_use = "nothing happens until it is launched"]
pub struct Movement<'a, T> {
    draft: Draft<'a, T>,
    measure: Measure,
}

typed_call!(Movement<T>);

/// Which tensor tells the size of the call.
#[derive(Clone, Copy)]
enum Measure {
    Input,
    InputRows { width: usize },
    Output,
    OutputOverRanks,
}

impl<'a, T: Pod> Movement<'a, T> {
    /// [`Call::all_gather`](crate::Call::all_gather).
    pub fn all_gather(
        input: &'a impl DeviceSlice<T>,
        gathered: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::new(Collective::AllGather, gathered, Measure::Input)
            .with_tensor(Operand::Input, input)
    }

    /// As [`all_gather`](Self::all_gather), where this rank's part already lies in `gathered`.
    /// [`tokens`](Self::tokens) counts the elements of one part.
    pub fn all_gather_in_place(gathered: &'a mut impl DeviceSlice<T>) -> Self {
        Self::new(Collective::AllGather, gathered, Measure::OutputOverRanks)
    }

    /// [`Call::all_gather_columns`](crate::Call::all_gather_columns), where `input` is rows of `width` elements.
    pub fn all_gather_columns(
        input: &'a impl DeviceSlice<T>,
        width: usize,
        gathered: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::new(Collective::AllGather, gathered, Measure::InputRows { width })
            .with_tensor(Operand::Input, input)
    }

    /// [`Call::broadcast`](crate::Call::broadcast). The other ranks' `input` is ignored, and may be empty.
    pub fn broadcast(
        input: &'a impl DeviceSlice<T>,
        root: usize,
        output: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::broadcast_in_place(output, root).with_tensor(Operand::Input, input)
    }

    /// Replaces the other ranks' `tensor` with the root's.
    pub fn broadcast_in_place(tensor: &'a mut impl DeviceSlice<T>, root: usize) -> Self {
        Self::new(Collective::Broadcast, tensor, Measure::Output).with(|recipe| recipe.root = root)
    }

    /// The call is in place until it is given an input.
    fn new(collective: Collective, output: &'a mut impl DeviceSlice<T>, measure: Measure) -> Self {
        let draft = Draft::new(collective, Parts::new().with_tensor(Operand::Output, output));
        Self { draft: draft.in_place(Operand::Input, Operand::Output), measure }
    }

    /// Queues the call on the stream that its tensors belong to.
    ///
    /// # Errors
    /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
    pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
        let extent = self.extent(communicator);
        self.draft.launch(Ok(extent), communicator, stream)
    }

    fn extent(&self, communicator: &Communicator) -> Extent {
        let (rows, width) = match self.measure {
            Measure::Input => (1, self.draft.rows_in(Operand::Input, 1)),
            Measure::InputRows { width } => (self.draft.rows_in(Operand::Input, width), width),
            Measure::Output => (1, self.draft.rows_in(Operand::Output, 1)),
            Measure::OutputOverRanks => {
                (1, self.draft.rows_in(Operand::Output, communicator.world_size()))
            }
        };
        Extent::Bytes { rows, row_bytes: width.saturating_mul(size_of::<T>()) }
    }
}

impl<'a, 'tensors: 'a, T: Pod> Resolve<'a> for Movement<'tensors, T> {
    fn resolve(self, communicator: &Communicator, stream: &Stream) -> Result<Call> {
        let extent = self.extent(communicator);
        self.draft.resolve(extent, communicator, stream)
    }
}
