//! The collectives other than the all-reduce. Tokens times hidden is the size of the whole tensor:
//! after a gather, or before a scatter.

use allfuse::{Call, Collective, Communicator, DType, Op, Shape};

use crate::{HarnessCall, Pattern};

const ELEMENT_BYTES: usize = size_of::<allfuse::bf16>();
const ROOT: usize = 0;

impl Pattern {
    pub(crate) fn collective(self) -> Collective {
        match self {
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::Broadcast => Collective::Broadcast,
            Self::ShardedNorm => Collective::ShardedNorm,
            Self::Argmax => Collective::Argmax,
            _ => Collective::AllReduce,
        }
    }
}

impl HarnessCall {
    /// The library's call for this rank, for any collective.
    pub(crate) fn on(&self, rank: &Communicator) -> Call {
        let (tokens, hidden) = (self.tokens as usize, self.hidden as usize);
        let (count, ranks) = (tokens * hidden, rank.world_size());
        let shape = |rows, columns| Shape::new(rows, columns, DType::Bf16);
        let Self { input, sum, .. } = *self;
        self.with_pdl(match self.pattern {
            Pattern::AllGather => Call::all_gather(count / ranks * ELEMENT_BYTES, input, sum),
            Pattern::ReduceScatter => Call::reduce_scatter(shape(count, 1), Op::Sum, input, sum),
            Pattern::Broadcast => Call::broadcast(count * ELEMENT_BYTES, ROOT, input, sum),
            Pattern::ShardedNorm => {
                // The harness's residuals hold all rows, so a rank's share starts at an offset.
                let offset = (rank.share(tokens).start * hidden * ELEMENT_BYTES) as u64;
                let norm = self.norm().residual_in(self.residual_in + offset);
                let norm = norm.residual_out(self.residual_out + offset);
                Call::sharded_norm(shape(tokens, hidden), input, norm)
            }
            Pattern::Argmax => {
                let (columns, indices) = (hidden / ranks, self.scales);
                Call::argmax(shape(tokens, columns), rank.rank() * columns, input, indices, sum)
            }
            _ => return self.in_library(),
        })
    }
}
