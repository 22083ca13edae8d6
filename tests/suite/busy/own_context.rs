//! Ranks in a CUDA context that the caller has made, and may destroy.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use allfuse::{Communicator, Device, TransportKind};
use libloading::Library;

use super::{Sum, config};
use crate::rig::{Group, Machine};

/// A drop that waited for the other group's call would have it time out.
#[gpu_test::gpu_test]
fn gpu_host_memory_is_dropped_without_waiting_for_the_callers_context() {
    let machine = Machine::gpu();
    let primary = machine.devices_in_one_context(2);
    let config = config().transport(TransportKind::Host).timeout(Duration::from_secs(5));
    in_a_new_context(|device| {
        let devices = [device.clone(), device];
        let other = Group::connect(&devices, &config);
        let dropped = Communicator::connect_all(&config, &devices).unwrap();
        let sums = Vec::from_iter(other.ranks.iter().map(|rank| Sum::new(rank, 1, 1.0)));
        other.ranks[0].launch(&sums[0].call()).unwrap();
        drop(dropped);
        other.ranks[1].launch(&sums[1].call()).unwrap();
        other.finish();
        sums.iter().for_each(|sum| sum.assert_is(2.0));
    });
    // These leave so much pinned that the destroyed context's memory is released too.
    (0..12).for_each(|_| drop(Communicator::connect_all(&config, &primary).unwrap()));
}

/// The driver has started.
fn in_a_new_context(work: impl FnOnce(Device)) {
    type Create = unsafe extern "C" fn(&mut *mut c_void, u32, i32) -> i32;
    type Destroy = unsafe extern "C" fn(*mut c_void) -> i32;
    let mut context = null_mut();
    // SAFETY: the signatures are those of cuda.h, and the context outlives the device.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, 0), 0);
        work(Device::current_cuda().unwrap());
        assert_eq!(driver.get::<Destroy>("cuCtxDestroy_v2").unwrap()(context), 0);
    }
}
