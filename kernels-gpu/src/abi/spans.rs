//! The operands of the collectives other than the all-reduce of rows.

use super::Address;
use super::bands::Bands;

/// How the ranks' values are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Operation {
    /// The sum in f32, ranks ascending.
    #[default]
    Sum,
    /// The sum divided by the number of ranks.
    Mean,
    /// The largest. NaN beats any number, and +0 beats -0.
    Max,
    /// The smallest. NaN beats any number, and -0 beats +0.
    Min,
    /// The product in f32, ranks ascending. Only the kernels for [any type](super::numbers) have it.
    Product,
}

/// Which ranks take part in a call, and how its bytes are cut up.
///
/// A flat tensor is a sequence of *segments*, each padded to whole packs. The packs fill the tiles.
/// A gather's output and a scatter's input are *joined*: there the ranks' segments take turns.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SpanArgs {
    /// More bits for ranks to compare: 15 in each word, sent beside the two halves of the label.
    pub header: [u32; 2],
    /// The size of a segment of the input.
    pub segment_bytes: u64,
    /// The size of the input. The last segments may be short or empty.
    pub total_bytes: u64,
    /// The distance between the rows of an argmax.
    pub row_stride: u64,
    /// Where an argmax writes a u32 for each token.
    pub indices: Address,
    /// The number of packs that a segment takes up: at least one.
    pub segment_packs: u32,
    /// How many of the tiling's rows make up one rank's share: at least one.
    pub share_rows: u32,
    /// The rank that has the first share, or is the first source.
    pub root: u32,
    /// The number of ranks, from `root` on, whose inputs are gathered or that get a share or a flat sum.
    pub sources: u32,
    /// The index of an argmax's first column.
    pub first_column: u32,
    /// How a flat tensor is reduced.
    pub operation: Operation,
    /// How a scatter or a gather deals its rows to blocks.
    pub bands: Bands,
}
