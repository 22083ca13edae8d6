//! Seeded random sequences of calls, of any shape and with any options.

use std::time::Duration;

use allfuse::Release;
use allfuse_reference::Format;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::rig::{Group, Job, Machine, Mode, Place};

everywhere!(any_sequence_of_calls_is_right, any_max_hidden_gives_a_working_workspace);

fn check<S: Strategy>(cases: u32, values: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        // After a fault, each attempt waits out a timeout and sets up a new group.
        max_shrink_iters: 16,
        max_shrink_time: 5_000,
        failure_persistence: None,
        ..Config::default()
    };
    let test = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(&values, test).unwrap_or_else(|failure| panic!("{failure}"));
}

/// A description of one call, which any group can make.
#[derive(Debug)]
struct Sketch {
    format: Format,
    tokens: usize,
    packs: usize,
    /// Picks from [`Job::patterns`].
    pattern: usize,
    in_place: bool,
    gemma: bool,
    pdl: bool,
    early: bool,
    plan: Option<Index>,
    straggler: Option<Index>,
}

/// Tokens and packs a row, with at most `most` packs in all. Short rows are as likely as long.
fn extent(most: usize) -> impl Strategy<Value = (usize, usize)> {
    let packs = (0..=most.min(4096).ilog2()).prop_flat_map(|bits| 1..=1_usize << bits);
    packs.prop_flat_map(move |packs| (0..=(most / packs).min(600), Just(packs)))
}

prop_compose! {
    fn sketch(most_packs: usize)(
        format in select(&Format::ALL),
        (tokens, packs) in extent(most_packs),
        pattern in 0..4_usize,
        (in_place, gemma, pdl, early) in any::<(bool, bool, bool, bool)>(),
        plan in weighted(0.6, any::<Index>()),
        straggler in weighted(0.3, any::<Index>()),
    ) -> Sketch {
        Sketch { format, tokens, packs, pattern, in_place, gemma, pdl, early, plan, straggler }
    }
}

impl Sketch {
    fn job(&self, group: &Group, seed: usize) -> Job {
        let job = group.job(self.format, self.tokens, self.packs * self.format.per_pack(), seed);
        let job = job.with_norm(|norm| norm.weight_bias = self.gemma.into());
        let mut job = job.patterns()[self.pattern].clone();
        if self.in_place {
            match &job.problem.norm {
                None => job.total = Place::OverInput,
                Some(norm) if norm.residual.is_some() => job.total = Place::OverResidual,
                Some(_) => job.normed = Place::OverInput,
            }
        }
        let late = |rank: Index| (rank.index(group.size()), Duration::from_micros(100));
        Job {
            pdl: self.pdl,
            release: if self.early { Release::Early } else { Release::Late },
            plan: self.plan.map(|index| *index.get(&group.plans(&job))),
            straggler: self.straggler.map(late),
            ..job
        }
    }
}

fn any_sequence_of_calls_is_right(machine: &Machine) {
    for world_size in [1_usize, 2, 3, 4, 8] {
        let most_packs = machine.size(16_384 / world_size.pow(2), 16_384 / world_size);
        let calls = (vec(sketch(most_packs), 1..6), select(&Mode::ALL));
        check(machine.size(12, 30), calls, |(sketches, mode)| {
            machine.with_group(world_size, |group| {
                let jobs =
                    sketches.iter().enumerate().map(|(seed, sketch)| sketch.job(group, seed));
                group.run_all(mode, &jobs.collect::<Vec<_>>());
            });
        });
    }
}

/// Whatever size the workspace comes to, each of its parts must stay aligned and in bounds.
fn any_max_hidden_gives_a_working_workspace(machine: &Machine) {
    check(machine.size(12, 2), (1..=4_usize, 8..3000_usize), |(world_size, max_hidden)| {
        let config = allfuse::Config::new(allfuse::DType::F16).max_hidden(max_hidden);
        let group = machine.connect(world_size, config);
        let job = group.job(Format::F16, 3, max_hidden / 8 * 8, 0);
        let jobs = [job.clone(), job.plain()];
        for strategy in crate::rig::STRATEGIES {
            group.run_all(Mode::Eager, &jobs.each_ref().map(|job| job.using(strategy)));
        }
    });
}
