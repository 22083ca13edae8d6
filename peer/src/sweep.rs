//! Deals the cells and sides to processes, so that a side that fails costs only its own cells.

use std::collections::{BTreeSet, VecDeque};

use crate::grid::{Cell, Side};
use crate::harness::Job;
use crate::row::Row;

/// More failures than this in one job mean a broken side, not a few bad variants.
const MOST_FAILURES: usize = 6;
/// The variant in the row of a side that could not start.
const SET_UP: &str = "set-up";

pub struct Sweep {
    /// Each with the number of failures that led to it.
    waiting: VecDeque<(Job, usize)>,
    /// Those of the job that was taken last.
    failures: usize,
}

impl Sweep {
    /// A process for each rank count. NCCL gets its own, so that its threads disturb no other side.
    /// So does each of allfuse's sides after the first, because communicators that share contexts
    /// make way for one another.
    pub fn new(cells: &BTreeSet<Cell>, sides: &[Side]) -> Self {
        let first = sides.iter().find(|side| Side::CURRENT.contains(side));
        let (apart, others): (Vec<Side>, _) = sides.iter().partition(|&side| {
            Side::NCCL.contains(side) || (Side::CURRENT.contains(side) && Some(side) != first)
        });
        let mut sweep = Self { waiting: VecDeque::new(), failures: 0 };
        for sides in [others].into_iter().chain(apart.into_iter().map(|side| vec![side])) {
            for ranks in BTreeSet::from_iter(cells.iter().map(|cell| cell.ranks)) {
                let is_wanted = |cell: &&Cell| {
                    let has_work =
                        |side: &Side| !Side::NCCL.contains(side) || side.covers(cell.pattern);
                    cell.ranks == ranks && sides.iter().any(has_work)
                };
                let cells = cells.iter().filter(is_wanted).copied().collect();
                sweep.add(Job::new(sides.clone(), cells), 0);
            }
        }
        sweep
    }

    pub fn next_job(&mut self) -> Option<Job> {
        let (job, failures) = self.waiting.pop_front()?;
        self.failures = failures;
        Some(job)
    }

    /// Queues what is left of the last job, after the cases that it finished and the one that ended it.
    pub fn resume(&mut self, mut job: Job, finished: &[Row], failed: &Row) {
        job.cells.retain(|&cell| cell >= failed.cell());
        job.skipped.extend(finished.iter().map(Row::case_key));
        if job.sides.len() > 1 && job.sides.contains(&failed.side) {
            // It tries again by itself, in case another side was the cause.
            let alone = Job { sides: vec![failed.side], ..job.clone() };
            job.sides.retain(|&side| side != failed.side);
            self.add(job, self.failures);
            return self.add(alone, 1);
        }
        match &*failed.variant {
            SET_UP => return,
            "" => job.cells.retain(|&cell| cell != failed.cell()),
            _ => job.skipped.push(failed.variant_key()),
        }
        self.add(job, self.failures + 1);
    }

    fn add(&mut self, job: Job, failures: usize) {
        if !job.sides.is_empty() && !job.cells.is_empty() && failures <= MOST_FAILURES {
            self.waiting.push_back((job, failures));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grid::{Pattern, Setting};

    #[test]
    fn no_process_has_two_communicators_of_one_library() {
        use Side::*;
        let (pattern, setting) = (Pattern::Fused, Setting::Alone);
        let cells = [Cell { pattern, setting, ranks: 2, hidden: 4096, tokens: 1 }].into();
        let mut sweep = Sweep::new(&cells, &[Allfuse, Tuned, Baseline, Sglang, Nccl, Host]);
        let jobs = Vec::from_iter(std::iter::from_fn(|| Some(sweep.next_job()?.sides)));
        assert_eq!(jobs, [&[Allfuse, Baseline, Sglang][..], &[Tuned], &[Nccl], &[Host]]);
    }
}
