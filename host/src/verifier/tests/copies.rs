//! The copy engines' protocol: every interleaving of short scripts, and hostile schedules of long ones.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use itertools::iproduct;

use crate::verifier::lanes::{Call, Model, Script};

/// The last call has more pieces than there are slots.
const LONG: &[Call] = &[(1, 1), (2, 1), (3, 9)];
const SHORT: &[Call] = &[(1, 1), (2, 1)];

#[test]
fn every_interleaving() {
    let script = |calls: &[&[Call]], cancelled, is_serial| Script {
        calls: calls.iter().map(|own| own.to_vec()).collect(),
        cancelled,
        is_serial,
    };
    let disagreeing: [&[Call]; 3] = [&[(2, 1), (1, 1)], &[(4, 5), (2, 1)], &[]];
    let scripts = [
        script(&[LONG; 2], None, false),
        script(&[LONG; 2], None, true),
        script(&[&SHORT[..1]; 3], None, true),
        script(&[SHORT; 2], Some(0), true),
    ];
    let confused = iproduct!(disagreeing, [None, Some(0)]);
    for script in confused.map(|(other, it)| script(&[SHORT, other], it, true)).chain(scripts) {
        println!("{script:?}: {} states", Model::new(&script).explore());
    }
}

#[test]
fn hostile_schedules() {
    let count = std::env::var("ALLFUSE_SCHEDULES").map_or(400, |count| count.parse().unwrap());
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::new(&draw(rng));
        assert!(catch_unwind(AssertUnwindSafe(|| model.walk(rng))).is_ok(), "seed {seed} fails");
    }
}

/// Replays repeat a call's name. In a third of the scripts one rank leaves a call out, or swaps two.
fn draw(rng: &mut Rng) -> Script {
    let (ranks, sizes) = (rng.u32(1..=4), [(); 3].map(|()| rng.usize(1..=12)));
    let calls = Vec::from_iter(
        (0..rng.usize(2..6)).map(|_| rng.u32(..3)).map(|name| (name, sizes[name as usize])),
    );
    let mut calls = vec![calls; ranks as usize];
    match rng.u8(..6) {
        0 => _ = calls[0].remove(0),
        1 => calls[0].swap(0, 1),
        _ => {}
    }
    Script { calls, cancelled: rng.bool().then(|| rng.u32(..ranks)), is_serial: rng.bool() }
}
