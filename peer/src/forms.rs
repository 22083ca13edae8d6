//! The speed targets of the forms of the fused call that models ask for.

use clap::ValueEnum;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::markdown::{self, blank_unless, ratio, verdict};
use crate::ratios::Ratios;
use crate::times::Times;

/// What a form is compared with: a name, the form's time over the rival's, and the highest ratio
/// that meets the target.
type Rival = (&'static str, fn(&Times, Cell) -> Option<f64>, Option<f64>);

const FUSED: Rival = ("fused", |times, cell| times.over(cell, Pattern::Fused), Some(1.15));
/// The target is "no slower", and a difference under 5% is a tie.
const SGLANG: Rival =
    ("SGLang", |times, cell| times.ratio(cell, Side::Allfuse, Side::Sglang), Some(1.05));
/// This comparison has no target. It shows what a form adds to the experts' own cost.
const MOE: Rival = ("moe-finalize", |times, cell| times.over(cell, Pattern::MoeFinalize), None);

pub fn table(times: &Times) -> String {
    let mut rows = Vec::new();
    for &form in Pattern::value_variants().iter().filter(|pattern| pattern.is_model_form()) {
        let cells = times.cells_of(form, Setting::Layer);
        let rivals: &[Rival] = match form {
            _ if cells.is_empty() => continue,
            Pattern::PreNorm => &[FUSED, SGLANG],
            Pattern::ValidRows | Pattern::SharedGate => &[FUSED, MOE],
            _ => &[FUSED],
        };
        for &(name, over_rival, limit) in rivals {
            let ratios = Ratios::of(&cells, |cell| over_rival(times, cell));
            let verdict = match limit {
                Some(limit) if ratios.values().any(|over| over > limit) => verdict(Some(false)),
                _ if ratios.values().len() < cells.len() => verdict(None),
                _ => blank_unless(limit.is_some(), verdict(Some(true))),
            };
            rows.push(vec![
                ("Form", form.to_string()),
                ("Over", name.into()),
                ("Cells", cells.len().to_string()),
                ratios.mean(),
                ratios.most(),
                ("At most", blank_unless(limit.is_some(), ratio(limit))),
                ("Verdict", verdict),
            ]);
        }
    }
    markdown::table("A form's time over its rival's: untuned, at decode, in a layer", rows)
}
