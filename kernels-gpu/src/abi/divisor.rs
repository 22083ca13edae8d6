//! Division by a number that is known only when a kernel is loaded or launched.

/// Division as one multiplication, which the driver's compiler would not work out for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Divisor(pub(crate) u32);

impl Divisor {
    /// `divisor` must not be zero.
    pub const fn new(divisor: u32) -> Self {
        Self((1u32 << 31).div_ceil(divisor))
    }
}
