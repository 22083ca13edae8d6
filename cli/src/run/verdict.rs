//! Holds the ranks' results to the reference, and says how near they came.

use allfuse_reference::{Accuracy, Expected, Fusion, Problem, Tensor};
use anyhow::{Result, ensure};

use crate::console::{note, say};
use crate::task::{Holds, Judge, Output, Task, Written};

/// Below this mean square, the squares that matter are subnormal in f32.
const LEAST_MEAN_SQUARE: f64 = 1e-30;

/// What there is to say of results that keep the contract.
#[derive(Default)]
pub struct Verdict {
    findings: Vec<String>,
    /// Results that are right but hardly what the user wants, such as NaNs.
    warnings: Vec<String>,
}

impl Verdict {
    /// Judges what every rank has `written`, and fails if that breaks the contract.
    pub fn of(task: &Task, written: &[Written]) -> Result<Self> {
        let (judge, mut verdict) = (Judge::new(task)?, Self::default());
        if let Some(expected) = judge.expected() {
            verdict.judge_rows(task, expected, written)?;
            return Ok(verdict);
        }
        written.iter().enumerate().try_for_each(|(rank, own)| judge.check(rank, own))?;
        for output in task.outputs() {
            verdict.find(task, output.name, "exact, max error 0");
            let has_floats = task.kind.op.is_some() && task.other_type.is_none();
            if matches!(output.holds, Holds::Elements) && has_floats {
                let whole = task.tensor(&task.whole(output, written, 0));
                verdict.warn_of_non_finite(output.name, &whole, task.widths[0]);
            }
        }
        Ok(verdict)
    }

    pub fn report(&self) -> Result<()> {
        self.findings.iter().try_for_each(say)?;
        self.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(())
    }

    /// Judges the outputs as those of one fused all-reduce. A dump can have rows whose squares do not
    /// fit in f32. The contract promises no norm of those, so a mismatch is then only a warning.
    fn judge_rows(&mut self, task: &Task, expected: &Expected, written: &[Written]) -> Result<()> {
        let of_rank = |rank| {
            let whole = |output: Output| (output.operand, task.whole(output, written, rank));
            task.as_fused(&task.outputs().into_iter().map(whole).collect())
        };
        let (fusion, (first, first_bytes)) = (task.fusion(), of_rank(0));
        let problem = &fusion.problem;
        let before_the_add = || expected.needs_total().then(|| first_sum_beyond_f32(&fusion))?;
        if let Some(Err(mismatch)) = first.total.as_ref().map(|total| expected.check_total(total)) {
            before_the_add().ok_or(mismatch)?;
        }
        let is_centred = problem.norm.as_ref().is_some_and(|norm| norm.forms.is_layer_norm);
        let in_either = || {
            before_the_add().or(first_row_beyond_f32(problem, expected.before_norm(), is_centred))
        };
        let excused =
            expected.check(&first).err().map(|mismatch| in_either().ok_or(mismatch)).transpose()?;
        fusion.check_quantized(&first, &first_bytes)?;
        for rank in 1..task.ranks() {
            let (outputs, bytes) = of_rank(rank);
            let is_same = outputs.same_bits(&first) && bytes == first_bytes;
            ensure!(is_same, "rank {rank}'s results differ from rank 0's");
        }

        if let Some(total) = &first.total {
            let finding = match (expected.needs_total(), excused) {
                (false, _) => "exact, max error 0",
                (true, None) => "exact for a norm before the add that is within its tolerance",
                (true, Some(_)) => "not judged",
            };
            self.find(task, expected.total_name(), finding);
            self.warn_of_non_finite(expected.total_name(), total, total.len() / task.tokens.max(1));
        }
        if let Some(normed) = &first.normed {
            let Accuracy { ulps, absolute } = expected.accuracy(&first);
            let ulps = if ulps < 1e6 { format!("{ulps:.3}") } else { format!("{ulps:.3e}") };
            let finding = format!("max error {ulps} ulp ({absolute:.3e}) against float64");
            self.find(task, "normed", &finding);
            self.warn_of_non_finite("normed", normed, problem.hidden);
        }
        if task.has_int8_wire {
            let percent = 100.0 * worst_row_error(&fusion);
            self.findings
                .push(format!("INT8 wire: at most {percent:.2}% of error on a row of the sum"));
        }
        if task.quantizer.is_some() {
            self.find(task, "quantized, scales", "exact for that normed");
        }
        let ulps = task.format.tolerance();
        self.warnings.extend(excused.map(|token| {
            format!("the squares of token {token} do not fit in f32, so normed is not held to its {ulps} ulp")
        }));
        Ok(())
    }

    /// Adds a finding about the outputs with these `names`.
    fn find(&mut self, task: &Task, names: &str, finding: &str) {
        let mut named = task.outputs().into_iter().filter(|output| names.contains(output.name));
        let is_copied = named.all(Output::is_copied);
        let copies = if is_copied { ", the same on every rank" } else { "" };
        self.findings.push(format!("{names}: {finding}{copies}"));
    }

    fn warn_of_non_finite(&mut self, name: &str, tensor: &Tensor, hidden: usize) {
        let mut odd = tensor.values().enumerate().filter(|(_, value)| !value.is_finite());
        if let Some((first, _)) = odd.next() {
            let (count, all, token) = (1 + odd.count(), tensor.len(), first / hidden);
            self.warnings.push(format!(
                "{count} of {all} elements of {name} are NaN or infinite, the first in token {token}"
            ));
        }
    }
}

/// The first row of the sum that a norm before the add cannot be right for.
fn first_sum_beyond_f32(fusion: &Fusion) -> Option<usize> {
    first_row_beyond_f32(&fusion.problem, &sum(fusion), false)
}

fn sum(fusion: &Fusion) -> Tensor {
    Fusion { problem: fusion.problem.clone().plain(), streams: None, ..fusion.clone() }
        .solve()
        .total
}

/// The largest ratio of the L2 norms of a row's error and of that row, among finite rows of the sum.
fn worst_row_error(rounded: &Fusion) -> f64 {
    let exact = &Fusion { has_int8_wire: false, ..rounded.clone() };
    let [found, right] = [rounded, exact].map(|it| Vec::from_iter(sum(it).values().map(f64::from)));
    let rows = found.chunks(exact.problem.hidden).zip(right.chunks(exact.problem.hidden));
    let error = |(found, right): (&[f64], &[f64])| {
        let squares: f64 = found.iter().zip(right).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / right.iter().map(|value| value * value).sum::<f64>()).sqrt()
    };
    rows.map(error).fold(0.0, f64::max)
}

/// The first row of numbers that a norm, which works in f32, cannot be right for.
fn first_row_beyond_f32(problem: &Problem, rows: &Tensor, is_centred: bool) -> Option<usize> {
    let (eps, hidden) = (f64::from(problem.norm.as_ref()?.eps), problem.hidden);
    (0..problem.tokens()).find(|token| {
        let row = (0..hidden).map(|column| f64::from(rows.value(token * hidden + column)));
        let centre = if is_centred { row.clone().sum::<f64>() / hidden as f64 } else { 0.0 };
        let squares: f64 = row.clone().map(|value| (value - centre).powi(2)).sum();
        let largest = row.map(f64::abs).sum::<f64>().max(squares + eps);
        let overflows = squares.is_finite() && largest > f64::from(f32::MAX) / 2.0;
        overflows || squares / hidden as f64 + eps < LEAST_MEAN_SQUARE
    })
}
