//! How a fusion's tensors lie in memory, which changes no result.

use allfuse_reference::{Fusion, Quantizer};

/// The tensors that can have a stride.
pub const STRIDED: [&str; 6] = ["input", "shared", "residual", "total", "normed", "quantized"];

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// For a call with strides: the packs after each row, in each of [`STRIDED`].
    pub gaps: Option<[usize; STRIDED.len()]>,
    pub place: Place,
    /// Whether the input lies in registered memory.
    pub registered: bool,
    /// The byte that outputs hold before the call.
    pub stale: u8,
}

/// Where the residual goes with respect to the old one, and the other output with respect to the
/// input or the shared expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Apart,
    Over,
    /// Each output row lies in the gap after its input row, which needs strides.
    Between,
}

impl Layout {
    pub const CONTIGUOUS: Self =
        Self { gaps: None, place: Place::Apart, registered: false, stale: Quantizer::UNWRITTEN };
    /// Every tensor has a different stride, so that a mix-up shows.
    pub const STRIDED: Self = Self { gaps: Some([3, 1, 7, 2, 40, 5]), ..Self::CONTIGUOUS };
}

/// A fusion and its layout. A bare fusion is contiguous.
pub trait Case {
    fn fusion(&self) -> &Fusion;
    fn layout(&self) -> Layout;

    fn laid_out(&self, layout: Layout) -> Placed {
        Placed { fusion: self.fusion().clone(), layout }
    }

    fn contiguous(&self) -> Placed {
        self.laid_out(Layout::CONTIGUOUS)
    }

    fn strided(&self) -> Placed {
        self.laid_out(Layout::STRIDED)
    }

    fn placed(&self, place: Place) -> Placed {
        self.laid_out(Layout { place, ..self.layout() })
    }
}

#[derive(Clone)]
pub struct Placed {
    pub fusion: Fusion,
    pub layout: Layout,
}

impl Case for Placed {
    fn fusion(&self) -> &Fusion {
        &self.fusion
    }

    fn layout(&self) -> Layout {
        self.layout
    }
}

impl Case for Fusion {
    fn fusion(&self) -> &Fusion {
        self
    }

    fn layout(&self) -> Layout {
        Layout::CONTIGUOUS
    }
}
