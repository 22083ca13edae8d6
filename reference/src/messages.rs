//! The exchanges that are made of messages. Each rank has as many rows, which arrive bit for bit.

use std::ops::Range;

use crate::collectives::share;

/// Who sends which rows to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Exchange {
    /// Each rank sends its rows to the next, and the last to rank 0.
    SendReceive,
    /// Each rank gets its [`share`] of every rank's rows.
    AllToAll,
    /// The root gets every rank's rows.
    Gather,
    /// Each rank gets its [`share`] of the root's rows.
    Scatter,
}

impl Exchange {
    /// The parts that `rank` gets, in their order: for each a sender, and that sender's rows.
    pub fn parts(
        self,
        rows: usize,
        ranks: usize,
        root: usize,
        rank: usize,
    ) -> Vec<(usize, Range<usize>)> {
        let (senders, rows) = match self {
            Self::SendReceive => (vec![(rank + ranks - 1) % ranks], 0..rows),
            Self::AllToAll => ((0..ranks).collect(), share(rows, ranks, rank)),
            Self::Gather => ((0..ranks).filter(|_| rank == root).collect(), 0..rows),
            Self::Scatter => (vec![root], share(rows, ranks, rank)),
        };
        senders.into_iter().map(|sender| (sender, rows.clone())).collect()
    }

    /// The bytes that `rank` gets.
    pub fn received(self, rows: usize, inputs: &[Vec<u8>], root: usize, rank: usize) -> Vec<u8> {
        let row_bytes = inputs[0].len() / rows.max(1);
        let bytes = |(sender, rows): (usize, Range<usize>)| {
            &inputs[sender][rows.start * row_bytes..rows.end * row_bytes]
        };
        self.parts(rows, inputs.len(), root, rank).into_iter().flat_map(bytes).copied().collect()
    }
}
