//! The reductions without a norm.

use super::draft::{Draft, typed_call};
use super::group::sealed::Resolve;
use super::{DeviceSlice, Reducible};
use crate::call::{Builder, Operand, Parts};
use crate::shape::Extent;
use crate::{Call, Collective, Communicator, DType, Factor, Op, Result, Shape, Stream};

/// A sum, or another [`Op`], of tensors of any length.
///
/// It borrows its tensors until it is launched. From then on their stream orders their uses.
#[must_use = "nothing happens until it is launched"]
pub struct Reduction<'a, T> {
    draft: Draft<'a, T>,
    width: usize,
    dtype: DType,
}

typed_call!(Reduction<T>);

impl<'a, T: Reducible> Reduction<'a, T> {
    /// [`Call::flat_all_reduce`](crate::Call::flat_all_reduce).
    pub fn all(input: &'a impl DeviceSlice<T>, output: &'a mut impl DeviceSlice<T>) -> Self {
        Self::new(Collective::FlatAllReduce, input, 1).with_tensor(Operand::Output, output)
    }

    /// As [`all`](Self::all), with the result written over the input.
    pub fn all_in_place(tensor: &'a mut impl DeviceSlice<T>) -> Self {
        Self::new(Collective::FlatAllReduce, tensor, 1)
    }

    /// [`Call::reduce`](crate::Call::reduce). The other ranks' `output` is ignored, and may be empty.
    pub fn to_root(
        input: &'a impl DeviceSlice<T>,
        root: usize,
        output: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::new(Collective::Reduce, input, 1)
            .with_tensor(Operand::Output, output)
            .with(|recipe| recipe.root = root)
    }

    /// As [`to_root`](Self::to_root), with the result written over the root's input.
    pub fn to_root_in_place(tensor: &'a mut impl DeviceSlice<T>, root: usize) -> Self {
        Self::new(Collective::Reduce, tensor, 1).with(|recipe| recipe.root = root)
    }

    /// [`Call::reduce_scatter`](crate::Call::reduce_scatter) of rows of `width` elements. `share` holds this rank's
    /// [`share`](Communicator::share) of them.
    pub fn scatter(
        input: &'a impl DeviceSlice<T>,
        width: usize,
        share: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::new(Collective::ReduceScatter, input, width).with_tensor(Operand::Output, share)
    }

    /// As [`scatter`](Self::scatter), with the result written over this rank's rows of the input.
    pub fn scatter_in_place(tensor: &'a mut impl DeviceSlice<T>, width: usize) -> Self {
        Self::new(Collective::ReduceScatter, tensor, width)
    }

    /// [`Call::reduce_scatter_columns`](crate::Call::reduce_scatter_columns) of rows of `width` elements.
    pub fn scatter_columns(
        input: &'a impl DeviceSlice<T>,
        width: usize,
        share: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::scatter(input, width, share).with(|recipe| recipe.is_along_columns = true)
    }

    /// The call is in place until it is given an output.
    fn new(collective: Collective, input: &'a impl DeviceSlice<T>, width: usize) -> Self {
        let draft = Draft::new(collective, Parts::new().with_tensor(Operand::Input, input));
        Self { draft: draft.in_place(Operand::Output, Operand::Input), width, dtype: T::TYPE }
    }

    /// Sets the operation: the sum by default.
    pub fn op(self, op: Op) -> Self {
        self.with(|recipe| recipe.op = op)
    }

    /// As [`Call::factor`](crate::Call::factor).
    pub fn factor(self, factor: T) -> Self {
        let mut bytes = [0; size_of::<u64>()];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&factor));
        self.with(|recipe| recipe.factor = Some(Factor::Bits(u64::from_le_bytes(bytes))))
    }

    /// Queues the call on the stream that its tensors belong to.
    ///
    /// # Errors
    /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
    pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
        let extent = self.extent();
        self.draft.launch(Ok(extent), communicator, stream)
    }

    fn extent(&self) -> Extent {
        let rows = self.draft.rows_in(Operand::Input, self.width);
        Extent::Elements(Shape::new(rows, self.width, self.dtype))
    }
}

/// Rust has no types for FP8, so its tensors are bytes.
impl Reduction<'_, u8> {
    /// Takes the elements, and any factor, for [`DType::E4m3`].
    pub fn e4m3(self) -> Self {
        Self { dtype: DType::E4m3, ..self }
    }

    /// Takes the elements, and any factor, for [`DType::E5m2`].
    pub fn e5m2(self) -> Self {
        Self { dtype: DType::E5m2, ..self }
    }
}

impl<'a, 'tensors: 'a, T: Reducible> Resolve<'a> for Reduction<'tensors, T> {
    fn resolve(self, communicator: &Communicator, stream: &Stream) -> Result<Call> {
        let extent = self.extent();
        self.draft.resolve(extent, communicator, stream)
    }
}
