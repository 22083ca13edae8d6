//! Divides the cells and sides among processes, so that a side that fails loses only its own times.

use std::collections::BTreeSet;

use itertools::{Itertools, chain, iproduct};

use crate::grid::{Cell, Side};
use crate::harness::Job;
use crate::row::Row;

/// More failures than this in one job mean a broken side, not a few bad variants.
const MOST_FAILURES: usize = 6;

/// A job for each rank count. NCCL gets processes of its own, so that its threads disturb no other
/// side. So does each of allfuse's sides after the first, because communicators that share a
/// context make way for one another, which would change their times.
pub fn jobs(cells: &BTreeSet<Cell>, sides: &[Side]) -> Vec<Job> {
    let first = sides.iter().find(|side| Side::CURRENT.contains(side));
    let (apart, together): (Vec<Side>, _) = sides.iter().partition(|&side| {
        Side::NCCL.contains(side) || (Side::CURRENT.contains(side) && Some(side) != first)
    });
    let groups = chain([together], apart.into_iter().map(|side| vec![side]));
    let rank_counts = cells.iter().map(|cell| cell.ranks).sorted().dedup();
    let jobs = iproduct!(groups, rank_counts).map(|(sides, ranks)| {
        let has_work = |cell: &Cell| {
            sides.iter().any(|side| !Side::NCCL.contains(side) || side.covers(cell.pattern))
        };
        let cells = cells.iter().filter(|cell| cell.ranks == ranks && has_work(cell));
        Job { cells: cells.copied().collect(), sides, ..Job::default() }
    });
    jobs.filter(|job| !job.cells.is_empty()).collect()
}

/// The jobs that do the rest of `job`, whose process ended with the case `failed`.
pub fn remainder(mut job: Job, finished: &[Row], failed: &Row) -> Vec<Job> {
    job.cells.retain(|&cell| cell >= failed.cell());
    job.skipped.extend(finished.iter().map(Row::case_key));
    let mut jobs = if job.sides.len() > 1 && job.sides.contains(&failed.side) {
        // The side that failed tries again alone, in case another side was the cause.
        let alone = Job { sides: vec![failed.side], failures: 1, ..job.clone() };
        job.sides.retain(|&side| side != failed.side);
        vec![job, alone]
    } else {
        match &*failed.variant {
            "set-up" => return Vec::new(),
            "" => job.cells.retain(|&cell| cell != failed.cell()),
            _ => job.skipped.push(failed.variant_key()),
        }
        vec![Job { failures: job.failures + 1, ..job }]
    };
    jobs.retain(|job| !job.cells.is_empty() && job.failures <= MOST_FAILURES);
    jobs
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
        let jobs = jobs(&cells, &[Allfuse, Tuned, Baseline, Sglang, Nccl, Host]);
        let jobs = jobs.into_iter().map(|job| job.sides).collect_vec();
        assert_eq!(jobs, [&[Allfuse, Baseline, Sglang][..], &[Tuned], &[Nccl], &[Host]]);
    }
}
