//! The lossless wire keeps every bit of any data, and is chosen where the link is slow.

use allfuse::harness::Defect;
use allfuse::{
    Call, Communicator, Config, CpuOptions, DType, Device, Error, Interconnect, Op, Pattern, Shape,
    TransportKind, Wire,
};
use allfuse_reference::Format::Bf16;
use itertools::iproduct;

use super::{Case, Kind, Sketch, Values, config, run, run_all};
use crate::deployment::together;
use crate::rig::{Group, Job, Machine, Mode};

on_both_back_ends!(any_bits_survive, every_plan_gives_the_bits_of_the_raw_wire);
elsewhere!(any_bits_survive);

/// At one in 8, about half of the runs have more escapes than fit. The two low bytes are the tags of
/// compressed runs.
const VALUES: [Values; 8] = [
    Values::Normal,
    Values::Among(&[0.0, -0.0]),
    Values::Ones,
    Values::Outliers(100),
    Values::Outliers(8),
    Values::Outliers(1),
    Values::LowByte(0xA4),
    Values::LowByte(0xA5),
];

fn any_bits_survive(machine: &Machine) {
    let group = machine.connect(3, config(DType::Bf16).wire(Wire::Lossless));
    let kinds = Kind::REDUCTIONS.into_iter().chain(Kind::MOVES);
    // The first size ends within a run, and the second takes several handshakes.
    let sizes = [(4, 203), machine.size((3, 1500), (301, 4099))];
    for (kind, (rows, width)) in iproduct!(kinds, sizes) {
        let sketch = Sketch::new(kind, rows, width);
        let plans = Case::new(&group, sketch).plans(&group);
        assert!(plans.iter().all(|plan| plan.wire() == Wire::Lossless), "{plans:?}");
        let plans = plans.into_iter().cycle().map(Some);
        let sketches = plans.enumerate().take(VALUES.len());
        run_all(
            &group,
            Mode::Eager,
            sketches.map(|(at, plan)| Sketch { values: VALUES[at], plan, ..sketch }),
        );
    }
}

fn every_plan_gives_the_bits_of_the_raw_wire(machine: &Machine) {
    let [raw, lossless] =
        [Wire::Raw, Wire::Lossless].map(|wire| machine.connect(2, config(DType::Bf16).wire(wire)));
    let (tokens, hidden) = machine.size((5, 520), (700, 7176));
    let fused = raw.job(Bf16, tokens, hidden, 0);
    for job in [fused.clone().plain(), fused] {
        let expected = raw.run(&job);
        for plan in lossless.plans(&job) {
            assert_eq!(plan.wire(), Wire::Lossless);
            assert!(
                lossless.run(&Job { plan: Some(plan), ..job.clone() }).same_bits(&expected),
                "{plan}"
            );
        }
    }
    for kind in [Kind::ReduceScatterNorm, Kind::ShardedNorm] {
        let sketch = Sketch::new(kind, tokens, hidden);
        for plan in run(&lossless, sketch).plans(&lossless) {
            run(&lossless, Sketch { plan: Some(plan), ..sketch });
        }
    }
}

#[test]
fn long_bf16_is_compressed_through_host_memory_and_nothing_else_is() {
    let wires = |link, config: Config, dtype, tokens| {
        let devices = [(); 2].map(|()| Device::cpu(CpuOptions::new().interconnect(link)));
        let group = Group::connect(&devices, &config.dtype(DType::F16));
        let (shape, from, to) = (Shape::new(tokens, 4096, dtype), 1 << 40, 2 << 40);
        [Call::all_reduce(shape, from, to), Call::reduce_scatter(shape, Op::Sum, from, to)]
            .map(|call| group.communicator().plan(&call).unwrap().wire())
    };
    let (any, pcie) = (|| config(DType::Bf16), Interconnect::Pcie);
    let host = || any().transport(TransportKind::Host);
    assert_eq!(wires(pcie, host(), DType::Bf16, 2048), [Wire::Lossless; 2]);
    for raw in [
        // Both calls push there, which is faster than a compressed pull.
        wires(pcie, any(), DType::Bf16, 2048),
        wires(pcie, host(), DType::Bf16, 1),
        wires(pcie, host(), DType::F16, 2048),
        wires(pcie, host().wire(Wire::Raw), DType::Bf16, 2048),
        wires(Interconnect::NvLink, any(), DType::Bf16, 2048),
    ] {
        assert_eq!(raw, [Wire::Raw; 2]);
    }
}

#[test]
fn moved_bytes_and_short_int8_calls_are_not_compressed_unasked() {
    let config = config(DType::Bf16).pattern(DType::Bf16, Pattern::all_reduce().int8_wire());
    let group = Machine::cpu(false).connect(2, config.transport(TransportKind::Host));
    let (from, to) = (1 << 40, 2 << 40);
    let int8 =
        |tokens| Call::all_reduce(Shape::new(tokens, 4096, DType::Bf16), from, to).int8_wire();
    let wires = [Call::all_gather(16 << 20, from, to), int8(4), int8(16)]
        .map(|call| group.communicator().plan(&call).unwrap().wire());
    assert_eq!(wires, [Wire::Raw, Wire::Raw, Wire::Lossless]);
}

#[test]
fn rows_too_wide_to_compress_travel_as_they_are() {
    let config = Config::new(DType::Bf16).wire(Wire::Lossless);
    let groups = [config.clone(), config.max_sms(4).max_hidden(32_768)];
    let [any, few] = groups.map(|config| Machine::cpu(false).connect(2, config));
    for (group, hidden, wire) in [
        (&any, 32_768, Wire::Lossless),
        (&any, 32_776, Wire::Raw),
        (&few, 16_384, Wire::Lossless),
        (&few, 16_392, Wire::Raw),
    ] {
        let plans = group.plans(&group.job(Bf16, 1, hidden, 0));
        assert!(!plans.is_empty() && plans.iter().all(|plan| plan.wire() == wire), "{plans:?}");
    }
}

#[test]
fn the_self_test_takes_the_raw_paths_too() {
    let defect = CpuOptions::new().defect(Defect::LosesPeerReads { from: 0 });
    let config = Config::new(DType::Bf16).wire(Wire::Lossless).transport(TransportKind::Peer);
    let error = Communicator::connect_all(&config, &[CpuOptions::new(), defect].map(Device::cpu));
    let error = error.unwrap_err().to_string();
    assert!(error.contains("self-test") && !error.contains("compressed"), "{error}");
}

#[test]
fn ranks_that_demand_different_wires_are_refused() {
    let errors = together([Wire::Auto, Wire::Raw].into_iter(), |wire, member| {
        let config = Config::new(DType::Bf16).wire(wire);
        Communicator::connect(&config, &Device::cpu(CpuOptions::new()), member).unwrap_err()
    });
    for error in errors {
        assert!(matches!(error, Error::Disagreement { .. }), "{error}");
        assert!(error.to_string().ends_with("wire: rank 0 has auto, rank 1 has raw"), "{error}");
    }
}
