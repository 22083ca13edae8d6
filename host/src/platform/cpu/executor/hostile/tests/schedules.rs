//! Seeded schedules. `cargo xtask hostile` sets the variables to run more, or to replay one.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use allfuse_kernels::layout::RING_DEPTH;

use super::super::scenario::{Scenario, Teams};
use crate::plan::{Module, Variant};
use crate::{DType, Fault, Pattern};

const IN_CI: u64 = 2000;
const RACES: u64 = 3000;

#[test]
fn every_schedule_ends_as_it_must() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let first = setting("ALLFUSE_FIRST_SEED").unwrap_or(0);
    let count = setting("ALLFUSE_SCHEDULES").unwrap_or(IN_CI);
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);

    let next = AtomicU64::new(first);
    let seen: BTreeSet<_> = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| work(&next, first..first + count));
        let workers: Vec<_> = (0..setting("ALLFUSE_JOBS").unwrap_or(cores)).map(spawn).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a clean run")).collect()
    });
    if count >= IN_CI {
        let missed: Vec<_> = required().filter(|feature| !seen.contains(feature)).collect();
        assert!(missed.is_empty(), "no schedule had {missed:?}");
    }
    println!("{count} schedules from seed {first} are clean");
}

/// The lanes of a control warp must not part ways over whose turn it is.
#[test]
fn a_turn_may_pass_at_any_moment() {
    let mut teams = Teams::default();
    let overlaps = (0..RACES).filter(|&seed| {
        let race = Scenario::race(seed, &mut teams);
        let faults = catch_unwind(AssertUnwindSafe(|| race.run(&mut teams)));
        !faults.unwrap_or_else(|_| panic!("race {seed} fails")).is_empty()
    });
    assert!((1..RACES).contains(&(overlaps.count() as u64)), "the races all end alike");
}

/// Runs seeds until they are used up, and returns what they covered.
fn work(next: &AtomicU64, seeds: Range<u64>) -> BTreeSet<String> {
    let (mut teams, mut seen) = (Teams::default(), BTreeSet::new());
    // Relaxed: the counter guards no other data.
    while let Some(seed) =
        Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| seeds.contains(it))
    {
        let scenario = Scenario::new(seed, &mut teams);
        let Ok(faults) = catch_unwind(AssertUnwindSafe(|| scenario.run(&mut teams))) else {
            next.store(seeds.end, Ordering::Relaxed);
            panic!(
                "seed {seed} fails: {scenario:#?}\n\
                 Replay it with `cargo xtask hostile --first {seed} --schedules 1`"
            );
        };
        seen.extend(features(&scenario, &faults));
    }
    seen
}

fn features(scenario: &Scenario, faults: &[Fault]) -> Vec<String> {
    if let Some(fault) = faults.first() {
        let name = |debug: String| debug.split([' ', '(']).next().unwrap().to_owned();
        return vec![name(format!("{:?}", scenario.mishap)), name(format!("{fault:?}"))];
    }
    let mut features = Vec::new();
    for job in &scenario.jobs {
        let (plan, fused) = (job.plan, job.problem.norm.is_some());
        let (variant, multicast) = (plan.variant, scenario.make.multicast);
        features.push(format!("{}, multicast {multicast}", variant.name()));
        features.extend(job.registered.then(|| format!("Registered{:?}", variant.path())));
        let rounds = job.problem.tokens().div_ceil(plan.blocks() / plan.cluster_size());
        if fused && rounds > RING_DEPTH as usize {
            features.push(format!(
                "{:?} reused, cluster {}",
                variant.path(),
                plan.cluster_size() > 1
            ));
        }
    }
    features
}

/// Keeps a change of the planner from quietly narrowing the test.
fn required() -> impl Iterator<Item = String> {
    let variants = Variant::of(Module { dtype: DType::F32, pattern: Pattern::fused() });
    let launches = variants.flat_map(|variant| {
        let kernel = |multicast| format!("{}, multicast {multicast}", variant.name());
        let reuse = |cluster| format!("{:?} reused, cluster {cluster}", variant.path());
        [kernel(false), kernel(true), reuse(false), reuse(true)]
    });
    let faults =
        "Absence AbortedAbsence Death Freeze Mismatch OutOfStep TwoStreams Crowding Overlap";
    let registered = ["RegisteredPullOneStage", "RegisteredPullTwoStage"];
    launches.chain(faults.split(' ').chain(registered).map(String::from))
}
