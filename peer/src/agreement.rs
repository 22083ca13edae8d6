//! Whether allfuse quantises as FlashInfer's own kernels do, on the same input.
//!
//! FlashInfer's roots, reciprocals and quotients are approximate. So a value may fall on the other
//! side of a rounding boundary, but no further, and seldom.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::grid::{Cell, FORMS_HIDDEN, Pattern, Setting, Side};
use crate::harness::{Harness, Job};

const PATTERNS: [Pattern; 3] = [Pattern::Fp8Static, Pattern::Fp8Token, Pattern::Fp8GroupPacked];
const RANKS: usize = 2;
/// The variants to compare: allfuse's, and the one of FlashInfer's that also adds in f32.
const VARIANTS: [&str; 2] = ["allfuse.auto", "flashinfer.one-shot f32 sms=64"];
/// The token count is not a multiple of 4, so that the packed scales have padding.
const TOKENS: usize = 67;
/// The fraction of FP8 values that differ must stay below this.
const MOST_DIFFERING: f64 = 0.02;
/// A scale follows its token's largest value, which may differ by one ulp of bf16.
const SCALE_TOLERANCE: f32 = 1.0 / 127.0;

/// Returns a line for each pattern, and whether all agree.
pub fn check(harness: &Harness) -> Result<(String, bool)> {
    let scratch = tempfile::tempdir()?;
    let (setting, ranks, hidden, tokens) = (Setting::Alone, RANKS, FORMS_HIDDEN, TOKENS);
    let cells = PATTERNS.map(|pattern| Cell { setting, pattern, ranks, hidden, tokens });
    let (sides, dump) = (vec![Side::Allfuse, Side::Flashinfer], Some(scratch.path().into()));
    harness.run(&Job { sides, cells: cells.into(), dump, ..Job::default() }, &mut |_| Ok(()))?;
    let mut report =
        format!("Agreement with FlashInfer: {ranks} ranks, bf16 [{tokens}, {hidden}]\n");
    let mut all_agree = true;
    for pattern in PATTERNS {
        let (line, agrees) = judge(pattern, scratch.path()).context(pattern)?;
        report += &format!("{pattern}: {}: {line}\n", if agrees { "agrees" } else { "DISAGREES" });
        all_agree &= agrees;
    }
    Ok((report, all_agree))
}

fn judge(pattern: Pattern, dumps: &Path) -> Result<(String, bool)> {
    let pair = |tensor: &str| {
        let [ours, theirs] = VARIANTS.map(|variant| {
            fs::read(dumps.join(format!("{pattern}.{variant}.{tensor}")))
                .with_context(|| format!("{variant} gave no right result"))
        });
        let (ours, theirs) = (ours?, theirs?);
        ensure!(ours.len() == theirs.len(), "`{tensor}` differs in size");
        Ok([ours, theirs])
    };
    let (values, scales, residuals) = (pair("values")?, pair("scales")?, pair("residual")?);
    let same_residual = residuals[0] == residuals[1];
    let (values, values_agree) = judge_values(&values[0], &values[1]);
    let (scales, scales_agree) = match pattern {
        Pattern::Fp8Static => ("the scale is given".into(), true),
        Pattern::Fp8Token => judge_f32_scales(&scales[0], &scales[1]),
        _ => judge_packed_scales(&scales[0], &scales[1]),
    };
    let residual = if same_residual { "identical" } else { "different" };
    let agrees = same_residual && values_agree && scales_agree;
    Ok((format!("residual {residual}; {values}; {scales}"), agrees))
}

fn judge_values(ours: &[u8], theirs: &[u8]) -> (String, bool) {
    // An FP8 code's index among all codes in order of value, so neighbours differ by one.
    let index = |&code: &u8| i32::from(code & 0x7F) * if code < 0x80 { 1 } else { -1 };
    let steps = ours.iter().zip(theirs).map(|(a, b)| index(a).abs_diff(index(b)));
    let (differing, most) =
        (steps.clone().filter(|&step| step != 0).count(), steps.max().unwrap_or(0));
    let line = format!("{differing} of {} values differ, by at most {most} step", ours.len());
    (line, most <= 1 && (differing as f64) < MOST_DIFFERING * ours.len() as f64)
}

fn judge_f32_scales(ours: &[u8], theirs: &[u8]) -> (String, bool) {
    let errors = floats(ours).zip(floats(theirs)).map(|(a, b)| (a / b - 1.0).abs());
    let most = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    (format!("scales differ by at most {most:.1e} of their value"), most <= SCALE_TOLERANCE)
}

fn judge_packed_scales(ours: &[u8], theirs: &[u8]) -> (String, bool) {
    let differing = ours.iter().zip(theirs).filter(|(a, b)| a != b).count();
    (format!("{differing} of {} bytes of scales and padding differ", ours.len()), differing == 0)
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rare_neighbours_agree() {
        let agrees = |code, count| {
            let theirs = [vec![code; count], vec![0x38; 100 - count]].concat();
            judge_values(&[0x38; 100], &theirs).1
        };
        assert!(agrees(0x39, 1) && !agrees(0x39, 2) && !agrees(0x3A, 1) && !agrees(0xB8, 1));
        let agrees = |scale: f32| judge_f32_scales(&1_f32.to_le_bytes(), &scale.to_le_bytes()).1;
        assert!(agrees(1.001) && !agrees(1.01) && !agrees(f32::NAN));
    }
}
