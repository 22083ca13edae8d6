//! Calls in two halves, and ordinary ones by the copy engines.

mod faults;
mod refusals;

use std::time::Duration;

use allfuse::typed::AllReduce;
use allfuse::{Call, Config, DType, Flight, Pattern, Shape, TransportKind};
use allfuse_reference::Format::Bf16;
use itertools::{Itertools, iproduct};

use crate::faults::in_place;
use crate::rig::{Group, Job, Machine, Mode, Rank, Scratch, Staged, on_both_transports, path};

on_both_back_ends!(
    calls_in_flight_are_right_in_any_order_with_ordinary_ones_between,
    a_begun_call_lets_its_stream_go_on_without_its_peers,
    a_replay_may_come_between_the_halves,
    long_calls_wrap_around_the_slots_and_the_scratch,
    a_typed_call_runs_around_other_work,
);
elsewhere!(rows_of_several_blocks_are_right);

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(8192)
}

/// A job's tensors and its scratch.
struct Halves {
    staged: Staged,
    scratch: Scratch,
}

impl Halves {
    fn new(group: &Group, job: &Job) -> Self {
        let scratch = Scratch::new(group, Pattern::fused(), job.shape());
        Self { staged: Staged::new(group, job), scratch }
    }

    fn begin<'a>(&self, rank: &'a Rank) -> Flight<'a> {
        self.scratch.begin(rank, &self.staged.call(rank.index)).unwrap()
    }

    fn verify(&self) {
        self.staged.verify();
        self.scratch.assert_guards_hold();
    }
}

fn calls_in_flight_are_right_in_any_order_with_ordinary_ones_between(machine: &Machine) {
    let shapes = machine
        .size([(3, 264), (0, 64), (1, 8), (5, 64)], [(700, 4096), (0, 64), (1, 8), (33, 7168)]);
    for ranks in machine.size([1, 2, 5], [1, 2, 4]) {
        on_both_transports(machine, ranks, config(), |group| {
            for (seed, mode) in Mode::ALL.into_iter().enumerate() {
                let jobs = shapes.map(|(tokens, hidden)| group.job(Bf16, tokens, hidden, seed));
                let jobs = jobs.iter().flat_map(|job| [in_place(job.clone()), job.clone().plain()]);
                let calls = jobs.map(|job| Halves::new(group, &job)).collect_vec();
                let ordinary = Staged::new(group, &group.job(Bf16, 2, 264, seed));
                group.perform(mode, 1, |rank, _| {
                    let mut flights = calls.iter().map(|call| call.begin(rank)).collect_vec();
                    ordinary.launch(rank)?;
                    flights.rotate_left(3);
                    flights.drain(..5).try_for_each(Flight::finish)?;
                    // The rest are finished by their drop.
                    ordinary.launch(rank)
                });
                calls.iter().for_each(Halves::verify);
                ordinary.verify();
            }
        });
    }
}

fn a_begun_call_lets_its_stream_go_on_without_its_peers(machine: &Machine) {
    on_both_transports(machine, 2, config(), |group| {
        let (call, [early, late]) = (Halves::new(group, &group.job(Bf16, 4, 264, 0)), [0, 1]);
        let (early, late) = (&group.ranks[early], &group.ranks[late]);
        let flight = call.begin(early);
        early.delay(Duration::from_millis(1)).unwrap();
        early.stream.synchronize().unwrap();
        assert!(!early.communicator.is_idle().unwrap());
        flight.finish().unwrap();
        call.begin(late).finish().unwrap();
        group.finish();
        call.verify();
    });
}

fn a_replay_may_come_between_the_halves(machine: &Machine) {
    let tokens = machine.size(4, 900);
    for config in [config(), config().issue_order()] {
        on_both_transports(machine, 2, config, |group| {
            let job = |seed| group.job(Bf16, tokens, machine.size(264, 4096), seed);
            let [mut eager, mut replayed] = [0, 1].map(|seed| Halves::new(group, &job(seed)));
            let graphs = group.capture(|rank| replayed.begin(rank).finish());
            for round in 1..3 {
                let flights = group.ranks.iter().map(|rank| eager.begin(rank)).collect_vec();
                group.replay(&graphs);
                flights.into_iter().try_for_each(Flight::finish).unwrap();
                group.finish();
                for (call, seed) in [(&mut eager, 2 * round), (&mut replayed, 2 * round + 1)] {
                    call.verify();
                    call.staged.reload(job(seed).problem);
                }
            }
        });
    }
}

/// Each element is its index, modulo a prime, times the rank's number.
fn long_calls_wrap_around_the_slots_and_the_scratch(machine: &Machine) {
    let (count, prime) = (machine.size(2_200_004, 9_000_004), 8191);
    let shape = Shape::new(count / 4, 4, DType::F32);
    let values = |factor: usize| (0..count).map(|at| (at % prime * factor) as f32).collect_vec();
    let (inputs, expected) = ([1, 2].map(values), values(3));
    on_both_transports(machine, 2, Config::new(DType::F32).plain_only(), |group| {
        let scratch = Scratch::new(group, Pattern::all_reduce(), shape);
        let is_host = group.communicator().transport().kind == TransportKind::Host;
        let ways = iproduct!(Mode::ALL, [false, true]).collect_vec();
        // The emulator has time for one way on each transport.
        for &(mode, is_whole) in machine.size(&ways[1 + usize::from(is_host)..][..1], &ways) {
            let upload = |rank: &Rank| rank.stream.upload(&inputs[rank.index]).unwrap();
            let tensors = group.ranks.iter().map(upload).collect_vec();
            group.perform(mode, 1, |rank, _| {
                let address = tensors[rank.index].address();
                let call = Call::all_reduce(shape, address, address);
                let mut plans = rank.communicator.plans(&call)?.into_iter();
                match plans.rfind(|&plan| path(plan) == "copied one-shot").filter(|_| is_whole) {
                    Some(plan) => rank.launch(&call.plan(plan)),
                    None => scratch.begin(rank, &call)?.finish(),
                }
            });
            assert!(tensors.iter().all(|tensor| tensor.read().unwrap() == expected), "{mode:?}");
        }
    });
}

fn rows_of_several_blocks_are_right(machine: &Machine) {
    let group = machine.connect(2, Config::new(DType::Bf16).copy_engines());
    let call = Halves::new(&group, &group.job(Bf16, machine.size(3, 200), 20_488, 0));
    group.perform(Mode::Eager, 1, |rank, _| call.begin(rank).finish());
    call.verify();
}

fn a_typed_call_runs_around_other_work(machine: &Machine) {
    let group = machine.connect(2, Config::new(DType::F32).max_hidden(64).copy_engines());
    let bytes = group.communicator().scratch_bytes(Pattern::fused(), Shape::new(2, 64, DType::F32));
    let upload = |rank: &Rank| {
        let rows = [(1.5, 128), (2.0, 128), (0.5, 64)];
        let rows = rows.map(|(value, len)| rank.stream.upload(&vec![value; len]).unwrap());
        (rows, [(); 2].map(|()| rank.stream.zeros::<u8>(bytes).unwrap()))
    };
    let mut tensors = group.ranks.iter().map(upload).collect_vec();
    for (rank, ([x, y, weight], [first, second])) in group.ranks.iter().zip_eq(&mut tensors) {
        let Rank { communicator, stream, .. } = rank;
        let inner =
            || AllReduce::sum_in_place(y, 64).launch_around(communicator, stream, second, || 7);
        let outer = AllReduce::rms_norm_in_place(x, weight).eps(0.0);
        assert_eq!(outer.launch_around(communicator, stream, first, inner).unwrap().unwrap(), 7);
    }
    group.finish();
    for ([x, y, _], _) in tensors {
        assert!(x.read().unwrap().iter().all(|it: &f32| (it - 0.5).abs() < 1e-6));
        assert_eq!(y.read().unwrap(), [4.0; 128]);
    }
}

#[test]
fn a_batch_is_cut_only_where_that_should_win() {
    let cut = |ranks, config: Config, transport, tokens| {
        let group = Machine::cpu(false).connect(ranks, config.transport(transport));
        let bands = group.communicator().bands(Shape::new(tokens, 4096, DType::Bf16));
        bands.into_iter().map(|band| (band.start, band.end)).collect_vec()
    };
    let (host, engines) = (TransportKind::Host, || config().copy_engines());
    assert_eq!(cut(2, engines(), host, 2049), [(0, 1024), (1024, 2049)]);
    assert_eq!(cut(2, engines(), host, 700), [(0, 384), (384, 700)]);
    assert_eq!(cut(2, engines(), host, 512), [(0, 512)]);
    assert_eq!(cut(2, engines(), host, 0), [(0, 0)]);
    assert_eq!(cut(8, engines(), host, 2048), [(0, 2048)]);
    assert_eq!(cut(2, config(), host, 2048), [(0, 2048)]);
    assert_eq!(cut(2, engines(), TransportKind::Peer, 2048), [(0, 2048)]);
}
