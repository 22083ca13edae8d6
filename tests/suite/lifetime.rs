//! Suspending, resuming and dropping a communicator, and the contexts that it lives in.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::time::Duration;

use allfuse::{Communicator, Error, HandleKind, Result};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;
use libloading::Library;

use crate::deployment::{config, exercise, together};
use crate::faults::in_place;
use crate::rig::{Group, Machine, STRATEGIES, Staged};

everywhere!(
    graphs_survive_suspend_and_resume,
    two_communicators_cannot_swap_partners,
    suspending_reports_the_fault_that_resuming_erases,
    dropping_waits_for_no_peer,
);

fn suspend(group: &mut Group) {
    group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
}

fn resume(group: &mut Group) {
    let communicators = group.ranks.iter_mut().map(|rank| &mut rank.communicator);
    together(communicators, |communicator, member| communicator.resume(member).unwrap());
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
                .zip_eq(jobs(&group, seed))
                .for_each(|(staged, job)| staged.reload(job.problem));
            exercise(&group, seed);
        }
        group.replay(&graphs);
        group.finish();
        staged.iter().for_each(|staged| drop(staged.verify()));
    }
}

fn two_communicators_cannot_swap_partners(machine: &Machine) {
    let devices = machine.devices(2);
    let mut groups = [(); 2].map(|()| Group::connect(&devices, &config()));
    groups.iter_mut().for_each(suspend);
    let crossed = groups.iter_mut().enumerate().map(|(rank, group)| &mut group.ranks[rank]);
    for outcome in together(crossed, |rank, member| rank.communicator.resume(&mut Box::new(member)))
    {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("which communicator"), "{error}");
    }
    for group in &mut groups {
        resume(group);
        exercise(group, 0);
    }
}

fn suspending_reports_the_fault_that_resuming_erases(machine: &Machine) {
    let config = config().timeout(Duration::from_millis(20));
    let mut group = Group::connect(&machine.devices(2), &config);
    let staged = Staged::new(&group, &group.job(Bf16, 3, 520, 0));
    staged.launch(&group.ranks[0]).unwrap();
    assert!(matches!(group.ranks[0].communicator.suspend(), Err(Error::Fault(_))));
    assert!(group.communicator().is_suspended());
    suspend(&mut group);
    resume(&mut group);
    group.communicator().status().unwrap();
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

/// The stream's drop is waiting for the call, which the communicator's drop must still end and wait for.
#[test]
fn a_communicator_waits_for_a_stream_that_is_being_dropped() {
    let mut group = Group::connect(&Machine::cpu(false).devices(2), &config());
    let staged = Staged::new(&group, &in_place(group.job(Bf16, 3, 520, 0)));
    let rank = group.ranks.remove(0);
    let stream = rank.communicator.device().stream().unwrap();
    // SAFETY: the tensors outlive the stream.
    unsafe { rank.communicator.launch(&staged.call(0), stream.raw()) }.unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || drop(stream));
        std::thread::sleep(Duration::from_millis(50));
        drop(rank);
        assert!(staged.read(0).are_all_nan());
    });
}

#[gpu_test::gpu_test]
fn gpu_ranks_run_in_the_callers_context() {
    let machine = Machine::gpu();
    drop(machine.devices(1));
    in_a_context(|_| {
        // SAFETY: the context outlives the group.
        let device = unsafe { allfuse::Device::current_cuda() }.unwrap();
        exercise(&Group::connect(&[device], &config()), 0);
    });
}

/// The driver crashes if two ranks unmap one allocation at once.
#[gpu_test::gpu_test]
fn gpu_ranks_may_be_dropped_on_their_threads_at_once() {
    let machine = Machine::gpu();
    let devices = machine.devices_in_one_context(4);
    drop(Group::connect(&devices, &config()));
    for _ in 0..30 {
        let ranks = Communicator::connect_all(&config(), &devices).unwrap();
        let monitors = Vec::from_iter(ranks.iter().map(Communicator::monitor));
        std::thread::scope(|scope| ranks.into_iter().for_each(|it| _ = scope.spawn(|| drop(it))));
        assert!(monitors.iter().all(|monitor| monitor.lost_calls() == 0));
    }
}

#[gpu_test::gpu_test]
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

/// The free memory of the first GPU, which holds at least rank 0.
fn free_gpu_bytes() -> usize {
    type GetInfo = unsafe extern "C" fn(&mut usize, &mut usize) -> i32;
    in_a_context(|driver| {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the signature is that of cuda.h.
        let code =
            unsafe { driver.get::<GetInfo>("cuMemGetInfo_v2").unwrap()(&mut free, &mut total) };
        assert_eq!(code, 0);
        free
    })
}

/// Works in the first GPU's primary context, as another binding would. The driver has started.
fn in_a_context<T>(work: fn(&Library) -> T) -> T {
    type Retain = unsafe extern "C" fn(&mut *mut c_void, i32) -> i32;
    type SetCurrent = unsafe extern "C" fn(*mut c_void) -> i32;
    type Release = unsafe extern "C" fn(i32) -> i32;
    let mut context = null_mut();
    // SAFETY: the signatures are those of cuda.h, and allfuse keeps the library open.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        let set_current = driver.get::<SetCurrent>("cuCtxSetCurrent").unwrap();
        assert_eq!(driver.get::<Retain>("cuDevicePrimaryCtxRetain").unwrap()(&mut context, 0), 0);
        assert_eq!(set_current(context), 0);
        let result = work(&driver);
        assert_eq!(set_current(null_mut()), 0);
        assert_eq!(driver.get::<Release>("cuDevicePrimaryCtxRelease_v2").unwrap()(0), 0);
        result
    }
}
