//! The topology, the fallback to host memory, and the life of a window there.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::machine::{Fault, Machine, Spec};
use super::rank::{ALL_GATHER, LONG_TIMEOUT, Rank, base_of, describe, word};
use super::threads::{AUTO, PEER, failure, nvswitch, on_threads, outcome};
use super::{assert_says, unanimous};
use crate::plan::Link;
use crate::platform::sharing::CUDA_ERROR_OUT_OF_MEMORY;
use crate::platform::sharing::Interconnect::{self, *};
use crate::setup::{Broadcast, Group, Policy, TransportKind, first_that_works};
use crate::{Arch, Error, HandleKind};

const HOST: Policy = Policy { transport: Some(TransportKind::Host), ..AUTO };

/// A process for each rank, on GPUs that cannot map one another.
fn geforce(rank: usize) -> Spec {
    let (process, gpu) = (rank as u8, Some(rank as u8));
    Spec { process, gpu, interconnect: Some(NoPeerAccess), ..Spec::default() }
}

/// The outcome that all ranks reach, and the links that they compiled kernels for.
fn route(world_size: usize, spec: impl Fn(usize) -> Spec + Sync) -> (String, Vec<Link>) {
    unanimous(on_threads(world_size, |rank, member| {
        let rank = Rank::on(spec(rank));
        (describe(&rank.establish(member, AUTO)).unwrap(), rank.links.into_inner())
    }))
}

#[test]
fn without_peer_access_no_kernel_is_compiled_for_it() {
    for world_size in [2, 9, 72] {
        let (chosen, links) = route(world_size, geforce);
        let expected = "unicast over file descriptors, through host memory \
            | peer access: the driver reports none between ranks 0 and 1";
        assert_eq!((&*chosen, &*links), (expected, &[Link::HostMemory][..]));
    }
    let (chosen, links) = route(10, |rank| Spec { interconnect: Some(Pcie), ..geforce(rank) });
    assert_says(&chosen, &["through host memory | peer access: rank 0 needs 9 peer GPUs"]);
    assert_eq!(links, [Link::HostMemory]);
}

/// Ranks 0 and 1 are under one switch, and rank 2 is this far from them.
fn with_far_rank(link: Interconnect) -> impl Fn(usize) -> Spec + Sync {
    move |rank| Spec { interconnect: Some(if rank == 2 { link } else { Pcie }), ..geforce(rank) }
}

#[test]
fn host_memory_comes_before_peer_access_across_a_host_bridge() {
    assert_eq!(route(3, with_far_rank(PcieBridges)).1, [Link::Pcie]);
    for link in [HostBridge, CpuLink] {
        let (chosen, links) = route(3, with_far_rank(link));
        let cause = format!("host memory | peer access: the link between ranks 0 and 2 is {link}");
        assert_says(&chosen, &[&cause]);
        assert_eq!(links, [Link::HostMemory]);
        let demanded = outcome(3, PEER, with_far_rank(link)).unwrap();
        let good_bridges = |rank| Spec { bridges_peers_well: true, ..with_far_rank(link)(rank) };
        assert!(
            !demanded.contains("host memory") && route(3, good_bridges).1 == [Link::HostMemory]
        );
        let pair = |rank| Spec { interconnect: Some(link), ..good_bridges(rank) };
        assert_eq!(route(2, pair).1, [Link::Pcie]);
    }
}

#[test]
fn a_forbidden_link_is_never_tested() {
    let links = |farthest, link| {
        unanimous(on_threads(3, |rank, member| {
            let rank = Rank::on(Spec { interconnect: Some(link), ..geforce(rank) });
            rank.establish(member, Policy { farthest_peer: Some(farthest), ..AUTO }).unwrap();
            rank.links.into_inner()
        }))
    };
    let ladder = [NvLink, Pcie, PcieBridges, HostBridge, CpuLink];
    for (most, farthest) in ladder.into_iter().enumerate() {
        for (distance, link) in ladder.into_iter().enumerate().chain([(4, Unknown)]) {
            let tried = links(farthest, link);
            assert_eq!(tried.len(), 1);
            assert_eq!(tried == [Link::HostMemory], distance > most, "{link} within {farthest}");
        }
    }
}

#[test]
fn all_fall_back_if_one_cannot_map_or_fails_the_self_test() {
    let pcie = |rank| Spec { interconnect: Some(Pcie), ..geforce(rank) };
    for (loses_peer_stores, cause) in [(false, "not supported"), (true, "running the self-test")] {
        let faulty = Spec { loses_peer_stores, cannot_map: !loses_peer_stores, ..pcie(1) };
        let (chosen, links) = route(3, |rank| if rank == 1 { faulty } else { pcie(rank) });
        assert_says(&chosen, &["unicast over file descriptors, through host memory | ", cause]);
        assert_eq!(links, [Link::Pcie, Link::HostMemory]);
    }
}

#[test]
fn a_full_gpu_is_an_error_but_a_driver_that_cannot_share_is_not() {
    let (full, not_supported) = (Some(CUDA_ERROR_OUT_OF_MEMORY), Some(801));
    for is_one_process in [false, true] {
        let with = |errors: [Option<i32>; 3]| {
            outcome(3, AUTO, |rank| {
                let process = if is_one_process { 0 } else { rank as u8 };
                Spec { process, allocation_error: errors[rank], ..nvswitch(rank) }
            })
        };
        // A lower rank's other failure must not hide the lack of memory.
        for first in [None, not_supported] {
            let error = with([first, None, full]).unwrap_err();
            assert_says(&error, &["rank 2 failed while allocating memory", "(CUDA error 2)"]);
            assert!(!error.contains("host memory"), "{error}");
        }
        let chosen = with([None, None, not_supported]).unwrap();
        assert_says(&chosen, &["through host memory | ", "(CUDA error 801)"]);
    }
}

#[test]
fn one_watchdog_shortens_every_self_test_and_its_rank_is_warned() {
    let seconds = Duration::from_secs;
    let survey = |with_display: Option<usize>, timeout| {
        on_threads(3, |rank, member| {
            let spec = Spec { has_watchdog: with_display == Some(rank), ..nvswitch(rank) };
            let group = &mut Group::new(member, LONG_TIMEOUT).unwrap();
            first_that_works(Machine::new(spec), group, AUTO, |_, attempt| {
                let is_warned = attempt.watchdogs.warning(rank, timeout).is_some();
                Ok(Some((attempt.watchdogs.cap(timeout).as_secs(), is_warned)))
            })
            .unwrap()
        })
    };
    assert_eq!(survey(None, seconds(10)), [(10, false); 3]);
    assert_eq!(survey(Some(1), seconds(10)), [(2, false), (2, true), (2, false)]);
    assert_eq!(survey(Some(1), seconds(2)), [(2, false); 3]);
    assert_eq!(survey(Some(1), seconds(1)), [(1, false); 3]);
}

#[test]
fn a_demand_that_host_memory_cannot_meet_forbids_the_fallback() {
    let threads = |rank| Spec { process: 0, ..geforce(rank) };
    for policy in [
        PEER,
        Policy { broadcast: Some(Broadcast::Multicast), ..AUTO },
        Policy { handles: Some(HandleKind::Fabric), ..AUTO },
    ] {
        let error = outcome(2, policy, threads).unwrap_err();
        assert!(
            error.ends_with("Tried peer access: the driver reports none between ranks 0 and 1")
        );
    }
    for handles in [HandleKind::InProcess, HandleKind::Descriptor] {
        let chosen = outcome(2, Policy { handles: Some(handles), ..AUTO }, threads).unwrap();
        assert!(chosen.starts_with(&format!("unicast over {handles}, through")), "{chosen}");
    }
    let in_process = Policy { handles: Some(HandleKind::InProcess), ..AUTO };
    assert_says(&outcome(2, in_process, geforce).unwrap_err(), &["different processes"]);
}

#[test]
fn hosts_share_no_host_memory() {
    let error = outcome(3, HOST, |rank| Spec { host: rank as u8 / 2, ..nvswitch(rank) });
    let cause = "host memory: ranks 0 and 2 are on different hosts (node0 and node1)";
    assert_says(&error.unwrap_err(), &[cause]);
}

#[test]
fn older_code_does_without_multicast() {
    let outcome = |policy| {
        unanimous(on_threads(3, |rank, member| {
            let rank = Rank { arch: Arch::Sm89, ..Rank::on(nvswitch(rank)) };
            describe(&rank.establish(member, policy))
        }))
    };
    let cause = "multicast: the ranks run code for sm_89, and it needs sm_90";
    assert_eq!(outcome(AUTO).unwrap(), format!("unicast over fabric handles | {cause}"));
    let demand = Policy { broadcast: Some(Broadcast::Multicast), ..AUTO };
    assert_says(&outcome(demand).unwrap_err(), &[cause]);
}

#[test]
fn a_link_is_the_slower_of_what_its_ends_say() {
    // Ranks 0 and 1 share a GPU, 3 and 4 cannot tell, and 5 is on another host.
    let says = [Some(NvLink), Some(NvLink), Some(Pcie), None, Some(Unknown), None];
    let transport = unanimous(on_threads(6, |rank, member| {
        let (gpu, host) = (Some(rank.max(1) as u8), rank as u8 / 5);
        let rank = Rank::on(Spec { gpu, host, interconnect: says[rank], ..nvswitch(rank) });
        rank.establish(member, AUTO).unwrap().transport().clone()
    }));
    let row = |first| [0, 1, 2, 3, 4, 5].map(|rank| transport.interconnect(first, rank).unwrap());
    assert_eq!(row(0), [SameGpu, SameGpu, Pcie, NvLink, NvLink, NvLink]);
    assert_eq!(row(3), [NvLink, NvLink, Pcie, SameGpu, Unknown, NvLink]);
    assert_eq!([transport.interconnect(0, 6), transport.interconnect(6, 0)], [None; 2]);
}

#[test]
fn the_planner_gets_the_slowest_link() {
    let link = |world_size, spec: &(dyn Fn(usize) -> Spec + Sync)| route(world_size, spec).1;
    let saying = |says, rank| Spec { interconnect: Some(says), ..geforce(rank) };
    assert_eq!(link(3, &|rank| saying(NvLink, rank)), [Link::NvLink]);
    assert_eq!(link(3, &|rank| saying(Unknown, rank)), [Link::NvLink]);
    assert_eq!(link(3, &|rank| saying([NvLink, NvLink, Pcie][rank], rank)), [Link::Pcie]);
    assert_eq!(link(3, &|_| geforce(0)), [Link::OneGpu]);
    assert_eq!(link(1, &nvswitch), [Link::OneGpu]);
}

#[test]
fn a_rank_may_be_late_at_any_step() {
    let logs = on_threads(2, |rank, member| {
        let rank = Rank::on(geforce(rank));
        let _memory = rank.establish(member, HOST).unwrap();
        rank.machine.take_log()
    });
    for (late, log) in logs.iter().enumerate() {
        for (index, _) in log.iter().enumerate().filter(|(_, step)| *step != ALL_GATHER) {
            let fault = |rank| (rank == late).then_some((Fault::Delay, index));
            outcome(2, HOST, |rank| Spec { fault: fault(rank), ..geforce(rank) }).unwrap();
        }
    }
}

/// Unpinning could wait for the kernel of a peer that is waiting for this rank.
#[test]
fn the_last_rank_of_a_process_unpins_for_all() {
    let ranks = on_threads(4, |index, member| {
        let rank = Rank::on(Spec { process: 0, ..geforce(index) });
        (rank.establish(member, HOST).unwrap(), rank.machine)
    });
    let (memories, machines): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
    let unpinned = |memory| {
        drop(memory);
        machines
            .iter()
            .filter(|machine| machine.take_log().contains(&"undo pin".to_owned()))
            .count()
    };
    assert_eq!(Vec::from_iter(memories.into_iter().map(unpinned)), [0, 0, 0, 4]);
}

#[test]
fn resume_puts_new_host_memory_behind_the_window_or_fails_by_name() {
    on_threads(3, |index, member| {
        let rank = Rank::on(geforce(index));
        let mut memory = rank.establish(member, AUTO).unwrap();
        let before = (memory.window(), memory.transport().clone());
        let unused = word(base_of(memory.window(), index), 100);
        unused.store(7, Relaxed);
        memory.suspend(0..0).unwrap();

        let mut group = Group::new(member, rank.timeout).unwrap();
        let broken = |_| Err(Error::Unavailable { reason: "wrong sums".into() });
        let refused = failure(memory.resume(&mut group, &|_| Ok(()), &broken));
        assert_says(&refused, &["Tried host memory over file descriptors: rank 0 failed"]);
        assert!(memory.is_suspended());

        rank.resume(&mut memory, member).unwrap();
        assert_eq!((memory.window(), memory.transport().clone()), before);
        assert_eq!(unused.load(Relaxed), 0);
    });
}
