//! Transports, groups and a communicator's lifetime.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allfuse::bootstrap::Threads;
use allfuse::{Broadcast, Communicator, Config, DType, Error, HandleKind, Result};
use allfuse_reference::Format::Bf16;

use crate::rig::{Group, Machine, Mode, STRATEGIES, Staged};

everywhere!(
    a_demanded_transport_works_or_is_refused,
    ranks_that_differ_all_get_the_cause,
    a_process_may_hold_overlapping_groups,
    graphs_survive_suspend_and_resume,
    dropping_waits_for_no_peer,
);

fn config() -> Config {
    Config::new(DType::Bf16).max_hidden(1024)
}

fn exercise(group: &Group, seed: usize) {
    let job = group.job(Bf16, 3, 520, seed);
    group.run_all(Mode::Eager, &STRATEGIES.map(|strategy| job.using(strategy)));
}

/// Gives each of `ranks` a thread and its end of a new bootstrap.
fn together<R: Send, T: Send>(
    ranks: impl ExactSizeIterator<Item = R>,
    step: impl Fn(R, &mut Threads) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let (members, step) = (Threads::group(ranks.len()).into_iter(), &step);
        let start = |(mut member, rank)| scope.spawn(move || step(rank, &mut member));
        let threads: Vec<_> = members.zip(ranks).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn suspend(group: &mut Group) {
    group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
}

fn resume(group: &mut Group) {
    let communicators = group.ranks.iter_mut().map(|rank| &mut rank.communicator);
    together(communicators, |communicator, member| communicator.resume(member).unwrap());
}

/// Fabric handles and multicast depend on the machine; the rest must work on any. On GPUs that
/// should have them, `ALLFUSE_TEST_REQUIRE=multicast,fabric` makes their absence a failure.
fn a_demanded_transport_works_or_is_refused(machine: &Machine) {
    let required =
        machine.size(None, std::env::var("ALLFUSE_TEST_REQUIRE").ok()).unwrap_or_default();
    for world_size in [1, 2] {
        let devices = machine.devices(world_size);
        let may_lack = |feature| world_size == 1 || !required.contains(feature);
        for (config, demand, is_optional) in [
            (config().handles(HandleKind::Fabric), "fabric handles", may_lack("fabric")),
            (config().broadcast(Broadcast::Multicast), "multicast", may_lack("multicast")),
            (config().handles(HandleKind::Descriptor), "file descriptors", false),
            (config().broadcast(Broadcast::Unicast), "unicast", false),
        ] {
            if let Err(error) = Communicator::connect_all(&config, &devices) {
                println!("{world_size} ranks: {error}");
                assert!(is_optional && matches!(error, Error::Unavailable { .. }), "{error}");
                assert!(error.to_string().contains(&format!("{demand}: ")), "{error}");
                continue;
            }
            let group = Group::connect(&devices, &config);
            assert!(group.communicator().transport().to_string().contains(demand));
            exercise(&group, 0);
        }
    }
}

fn ranks_that_differ_all_get_the_cause(machine: &Machine) {
    let devices = machine.devices(2);
    let errors = |odd_one: Config| {
        let ranks = devices.iter().zip([config(), odd_one]);
        together(ranks, |(device, config), member| {
            Communicator::connect(&config, device, member).unwrap_err()
        })
    };
    for (odd_one, cause) in [
        (config().max_hidden(512), "max_hidden: rank 0 has 1024, rank 1 has 512"),
        (config().dtype(DType::F32), "element types"),
        (config().handles(HandleKind::Descriptor), "rank 1 has file descriptors"),
        (config().max_hidden(0), "max_hidden is 0"),
        (config().setup_timeout(Duration::ZERO), "a timeout is zero"),
    ] {
        for error in errors(odd_one) {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

fn a_process_may_hold_overlapping_groups(machine: &Machine) {
    let devices = machine.devices(4);
    let connect = |members: [usize; 2]| {
        Group::connect(&members.map(|index| devices[index].clone()), &config())
    };
    let groups = [[0, 1], [2, 3], [2, 0], [3, 1]].map(connect);
    for (seed, group) in groups.iter().chain(groups.iter().rev()).enumerate() {
        exercise(group, seed);
    }
}

fn graphs_survive_suspend_and_resume(machine: &Machine) {
    for handles in [HandleKind::InProcess, HandleKind::Descriptor] {
        let mut group = machine.connect(3, config().handles(handles));
        let jobs =
            |group: &Group, seed| STRATEGIES.map(|way| group.job(Bf16, 3, 520, seed).using(way));
        let mut staged = jobs(&group, 0).map(|job| Staged::new(&group, &job));
        let graphs = group.capture(|rank| staged.iter().try_for_each(|staged| staged.launch(rank)));
        for seed in 1..=3 {
            // Suspending waits for this replay, and loses none of it.
            group.replay(&graphs);
            suspend(&mut group);
            suspend(&mut group);
            staged.iter().for_each(|staged| drop(staged.verify()));
            assert!(matches!(staged[0].launch(&group.ranks[1]), Err(Error::Suspended)));
            let communicators = group.ranks.iter_mut().map(|rank| &mut rank.communicator);
            for reset in together(communicators, |communicator, member| communicator.reset(member))
            {
                assert!(reset.unwrap_err().to_string().contains("suspended"));
            }

            resume(&mut group);
            resume(&mut group);
            staged
                .iter_mut()
                .zip(jobs(&group, seed))
                .for_each(|(staged, job)| staged.reload(job.problem));
            exercise(&group, seed);
        }
        group.replay(&graphs);
        group.finish();
        staged.iter().for_each(|staged| drop(staged.verify()));
    }
}

/// A drop that waited for the rank that never launches would end in a timeout, not an abort.
fn dropping_waits_for_no_peer(machine: &Machine) {
    let (devices, config) = (machine.devices(2), config().timeout(Duration::from_secs(20)));
    for (caller, panics) in [(0, false), (1, true)] {
        let mut group = Group::connect(&devices, &config);
        let staged = Staged::new(&group, &group.job(Bf16, 3, 520, 0));
        let rank = group.ranks.remove(caller);
        let monitor = rank.communicator.monitor();
        let outcome = catch_unwind(AssertUnwindSafe(|| -> Result<()> {
            let rank = rank;
            staged.launch(&rank)?;
            if panics {
                std::panic::resume_unwind(Box::new("the application panics"));
            }
            Ok(())
        }));
        assert_eq!(outcome.map(Result::unwrap).is_err(), panics);
        assert!(monitor.status().unwrap_err().to_string().contains("aborted"));
    }
    exercise(&Group::connect(&devices, &config), 0);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs a GPU and `--features cuda`")]
fn gpu_memory_is_given_back() {
    let machine = Machine::gpu();
    let devices = machine.devices(2);
    let config =
        |round: usize| config().handles([HandleKind::Descriptor, HandleKind::InProcess][round % 2]);

    let mut group = Group::connect(&devices, &config(0));
    let (awake, workspace) = (free_gpu_bytes(), group.communicator().workspace_bytes());
    suspend(&mut group);
    assert!(free_gpu_bytes() >= awake + workspace, "suspending freed too little of {workspace}");
    drop(group);

    let before = free_gpu_bytes();
    for round in 0..200 {
        Communicator::connect_all(&config(round), &devices).unwrap();
    }
    assert_eq!(before.saturating_sub(free_gpu_bytes()), 0, "bytes lost in 200 rounds");
}

/// On the first GPU, which holds at least rank 0.
#[cfg(feature = "cuda")]
fn free_gpu_bytes() -> usize {
    // On a thread of its own, because `cust` leaves the context current.
    let ask = || {
        let _primary = cust::context::Context::new(cust::device::Device::get_device(0)?)?;
        cust::memory::mem_get_info()
    };
    std::thread::spawn(ask).join().unwrap().unwrap().0
}

#[cfg(not(feature = "cuda"))]
fn free_gpu_bytes() -> usize {
    unreachable!("there is no GPU to ask")
}
