//! The kernels that are loaded together.

use allfuse_kernels::abi::kernel::{Fusions, Kernel, Path};
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::KERNELS;

use crate::{Call, Collective, DType, Pattern};

/// The kernels for one collective, element type and pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Module {
    pub collective: Collective,
    pub dtype: DType,
    pub pattern: Pattern,
}

impl Module {
    pub(crate) const fn all_reduce(dtype: DType, pattern: Pattern) -> Self {
        Self { collective: Collective::AllReduce, dtype, pattern: pattern.on(dtype) }
    }

    /// Those that a collective has for one of the all-reduce's.
    pub(crate) fn for_collective(self, collective: Collective) -> Option<Self> {
        let (is_plain, stages) = (self.pattern == Pattern::all_reduce(), self.pattern.0);
        let fits =
            |fusions: Fusions| stages.has(Stages::NORM) && stages.only(fusions.stages()) == stages;
        let has_it = match collective {
            Collective::AllReduce => true,
            Collective::ShardedNorm => fits(Fusions::Any),
            Collective::SplitNorm => fits(Fusions::SplitNorm),
            Collective::ReduceScatter => is_plain || fits(Fusions::Norm),
            _ => is_plain,
        };
        let dtype = if collective.only_moves() { Call::MOVED } else { self.dtype };
        has_it.then_some(Self { collective, dtype, ..self })
    }

    /// Whether its kernels give a token's row to one cluster. The others see one flat tensor.
    pub(crate) fn has_rows(self) -> bool {
        self.pattern != Pattern::all_reduce() || self.collective == Collective::Argmax
    }

    pub(super) fn has(self, kernel: &Kernel) -> bool {
        use Collective::*;
        let Kernel { path, fusions, stages, elements, .. } = *kernel;
        // A kernel that is only for plain calls takes the place of the general one.
        let has_plain_twin =
            || KERNELS.iter().any(|it| it.path == path && it.fusions == Fusions::None);
        let (collective, has_rows) = (self.collective, self.has_rows());
        elements.contains(&self.dtype.kind())
            && self.pattern.0.only(stages) == self.pattern.0
            && match (fusions, path) {
                (_, Path::Sharded) => collective == ShardedNorm,
                (Fusions::Any, _) => collective == AllReduce && (has_rows || !has_plain_twin()),
                (Fusions::Rows, _) => collective == AllReduce && has_rows,
                (Fusions::None, _) => collective == AllReduce && !has_rows,
                (Fusions::Norm, _) => collective == ReduceScatter && has_rows,
                (Fusions::Flat, Path::Scatter | Path::PushedScatter) => {
                    matches!(collective, Reduce | ReduceScatter) && !has_rows
                }
                (Fusions::Flat, Path::PullTwoStage) => matches!(collective, FlatAllReduce | Reduce),
                (Fusions::Flat, _) => collective == FlatAllReduce,
                (Fusions::Joined, _) => collective.only_moves(),
                (Fusions::SplitNorm, _) => collective == SplitNorm,
                (Fusions::Argmax, _) => collective == Argmax,
            }
    }
}
