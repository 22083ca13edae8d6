//! The transport through host memory, the fallback to it, and the topology.

use std::time::Duration;

use allfuse::harness::Defect;
use allfuse::{
    Broadcast, Communicator, Config, CpuOptions, Device, Error, Fault, HandleKind, Interconnect,
    TransportKind,
};
use allfuse_reference::Format::Bf16;
use itertools::{Itertools, iproduct};

use crate::deployment::{config, exercise, together};
use crate::faults::{fault_of, in_place, revive};
use crate::rig::{Group, Job, Machine, Staged};

on_both_back_ends!(
    it_gives_the_bits_of_peer_access,
    impossible_demands_are_refused,
    registered_memory_is_an_ordinary_input_outside_the_window,
    graphs_survive_suspend_and_resume,
    a_rank_leaves_without_waiting_for_a_peer_that_waits_for_it,
    a_missing_rank_is_named_and_a_reset_revives,
);

const HANDLES: [HandleKind; 2] = [HandleKind::InProcess, HandleKind::Descriptor];

fn host() -> Config {
    config().transport(TransportKind::Host)
}

fn connect(machine: &Machine, world_size: usize, config: Config) -> Group {
    Group::connect(&machine.devices(world_size), &config)
}

fn resume(group: &mut Group) {
    together(group.ranks.iter_mut(), |rank, member| rank.communicator.resume(member).unwrap());
}

fn registered(job: Job) -> Job {
    Job { registered: true, guarded: false, ..in_place(job) }
}

fn it_gives_the_bits_of_peer_access(machine: &Machine) {
    for (world_size, handles) in [(1, HANDLES[0]), (2, HANDLES[1]), (3, HANDLES[0])] {
        let group = connect(machine, world_size, host().handles(handles));
        let transport = group.communicator().transport();
        assert_eq!(transport.kind, TransportKind::Host);
        assert_eq!(transport.to_string(), format!("unicast over {handles}, through host memory"));
        assert!(transport.declined.is_empty(), "{transport:?}");

        let job = group.job(Bf16, 3, 520, 0);
        let usual = connect(machine, world_size, config()).run(&job);
        for job in group.on_each_path(&job) {
            assert!(group.run(&job).same_bits(&usual), "{job:?}");
        }
    }
}

fn impossible_demands_are_refused(machine: &Machine) {
    let devices = machine.devices(2);
    for (config, cause) in [
        (host().broadcast(Broadcast::Multicast), "host memory has no multicast"),
        (host().handles(HandleKind::Fabric), "host memory has no fabric handles"),
    ] {
        let error = Communicator::connect_all(&config, &devices).unwrap_err();
        assert!(matches!(error, Error::InvalidConfig { .. }), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    let ranks = devices.iter().zip_eq([config().transport(TransportKind::Peer), host()]);
    let errors = together(ranks, |(device, config), member| {
        Communicator::connect(&config, device, member).unwrap_err()
    });
    for error in errors {
        assert!(matches!(error, Error::Disagreement { .. }), "{error}");
        assert!(error.to_string().ends_with("transport: rank 0 has peer, rank 1 has host"));
    }
}

fn registered_memory_is_an_ordinary_input_outside_the_window(machine: &Machine) {
    const BYTES: usize = 4 << 20;
    let group = connect(machine, 2, host().registered_bytes(BYTES));
    let without = connect(machine, 2, host()).communicator().workspace_bytes();
    assert_eq!(group.communicator().workspace_bytes(), without);

    let mut all = group.ranks[0].allocate(BYTES).unwrap();
    all.write(&vec![7; BYTES]).unwrap();
    assert!(matches!(group.ranks[0].allocate(1), Err(Error::RegisteredMemory { free: 0, .. })));
    exercise(&group, 0);
    assert!(all.read().unwrap() == vec![7; BYTES]);
    drop(all);

    // Peers that read each other's inputs would refuse buffers at different places.
    let _shift = group.ranks[1].allocate(1).unwrap();
    for job in group.on_each_path(&registered(group.job(Bf16, 3, 520, 1))) {
        group.run(&job);
    }
}

fn graphs_survive_suspend_and_resume(machine: &Machine) {
    for handles in HANDLES {
        let mut group = connect(machine, 3, host().handles(handles).registered_bytes(1 << 20));
        let mut staged = Staged::new(&group, &registered(group.job(Bf16, 3, 520, 0)));
        let graphs = group.capture(|rank| staged.launch(rank));
        for seed in 1..=2 {
            group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
            // SAFETY: the staged tensors outlive the graphs.
            unsafe { graphs[0].launch(&group.ranks[0].stream) }.unwrap();
            assert!(matches!(fault_of(&group, 0), Fault::Suspended { .. }));

            resume(&mut group);
            assert_eq!(group.communicator().transport().kind, TransportKind::Host);
            staged.reload(group.job(Bf16, 3, 520, seed).problem);
            group.replay(&graphs);
            group.finish();
            staged.verify();
        }
    }
}

/// A rank that waited for its peer's call would make that end in a timeout, not an abort.
fn a_rank_leaves_without_waiting_for_a_peer_that_waits_for_it(machine: &Machine) {
    let devices = machine.devices(2);
    for (leaver, is_dropped) in iproduct!([0, 1], [false, true]) {
        let mut group = Group::connect(&devices, &host().timeout(Duration::from_secs(20)));
        let staged = Staged::new(&group, &in_place(group.job(Bf16, 3, 520, 0)));
        let (mut leaver, stayer) = (group.ranks.remove(leaver), &group.ranks[0]);
        staged.launch(stayer).unwrap();
        match is_dropped {
            true => drop(leaver.communicator),
            false => leaver.communicator.suspend().unwrap(),
        }
        stayer.communicator.status().unwrap();
        stayer.communicator.monitor().abort();
        assert!(matches!(fault_of(&group, 0), Fault::Aborted { .. }));
        assert!(staged.read(stayer.index).are_all_nan());
    }
}

fn a_missing_rank_is_named_and_a_reset_revives(machine: &Machine) {
    let mut group = connect(machine, 2, host().first_call_timeout(Duration::from_millis(20)));
    let staged = Staged::new(&group, &group.job(Bf16, 3, 520, 0));
    staged.launch(&group.ranks[0]).unwrap();
    let fault = fault_of(&group, 0);
    assert!(matches!(&fault, Fault::Timeout { missing, .. } if missing[..] == [1]), "{fault}");
    // Rank 1's first call is still to come, and must not have so short a deadline.
    staged.launch(&group.ranks[1]).unwrap();
    group.ranks[1].stream.synchronize().unwrap();
    revive(&mut group);
}

/// Three devices, of which only the second has the options `odd`.
fn devices(odd: CpuOptions) -> [Device; 3] {
    [CpuOptions::new(), odd, CpuOptions::new()].map(Device::cpu)
}

#[test]
fn all_ranks_fall_back_when_one_lacks_peer_access_or_fails_the_self_test() {
    let causes = [
        (
            CpuOptions::new().interconnect(Interconnect::NoPeerAccess),
            "peer access: the driver reports none between ranks 0 and 1",
        ),
        (
            CpuOptions::new().defect(Defect::LosesPeerReads { from: 0 }),
            "failed while running the self-test",
        ),
    ];
    for ((odd, cause), handles) in iproduct!(causes, HANDLES) {
        let (devices, config) = (devices(odd), config().handles(handles));
        let mut group = Group::connect(&devices, &config.clone().registered_bytes(1 << 20));
        let transport = group.communicator().transport().clone();
        assert_eq!((transport.kind, transport.handles), (TransportKind::Host, handles));
        assert!(transport.declined.last().unwrap().contains(cause), "{transport:?}");
        group.run(&registered(group.job(Bf16, 3, 520, 0)));

        together(group.ranks.iter_mut(), |rank, member| {
            rank.communicator.suspend_together(member).unwrap();
        });
        resume(&mut group);
        assert!(group.ranks.iter().all(|rank| *rank.communicator.transport() == transport));
        exercise(&group, 1);

        let error = Communicator::connect_all(&config.transport(TransportKind::Peer), &devices);
        let error = error.unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }) && error.to_string().contains(cause));
    }
}

#[test]
fn every_rank_sees_the_same_topology() {
    let group =
        Group::connect(&devices(CpuOptions::new().interconnect(Interconnect::Pcie)), &config());
    for rank in &group.ranks {
        let transport = rank.communicator.transport();
        assert!(transport.kind == TransportKind::Peer && transport.declined.is_empty());
        let row = [0, 1, 2].map(|peer| transport.interconnect(2, peer).unwrap());
        assert_eq!(row, [Interconnect::NvLink, Interconnect::Pcie, Interconnect::SameGpu]);
    }
    exercise(&group, 0);
}
