//! Outputs written over inputs.

use allfuse_reference::Format;
use itertools::Itertools;

use crate::rig::Place::{Nowhere, OverInput, OverResidual, Own};
use crate::rig::{Job, Machine, Mode};

everywhere!(outputs_may_replace_inputs);

fn outputs_may_replace_inputs(machine: &Machine) {
    // Enough rows that a block reads one while it writes another.
    let (tokens, hidden) = machine.size((19, 40), (300, 520));
    let places = [
        (OverResidual, Own),
        (OverResidual, OverInput),
        (OverInput, OverResidual),
        (OverInput, Own),
        (Own, OverInput),
        (Nowhere, OverResidual),
    ];
    machine.for_each_world(|group| {
        let jobs = group.on_each_path(&group.job(Format::Bf16, tokens, hidden, 0));
        for job in jobs.into_iter().filter(|job| group.is_worthwhile(job)) {
            let apart = group.run(&job);
            let jobs = places.map(|(total, normed)| Job { total, normed, ..job.clone() });
            for (job, outputs) in jobs.iter().zip_eq(group.run_all(Mode::Eager, &jobs)) {
                assert_eq!(outputs.normed, apart.normed, "{job:?}");
            }
        }
        let plain = Job { total: OverInput, ..group.job(Format::Bf16, tokens, hidden, 0).plain() };
        group.run_all(Mode::Eager, &group.on_each_path(&plain));
    });
}
