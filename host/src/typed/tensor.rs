//! A typed tensor, with its element type forgotten, and the checks that turn it into an address.

use std::marker::PhantomData;

use bytemuck::TransparentWrapper;

use super::DeviceSlice;
use crate::call::{IntoTensor, Layout};
use crate::{DeviceAddress, Error, Result, Stream};

/// One operand of a typed call.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    slice: &'a dyn AnySlice,
    /// Whether the slice is another operand's whole tensor, of which this operand is a part.
    pub(super) is_in_place: bool,
}

trait AnySlice {
    fn address(&self) -> DeviceAddress;
    /// The number of elements, and the size of each.
    fn size(&self) -> (usize, usize);
    fn belongs_to(&self, stream: &Stream) -> bool;
}

/// Names the `T` of a `DeviceSlice<T>`, so that one trait object can stand for slices of any type.
#[derive(TransparentWrapper)]
#[repr(transparent)]
#[transparent(S)]
struct SliceOf<S, T>(S, PhantomData<T>);

impl<T, S: DeviceSlice<T>> AnySlice for SliceOf<S, T> {
    fn address(&self) -> DeviceAddress {
        self.0.address()
    }

    fn size(&self) -> (usize, usize) {
        (self.0.element_count(), size_of::<T>())
    }

    fn belongs_to(&self, stream: &Stream) -> bool {
        self.0.belongs_to(stream)
    }
}

impl<'a, T: 'a, S: DeviceSlice<T>> IntoTensor<Tensor<'a>, T> for &'a S {
    fn into_tensor(self) -> Tensor<'a> {
        Tensor { slice: SliceOf::<S, T>::wrap_ref(self), is_in_place: false }
    }
}

impl<'a, T: 'a, S: DeviceSlice<T>> IntoTensor<Tensor<'a>, T> for &'a mut S {
    fn into_tensor(self) -> Tensor<'a> {
        (&*self).into_tensor()
    }
}

impl Tensor<'_> {
    pub(super) fn in_place(self) -> Self {
        Self { is_in_place: true, ..self }
    }

    pub(super) fn len(self) -> usize {
        self.slice.size().0
    }

    /// The operand's address, if the slice belongs to the stream and fits the layout. With a stride it
    /// may end anywhere in the last gap. `has_spare_rows` allows one that was made for more tokens.
    pub(super) fn address(
        self,
        layout: Layout,
        stream: &Stream,
        has_spare_rows: bool,
    ) -> Result<DeviceAddress> {
        let ((found, element), tensor) = (self.slice.size(), layout.name);
        let offset = if self.is_in_place { layout.offset } else { 0 };
        let is_open_ended = self.is_in_place || (has_spare_rows && layout.grows_with_tokens);
        let least = if layout.bytes() == 0 { 0 } else { offset + layout.bytes() };
        let most = if is_open_ended { u64::MAX } else { layout.rows * layout.stride };
        let bytes = (found * element) as u64;
        if !self.slice.belongs_to(stream) {
            Err(Error::OtherStream { tensor })
        } else if !(least..=most).contains(&bytes) {
            Err(Error::Length {
                tensor,
                found,
                expected: bytes.clamp(least, most) as usize / element.max(1),
            })
        } else {
            Ok(self.slice.address().wrapping_add(offset))
        }
    }
}
