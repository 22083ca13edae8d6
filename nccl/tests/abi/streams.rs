//! Groups on the streams of a GPU, which the emulator ignores.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::time::Duration;

use cudarc::driver::{CudaContext, result};

use crate::support::*;

/// Each rank's second stream is held up, and the client waits only for the first.
#[gpu_test::gpu_test]
fn gpu_a_group_joins_a_ranks_streams() {
    unsafe extern "C" fn hold_up(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(200));
    }
    let variables = [("ALLFUSE_DEVICE", "cuda"), ("CUDA_DEVICE_MAX_CONNECTIONS", "32")];
    in_a_client(&variables, || unsafe {
        let (context, mut comms) = (CudaContext::new(0).unwrap(), [null_mut(); 2]);
        ok(ncclCommInitAll(comms.as_mut_ptr(), 2, [0, 0].as_ptr()));
        let streams = [(); 4].map(|()| context.new_stream().unwrap());
        let buffers = [1.0_f32, 10.0, 2.0, 20.0].map(|value| {
            let buffer = result::malloc_sync(4).unwrap();
            result::memcpy_htod_sync(buffer, &[value]).map(|()| buffer).unwrap()
        });
        context.synchronize().unwrap();
        for second in [1, 3] {
            result::stream::launch_host_function(streams[second].cu_stream(), hold_up, null_mut())
                .unwrap();
        }
        ok(group(|| {
            for call in 0..4 {
                let (at, stream) =
                    (without_provenance_mut(buffers[call] as usize), streams[call].cu_stream());
                ok(ncclAllReduce(at, at, 1, ncclFloat32, ncclSum, comms[call / 2], stream.cast()));
            }
        }));
        streams[0].synchronize().unwrap();
        let mut second_sum = [0.0_f32];
        result::memcpy_dtoh_sync(&mut second_sum, buffers[1]).unwrap();
        assert_eq!(second_sum, [30.0]);
        comms.into_iter().for_each(|comm| ok(ncclCommDestroy(comm)));
    });
}

/// Neither send fits in the links, so each would wait for a receive that is queued behind the other.
#[gpu_test::gpu_test]
fn gpu_ranks_may_name_the_communicators_of_their_messages_in_any_order() {
    let variables = [("ALLFUSE_DEVICE", "cuda"), ("CUDA_DEVICE_MAX_CONNECTIONS", "32")];
    in_a_client(&variables, || unsafe {
        const BYTES: usize = 16 << 20;
        let (context, mut comms) = (CudaContext::new(0).unwrap(), [[null_mut(); 2]; 2]);
        comms
            .iter_mut()
            .for_each(|pair| ok(ncclCommInitAll(pair.as_mut_ptr(), 2, [0, 0].as_ptr())));
        let streams = [(); 2].map(|()| context.new_stream().unwrap());
        let buffers = [1, 2].map(|byte| {
            let buffer = result::malloc_sync(2 * BYTES).unwrap();
            result::memset_d8_sync(buffer, byte, 2 * BYTES).map(|()| buffer as usize).unwrap()
        });
        context.synchronize().unwrap();
        ok(group(|| {
            for (rank, peer) in [(0, 1), (1, 0)] {
                let [from, to] =
                    [0, BYTES].map(|offset| without_provenance_mut(buffers[rank] + offset));
                let stream = streams[rank].cu_stream().cast();
                ok(ncclSend(from, BYTES, ncclUint8, peer as i32, comms[rank][rank], stream));
                ok(ncclRecv(to, BYTES, ncclUint8, peer as i32, comms[peer][rank], stream));
            }
        }));
        context.synchronize().unwrap();
        let mut last = [0_u8];
        result::memcpy_dtoh_sync(&mut last, (buffers[0] + 2 * BYTES - 1) as u64).unwrap();
        assert_eq!(last, [2]);
    });
}
