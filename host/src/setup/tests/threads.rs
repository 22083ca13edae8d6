//! Choices, refusals and lifetimes, with threads standing in for any placement of ranks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::machine::{Fault, Machine, Spec};
use super::rank::{ALL_GATHER, LONG_TIMEOUT, Rank, base_of, describe, word};
use super::{assert_says, unanimous};
use crate::bootstrap::{Bootstrap, Threads, from_fn};
use crate::platform::sharing::{HandleKind, Interconnect, Window};
use crate::setup::{Broadcast, Group, Policy, TransportKind};
use crate::{Error, Result};

pub(super) const AUTO: Policy =
    Policy { transport: None, handles: None, broadcast: None, farthest_peer: None };
pub(super) const PEER: Policy = Policy { transport: Some(TransportKind::Peer), ..AUTO };
const MULTICAST: Policy = Policy { broadcast: Some(Broadcast::Multicast), ..AUTO };

pub(super) fn on_threads<T: Send>(
    world_size: usize,
    body: impl Fn(usize, &mut Threads) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let start = |mut member: Threads| {
            let body = &body;
            scope.spawn(move || body(member.rank(), &mut member))
        };
        let threads: Vec<_> = Threads::group(world_size).into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The one outcome that all ranks reach.
pub(super) fn outcome(
    world_size: usize,
    policy: Policy,
    spec: impl Fn(usize) -> Spec + Sync,
) -> Result<String, String> {
    unanimous(on_threads(world_size, |rank, member| {
        describe(&Rank::on(spec(rank)).establish(member, policy))
    }))
}

pub(super) fn failure<T>(outcome: Result<T>) -> String {
    outcome.err().expect("an error").to_string()
}

/// A process for each rank, on a host that has everything.
pub(super) fn nvswitch(rank: usize) -> Spec {
    Spec { fabric: true, multicast: true, process: rank as u8, ..Spec::default() }
}

#[test]
fn the_best_transport_is_chosen_at_any_world_size() {
    let threads = |rank| Spec { process: 0, ..nvswitch(rank) };
    assert_eq!(outcome(1, AUTO, threads).unwrap(), "unicast over in-process handles");
    for world_size in [3, 9, 72] {
        assert_eq!(
            outcome(world_size, AUTO, threads).unwrap(),
            "multicast over in-process handles"
        );
        assert_eq!(outcome(world_size, AUTO, nvswitch).unwrap(), "multicast over fabric handles");
        let chosen = outcome(world_size, AUTO, |rank| Spec { fabric: false, ..nvswitch(rank) });
        assert!(chosen.unwrap().starts_with("multicast over file descriptors"));
    }
}

/// A switch has 128 multicast objects, and with one peer a multicast saves nothing.
#[test]
fn two_ranks_take_no_multicast_object() {
    let logs = on_threads(2, |rank, member| {
        let rank = Rank::on(nvswitch(rank));
        assert_eq!(describe(&rank.establish(member, AUTO)).unwrap(), "unicast over fabric handles");
        rank.machine.take_log()
    });
    assert!(!logs.concat().iter().any(|step| step.contains("multicast")), "{logs:?}");
}

#[test]
fn what_one_rank_lacks_all_do_without() {
    let chosen =
        outcome(3, AUTO, |rank| Spec { fabric: rank != 1, multicast: rank != 2, ..nvswitch(rank) });
    let expected = "unicast over file descriptors \
        | multicast: rank 2 failed while asking for multicast: this CPU device has no multicast \
        | fabric handles: rank 1 failed while allocating memory: operation not permitted";
    assert_eq!(chosen.unwrap(), expected);
}

#[test]
fn ranks_that_share_a_gpu_do_without_multicast() {
    let spec =
        |rank| Spec { gpu: Some([7, 8, 7, 7][rank]), process: rank as u8 / 3, ..nvswitch(rank) };
    let expected = "unicast over fabric handles | multicast: ranks 0 and 2 share a GPU";
    assert_eq!(outcome(4, AUTO, spec).unwrap(), expected);
    let neighbours = on_threads(4, |rank, member| {
        Group::new(member, LONG_TIMEOUT)
            .unwrap()
            .ranks_on_my_device(&*Machine::new(spec(rank)))
            .unwrap()
    });
    assert_eq!(neighbours, [2, 1, 2, 1]);
}

#[test]
fn hosts_are_joined_by_fabric_or_the_error_names_imex() {
    let spec = |rank| Spec { host: rank as u8 / 2, ..nvswitch(rank) };
    assert_eq!(outcome(4, AUTO, spec).unwrap(), "multicast over fabric handles");
    let error = outcome(4, AUTO, |rank| Spec { fabric: rank != 3, ..spec(rank) }).unwrap_err();
    assert_says(&error, &["rank 3 failed", "different hosts (node0 and node1)", "IMEX"]);
}

#[test]
fn a_demand_is_met_or_refused() {
    for handles in [HandleKind::InProcess, HandleKind::Fabric, HandleKind::Descriptor] {
        for broadcast in [Broadcast::Multicast, Broadcast::Unicast] {
            let policy = Policy { handles: Some(handles), broadcast: Some(broadcast), ..AUTO };
            let chosen = outcome(2, policy, |rank| Spec { process: 0, ..nvswitch(rank) });
            assert_eq!(chosen.unwrap(), format!("{broadcast} over {handles}"));
        }
    }
    let plain = |rank| Spec { process: rank as u8, ..Spec::default() };
    for (policy, cause) in [
        (Policy { handles: Some(HandleKind::InProcess), ..AUTO }, "different processes"),
        (Policy { handles: Some(HandleKind::Fabric), ..AUTO }, "not permitted"),
        (Policy { broadcast: Some(Broadcast::Multicast), ..AUTO }, "no multicast"),
    ] {
        assert_says(&outcome(2, policy, plain).unwrap_err(), &[cause]);
    }
}

#[test]
fn lost_stores_are_found_by_the_self_test() {
    let error = outcome(3, PEER, |rank| Spec { loses_peer_stores: rank == 1, ..nvswitch(rank) });
    let last_resort = "unicast over file descriptors: rank 0 failed while running the self-test";
    assert_says(&error.unwrap_err(), &["multicast over fabric handles: rank 0", last_resort]);
}

/// Nobody may bind, import, release or write ahead of a slow rank.
#[test]
fn a_rank_may_be_late_at_any_step() {
    let logs = on_threads(2, |rank, member| {
        let rank = Rank::on(nvswitch(rank));
        let _memory = rank.establish(member, MULTICAST).unwrap();
        rank.machine.take_log()
    });
    for (late, log) in logs.iter().enumerate() {
        for (index, step) in log.iter().enumerate().filter(|(_, step)| *step != ALL_GATHER) {
            let fault = |rank| (rank == late).then_some((Fault::Delay, index));
            let chosen =
                outcome(2, MULTICAST, |rank| Spec { fault: fault(rank), ..nvswitch(rank) });
            assert_eq!(
                chosen.unwrap(),
                "multicast over fabric handles",
                "rank {late} late to {step}"
            );
        }
    }
}

#[test]
fn ranks_that_differ_all_learn_how() {
    let versions = on_threads(3, |rank, member| {
        failure(Group::of_version(["0.1.0", "0.1.0", "0.2.0"][rank], member, LONG_TIMEOUT))
    });
    let expected = "ranks disagree on the version of allfuse: rank 0 has 0.1.0, rank 2 has 0.2.0";
    assert_eq!(unanimous(versions), expected);

    let demands = on_threads(2, |rank, member| {
        let broadcast = [None, Some(Broadcast::Unicast)][rank];
        failure(Rank::on(nvswitch(rank)).establish(member, Policy { broadcast, ..AUTO }))
    });
    assert_says(&unanimous(demands), &["broadcast: rank 0 has no preference, rank 1 has unicast"]);

    let back_ends = outcome(2, AUTO, |rank| Spec { gpu: [Some(0), None][rank], ..nvswitch(rank) });
    assert_says(&back_ends.unwrap_err(), &["back end: rank 0 has CUDA, rank 1 has CPU"]);

    let steps = on_threads(2, |rank, member| {
        failure(
            Group::new(member, LONG_TIMEOUT)
                .unwrap()
                .confirm(["resuming", "resetting"][rank], Ok(())),
        )
    });
    assert_says(&steps[0], &["rank 1 is out of step: it is resetting"]);
    assert_says(&steps[1], &["rank 0 is out of step: it is resuming"]);
}

#[test]
fn every_all_gather_has_one_length_however_long_the_messages() {
    let reason = "é".repeat(40_000);
    let causes = on_threads(2, |rank, member| {
        let mut checked = from_fn(rank, 2, |mine, timeout| {
            let all = member.all_gather(mine, timeout)?;
            assert_eq!(all.len(), 2 * mine.len());
            Ok(all)
        });
        let mut group = Group::new(&mut checked, LONG_TIMEOUT).unwrap();
        let values = group.exchange("testing", Ok(vec![7_u8; 3000 * rank])).unwrap();
        assert_eq!(values, [vec![], vec![7; 3000]]);
        let mine =
            if rank == 0 { Ok(()) } else { Err(Error::Unavailable { reason: reason.clone() }) };
        failure(group.confirm("testing", mine))
    });
    assert_says(&unanimous(causes), &["rank 1 failed while testing: ééé"]);
}

#[test]
fn a_faulty_all_gather_is_an_error() {
    type AllGather = fn(&[u8]) -> Vec<u8>;
    let faults: [(usize, AllGather, &str); 5] = [
        (0, |mine| mine.to_vec(), "returned 256 bytes, not 2 x 256"),
        (0, |mine| mine.repeat(2), "rank 0's bytes in place 1"),
        (0, |mine| vec![0; 2 * mine.len()], "that allfuse did not send"),
        (0, |mine| vec![0xff; 2 * mine.len()], "that allfuse did not send"),
        (2, |mine| mine.repeat(2), "rank 2 is not below the world size, 2"),
    ];
    for (rank, all_gather, cause) in faults {
        let mut bootstrap = from_fn(rank, 2, |mine, _| Ok(all_gather(mine)));
        assert_says(&failure(Group::new(&mut bootstrap, LONG_TIMEOUT)), &[cause]);
    }
}

#[test]
fn an_absurd_size_is_an_error() {
    for bytes in [usize::MAX, usize::MAX / 2, 1 << 60] {
        let errors = on_threads(3, |rank, member| {
            failure(Rank { bytes, ..Rank::on(nvswitch(rank)) }.establish(member, AUTO))
        });
        assert_says(&unanimous(errors), &["address"]);
    }
}

#[test]
fn a_dropped_rank_releases_in_order_and_leaves_its_peers_their_mappings() {
    let mut ranks = on_threads(2, |rank, member| {
        let rank = Rank::on(nvswitch(rank));
        (rank.establish(member, MULTICAST).unwrap(), rank)
    });
    let (memory, first) = ranks.remove(0);
    first.machine.take_log();
    drop(memory);
    // The rank unbinds nothing, since its peer may still store through the multicast object.
    let order =
        ["map multicast", "create multicast", "map", "map", "allocate", "reserve", "reserve"];
    assert_eq!(first.machine.take_log(), order.map(|step| format!("undo {step}")));
    assert_eq!(word(base_of(ranks[0].0.window(), 0), 0).load(Relaxed), first.mark);
}

#[test]
fn the_last_rank_of_a_process_unbinds_for_all() {
    let ranks = on_threads(3, |index, member| {
        let rank = Rank::on(Spec { process: 0, ..nvswitch(index) });
        (rank.establish(member, AUTO).unwrap(), rank.machine)
    });
    let (memories, machines): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
    let unbound = |memory| {
        drop(memory);
        machines
            .iter()
            .filter(|machine| machine.take_log().contains(&"undo bind".to_owned()))
            .count()
    };
    assert_eq!(Vec::from_iter(memories.into_iter().map(unbound)), [0, 0, 3]);
}

#[test]
fn more_than_eight_peers_need_a_switch() {
    let pcie = |gpu: usize| Spec { gpu: Some(gpu as u8), ..Spec::default() };
    let error = outcome(10, PEER, pcie).unwrap_err();
    assert_says(&error, &["peer access: rank 0 needs 9 peer GPUs", "NVSwitch", "at most 8"]);
    outcome(9, PEER, pcie).unwrap();
    outcome(10, PEER, |rank| pcie(rank / 2)).unwrap();
    outcome(10, PEER, |rank| Spec { multicast: true, ..pcie(rank) }).unwrap();
    // These are like A100s, which have no multicast even on a switch.
    let saying = |link, rank| Spec { interconnect: Some(link), ..pcie(rank) };
    let chosen = outcome(16, AUTO, |rank| saying(Interconnect::NvLink, rank)).unwrap();
    assert!(chosen.starts_with("unicast over in-process handles | multicast:"), "{chosen}");
    let link = |rank| if rank == 3 { Interconnect::Pcie } else { Interconnect::NvLink };
    let error = outcome(10, PEER, |rank| saying(link(rank), rank)).unwrap_err();
    assert_says(&error, &["peer access: rank 3 needs 9 peer GPUs"]);
    outcome(10, PEER, |rank| Spec { host: rank as u8 / 4, fabric: true, ..pcie(rank) }).unwrap();
}

/// A driver call can wait for the kernel of an all-gather, which is waiting for that very rank.
#[test]
fn no_rank_enters_an_all_gather_while_another_of_its_process_is_in_the_driver() {
    let entered = [(); 3].map(|()| AtomicUsize::new(0));
    let counts = on_threads(3, |rank, member| {
        let mut counted = from_fn(rank, 3, |mine, timeout| {
            entered[rank].fetch_add(1, Relaxed);
            member.all_gather(mine, timeout)
        });
        let mut group = Group::new(&mut counted, LONG_TIMEOUT).unwrap();
        let mut seen = None;
        for slow_rank in 0..3 {
            if rank == slow_rank {
                std::thread::sleep(Duration::from_millis(50));
                seen = Some(entered.each_ref().map(|count| count.load(Relaxed)));
            }
            group.confirm("calling the driver", Ok(())).unwrap();
        }
        seen.unwrap()
    });
    assert_eq!(counts, [[2; 3], [3; 3], [4; 3]]);
}

#[test]
fn a_rank_of_the_process_that_never_comes_is_named() {
    let end = std::sync::Barrier::new(2);
    let errors = on_threads(2, |rank, member| {
        let mut group = Group::new(member, Duration::from_secs(1)).unwrap();
        let error = (rank == 0).then(|| group.confirm("testing", Ok(())));
        end.wait();
        error.map(failure)
    });
    assert_says(errors[0].as_ref().unwrap(), &["no answer from rank 1 within 1s"]);
}

#[test]
fn suspend_reports_a_failed_release_and_makes_the_others() {
    on_threads(2, |index, member| {
        let rank = Rank::on(Spec { cannot_unbind: true, ..nvswitch(index) });
        let mut memory = rank.establish(member, MULTICAST).unwrap();
        rank.machine.take_log();
        Group::new(member, LONG_TIMEOUT).unwrap();
        memory.note_all_stopped();
        assert_says(&failure(memory.suspend(0..0)), &["still bound"]);
        assert_says(&rank.machine.take_log().join(", "), &["undo map, undo map, undo allocate"]);
        assert!(memory.is_suspended());
    });
}

#[test]
fn resume_restores_the_window_or_fails_by_name() {
    on_threads(3, |index, member| {
        let rank = Rank::on(nvswitch(index));
        let mut memory = rank.establish(member, AUTO).unwrap();
        let window = memory.window();
        rank.machine.take_log();
        Group::new(member, LONG_TIMEOUT).unwrap();
        memory.note_all_stopped();
        memory.suspend(0..0).unwrap();
        assert_says(&rank.machine.take_log().join(", "), &["undo bind", "undo allocate"]);
        memory.suspend(0..0).unwrap();
        assert!(memory.is_suspended() && rank.machine.take_log().is_empty());

        let alone = rank.resume(&mut memory, &mut Threads::group(1)[0]);
        assert_says(&failure(alone), &[&format!("is rank 0 of 1, not {index} of 3")]);

        // Graphs have the multicast address baked in, so unicast is no way out now.
        let mut group = Group::new(member, LONG_TIMEOUT).unwrap();
        let no_multicast = |window: Window| {
            if index == 1 && window.multicast.is_some() {
                return Err(Error::Unavailable { reason: "the switch is full".into() });
            }
            Ok(())
        };
        let refused = memory.resume(&mut group, &|_| Ok(()), &no_multicast);
        assert_says(&failure(refused), &["multicast over fabric handles: rank 1 failed"]);
        assert!(memory.is_suspended());

        rank.resume(&mut memory, member).unwrap();
        assert_eq!((memory.window(), memory.is_suspended()), (window, false));
    });
}
