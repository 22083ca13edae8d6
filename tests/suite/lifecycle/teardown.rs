//! What dropping, resetting and suspending wait for, and what they leave to the peers.

use std::time::{Duration, Instant};

use allfuse::bootstrap::Threads;
use allfuse::{Broadcast, Fault, HandleKind, Strategy, TuneOptions};
use allfuse_reference::Format::Bf16;
use itertools::iproduct;

use super::{connect, on_all, reset, resume, stage, suspend};
use crate::deployment::{config, exercise};
use crate::faults::fault_of;
use crate::rig::{Demands, Group, Machine, Mode, Staged};

everywhere!(
    no_step_waits_for_another_communicators_call,
    suspending_waits_for_calls_on_any_stream,
    suspending_waits_for_kernels_that_may_use_registered_memory,
    ranks_can_suspend_together_and_without_a_missing_one,
);

/// If a step waited for the other communicator's call, that would end in a timeout.
fn no_step_waits_for_another_communicators_call(machine: &Machine) {
    let devices = machine.devices(2);
    let config = config().timeout(Duration::from_secs(machine.size(30, 5)));
    let [other, mut group, mut tuned] = [(); 3].map(|()| Group::connect(&devices, &config));
    on_all(&mut tuned, |rank, member| rank.tune(&TuneOptions::new(64, 1), member).map(drop));
    let (waiting, calls) = (stage(&other, 0), [1, 2].map(|seed| stage(&group, seed)));
    let streams = Vec::from_iter(devices.iter().map(|device| device.stream().unwrap()));
    waiting.launch(&other.ranks[0]).unwrap();
    let has_not_waited = |step| assert_eq!(other.communicator().lost_calls(), 0, "{step} waited");

    group.perform(Mode::Eager, 1, |rank, _| calls[0].launch(rank));
    reset(&mut group);
    has_not_waited("resetting");
    // SAFETY: suspending waits for the call.
    group.on_each(|rank| unsafe {
        rank.communicator.launch(&calls[1].call(rank.index), streams[rank.index].raw())
    });
    drop(streams);
    suspend(&mut group);
    has_not_waited("suspending");
    drop((group, tuned));
    has_not_waited("dropping");

    waiting.launch(&other.ranks[1]).unwrap();
    other.finish();
    calls.iter().chain([&waiting]).for_each(|staged| drop(staged.verify()));
}

/// No call has been launched on the kernels' stream, so the communicator knows of that stream only
/// from the allocation.
fn suspending_waits_for_kernels_that_may_use_registered_memory(machine: &Machine) {
    let mut group = Group::connect(&machine.devices(1), &config().registered_bytes(1 << 20));
    let _buffer = group.ranks[0].allocate(256).unwrap();
    let (start, busy) = (Instant::now(), Duration::from_millis(300));
    group.ranks[0].delay(busy).unwrap();
    suspend(&mut group);
    assert!(start.elapsed() >= busy, "the memory went while a kernel ran");
}

/// The calls are still queued behind a delay, on streams that may be gone by then.
fn suspending_waits_for_calls_on_any_stream(machine: &Machine) {
    let devices = machine.devices(2);
    for (mode, destroys_streams) in iproduct!(Mode::ALL, [false, true]) {
        let mut group = Group::connect(&devices, &config());
        let staged = stage(&group, 0);
        let graphs = (mode == Mode::Graph).then(|| group.capture(|rank| staged.launch(rank)));
        let new_stream = |rank: &mut crate::rig::Rank| {
            std::mem::replace(&mut rank.stream, devices[rank.index].stream().unwrap())
        };
        let _captured_on = Vec::from_iter(group.ranks.iter_mut().map(new_stream));
        group.on_each(|rank| rank.delay(Duration::from_millis(100)));
        match &graphs {
            Some(graphs) => group.replay(graphs),
            None => group.on_each(|rank| staged.launch(rank)),
        }
        if destroys_streams {
            drop(Vec::from_iter(group.ranks.iter_mut().map(new_stream)));
        }
        suspend(&mut group);
        staged.verify();
    }
}

fn ranks_can_suspend_together_and_without_a_missing_one(machine: &Machine) {
    let mut group = connect(machine, 2, config().handles(HandleKind::Descriptor));
    let staged = stage(&group, 0);
    group.on_each(|rank| staged.launch(rank));
    (0..2).for_each(|_| on_all(&mut group, |rank, member| rank.suspend_together(member)));
    assert!(group.ranks.iter().all(|rank| rank.communicator.is_suspended()));
    staged.verify();
    resume(&mut group);
    exercise(&group, 1);

    let mut deserted = Threads::group(2).remove(0);
    let error = group.ranks[0].communicator.suspend_together(&mut deserted).unwrap_err();
    assert!(error.to_string().contains("rank 1"), "{error}");
    assert!(group.communicator().is_suspended());
}

/// On the emulator a multicast store crashes its kernel once any rank has unbound its memory.
#[test]
fn a_peer_that_has_left_is_a_fault_and_not_a_crash_under_multicast() {
    for (handles, is_dropped) in
        iproduct!([HandleKind::InProcess, HandleKind::Descriptor], [false, true])
    {
        let config = config().handles(handles).broadcast(Broadcast::Multicast);
        let mut group = connect(
            &Machine::cpu(true).demanding(Demands::MULTICAST),
            2,
            config.timeout(Duration::from_millis(20)),
        );
        let staged = Staged::new(&group, &group.job(Bf16, 3, 520, 0).using(Strategy::OneShot));
        match is_dropped {
            true => drop(group.ranks.pop()),
            false => group.ranks[1].communicator.suspend().unwrap(),
        }
        staged.launch(&group.ranks[0]).unwrap();
        let fault = fault_of(&group, 0);
        let Fault::Timeout { call, missing, .. } = &fault else { panic!("{fault}") };
        assert_eq!((call.plan.broadcast(), &missing[..]), (Broadcast::Multicast, &[1][..]));
    }
}
