//! The largest element of rows that are spread over the ranks.

use std::ops::Range;

use super::draft::{Draft, typed_call};
use super::{DeviceSlice, Element};
use crate::call::{Builder, Operand, Parts};
use crate::shape::Extent;
use crate::{Collective, Communicator, Result, Shape, Stream, Strides};

/// [`Call::argmax`](crate::Call::argmax), on typed tensors.
///
/// Greedy decoding, where two ranks hold three logits and two:
///
/// ```
/// use allfuse::{Backend, Collective, Communicator, Config, DType, Device, typed::Argmax};
///
/// # fn main() -> allfuse::Result<()> {
/// let config = Config::new(DType::F32).collective(Collective::Argmax);
/// let shards: [(&[f32], _); 2] = [(&[0.1, 0.7, 0.2], 0..3), (&[0.3, 0.9], 3..5)];
/// let mut ranks = Vec::new();
/// for communicator in Communicator::connect_all(&config, &Device::for_ranks(Backend::Cpu, 2)?)? {
///     let stream = communicator.device().stream()?;
///     let logits = stream.upload(shards[communicator.rank()].0)?;
///     ranks.push((logits, stream.zeros(1)?, stream.zeros(1)?, stream, communicator));
/// }
/// for (logits, token, logit, stream, communicator) in &mut ranks {
///     let columns = shards[communicator.rank()].1.clone();
///     Argmax::new(logits, columns, token, logit).launch(communicator, stream)?;
/// }
/// for (_, token, logit, _, communicator) in &ranks {
///     assert_eq!((token.read()?, logit.read()?), (vec![4], vec![0.9]));
///     communicator.status()?;
/// }
/// # Ok(())
/// # }
/// ```
#[must_use = "nothing happens until it is launched"]
pub struct Argmax<'a, T> {
    draft: Draft<'a, T>,
    width: usize,
}

typed_call!(Argmax<T>);

impl<'a, T: Element> Argmax<'a, T> {
    /// `input` has these `columns` of each row, which may be none. `indices` and `values` have an
    /// element for each row.
    pub fn new(
        input: &'a impl DeviceSlice<T>,
        columns: Range<usize>,
        indices: &'a mut impl DeviceSlice<u32>,
        values: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self { draft: Draft::new(Collective::Argmax, Parts::new()), width: columns.len() }
            .with_tensor(Operand::Input, input)
            .with_tensor(Operand::Columns, indices)
            .with_tensor(Operand::Output, values)
            .with(|recipe| recipe.first_column = columns.start)
    }

    /// Says that the input's rows start this many elements apart. What lies between them, such as a
    /// vocabulary's padding, is never read.
    pub fn stride(self, stride: usize) -> Self {
        self.with(|recipe| recipe.strides = Strides::default().input(stride))
    }

    /// Queues the call on the stream that its tensors belong to.
    ///
    /// # Errors
    /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
    pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
        let shape = Shape::new(self.draft.rows_in(Operand::Columns, 1), self.width, T::DTYPE);
        self.draft.launch(Ok(Extent::Elements(shape)), communicator, stream)
    }
}
