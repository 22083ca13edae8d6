//! The collectives other than the all-reduce of rows. `fusions::shares` adds stages to their norms.

mod case;
mod faults;
mod groups;
mod layouts;
mod lossless;
mod mean;
mod numerics;
mod part;
mod refusals;
mod sequences;
mod sketch;
mod typed;
mod types;

use allfuse::{Collective, Config, DType, Pattern};

use self::case::Case;
use self::sketch::{Kind, Sketch, Values};
use crate::rig::{Group, Mode};

const WORLDS: [usize; 5] = [1, 2, 3, 5, 8];

/// Settings that enable every collective for one element type.
fn config(dtype: DType) -> Config {
    Collective::ALL.iter().copied().fold(with_gate(Config::new(dtype), dtype), Config::collective)
}

/// Settings that enable every collective for every element type.
fn full_config() -> Config {
    DType::ALL.iter().copied().fold(config(DType::Bf16), with_gate)
}

fn with_gate(config: Config, dtype: DType) -> Config {
    config.pattern(dtype, Pattern::fused().norm_gate())
}

/// Launches the calls back to back, and holds every rank's memory to the reference.
fn run_all(group: &Group, mode: Mode, sketches: impl IntoIterator<Item = Sketch>) {
    let cases: Vec<_> = sketches.into_iter().map(|sketch| Case::new(group, sketch)).collect();
    group.perform(mode, cases.len(), |rank, step| cases[step].launch(rank));
    cases.iter().for_each(Case::verify);
}

/// Returns the case once it has been verified.
fn run(group: &Group, sketch: Sketch) -> Case {
    let case = Case::new(group, sketch);
    group.perform(Mode::Eager, 1, |rank, _| case.launch(rank));
    case.verify();
    case
}
