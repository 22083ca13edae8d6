//! Any sensible combination of stages, on any shape and layout.

use allfuse_reference::{Format, Fusion};
use fastrand::Rng;

use super::{
    Case, Layout, Place, Placed, With, connect, every_quantizer, plans, random, run_plans, takes,
};
use crate::rig::Machine;

everywhere!(random_combinations_are_right);

fn random_combinations_are_right(machine: &Machine) {
    let mut rng = Rng::with_seed(0);
    // A GPU compiles kernels for each combination, so it gets fewer.
    let worlds: &[_] = machine.size(&[(1, 4), (2, 12), (3, 12), (5, 4), (8, 3)], &[(3, 1), (8, 1)]);
    for &(ranks, count) in worlds {
        let most = machine.size((6, 24 / ranks), (200, 300));
        let cases: Vec<_> = (0..count).map(|_| draw(ranks, most, &mut rng)).collect();
        let group = connect(machine, &cases);
        for case in &cases {
            let plan = rng.choice(plans(&group, case));
            run_plans(&group, case, Vec::from_iter(plan));
        }
    }
}

/// A random case of at most `tokens` rows, each of at most `blocks` times 64 elements.
pub fn draw(ranks: usize, (tokens, blocks): (usize, usize), rng: &mut Rng) -> Placed {
    let format = rng.choice(Format::ALL).unwrap();
    let base = random(format, ranks, rng.usize(1..=tokens), 64 * rng.usize(1..=blocks));
    let mut fusion = match rng.usize(..6) {
        0 => base.reduction(rng.usize(1..4)),
        1 => base.finalize(rng.usize(1..10)),
        2 => base.finalize(rng.usize(1..10)).valid_rows(),
        _ => base,
    };
    let last_norms: [fn(Fusion) -> Fusion; _] =
        [With::layer_norm, With::layer_norm_with_bias, With::round_before_weight];
    let last_norm = rng.choice(last_norms).unwrap();
    let mut forms = vec![With::f32_weights, last_norm, With::gate, With::bias];
    if rng.usize(..3) == 0 {
        fusion = fusion.streams(rng.usize(1..=4));
    } else {
        forms.extend([With::f32_residual, With::pre_norm, With::multiplier, With::residual_scale]);
    }
    for add in forms {
        fusion = if rng.bool() { add(fusion) } else { fusion };
    }
    fusion = fusion.norm(|norm| {
        norm.eps = rng.choice([0.0, 1e-6, 0.3]).unwrap();
        norm.residual.take_if(|_| rng.usize(..6) == 0);
    });
    fusion = match rng.choice(every_quantizer()).unwrap() {
        _ if rng.usize(..10) == 0 => fusion.plain(),
        quantizer if rng.bool() && takes(format, quantizer) => fusion.quantizer(quantizer),
        _ => fusion,
    };
    let gaps = rng.bool().then(|| [(); _].map(|()| rng.usize(..4)));
    let places = [Place::Apart, Place::Over, Place::Between];
    let place = places[rng.usize(..if gaps.is_some() { 3 } else { 2 })];
    fusion.laid_out(Layout { gaps, place, ..Layout::CONTIGUOUS })
}
