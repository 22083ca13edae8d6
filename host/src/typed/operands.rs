//! The checks that turn a typed tensor into an address.

use super::{DeviceSlice, Element};
use crate::{DeviceAddress, Error, Result, Shape, Stream};

/// What every tensor of one call must fit.
pub(super) struct Operands<'a> {
    pub shape: Shape,
    stream: &'a Stream,
    /// Whether the caller named the token count, and so may pass longer tensors.
    spare_rows: bool,
}

impl<'a> Operands<'a> {
    pub(super) fn new<T: Element>(
        input: &dyn DeviceSlice<T>,
        hidden: usize,
        tokens: Option<usize>,
        stream: &'a Stream,
    ) -> Self {
        // A ragged input is then short of its last row. A hidden size of 0 is refused later.
        let rows = tokens.unwrap_or_else(|| input.element_count().div_ceil(hidden.max(1)));
        Self { shape: Shape::new(rows, hidden, T::DTYPE), stream, spare_rows: tokens.is_some() }
    }

    /// A tensor with a row for each token. The shape is supported, so its size cannot overflow.
    pub(super) fn rows<T>(
        &self,
        tensor: &'static str,
        slice: &dyn DeviceSlice<T>,
    ) -> Result<DeviceAddress> {
        let expected = self.shape.tokens * self.shape.hidden;
        self.address(tensor, slice, expected, self.spare_rows)
    }

    /// A tensor of one row.
    pub(super) fn row<T>(
        &self,
        tensor: &'static str,
        slice: &dyn DeviceSlice<T>,
    ) -> Result<DeviceAddress> {
        self.address(tensor, slice, self.shape.hidden, false)
    }

    fn address<T>(
        &self,
        tensor: &'static str,
        slice: &dyn DeviceSlice<T>,
        expected: usize,
        may_be_longer: bool,
    ) -> Result<DeviceAddress> {
        let found = slice.element_count();
        if !slice.belongs_to(self.stream) {
            Err(Error::OtherStream { tensor })
        } else if found < expected || (found > expected && !may_be_longer) {
            Err(Error::Length { tensor, found, expected })
        } else {
            Ok(slice.address())
        }
    }
}
