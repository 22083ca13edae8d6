//! The optional stages: experts before the sum, a bias after it, the forms of the norm, quantising,
//! and strides.
//!
//! A GPU compiles each pattern for each element type and world size, so there the tests keep to a
//! few of those, which they share.

mod calls;
mod combinations;
mod experts;
mod faults;
mod forms;
mod halves;
mod int8_wire;
mod layout;
mod models;
mod norms;
mod quantizing;
mod refusals;
mod released;
mod shares;
mod tensors;
mod with;

use allfuse::{Config, Plan};
use allfuse_reference::{Format, Fusion, Problem, Quantizer};
use itertools::Itertools;

use self::calls::pattern;
use self::layout::{Case, Layout, Place, Placed};
use self::tensors::{Results, Tensors};
use self::with::With;
use crate::rig::{Group, Machine, Mode, STRATEGIES, dtype, path};

/// Quantisers of every pattern. Their groups divide any multiple of 64.
const QUANTIZERS: [Quantizer; 9] = [
    Quantizer::Static(0.011),
    Quantizer::PerToken,
    Quantizer::PerGroup(64),
    Quantizer::Packed(32),
    Quantizer::Nvfp4(300.0),
    Quantizer::Swizzled(41.5),
    Quantizer::Mxfp8,
    Quantizer::Mxfp4Swizzled,
    Quantizer::Int8,
];

/// The other layouts and options of those patterns.
const VARIANTS: [Quantizer; 7] = [
    Quantizer::Bounded(2.5),
    Quantizer::PowersOfTwo(64),
    Quantizer::Columns(64),
    Quantizer::PowerOfTwoColumns(32),
    Quantizer::Swizzled8x4(77.0),
    Quantizer::Mxfp8Swizzled,
    Quantizer::Mxfp4,
];

fn every_quantizer() -> Vec<Quantizer> {
    [&QUANTIZERS[..], &VARIANTS].concat()
}

fn takes(format: Format, quantizer: Quantizer) -> bool {
    use Quantizer::{Nvfp4, Swizzled, Swizzled8x4};
    format != Format::F32 || !matches!(quantizer, Nvfp4(_) | Swizzled(_) | Swizzled8x4(_))
}

/// The settings for just these cases.
fn config<C: Case>(cases: &[C]) -> Config {
    let dtype = |case: &C| dtype(case.fusion().problem.format());
    let allow = |config: Config, case| config.pattern(dtype(case), pattern(case));
    cases.iter().fold(Config::new(dtype(&cases[0])), allow)
}

/// A group for cases that have one world size.
fn connect(machine: &Machine, cases: &[impl Case]) -> Group {
    machine.connect(cases[0].fusion().problem.inputs.len(), config(cases))
}

/// A fused call on random values.
fn random(format: Format, ranks: usize, tokens: usize, hidden: usize) -> Fusion {
    let seed = (tokens << 20 ^ hidden) as u64;
    crate::rig::aside(tokens * hidden, || {
        Problem::random(format, ranks, tokens, hidden, seed).into()
    })
}

/// Runs a case, and holds every rank's outputs to the reference.
fn run(group: &Group, case: &impl Case) -> Results {
    let tensors = Tensors::new(group, case);
    group.perform(Mode::Eager, 1, |rank, _| rank.launch(&tensors.call(rank.index)));
    tensors.verify()
}

/// Runs a case, and then runs it in a graph with each strategy. All must give the same bytes.
fn run_every_strategy(group: &Group, case: &impl Case) {
    let automatic = run(group, case);
    let sets = STRATEGIES.map(|strategy| (Tensors::new(group, case), strategy));
    group.perform(Mode::Graph, sets.len(), |rank, step| {
        let (tensors, strategy) = &sets[step];
        rank.launch(&tensors.call(rank.index).strategy(*strategy))
    });
    for (tensors, strategy) in sets {
        tensors.assert_gave(&automatic, strategy);
    }
}

/// Runs a case with each of its plans. All must give the same bytes.
fn run_every_plan(group: &Group, case: &impl Case) {
    run_plans(group, case, plans(group, case));
}

/// Runs a case with each of these plans. All must give the same bytes.
fn run_plans(group: &Group, case: &impl Case, plans: Vec<Plan>) -> Results {
    assert!(!plans.is_empty(), "no such plan for {}", pattern(case));
    let mut tensors = Tensors::new(group, case);
    group.perform(Mode::Eager, 1, |rank, _| rank.launch(&tensors.call(rank.index)));
    let automatic = tensors.verify();
    for plan in plans.into_iter().filter(|&plan| group.is_worth_running(plan)) {
        tensors.restore_outputs();
        group.perform(Mode::Eager, 1, |rank, _| rank.launch(&tensors.call(rank.index).plan(plan)));
        tensors.assert_gave(&automatic, plan);
    }
    automatic
}

fn plans(group: &Group, case: &impl Case) -> Vec<Plan> {
    group.communicator().plans(&Tensors::new(group, case).call(0)).unwrap()
}

/// One of these plans for each path. Which one changes with `turn`.
fn one_of_each_path(plans: impl IntoIterator<Item = Plan>, turn: usize) -> Vec<Plan> {
    let paths = plans.into_iter().into_group_map_by(|&plan| path(plan));
    let paths = paths.into_iter().sorted_by(|a, b| a.0.cmp(&b.0));
    paths.map(|(_, plans)| plans[turn % plans.len()]).collect()
}
