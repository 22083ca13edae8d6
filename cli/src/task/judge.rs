//! Holds a task's outputs to the reference. This is the one file that must know every collective.

use std::hash::{DefaultHasher, Hasher};

use allfuse::fixture::{Operand, Part};
use allfuse::{Collective, Op};
use allfuse_reference::collectives::{
    self as reference, check_bytes, check_exact, rows_of, share, share_of_columns,
};
use allfuse_reference::messages::Exchange;
use allfuse_reference::numbers::Type;
use allfuse_reference::{Expected, Outputs, Tensor};
use anyhow::{Context, Result, bail, ensure};

use super::{Along, Name, Staged, Task, UNWRITTEN, Written};
use crate::team::Team;

pub struct Judge<'a> {
    task: &'a Task,
    answer: Answer,
    /// The first outputs that were right, which later ones must match.
    first: Option<Written>,
    /// A hash of the outputs in `first` that all ranks get.
    digest: u64,
}

/// What the reference makes of a task.
enum Answer {
    Fused(Expected),
    Split(reference::SplitNorm),
    Moved(Vec<u8>),
    Reduced(Tensor),
    /// The same in a type that is no `Format`.
    Numbers(Type, Vec<u8>),
    Exchanged(Exchange),
    /// The bytes of each row's column, and the elements there.
    Picked(Vec<u8>, Tensor),
}

impl<'a> Judge<'a> {
    pub fn new(task: &'a Task) -> Result<Self> {
        let answer = match task.kind.collective {
            Name::Collective(collective) => Self::solve(collective, task)?,
            Name::Messages(exchange) => Answer::Exchanged(exchange),
        };
        Ok(Self { task, answer, first: None, digest: 0 })
    }

    fn solve(collective: Collective, task: &Task) -> Result<Answer> {
        use Collective::*;
        let Task { kind, tokens, inputs, .. } = task;
        Ok(match (collective, &task.norm) {
            (AllReduce, _) | (ReduceScatter | ShardedNorm, Some(_)) => {
                Answer::Fused(task.fusion().solve())
            }
            (SplitNorm, Some(norm)) => {
                Answer::Split(reference::SplitNorm::solve_gated(&task.tensors(), &task.gates, norm))
            }
            (FlatAllReduce | Reduce | ReduceScatter, None) => {
                let op = operation(kind.op.unwrap_or_default())?;
                match task.other_type.map(|dtype| dtype.to_string().parse::<Type>()).transpose()? {
                    Some(of) => Answer::Numbers(of, of.reduce(op, inputs)),
                    None => Answer::Reduced(reference::reduce(op, &task.tensors())),
                }
            }
            (AllGather, None) => Answer::Moved(match kind.along.unwrap_or_default() {
                Along::Ranks => reference::gather(inputs),
                Along::Columns => reference::gather_columns(*tokens, inputs),
            }),
            (Broadcast, None) => Answer::Moved(inputs[kind.root.unwrap_or(0)].clone()),
            (Argmax, None) => {
                let (columns, values) = reference::argmax(*tokens, &task.tensors());
                Answer::Picked(columns.into_iter().flat_map(u32::to_le_bytes).collect(), values)
            }
            (other, _) => bail!("the program has no reference for {other}"),
        })
    }

    /// The right results of [`Task::fusion`], if the task has rows.
    pub fn expected(&self) -> Option<&Expected> {
        match &self.answer {
            Answer::Fused(expected) => Some(expected),
            Answer::Split(split) => Some(split.whole()),
            _ => None,
        }
    }

    /// Reads and checks the outputs of a team's ranks. Returns a digest to compare between processes.
    pub fn check_team(&mut self, team: &Team, staged: &[Staged]) -> Result<u64> {
        for (rank, staged) in team.ranks.iter().zip(staged) {
            self.check_alike(rank.index(), staged.read()?)?;
        }
        Ok(self.digest)
    }

    /// Checks a rank's outputs. An output that all ranks get must also have the bits of the first
    /// that passed, since the reference allows a norm a tolerance.
    pub fn check_alike(&mut self, rank: usize, written: Written) -> Result<()> {
        let (copied, own): (Vec<_>, Vec<_>) =
            self.task.outputs().into_iter().partition(|output| output.is_copied());
        let is_alike = self.first.as_ref().map(|first| {
            copied.iter().all(|output| first[output.operand] == written[output.operand])
        });
        // Comparing bits is much faster than the reference, and enough if there is nothing else.
        if is_alike != Some(true) || !own.is_empty() {
            self.check(rank, &written)?;
        }
        ensure!(is_alike != Some(false), "rank {rank}'s bits differ from another rank's or plan's");
        if self.first.is_none() {
            let mut hasher = DefaultHasher::new();
            copied.iter().for_each(|output| hasher.write(&written[output.operand]));
            (self.digest, self.first) = (hasher.finish(), Some(written));
        }
        Ok(())
    }

    /// Checks a rank's outputs against the reference alone.
    pub fn check(&self, rank: usize, written: &Written) -> Result<()> {
        self.compare(rank, written).with_context(|| format!("rank {rank}"))
    }

    fn compare(&self, rank: usize, written: &Written) -> Result<()> {
        let (task, found) = (self.task, &written[Operand::Output]);
        let (name, part) = (task.outputs()[0].name, task.kind.part(Operand::Output));
        let own_rows = share(task.tokens, task.ranks(), rank);
        let row_bytes = task.widths[0] * task.dtype().bytes();
        let own_part = |whole: &[u8]| match part {
            _ if task.kind.scatters_columns() => {
                share_of_columns(whole, row_bytes, task.ranks(), rank)
            }
            Part::Share => whole[own_rows.start * row_bytes..own_rows.end * row_bytes].to_vec(),
            _ => whole.to_vec(),
        };
        match &self.answer {
            _ if part == Part::OnRoot && Some(rank) != task.kind.root => {
                let is_untouched = found.iter().all(|&byte| byte == UNWRITTEN);
                ensure!(is_untouched, "its output was written, but it is not the root");
            }
            Answer::Moved(bytes) => check_bytes(name, found, bytes)?,
            Answer::Exchanged(exchange) => {
                let root = task.kind.root.unwrap_or(0);
                check_bytes(
                    name,
                    found,
                    &exchange.received(task.tokens, &task.inputs, root, rank),
                )?;
            }
            Answer::Reduced(whole) => {
                check_exact(name, &task.tensor(found), &task.tensor(&own_part(whole.bytes())))?;
            }
            Answer::Numbers(of, whole) => {
                let [found, exact] = [found, &own_part(whole)].map(|bytes| of.comparable(bytes));
                if let Some(index) = (0..exact.len()).find(|&index| found[index] != exact[index]) {
                    bail!(
                        "{name}[{index}] has the bits {:x?}, not {:x?}",
                        found[index],
                        exact[index]
                    );
                }
            }
            Answer::Split(split) => split.check(rank, &task.tensor(found))?,
            Answer::Picked(columns, values) => {
                check_bytes("the bytes of index", &written[Operand::Columns], columns)?;
                check_exact("value", &task.tensor(found), values)?;
            }
            Answer::Fused(whole) => {
                let (outputs, quantized) = task.as_fused(written);
                if task.kind.part(Operand::ResidualOut) != Part::Share {
                    whole.check(&outputs)?;
                } else if part == Part::Share {
                    whole.of_rows(own_rows).check(&outputs)?;
                } else {
                    let normed =
                        Some(rows_of(&task.tensor(found), task.widths[0], own_rows.clone()));
                    whole.of_rows(own_rows).check(&Outputs { normed, ..outputs })?;
                    // After a norm before the add, only the rank with a row's residual can judge
                    // that row. `check_alike` then shows that the other ranks have its bits.
                    if !whole.needs_total() {
                        whole.check(&Outputs { total: None, ..outputs })?;
                    }
                }
                if let Some(quantizer) = task.quantizer {
                    quantizer.check(&task.tensor(found), task.widths[0], &quantized)?;
                }
            }
        }
        Ok(())
    }
}

fn operation(op: Op) -> Result<reference::Op> {
    Ok(match op {
        Op::Sum => reference::Op::Sum,
        Op::Mean => reference::Op::Mean,
        Op::Max => reference::Op::Max,
        Op::Min => reference::Op::Min,
        Op::Product => reference::Op::Product,
        other => bail!("the program has no reference for --op {other}"),
    })
}
