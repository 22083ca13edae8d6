//! The collectives other than the all-reduce of rows, on the same tensors as that.
//!
//! A rank's share is judged as a whole tensor whose other rows are NaN.

use std::ops::Range;

use allfuse_kernels::abi::needs::Buffers;
use allfuse_reference::collectives::{self as reference, SplitNorm};
use allfuse_reference::{Expected, Format, Fusion, Norm, Problem, Tensor};
use fastrand::Rng;

use crate::collective::Flow;
use crate::plan::Path;
use crate::{Collective, Op};

/// Which call a job makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Kind {
    pub collective: Collective,
    pub op: Op,
    pub root: usize,
    /// In a split norm, a rank that has no columns. None of its warps then has a pack.
    pub empty_rank: Option<usize>,
}

impl Default for Kind {
    fn default() -> Self {
        Self::of(Collective::AllReduce)
    }
}

impl Kind {
    pub(crate) const fn of(collective: Collective) -> Self {
        // A flat sum would run on the kernels of the all-reduce of rows.
        let op = if matches!(collective, Collective::FlatAllReduce) { Op::Mean } else { Op::Sum };
        Self { collective, op, root: 0, empty_rank: None }
    }

    /// Any other collective that can take what is left of the fusion.
    pub(crate) fn random(fusion: &mut Fusion, rng: &mut Rng) -> Self {
        use Collective::*;
        let plain = [FlatAllReduce, FlatAllReduce, AllGather, Broadcast, Reduce, ReduceScatter];
        let collective = match fusion.problem.norm {
            // The indices and the values are judged as one tensor, and an index is as long as an f32.
            _ if fusion.problem.format() == Format::F32 && rng.usize(..4) == 0 => Argmax,
            None => rng.choice(plain).unwrap(),
            Some(_) => rng.choice([ReduceScatter, ShardedNorm, ShardedNorm, SplitNorm]).unwrap(),
        };
        let mut kind = Self::of(collective);
        kind.strip(fusion);
        if fusion.problem.norm.is_none()
            && collective != Argmax
            && !collective.definition().moves_bytes
        {
            kind.op = *rng.choice(Op::ALL).unwrap();
        }
        if collective.definition().has_root {
            kind.root = rng.usize(..fusion.problem.inputs.len());
        }
        if collective == SplitNorm && fusion.problem.inputs.len() > 1 && rng.bool() {
            kind.empty_rank = Some(rng.usize(..fusion.problem.inputs.len()));
        }
        kind
    }

    /// Takes away the stages that it lacks.
    pub(crate) fn strip(self, fusion: &mut Fusion) {
        match (self.collective, &mut fusion.problem.norm) {
            (Collective::AllReduce, _) | (Collective::ShardedNorm, None) => return,
            // After a norm before the add, only its owner could judge a row.
            (Collective::ShardedNorm, Some(Norm { forms, .. })) => {
                forms.is_layer_norm &= forms.pre_weight.take().is_none();
                return;
            }
            (Collective::ReduceScatter, Some(_)) => {}
            (Collective::SplitNorm, Some(norm)) => *norm = Norm::new(norm.weight.clone()),
            (_, norm) => *norm = None,
        }
        *fusion = fusion.problem.clone().into();
    }

    pub(super) fn works_in_place(self) -> bool {
        !matches!(self.collective, Collective::AllGather | Collective::Argmax)
    }

    pub(crate) fn can_register(self, path: Path) -> bool {
        self.collective == Collective::AllReduce && path.needs.buffers == Buffers::Ring
    }

    /// The rows that a rank keeps.
    fn rows(self, problem: &Problem, rank: usize) -> Range<usize> {
        match self.collective {
            Collective::Reduce if rank != self.root => 0..0,
            _ if self.empty_rank == Some(rank) => 0..0,
            it if it.definition().flow == Flow::Scattered => {
                reference::share(problem.tokens(), problem.inputs.len(), rank)
            }
            _ => 0..problem.tokens(),
        }
    }

    /// What a rank must get, with NaN in the rows that are not its own.
    pub(crate) fn solve(self, fusion: &Fusion, rank: usize) -> Expected {
        let problem @ Problem { inputs, norm, .. } = &fusion.problem;
        let (format, tokens) = (problem.format(), problem.tokens());
        let exactly =
            |tensor: Tensor| Problem { hidden: 1, inputs: vec![tensor], norm: None }.solve();
        let mut expected = match (self.collective, norm) {
            (Collective::AllGather, _) => {
                let inputs = Vec::from_iter(inputs.iter().map(Tensor::bytes));
                exactly(Tensor::from_bytes(format, reference::gather_columns(tokens, &inputs)))
            }
            (Collective::Broadcast, _) => exactly(inputs[self.root].clone()),
            (Collective::Argmax, _) => {
                let (indices, values) = reference::argmax(tokens, inputs);
                let values = (0..tokens).map(|token| values.bits(token));
                exactly(Tensor::from_bits(format, indices.into_iter().chain(values)))
            }
            (Collective::SplitNorm, Some(norm)) => {
                let ranks =
                    Vec::from_iter((0..inputs.len()).filter(|&it| self.empty_rank != Some(it)));
                let weight = Tensor::from_bytes(format, norm.weight.bytes().repeat(ranks.len()));
                let inputs = Vec::from_iter(ranks.iter().map(|&it| inputs[it].clone()));
                let index = ranks.iter().position(|&it| it == rank).unwrap_or(0);
                SplitNorm::solve(&inputs, &Norm { weight, ..norm.clone() }).of_rank(index).clone()
            }
            _ if self.op == Op::Sum => fusion.solve(),
            _ => exactly(reference::reduce(reference_op(self.op), inputs)),
        };
        expected.total = self.blank(&expected.total, problem, rank);
        if matches!(self.collective, Collective::ReduceScatter | Collective::SplitNorm) {
            let rows = self.rows(problem, rank);
            let normed = expected.normed.iter_mut().flatten().enumerate();
            normed
                .filter(|(at, _)| !rows.contains(&(at / problem.hidden)))
                .for_each(|(_, it)| *it = f64::NAN.into());
        }
        expected
    }

    fn blank(self, tensor: &Tensor, problem: &Problem, rank: usize) -> Tensor {
        let rows = self.rows(problem, rank);
        if rows.len() == problem.tokens() {
            return tensor.clone();
        }
        let keep =
            |(at, value)| if rows.contains(&(at / problem.hidden)) { value } else { f32::NAN };
        Tensor::from_values(tensor.format(), tensor.values().enumerate().map(keep))
    }
}

fn reference_op(op: Op) -> reference::Op {
    match op {
        Op::Sum => reference::Op::Sum,
        Op::Mean => reference::Op::Mean,
        Op::Max => reference::Op::Max,
        Op::Min => reference::Op::Min,
        Op::Product => reference::Op::Product,
    }
}
