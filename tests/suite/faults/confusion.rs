//! Ranks that make different calls, make two at once, or have different GPUs.

use std::time::Duration;

use allfuse::harness::{Gate, Producer};
use allfuse::{CallInfo, Config, CpuOptions, DType, Device, Fault, Result, Strategy, Stream};
use allfuse_reference::Format::{Bf16, F16};
use itertools::{Itertools, iproduct};

use super::{assert_nan, fault_of, in_place, revive};
use crate::rig::{Group, Job, Machine, Mode, STRATEGIES, Staged};

everywhere!(
    every_mismatch_names_both_sides,
    graphs_out_of_step_fail_until_a_reset_revives_them,
    two_streams_or_graphs_at_once_are_never_wrong,
    ranks_may_have_different_sm_counts,
);

fn every_mismatch_names_both_sides(machine: &Machine) {
    let mut group = machine.connect(3, Config::new(DType::Bf16).dtype(DType::F16));
    let job =
        |format, tokens, hidden| group.job(format, tokens, hidden, 0).using(Strategy::OneShot);
    let usual = job(Bf16, 4, 520);
    let plan_of = |group: &Group, staged: &Staged| group.communicator().plan(&staged.call(0));
    let usual_plan = plan_of(&group, &Staged::new(&group, &usual)).unwrap();
    let mut plans = group.plans(&usual).into_iter();
    let plan = plans.find(|&plan| plan.strategy() == Strategy::OneShot && plan != usual_plan);
    let odd_jobs = [
        job(Bf16, 8, 520),
        job(Bf16, 0, 520),
        job(Bf16, 4, 528),
        // The same bytes in other rows.
        job(Bf16, 2, 1040),
        job(F16, 4, 520),
        usual.clone().plain(),
        Job { plan: Some(plan.unwrap()), ..usual.clone() },
    ];
    let others = group.strategies().into_iter().filter(|&strategy| strategy != usual.strategy);
    let odd_jobs = odd_jobs.into_iter().chain(others.map(|strategy| usual.using(strategy)));
    for (turn, odd_job) in odd_jobs.enumerate() {
        let odd_rank = turn % group.size();
        let jobs = [usual.clone(), odd_job].map(in_place);
        let staged = jobs.each_ref().map(|job| Staged::new(&group, job));
        let side = |rank| usize::from(rank == odd_rank);
        let made = |rank, call: &CallInfo| {
            let (job, plan) = (&jobs[side(rank)], plan_of(&group, &staged[side(rank)]).unwrap());
            (call.shape, call.pattern == allfuse::Pattern::fused(), call.plan)
                == (job.shape(), job.problem.norm.is_some(), plan)
        };
        group.on_each(|rank| staged[side(rank.index)].launch(rank));
        for reporter in 0..group.size() {
            let fault = fault_of(&group, reporter);
            let Fault::Mismatch { rank, call, peer, peer_call, .. } = &fault else {
                panic!("{:?}: {fault}", jobs[1])
            };
            assert!(side(*rank) != side(*peer), "{fault}");
            assert!(made(*rank, call) && made(*peer, peer_call), "{:?}: {fault}", jobs[1]);
            let names = |call: &CallInfo| fault.to_string().contains(&call.to_string());
            assert!(names(call) && names(peer_call) && call.to_string() != peer_call.to_string());
        }
        (0..group.size()).for_each(|rank| assert_nan(&staged[side(rank)], rank));
        revive(&mut group);
    }
}

/// The graphs differ in nothing but their call's number. A replay cannot return an error.
fn graphs_out_of_step_fail_until_a_reset_revives_them(machine: &Machine) {
    let mut group = machine.connect(3, Config::new(DType::Bf16));
    let jobs = [0, 1].map(|seed| in_place(group.job(Bf16, 4, 520, seed)));
    let mut staged = jobs.each_ref().map(|job| Staged::new(&group, job));
    let graphs = staged.each_ref().map(|call| group.capture(|rank| call.launch(rank)));
    for turn in 0..2 {
        let graph = |rank: usize| &graphs[(turn + rank) % 2][rank];
        // SAFETY: the staged tensors outlive the graphs.
        group.on_each(|rank| unsafe { graph(rank.index).launch(&rank.stream) });
    }
    for reporter in 0..group.size() {
        let fault = fault_of(&group, reporter);
        let Fault::Mismatch { rank, call, peer, peer_call, .. } = fault else { panic!("{fault}") };
        assert_eq!([call.number, peer_call.number], [rank as u32 % 2, peer as u32 % 2]);
    }
    (0..group.size()).for_each(|rank| staged.iter().for_each(|call| assert_nan(call, rank)));

    // Even in step, nothing succeeds before a reset.
    staged[0].reload(jobs[0].problem.clone());
    group.replay(&graphs[0]);
    group.on_each(|rank| rank.stream.synchronize());
    (0..group.size()).for_each(|rank| assert_nan(&staged[0], rank));

    revive(&mut group);
    for call in [1, 0] {
        staged[call].reload(jobs[call].problem.clone());
        group.replay(&graphs[call]);
        group.finish();
        staged[call].verify();
    }
}

/// What a rank needs to start two calls at chosen moments.
struct Racer {
    streams: [Stream; 2],
    gate: Gate,
    producer: Producer,
}

impl Racer {
    fn new(device: &Device, first: &Stream) -> Result<Self> {
        let streams = [first.clone(), device.stream()?];
        Ok(Self { streams, gate: Gate::new(device)?, producer: Producer::new(device)? })
    }
}

fn two_streams_or_graphs_at_once_are_never_wrong(machine: &Machine) {
    let devices = machine.devices(2);
    let timeout = Duration::from_secs(machine.size(5, 1));
    let mut group =
        Group::connect(&devices, &machine.configure(Config::new(DType::Bf16)).timeout(timeout));
    let racers = [0, 1].map(|rank| Racer::new(&devices[rank], &group.ranks[rank].stream).unwrap());
    // Milliseconds for each rank and call: opposite orders, both at once on one rank, all at once.
    let races = [[[20, 0], [0, 20]], [[0, 0], [20, 20]], [[0, 0], [0, 0]]];
    for (delays, mode) in iproduct!(races, Mode::ALL) {
        let jobs = [0, 1].map(|seed| in_place(group.job(Bf16, 2, 520, seed)));
        let staged = jobs.each_ref().map(|job| Staged::new(&group, job));
        let queue = |(rank, call): (usize, usize)| {
            let (racer, delay) = (&racers[rank], Duration::from_millis(delays[rank][call]));
            let stream = racer.streams[call].raw();
            // SAFETY: nothing is copied, and the tensors live until both streams have drained.
            unsafe {
                racer.producer.copy(0, 0, 0, delay, stream)?;
                group.ranks[rank].communicator.launch(&staged[call].call(rank), stream)
            }
        };
        let launches = [(0, 0), (1, 0), (0, 1), (1, 1)];
        let stream = |(rank, call): (usize, usize)| &racers[rank].streams[call];
        let capture = |launch| stream(launch).capture(|| queue(launch)).unwrap();
        let graphs = launches.map(|launch| (mode == Mode::Graph).then(|| capture(launch)));

        for (launch, graph) in launches.into_iter().zip_eq(&graphs) {
            racers[launch.0].gate.hold(stream(launch)).unwrap();
            // SAFETY: as above.
            let replay = graph.as_ref().map(|graph| unsafe { graph.launch(stream(launch)) });
            replay.unwrap_or_else(|| queue(launch)).unwrap();
        }
        racers.iter().for_each(|racer| racer.gate.open());
        launches.into_iter().for_each(|launch| stream(launch).synchronize().unwrap());

        for (rank, call) in launches {
            let (expected, outputs) = (jobs[call].problem.solve(), staged[call].read(rank));
            let verdict = match group.ranks[rank].communicator.status() {
                Ok(()) => expected.check(&outputs),
                Err(_) => expected.check_right_or_nan(&outputs),
            };
            verdict.unwrap_or_else(|wrong| panic!("{delays:?}, {mode:?}, rank {rank}: {wrong}"));
        }
        revive(&mut group);
    }
}

fn ranks_may_have_different_sm_counts(machine: &Machine) {
    let larger_cpu = || Device::cpu(CpuOptions::new().sm_count(13));
    let half_of_the_gpu = || machine.devices(2).remove(0);
    let larger = machine.size::<&dyn Fn() -> Device>(&larger_cpu, &half_of_the_gpu)();
    let devices = [larger, machine.devices(4).remove(3)];
    let timeout = Duration::from_secs(machine.size(60, 2));
    let group =
        Group::connect(&devices, &machine.configure(Config::new(DType::Bf16)).timeout(timeout));
    for (tokens, strategy) in iproduct!([1, machine.size(27, 600)], STRATEGIES) {
        let job = group.job(Bf16, tokens, machine.size(520, 4096), 0).using(strategy);
        group.run_all(Mode::Eager, &job.patterns());
    }
}
