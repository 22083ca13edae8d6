//! Seeded schedules. `cargo xtask hostile` sets the variables to run more, or to replay one.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::workspace::RING_DEPTH;
use allfuse_kernels::collective::{KERNELS, Listing};

use crate::plan::{Module, Variant};
use crate::verifier::scenario::Scenario;
use crate::verifier::workload::paths;
use crate::verifier::workload::stages::FORMS;
use crate::{Arch, Collective, DType, Fault, Pattern};

const IN_CI: u64 = 2400;
/// The rarest race, on an input that is overwritten in place, needs thousands of seeds. These hit it.
const RACES: Range<u64> = 0..3000;
const CROSSINGS: u64 = 500;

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

/// All lanes of a control warp must agree on whether their call holds the channel.
#[test]
fn a_turn_may_pass_at_any_moment() {
    assert!(
        (1..RACES.count()).contains(&faults_in(Scenario::stream_race, RACES)),
        "the races all end alike"
    );
}

/// The block that reports a fault may be another stream's, so every block must warn its readers.
#[test]
fn a_registered_input_may_be_abandoned_at_any_moment() {
    assert_eq!(faults_in(Scenario::abandoned_input, RACES), RACES.count());
}

/// What one call leaves in a staging buffer, the next must clear, though its own tile may be shorter.
#[test]
fn a_staging_buffer_is_cleared_whatever_tile_comes_next() {
    assert_eq!(faults_in(Scenario::changing_tiles, 0..200), 0);
}

/// What a call leaves in an inbox has the tag of its next replay.
#[test]
fn an_inbox_is_emptied_for_the_next_replay() {
    assert_eq!(faults_in(Scenario::replayed_rows, 0..100), 0);
}

/// A row's sums each have a place of their own, which its next round takes again.
#[test]
fn several_sums_of_a_row_stay_apart() {
    assert_eq!(faults_in(Scenario::several_sums, 0..200), 0);
}

/// No row's sum stands between the maxima of a band's rows.
#[test]
fn the_maxima_of_a_band_stay_apart() {
    assert_eq!(faults_in(Scenario::banded_maxima, 0..16), 0);
}

/// No later round clears the rows of low bits, so their readers must.
#[test]
fn the_low_bits_of_a_gather_are_taken_once() {
    assert_eq!(faults_in(Scenario::moved_sentinels, 0..200), 0);
}

/// The calls of the other schedules are too short to use a broadcast's ring twice, or to fill a band.
#[test]
fn long_flat_calls_use_their_buffers_again() {
    assert_eq!(faults_in(Scenario::long_flat_calls, 0..50), 0);
}

/// A summary that nobody waits for could arrive after its slot has been cleared.
#[test]
fn a_rank_without_columns_receives_its_summaries() {
    assert_eq!(faults_in(Scenario::empty_ranks, 0..200), 0);
}

/// Ranks that share SMs rely on it, and one warp's release counts for its block.
#[test]
fn a_late_release_follows_the_peers_start() {
    assert_eq!(faults_in(Scenario::late_releases, 0..100), 0);
}

/// A block must not take the sums of another stream's call for those of its own row.
#[test]
fn an_inbox_keeps_other_streams_out() {
    let faulty = (0..CROSSINGS).filter(|&seed| !run(Scenario::crossing_rows, seed).is_empty());
    assert!((1..CROSSINGS as usize).contains(&faulty.count()), "the races all end alike");
}

type Race = fn(u64) -> Scenario;

fn run(race: Race, seed: u64) -> Vec<Fault> {
    let race = race(seed);
    let faults = catch_unwind(AssertUnwindSafe(|| race.run()));
    faults.unwrap_or_else(|_| panic!("seed {seed} fails: {race:#?}"))
}

/// Checks each scenario, and that no overlap is reported as a timeout. Returns how many had a fault.
fn faults_in(race: Race, seeds: Range<u64>) -> usize {
    let faulty = seeds.filter(|&seed| {
        let faults = run(race, seed);
        let blames_nobody =
            |fault: &Fault| matches!(fault, Fault::Timeout { missing, .. } if missing.is_empty());
        assert!(!faults.iter().any(blames_nobody), "seed {seed} hides its cause: {faults:?}");
        !faults.is_empty()
    });
    faulty.count()
}

/// Runs seeds until they are used up, and returns what they covered.
fn work(next: &AtomicU64, seeds: Range<u64>) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    // Relaxed: the counter guards no other data.
    while let Some(seed) =
        Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| seeds.contains(it))
    {
        let scenario = Scenario::new(seed);
        let Ok(faults) = catch_unwind(AssertUnwindSafe(|| scenario.run())) else {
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
        return vec![name(format!("{:?}", scenario.injected)), name(format!("{fault:?}"))];
    }
    let mut features = Vec::new();
    for job in &scenario.jobs {
        let (plan, fused) = (job.plan, job.fusion.problem.norm.is_some());
        let (variant, multicast) = (plan.variant, scenario.spec.multicast);
        if job.kind.collective != Collective::AllReduce {
            features.push(kernel_name(variant.listing()));
            features.push(format!("{}, {}", job.kind.collective, scenario.spec.transport));
            continue;
        }
        features.push(format!("{}, multicast {multicast}", kernel_name(variant.listing())));
        features.extend(job.fusion.has_int8_wire.then(|| format!("INT8, {}", variant.path().name)));
        features.extend(job.registered.then(|| format!("registered, {}", variant.path().name)));
        let rounds = job.shape().tokens.div_ceil(plan.blocks() / plan.cluster_size());
        let in_cluster = plan.cluster_size() > 1;
        let has_inboxes = in_cluster && scenario.spec.arch < Arch::Sm90;
        if fused && has_inboxes {
            features.push(format!("inboxes, {:?}", variant.path()));
            features.extend((rounds > 2).then(|| "inboxes reused".into()));
        }
        if job.fusion.quantizer.is_some() && rounds > 2 && !has_inboxes {
            features.push(format!("maxima reused, cluster {in_cluster}"));
        }
        let stages = job.recipe(0).pattern().0;
        let forms = FORMS.iter().filter(|&&form| stages.contains(form));
        features.extend(
            forms.map(|form| format!("{form:?}, cluster {in_cluster}, inboxes {has_inboxes}")),
        );
        features.extend(
            stages
                .contains(Stages::F32_RESIDUAL)
                .then(|| format!("f32 sums, {:?}", variant.path())),
        );
        features
            .extend(job.fusion.experts.first().map(|_| format!("experts, {:?}", variant.path())));
        if fused && rounds > RING_DEPTH as usize {
            features.push(format!("{:?} reused, cluster {in_cluster}", variant.path()));
        }
    }
    features
}

fn kernel_name(listing: &Listing) -> String {
    format!("{} ({})", listing.name, listing.path.name)
}

/// Keeps a change of the planner from quietly narrowing the test.
fn required() -> impl Iterator<Item = String> {
    // A call through the copy engines has two halves, whose schedules are in `copies.rs`.
    let whole = |module| Variant::of(module).filter(|variant| !variant.is_copied());
    let variants = [DType::F32, DType::Bf16]
        .into_iter()
        .flat_map(move |dtype| whole(Module::all_reduce(dtype, Pattern::fused())));
    let launches = variants.flat_map(|variant| {
        let kernel =
            |multicast| format!("{}, multicast {multicast}", kernel_name(variant.listing()));
        let reuse = |cluster| format!("{:?} reused, cluster {cluster}", variant.path());
        let experts = format!("experts, {:?}", variant.path());
        let inboxes = format!("inboxes, {:?}", variant.path());
        let multicast = (!paths::is_flagged(variant.path())).then(|| kernel(true));
        [kernel(false), reuse(false), reuse(true), experts, inboxes].into_iter().chain(multicast)
    });
    let faults = "MissingRank MissingRankAndAbort Crash Freeze Mismatch OutOfStep BadIndex TwoStreams \
                  ExtraStream LowOccupancy Overlap";
    let registered = ["registered, one-stage pull", "registered, two-stage pull"];
    let reused = ["maxima reused, cluster false", "maxima reused, cluster true", "inboxes reused"];
    let others = KERNELS.iter().filter(|kernel| kernel.kernel.has_spans).map(kernel_name);
    let transports = Collective::ALL[1..]
        .iter()
        .flat_map(|it| ["peer", "host"].map(|way| format!("{it}, {way}")));
    let wide_sums = whole(Module::all_reduce(DType::Bf16, Pattern::fused().f32_residual()));
    let wide_sums = wide_sums.map(|variant| format!("f32 sums, {:?}", variant.path()));
    let forms = FORMS.into_iter().flat_map(|form| {
        [(false, false), (true, false), (true, true)]
            .map(|(cluster, inboxes)| format!("{form:?}, cluster {cluster}, inboxes {inboxes}"))
    });
    let int8 = paths::all_reduces().into_iter().map(|path| format!("INT8, {}", path.name));
    let launches =
        launches.chain(int8).chain(others).chain(transports).chain(wide_sums).chain(forms);
    launches.chain(faults.split(' ').chain(registered).chain(reused).map(String::from))
}
