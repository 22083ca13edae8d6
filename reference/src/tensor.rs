//! Elements of any format, as the bytes that a device or a file holds.

use std::fmt;
use std::ops::Range;

use fastrand::Rng;

use crate::Format;

/// A flat run of little-endian elements. Equality is of bits.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    format: Format,
    bytes: Vec<u8>,
}

impl Tensor {
    /// A tensor of these bytes, which must be a whole number of elements.
    pub fn from_bytes(format: Format, bytes: Vec<u8>) -> Self {
        assert!(bytes.len().is_multiple_of(format.bytes()), "a partial element");
        Self { format, bytes }
    }

    /// One element from the low bits of each number.
    pub fn from_bits(format: Format, bits: impl IntoIterator<Item = u32>) -> Self {
        let bits = bits.into_iter();
        let bytes = match format.bytes() {
            2 => bits.flat_map(|bits| (bits as u16).to_le_bytes()).collect(),
            _ => bits.flat_map(u32::to_le_bytes).collect(),
        };
        Self { format, bytes }
    }

    /// Rounds each value to nearest, ties to even.
    pub fn from_values(format: Format, values: impl IntoIterator<Item = f32>) -> Self {
        Self::from_bits(format, values.into_iter().map(|value| format.encode(value)))
    }

    /// Roughly normal values with variance 1.
    pub fn random(format: Format, len: usize, rng: &mut Rng) -> Self {
        // Four uniform numbers in ±2^15 sum to a standard deviation of 2^16 / sqrt(3).
        let scale = 3_f32.sqrt() / 65_536.0;
        let draw = |word: u64| (0..4).map(|part| i32::from((word >> (16 * part)) as i16)).sum();
        let draws = (0..len).map(|_| draw(rng.u64(..)));
        Self::from_values(format, draws.map(|sum: i32| sum as f32 * scale))
    }

    /// This tensor with each value rounded to another format.
    pub fn to(&self, format: Format) -> Self {
        Self::from_values(format, self.values())
    }

    /// The format of the elements.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The elements as they lie in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.format.bytes()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The bits of one element.
    pub fn bits(&self, index: usize) -> u32 {
        match self.format.bytes() {
            2 => u16::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            _ => u32::from_le_bytes(self.bytes.as_chunks().0[index]),
        }
    }

    /// The value of one element, which f32 holds exactly.
    pub fn value(&self, index: usize) -> f32 {
        self.format.decode(self.bits(index))
    }

    /// The value of every element.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        (0..self.len()).map(|index| self.value(index))
    }

    /// An element's value and bits, for a message.
    pub(crate) fn describe(&self, index: usize) -> String {
        format!("{:e} ({:#x})", self.value(index), self.bits(index))
    }

    /// Whether an element has the same bits in both, or is a NaN in both.
    pub(crate) fn same_element(&self, other: &Self, index: usize) -> bool {
        self.bits(index) == other.bits(index)
            || self.value(index).is_nan() && other.value(index).is_nan()
    }
}

/// Some `rows` of a tensor whose rows have `width` elements.
pub fn rows_of(tensor: &Tensor, width: usize, rows: Range<usize>) -> Tensor {
    let row_bytes = width * tensor.format().bytes();
    let bytes = &tensor.bytes()[rows.start * row_bytes..rows.end * row_bytes];
    Tensor::from_bytes(tensor.format(), bytes.to_vec())
}

/// Shows only the first values, to stay short in a failed assertion.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first: Vec<_> = self.values().take(8).collect();
        write!(f, "{} {} values from {first:?}", self.len(), self.format)
    }
}
