//! What every typed call collects, and its launch.

use std::marker::PhantomData;

use super::DeviceSlice;
use super::tensor::Tensor;
use crate::call::{LaunchOptions, Operand, Parts, builders};
use crate::shape::Extent;
use crate::{Call, Collective, Communicator, Error, Flight, Result, Stream};

/// A call on tensors of `T`, before its launch. Its outputs must have been borrowed mutably for `'a`.
pub(super) struct Draft<'a, T> {
    pub parts: Parts<Tensor<'a>>,
    pub options: LaunchOptions,
    pub tokens: Option<usize>,
    element: PhantomData<T>,
}

builders!(Draft<'a, T>; field: parts, tensor: Tensor<'a>);

impl<'a, T> Draft<'a, T> {
    pub(super) fn new(collective: Collective, mut parts: Parts<Tensor<'a>>) -> Self {
        parts.recipe.collective = collective;
        Self { parts, options: LaunchOptions::default(), tokens: None, element: PhantomData }
    }

    /// Has `operand` lie in the tensor of `whole`.
    pub(super) fn in_place(mut self, operand: Operand, whole: Operand) -> Self {
        self.parts.set(operand, self.parts.get(whole).map(Tensor::in_place));
        self
    }

    /// The number of an operand's elements.
    pub(super) fn len(&self, operand: Operand) -> usize {
        self.parts.get(operand).map_or(0, Tensor::len)
    }

    /// The elements from one of an operand's rows to the next: never zero.
    pub(super) fn stride(&self, operand: Operand, width: usize) -> usize {
        self.parts.recipe.strides.of(operand).unwrap_or(0).max(width).max(1)
    }

    /// The rows to use, by an operand's length. A ragged one is short of its last, and is refused later.
    pub(super) fn rows_in(&self, operand: Operand, width: usize) -> usize {
        self.tokens.unwrap_or_else(|| self.len(operand).div_ceil(self.stride(operand, width)))
    }

    /// An `extent` that is an error counts as a refused call.
    pub(super) fn launch(
        self,
        extent: Result<Extent>,
        communicator: &Communicator,
        stream: &Stream,
    ) -> Result<()> {
        let call = self.into_call(extent, communicator, stream)?;
        // SAFETY: the stream is live and this device's. Every tensor is long enough and belongs
        // to it, so by `DeviceSlice`'s contract it outlasts the call and nothing races with it.
        unsafe { communicator.launch(&call, stream.raw()) }
    }

    /// As `launch`, for the first half.
    ///
    /// # Safety
    /// The tensors and the scratch must stay borrowed until the flight has been finished or dropped.
    pub(super) unsafe fn begin<'c>(
        self,
        extent: Result<Extent>,
        scratch: &mut impl DeviceSlice<u8>,
        communicator: &'c Communicator,
        stream: &'c Stream,
    ) -> Result<Flight<'c>> {
        let is_ours = scratch
            .belongs_to(stream)
            .then_some(())
            .ok_or(Error::OtherStream { tensor: "scratch" });
        let call = self.into_call(is_ours.and(extent), communicator, stream)?;
        let scratch = scratch.address()..scratch.address() + scratch.element_count() as u64;
        // SAFETY: as in `launch`, with the caller's promise. Finishing orders the stream after the copies.
        unsafe { communicator.begin(&call, scratch, stream.raw()) }
    }

    fn into_call(
        self,
        extent: Result<Extent>,
        communicator: &Communicator,
        stream: &Stream,
    ) -> Result<Call> {
        let call = extent.and_then(|extent| self.resolve(extent, communicator, stream));
        call.inspect_err(|_| communicator.skip(stream))
    }

    pub(super) fn resolve(
        mut self,
        extent: Extent,
        communicator: &Communicator,
        stream: &Stream,
    ) -> Result<Call> {
        if stream.device != *communicator.device() {
            return Err(Error::StreamMisuse {
                reason: "the stream was not made by the communicator's device",
            });
        }
        self.parts.recipe.extent = extent;
        let recipe = &self.parts.recipe;
        communicator.check_recipe(recipe)?;
        let mut call = Call { options: self.options, ..recipe.call(|_| None) };
        // An error names the whole tensor, not an operand that lies in it.
        let tensors =
            |in_place| self.parts.tensors().filter(move |it| it.1.is_in_place == in_place);
        for (operand, tensor) in tensors(false).chain(tensors(true)) {
            let layout = recipe.layout(operand, communicator.rank_info());
            let address =
                layout.map(|layout| tensor.address(layout, stream, self.tokens.is_some()));
            call.parts.set(operand, Some(address.transpose()?.unwrap_or(0)));
        }
        Ok(call)
    }
}

/// Makes a builder of a typed call, whose field `draft` is its [`Draft`], and gives it the setters
/// that all have.
macro_rules! typed_call {
    ($name:ident<$($parameter:ident),*>) => {
        crate::call::builders!($name<'a, $($parameter),*>; field: draft, tensor: super::tensor::Tensor<'a>);

        impl<$($parameter),*> $name<'_, $($parameter),*> {
            /// Uses only the first `tokens` rows, of tensors that were allocated for the largest batch.
            /// A flat tensor is rows of one element.
            pub fn tokens(mut self, tokens: usize) -> Self {
                self.draft.tokens = Some(tokens);
                self
            }

            crate::call::launch_options!(draft.options);
        }
    };
}

pub(super) use typed_call;
