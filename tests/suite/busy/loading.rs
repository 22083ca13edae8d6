//! Set-up on a GPU whose driver loads no kernel while another runs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use allfuse::harness::Defect;
use allfuse::{Arch, Communicator, Config, CpuOptions, DType, Device, Error};

use super::{Sum, config};
use crate::rig::{Group, Machine};

#[test]
fn a_load_gives_way_to_a_call_that_waits() {
    let devices = [(); 2].map(|()| Device::cpu(CpuOptions::new().defect(Defect::WaitsToLoad)));
    connect_while_a_call_waits(&devices);
}

#[gpu_test::gpu_test]
fn gpu_a_load_gives_way_to_a_call_that_waits() {
    let machine = Machine::gpu();
    connect_while_a_call_waits(&machine.devices(2));
}

/// First the call's peer comes only after the set-up, and then it comes from another thread.
fn connect_while_a_call_waits(devices: &[Device]) {
    // No other test loads these kernels.
    let new = Config::new(DType::F16).plain_only().arch(Arch::Sm89);
    let group = Group::connect(devices, &config());
    let sums = Vec::from_iter(group.ranks.iter().map(|rank| Sum::new(rank, 1, 1.0)));
    group.ranks[1].launch(&sums[1].call()).unwrap();
    let error = Communicator::connect_all(&new, devices).unwrap_err();
    assert!(matches!(error, Error::LoadBlocked { rank: 1, peer: 0, .. }), "{error}");
    group.ranks[0].launch(&sums[0].call()).unwrap();
    group.finish();

    group.ranks[1].launch(&sums[1].call()).unwrap();
    scope(|scope| {
        let connecting = scope.spawn(|| Communicator::connect_all(&new, devices));
        sleep(Duration::from_millis(300));
        group.ranks[0].launch(&sums[0].call()).unwrap();
        connecting.join().unwrap().unwrap();
    });
    group.finish();
    sums.iter().for_each(|sum| sum.assert_is(2.0));
}

#[test]
fn a_load_never_comes_between_the_launches_of_one_call() {
    let device = Device::cpu(CpuOptions::new().defect(Defect::WaitsToLoad));
    connect_between_launches(&[device.clone(), device]);
}

#[gpu_test::gpu_test]
fn gpu_a_load_never_comes_between_the_launches_of_one_call() {
    let machine = Machine::gpu();
    connect_between_launches(&machine.devices_in_one_context(2));
}

/// Rank 1 launches each call 5 ms after rank 0, which has launched its next by then for 6 s. So there is
/// first no moment without a waiting call, and then only short ones.
fn connect_between_launches(devices: &[Device]) {
    let group = Group::connect(devices, &config().timeout(Duration::from_secs(4)));
    let sums = Vec::from_iter(group.ranks.iter().map(|rank| Sum::new(rank, 1, 1.0)));
    let launch = |rank: usize| group.ranks[rank].launch(&sums[rank].call()).unwrap();
    let (start, has_connected) = (Instant::now(), AtomicBool::new(false));
    launch(0);
    scope(|scope| {
        scope.spawn(|| {
            // No other test loads these kernels.
            let new = Config::new(DType::F32).plain_only().arch(Arch::Sm89);
            let connected = Communicator::connect_all(&new, devices);
            has_connected.store(true, Ordering::Relaxed);
            connected.unwrap();
        });
        while !has_connected.load(Ordering::Relaxed) {
            sleep(Duration::from_millis(5));
            if start.elapsed() < Duration::from_secs(6) {
                (0..2).for_each(launch);
            } else {
                launch(1);
                sleep(Duration::from_millis(5));
                launch(0);
            }
        }
    });
    launch(1);
    group.finish();
    sums.iter().for_each(|sum| sum.assert_is(2.0));
}

#[test]
fn a_load_gets_its_turn_behind_a_long_queue() {
    let devices = [Device::cpu(CpuOptions::new().defect(Defect::WaitsToLoad))];
    let group = Group::connect(&devices, &config());
    let (rank, sum) = (&group.ranks[0], Sum::new(&group.ranks[0], 1, 1.0));
    let step = Duration::from_millis(100);
    let queue = || rank.delay(step).and_then(|()| rank.launch(&sum.call())).unwrap();
    (0..12).for_each(|_| queue());
    scope(|scope| {
        let new = Config::new(DType::F32).plain_only().setup_timeout(Duration::from_secs(30));
        let connecting = scope.spawn(move || Communicator::connect_all(&new, &devices));
        while !connecting.is_finished() {
            // After a pause the queue is as long as before.
            let start = Instant::now();
            queue();
            (0..start.elapsed().as_millis() / step.as_millis()).for_each(|_| queue());
            sleep(step);
        }
        connecting.join().unwrap().unwrap();
    });
    group.finish();
    sum.assert_is(1.0);
}
