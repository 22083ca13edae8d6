//! The operands of the collectives other than the all-reduce of rows.

use super::Address;
use super::bands::Bands;

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Operation {
    /// In f32, ranks ascending.
    #[default]
    Sum,
    /// That sum over the number of ranks.
    Mean,
    /// The largest. NaN beats any number, and +0 beats -0.
    Max,
    /// The least. NaN beats any number, and -0 beats +0.
    Min,
}

/// Which ranks have a part in a call, and how its bytes are cut up.
///
/// A flat tensor is a row of *segments*, each padded to whole packs. Those are dealt to tiles.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SpanArgs {
    /// More that ranks compare: 15 bits beside each half of the label.
    pub header: [u32; 2],
    /// The size of a segment of the input.
    pub segment_bytes: u64,
    /// The size of the input, which may end within a segment, or before one.
    pub total_bytes: u64,
    /// Where an argmax writes a u32 for each token.
    pub indices: Address,
    /// The number of packs that a segment takes up: at least one.
    pub segment_packs: u32,
    /// The number of rows of the tiling in a rank's share: at least one.
    pub share_rows: u32,
    /// The rank that has the first share, or is the first source.
    pub root: u32,
    /// The number of ranks, from that one on, whose inputs are gathered or that get a flat sum.
    pub sources: u32,
    /// The index of an argmax's first column.
    pub first_column: u32,
    /// For flat tensors.
    pub operation: Operation,
    /// For scatters and gathers.
    pub bands: Bands,
}
