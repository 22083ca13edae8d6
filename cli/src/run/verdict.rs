//! Holds the ranks' results to the reference, and says how near they came.

use allfuse_reference::{Expected, Fusion, Outputs, Problem};
use anyhow::{Result, ensure};

use super::Written;
use crate::console::{note, say};

/// Below this the squares that matter are subnormal in f32.
const LEAST_MEAN_SQUARE: f64 = 1e-30;

/// Fails if a promise is broken. If `normed` is off where none was made, returns the token to blame.
pub fn check(fusion: &Fusion, expected: &Expected, written: &[Written]) -> Result<Option<usize>> {
    let (first, first_bytes) = &written[0];
    first.total.iter().try_for_each(|total| expected.check_total(total))?;
    let excuse = |mismatch| first_row_beyond_f32(&fusion.problem, expected).ok_or(mismatch);
    let excused = expected.check(first).err().map(excuse).transpose()?;
    fusion.check_quantized(first, first_bytes)?;
    for (rank, (outputs, bytes)) in written.iter().enumerate() {
        let is_same = outputs.same_bits(first) && bytes == first_bytes;
        ensure!(is_same, "rank {rank}'s results differ from rank 0's");
    }
    Ok(excused)
}

/// Describes outputs that have passed [`check`].
pub fn report(
    fusion: &Fusion,
    expected: &Expected,
    outputs: &Outputs,
    excused: Option<usize>,
) -> Result<()> {
    say(format_args!("{}: exact, max error 0, the same on every rank", expected.total_name()))?;
    if let Some(accuracy) = outputs.normed.as_ref().map(|normed| expected.accuracy(normed)) {
        let (ulps, absolute) = (accuracy.ulps, accuracy.absolute);
        let ulps = if ulps < 1e6 { format!("{ulps:.3}") } else { format!("{ulps:.3e}") };
        say(format_args!(
            "normed: max error {ulps} ulp ({absolute:.3e}) against float64, the same on every rank"
        ))?;
    }
    if fusion.quantizer.is_some() {
        say("quantized, scales: exact for that normed, the same on every rank")?;
    }
    warn(&fusion.problem, expected, outputs, excused);
    Ok(())
}

/// Points out what is as it must be, but hardly what the user wants.
fn warn(problem: &Problem, expected: &Expected, outputs: &Outputs, excused: Option<usize>) {
    for (name, tensor) in [expected.total_name(), "normed"].into_iter().zip(outputs.tensors()) {
        let mut odd = tensor.values().enumerate().filter(|(_, value)| !value.is_finite());
        if let Some((first, _)) = odd.next() {
            let (count, all, token) = (1 + odd.count(), tensor.len(), first / problem.hidden);
            note(format_args!(
                "warning: {count} of {all} elements of {name} are NaN or infinite, \
                 the first in token {token}"
            ));
        }
    }
    if let Some(token) = excused {
        note(format_args!(
            "warning: the squares of token {token} do not fit in f32, so normed is not held to \
             its {} ulp",
            problem.format().tolerance()
        ));
    }
}

/// The first row of numbers that the norm, which works in f32, cannot be right for.
fn first_row_beyond_f32(problem: &Problem, expected: &Expected) -> Option<usize> {
    let eps = f64::from(problem.norm.as_ref()?.eps);
    (0..problem.tokens()).find(|token| {
        let row = (0..problem.hidden).map(|at| expected.total.value(token * problem.hidden + at));
        let squares: f64 = row.map(|value| f64::from(value).powi(2)).sum();
        let overflows = squares.is_finite() && squares + eps > f64::from(f32::MAX) / 2.0;
        overflows || squares / problem.hidden as f64 + eps < LEAST_MEAN_SQUARE
    })
}
