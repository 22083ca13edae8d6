//! Asking whether the fused call takes some rows.

use allfuse::Shape;
use candle_core::{DType, Device, Tensor};

use crate::Comm;

/// A [`Shape`], or a tensor whose last dimension is its rows.
pub trait Rows {
    /// `None` unless it is rows of f16, bf16 or f32 on `device`.
    fn shape_on(self, device: &Device) -> Option<Shape>;
}

impl Rows for Shape {
    fn shape_on(self, _: &Device) -> Option<Shape> {
        Some(self)
    }
}

impl Rows for &Tensor {
    fn shape_on(self, device: &Device) -> Option<Shape> {
        let dtype = match self.dtype() {
            DType::F16 => allfuse::DType::F16,
            DType::BF16 => allfuse::DType::Bf16,
            DType::F32 => allfuse::DType::F32,
            _ => return None,
        };
        let (&hidden, batch) = self.dims().split_last()?;
        let tokens = batch.iter().copied().fold(1, usize::saturating_mul);
        self.device().same_device(device).then_some(Shape::new(tokens, hidden, dtype))
    }
}

impl Comm {
    /// Whether the fused call takes these rows. Every rank gives the same answer.
    pub fn supports(&self, rows: impl Rows) -> bool {
        rows.shape_on(&self.device).is_some_and(|shape| self.rank.supports(shape))
    }
}
