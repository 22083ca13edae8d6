//! The speed targets of the forms of the fused call that models ask for.

use clap::ValueEnum;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::markdown::{self, verdict};
use crate::ratios::{Ratios, geometric_mean};
use crate::times::Times;

/// What a form is compared with: a name, the form's time over the rival's, and the target.
type Rival = (&'static str, fn(&Times, Cell) -> Option<f64>, Option<Limits>);

/// The highest ratios that meet a target: in any cell, and in the geometric mean.
type Limits = (f64, Option<f64>);

const FUSED: Rival = ("fused", |times, cell| times.over(cell, Pattern::Fused), Some((1.15, None)));
/// The target is "no slower", and a difference under 5% is a tie.
const SGLANG: Rival =
    ("SGLang", |times, cell| times.ratio(cell, Side::Allfuse, Side::Sglang), Some((1.05, None)));
const SGLANG_STREAMS: Rival = (SGLANG.0, SGLANG.1, Some((1.0 / 0.97, Some(1.0 / 1.10))));
/// This comparison has no target. It shows what a form adds to the experts' own cost.
const MOE: Rival = ("moe-finalize", |times, cell| times.over(cell, Pattern::MoeFinalize), None);

pub fn table(times: &Times) -> String {
    let mut rows = Vec::new();
    for &form in Pattern::value_variants().iter().filter(|pattern| pattern.is_model_form()) {
        let cells = times.cells_of(form, Setting::Layer);
        let rivals: &[Rival] = match form {
            _ if cells.is_empty() => continue,
            Pattern::PreNorm => &[FUSED, SGLANG],
            Pattern::HyperConnections => &[(FUSED.0, FUSED.1, None), SGLANG_STREAMS],
            Pattern::ValidRows | Pattern::SharedGate => &[FUSED, MOE],
            _ => &[FUSED],
        };
        for &(name, over_rival, limits) in rivals {
            let ratios = Ratios::of(&cells, |cell| over_rival(times, cell));
            let verdict = match limits {
                Some((each, _)) if ratios.values().any(|over| over > each) => verdict(Some(false)),
                _ if ratios.values().len() < cells.len() => verdict(None),
                Some((_, mean)) => {
                    verdict(Some(mean.is_none_or(|mean| geometric_mean(ratios.values()) <= mean)))
                }
                None => String::new(),
            };
            let at_most = limits.map(|(each, mean)| match mean {
                Some(mean) => format!("{each:.2}, mean {mean:.2}"),
                None => format!("{each:.2}"),
            });
            rows.push(vec![
                ("Form", form.to_string()),
                ("Over", name.into()),
                ("Cells", cells.len().to_string()),
                ratios.mean(),
                ratios.most(),
                ("At most", at_most.unwrap_or_default()),
                ("Verdict", verdict),
            ]);
        }
    }
    markdown::table("A form's time over its rival's: untuned, at decode, in a layer", rows)
}
