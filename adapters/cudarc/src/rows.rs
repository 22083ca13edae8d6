//! Asking whether the fused call takes some rows.

use allfuse::Shape;
use allfuse::typed::Element;
use cudarc::driver::DevicePtr;

use crate::Comm;

/// A [`Shape`], or a slice of `T` with the length of its rows.
pub trait Rows<T> {
    /// `None` unless it is whole rows.
    fn shape(self) -> Option<Shape>;
}

impl Rows<()> for Shape {
    fn shape(self) -> Option<Shape> {
        Some(self)
    }
}

impl<T: Element, S: DevicePtr<T>> Rows<T> for (&S, usize) {
    fn shape(self) -> Option<Shape> {
        let (len, hidden) = (self.0.len(), self.1);
        len.is_multiple_of(hidden).then_some(Shape::new(len.checked_div(hidden)?, hidden, T::DTYPE))
    }
}

impl Comm {
    /// Whether the fused call takes these rows. Every rank gives the same answer.
    pub fn supports<T>(&self, rows: impl Rows<T>) -> bool {
        rows.shape().is_some_and(|shape| self.rank.supports(shape))
    }
}
