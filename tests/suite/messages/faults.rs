//! A message that does not come, or is not the one expected, names its peer.

use std::thread::sleep;
use std::time::{Duration, Instant};

use allfuse::{Config, DType, Fault};
use fastrand::Rng;

use super::{Parcel, config, post, transfer};
use crate::faults::{fault_of, reset};
use crate::rig::{Group, Machine, Mode};

on_both_back_ends!(
    a_late_peer_is_named_at_the_deadline,
    ends_that_differ_are_a_fault,
    an_abort_or_a_departure_ends_the_wait,
    a_replay_without_a_workspace_touches_none,
);

fn parcel(group: &Group, bytes: usize) -> [Parcel; 1] {
    [Parcel::new(group, [0, 1], bytes, &mut Rng::with_seed(0))]
}

fn revive(group: &mut Group) {
    reset(group);
    let parcel = parcel(group, 1000);
    group.perform(Mode::Eager, 1, |rank, _| post(rank, &parcel));
    parcel[0].verify();
}

fn a_late_peer_is_named_at_the_deadline(machine: &Machine) {
    let config = machine.configure(config()).timeout(Duration::from_millis(500));
    let mut group = Group::connect(&machine.devices(3), &config);
    for (rank, expected) in
        [(1, "receiving 70 bytes from rank 0"), (0, "sending 70 bytes to rank 1")]
    {
        // A link holds two chunks, so only the third send waits.
        let parcels =
            [(); 3].map(|()| parcel(&group, 70)).into_iter().flatten().collect::<Vec<_>>();
        post(&group.ranks[rank], &parcels).unwrap();
        assert_eq!(fault_of(&group, rank).to_string(), format!("rank {rank} timed out {expected}"));
        assert_eq!(group.ranks[rank].communicator.lost_calls(), 1);
        drop(parcels);
        revive(&mut group);
    }
}

fn ends_that_differ_are_a_fault(machine: &Machine) {
    let mut group = machine.connect(2, config());
    for (sent, expected) in [(8, 9), (0, 70_000), (1 << 24, 0), (8, 8)] {
        let ([short, long], sender) =
            ([sent, expected].map(|bytes| parcel(&group, bytes)), &group.ranks[0]);
        if sent == expected {
            transfer(sender, &sender.communicator.messages().send(1, 0, 8)).unwrap_err();
        }
        post(sender, &short).unwrap();
        post(&group.ranks[1], &long).unwrap();
        let fault = fault_of(&group, 1);
        let Fault::WrongMessage { rank: 1, peer: 0, expected: own, sent: peers, .. } = fault else {
            panic!("{fault}");
        };
        assert_eq!((peers, own), (sent, expected));
        assert_eq!(fault.to_string().contains("refused"), sent == expected);
        drop((short, long));
        revive(&mut group);
    }
}

fn an_abort_or_a_departure_ends_the_wait(machine: &Machine) {
    let (mut group, start) = (machine.connect(2, config()), Instant::now());
    let parcel = parcel(&group, 100);
    post(&group.ranks[1], &parcel).unwrap();
    sleep(Duration::from_millis(20));
    group.ranks[1].communicator.monitor().abort();
    assert!(matches!(fault_of(&group, 1), Fault::Aborted { rank: 1, .. }));
    revive(&mut group);

    post(&group.ranks[1], &parcel).unwrap();
    drop(group.ranks.remove(0).communicator);
    let fault = fault_of(&group, 0);
    assert!(matches!(fault, Fault::Undelivered { peer: 0, has_peer_left: true, .. }), "{fault}");
    assert!(start.elapsed() < Duration::from_secs(14), "a deadline has passed");
}

fn a_replay_without_a_workspace_touches_none(machine: &Machine) {
    let mut group = machine.connect(2, config());
    let parcel = parcel(&group, 70_000);
    let graphs = group.capture(|rank| post(rank, &parcel));
    group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
    group.replay(&graphs);
    (0..2).for_each(|rank| assert!(matches!(fault_of(&group, rank), Fault::Aborted { .. })));

    let stream = group.ranks[1].stream.clone();
    group.ranks.clear();
    // SAFETY: the parcel outlives the replay.
    unsafe { graphs[1].launch(&stream) }.unwrap();
    assert!(parcel[0].buffers[1].read().unwrap()[32..70_000].iter().all(|&byte| byte == 0xFF));
}

#[test]
fn each_refusal_names_its_cause() {
    let machine = Machine::cpu(false);
    let (group, without) =
        (machine.connect(2, config()), machine.connect(1, Config::new(DType::F32)));
    let new = || group.communicator().messages();
    for (messages, cause) in [
        (new().send(2, 16, 1), "is 2, but there are 2 ranks"),
        (new().gather(1, 7, 16, 16), "is 7"),
        (new().receive(1, 16, usize::MAX), "512 GiB"),
        (new().all_to_all(1, 16, 0), "`received` is null"),
        (new().all_to_all_uneven(&[1], 16, &[1, 1], 32), "1 sizes for 2 ranks"),
        (new().send(0, 16, 1), "its send and its receive together"),
        (new().send(0, 16, 1).receive(0, 32, 2), "1 bytes to itself, but expects 2"),
        (group.ranks[1].communicator.messages(), "another rank"),
    ] {
        let error = transfer(&group.ranks[0], &messages).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = transfer(&without.ranks[0], &without.communicator().messages()).unwrap_err();
    assert!(error.to_string().contains("Config::messages"), "{error}");
}
