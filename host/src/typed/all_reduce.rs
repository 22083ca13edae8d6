//! The plain all-reduce of rows, and what it shares with the fused one.

use std::marker::PhantomData;

use allfuse_kernels::abi::stages::Stages;

use super::draft::{Draft, typed_call};
use super::{DeviceSlice, Element, Input};
use crate::call::{Builder, Operand};
use crate::shape::Extent;
use crate::{Collective, Communicator, Result, Shape, Stream, Strides};

/// One all-reduce on tensors of `T`, with a `Fusion` that says what becomes of the sum.
///
/// It borrows its tensors until it is launched. From then on their stream orders their uses.
#[must_use = "nothing happens until it is launched"]
pub struct AllReduce<'a, T, Fusion> {
    pub(super) draft: Draft<'a, T>,
    hidden: usize,
    pub(super) fusion: Fusion,
}

typed_call!(AllReduce<T, Fusion>);

/// The ways to launch an [`AllReduce`], whose method `checked` gives its draft and its extent.
macro_rules! launches {
    () => {
        /// Queues the call on the stream that its tensors belong to.
        ///
        /// # Errors
        /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
        pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
            let (draft, extent) = self.checked();
            draft.launch(extent, communicator, stream)
        }

        /// Queues the call in [two halves](Communicator::begin), with the work that `meanwhile` queues
        /// between them. `scratch` has at least [`Communicator::scratch_bytes`].
        pub fn launch_around<R>(
            self,
            communicator: &Communicator,
            stream: &Stream,
            scratch: &mut impl DeviceSlice<u8>,
            meanwhile: impl FnOnce() -> R,
        ) -> Result<R> {
            // SAFETY: all stays borrowed until this function returns or unwinds, which ends the flight.
            let flight = unsafe { self.begin(communicator, stream, scratch) }?;
            let result = meanwhile();
            flight.finish().map(|()| result)
        }

        /// As [`Communicator::begin`], for calls whose flights do not nest.
        ///
        /// # Safety
        /// Until the flight has been finished or dropped, the tensors and `scratch` must be treated as
        /// still borrowed by the call. So the flight must not be forgotten while they can be reached.
        pub unsafe fn begin<'c>(
            self,
            communicator: &'c Communicator,
            stream: &'c Stream,
            scratch: &mut impl DeviceSlice<u8>,
        ) -> Result<crate::Flight<'c>> {
            let (draft, extent) = self.checked();
            // SAFETY: the caller's promise.
            unsafe { draft.begin(extent, scratch, communicator, stream) }
        }
    };
}

pub(super) use launches;

/// No fusion: the sum is the output.
pub struct Sum<'a, T>(pub(super) PhantomData<&'a T>);

impl<'a, T: Element> AllReduce<'a, T, Sum<'a, T>> {
    /// Writes the sum of every rank's `input`, which is rows of `hidden` elements, to `sum`.
    pub fn sum(
        input: impl Into<Input<'a, T>>,
        hidden: usize,
        sum: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::new(input.into(), hidden, Sum(PhantomData)).with_tensor(Operand::Output, sum)
    }

    /// As [`sum`](Self::sum), with the result written over the input.
    pub fn sum_in_place(tensor: &'a mut impl DeviceSlice<T>, hidden: usize) -> Self {
        Self::new(Input::from(&*tensor), hidden, Sum(PhantomData))
            .with_tensor(Operand::Output, &*tensor)
    }

    launches!();

    fn checked(self) -> (Draft<'a, T>, Result<Extent>) {
        self.checked_by(|_| Ok(()))
    }
}

impl<'a, T: Element, Fusion> AllReduce<'a, T, Fusion> {
    pub(super) fn new(input: Input<'a, T>, hidden: usize, fusion: Fusion) -> Self {
        Self { draft: Draft::new(Collective::AllReduce, input.0), hidden, fusion }
    }

    /// As [`Call::bias`](crate::Call::bias).
    pub fn bias(self, bias: &'a impl DeviceSlice<T>) -> Self {
        self.with_stage(Stages::BIAS).with_tensor(Operand::Bias, bias)
    }

    /// As [`Call::int8_wire`](crate::Call::int8_wire).
    pub fn int8_wire(self) -> Self {
        self.with_stage(Stages::INT8_WIRE)
    }

    /// As [`Call::strides`](crate::Call::strides). A tensor that is written in place needs both of its strides.
    pub fn strides(self, strides: Strides) -> Self {
        self.with_stage(Stages::STRIDED).with(|recipe| recipe.strides = strides)
    }

    /// Works out the sizes from the tensors' lengths, and has `check` look at the shape.
    pub(super) fn checked_by(
        self,
        check: impl FnOnce(Shape) -> Result<()>,
    ) -> (Draft<'a, T>, Result<Extent>) {
        let Self { mut draft, hidden, .. } = self;
        let (stages, slots) = (draft.parts.recipe.stages, draft.parts.recipe.experts.slots);
        let tokens = match stages.intersects(Stages::EXPERTS) {
            false => draft.rows_in(Operand::Input, hidden),
            true if slots == 0 => draft.rows_in(Operand::SharedExpert, hidden),
            true if stages.contains(Stages::MOE_FINALIZE) => {
                draft.rows_in(Operand::ExpertIndices, slots)
            }
            true => draft.rows_in(Operand::ExpertWeights, slots),
        };
        // The last of the experts' rows needs no gap after it.
        let stride = draft.stride(Operand::Input, hidden);
        draft.parts.recipe.experts.rows =
            draft.len(Operand::Input).saturating_add(stride - hidden) / stride;
        let shape = Shape::new(tokens, hidden, T::DTYPE);
        (draft, check(shape).map(|()| Extent::Rows(shape)))
    }
}
