//! No value that a model can produce may be taken for an empty slot.

use allfuse_reference::{Format, Problem, Tensor};

use crate::rig::{Job, Machine, Mode, STRATEGIES, aside};

everywhere!(
    every_half_word_gets_through,
    words_that_others_use_as_sentinels_get_through,
    sums_that_look_like_sentinels_get_through,
);

fn words(format: Format, words: impl IntoIterator<Item = u32>) -> Tensor {
    Tensor::from_bytes(format, words.into_iter().flat_map(u32::to_le_bytes).collect())
}

/// One rank sends `input` and the rest negative zero, which changes no number.
fn sent_by(sender: usize, world_size: usize, hidden: usize, input: &Tensor) -> Job {
    let mut inputs = vec![Tensor::from_values(input.format(), vec![-0.0; input.len()]); world_size];
    inputs[sender] = input.clone();
    Job::new(Problem { hidden, inputs, norm: None })
}

fn every_half_word_gets_through(machine: &Machine) {
    machine.with_group(2, |group| {
        for (index, format) in Format::ALL.into_iter().enumerate() {
            // Each pattern is the low half beside all ones and beside a sign, then the high half.
            let halves = |p: u32| [0xffff_0000 | p, 0x8000_0000 | p, p << 16 | 0xffff, p << 16];
            let input = || words(format, (0..=0xffff).flat_map(halves));
            let job = aside(4 << 16, || sent_by(index % 2, 2, 4096, &input()));
            group.run_all(Mode::Eager, &group.on_each_strategy(&job));
        }
    });
}

fn words_that_others_use_as_sentinels_get_through(machine: &Machine) {
    let suspects = [0x8000_0000, 0x8000_0001, 0x807f_ffff, 0x8000_3f80, 0x8000_8000, 0, u32::MAX];
    machine.for_each_world(|group| {
        for format in Format::ALL {
            // A row of two packs for each: one full of it, and one with it in a single word.
            let one = 0x3c00_3c00;
            let rows = suspects.iter().flat_map(|&w| [w, w, w, w, one, one, w, one]);
            let (input, hidden) = (words(format, rows), 2 * format.per_pack());
            let from_one = sent_by(group.size() - 1, group.size(), hidden, &input);
            let mut from_all = from_one.clone();
            from_all.problem.inputs.fill(input);
            let jobs = [from_one.clone().with_unit_norm(), from_one, from_all];
            for strategy in STRATEGIES {
                group.run_all(Mode::Graph, &jobs.each_ref().map(|job| job.using(strategy)));
            }
        }
    });
}

/// Two-shot sends the sums too.
fn sums_that_look_like_sentinels_get_through(machine: &Machine) {
    let bf16 = |bits| Tensor::from_bits(Format::Bf16, [bits; 64]);
    let (infinity, nan) = (0x7f80, 0xffff);
    machine.with_group(2, |group| {
        for strategy in STRATEGIES {
            let sum = |a, b| {
                let problem = Problem { hidden: 64, inputs: vec![bf16(a), bf16(b)], norm: None };
                group.run(&Job::new(problem).using(strategy)).total.unwrap()
            };
            assert_eq!(sum(0x8081, 0x0080), bf16(0x8001));
            assert_eq!(sum(0x8000, 0x8000), bf16(0x8000));
            assert!(sum(infinity, 0x8000 | infinity).values().all(f32::is_nan));
            assert!(sum(nan, nan).values().all(f32::is_nan));
        }
    });
}
