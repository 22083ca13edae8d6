//! The norm of rows that are spread over the ranks.

use std::marker::PhantomData;

use allfuse_kernels::abi::stages::Stages;

use super::draft::{Draft, typed_call};
use super::{DeviceSlice, Element, Weights};
use crate::call::{Builder, Number, Operand, norm_forms};
use crate::shape::Extent;
use crate::{Collective, Communicator, Result, Shape, Stream, Strides};

/// [`Call::split_norm`](crate::Call::split_norm), on typed tensors. The weight is of `W`: the element type, or f32.
///
/// It borrows its tensors until it is launched. From then on their stream orders their uses.
#[must_use = "nothing happens until it is launched"]
pub struct SplitNorm<'a, T, W = T> {
    draft: Draft<'a, T>,
    weight: PhantomData<W>,
}

typed_call!(SplitNorm<T, W>);

impl<'a, T: Element, W: Element> SplitNorm<'a, T, W> {
    /// Each tensor has this rank's columns, and rows are as long as `weight`.
    pub fn new(
        input: &'a impl DeviceSlice<T>,
        weight: &'a impl DeviceSlice<W>,
        normed: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::of(input, weight).with_tensor(Operand::Output, normed)
    }

    /// As [`new`](Self::new), with the result written over the input.
    pub fn in_place(tensor: &'a mut impl DeviceSlice<T>, weight: &'a impl DeviceSlice<W>) -> Self {
        Self::of(&*tensor, weight).with_tensor(Operand::Output, &*tensor)
    }

    fn of(input: &'a impl DeviceSlice<T>, weight: &'a impl DeviceSlice<W>) -> Self {
        let draft = Draft::new(Collective::SplitNorm, Weights::rms(weight).0);
        Self { draft, weight: PhantomData }.with_tensor(Operand::Input, input)
    }

    norm_forms!(of any norm);

    /// As [`Call::widest`](crate::Call::widest). A rank without columns must also give its [`tokens`](Self::tokens).
    pub fn widest(self, columns: usize) -> Self {
        self.with(|recipe| recipe.widest = Some(columns))
    }

    /// As [`Call::norm_gate`](crate::Call::norm_gate).
    pub fn gate(self, gate: &'a impl DeviceSlice<T>) -> Self {
        self.with_stage(Stages::NORM_GATE).with_tensor(Operand::NormGate, gate)
    }

    /// As [`Call::strides`](crate::Call::strides). A tensor that is written in place needs both of its strides.
    pub fn strides(self, strides: Strides) -> Self {
        self.with_stage(Stages::STRIDED).with(|recipe| recipe.strides = strides)
    }

    /// Queues the call on the stream that its tensors belong to.
    ///
    /// # Errors
    /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
    pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
        let width = self.draft.len(Operand::Weight);
        let shape = Shape::new(self.draft.rows_in(Operand::Input, width), width, T::DTYPE);
        let extent = Weights::<W>::check_type(shape).map(|()| Extent::Rows(shape));
        self.draft.launch(extent, communicator, stream)
    }
}
