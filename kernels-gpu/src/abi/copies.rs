//! The operands of the kernel whose addends the copy engines exchange.

use super::Address;
use super::stages::Stages;

/// A rank's state, as the copy engines bring it from host memory: these two words.
pub mod state {
    /// Not zero once the rank's host has ended the waits of its copies.
    pub const IS_CANCELLED: u32 = 0;
    /// Not zero if the rank has sent a piece since then, which may have overwritten an unread one.
    pub const HAS_SENT: u32 = 4;
    /// The distance from one rank's state to the next.
    pub const BYTES: u32 = 8;

    /// Whether a rank in this state may have spoiled what the reader's copies brought. A peer that was
    /// cancelled after its last piece has done its part.
    pub const fn may_spoil(is_cancelled: bool, has_sent: bool, is_the_reader: bool) -> bool {
        is_cancelled & (has_sent | is_the_reader)
    }
}

/// Which half of a call a launch runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Half {
    /// Writes this rank's addend to the scratch, for the copy engines to send.
    Stage,
    /// Adds what the copy engines have brought, and runs the epilogue.
    #[default]
    Add,
}

/// Some rows of a call, and the scratch memory that holds their addends.
///
/// The scratch starts with the next rank's addend and wraps around, so that this rank's own comes
/// last. That one is there only if it [is staged](is_staged).
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CopyArgs {
    /// Where the first addend would start, if the scratch held the rows before `first_row` too.
    pub addends: Address,
    /// The distance from one addend to the next.
    pub stride: u64,
    /// Every rank's [`state`], as it was after the last copy.
    pub states: Address,
    /// The first of the tiling's rows that this launch covers.
    pub first_row: u32,
    /// The row after the last.
    pub end_row: u32,
    /// What this launch does.
    pub half: Half,
}

/// Whether a kernel must write the addend out, because the copy engines cannot send the input as it lies.
pub const fn is_staged(stages: Stages) -> bool {
    stages.intersects(Stages::EXPERTS.union(Stages::INT8_WIRE).union(Stages::STRIDED))
}
