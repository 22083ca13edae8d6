//! `ncclCommSuspend` and `ncclCommResume`.

use cudarc::nccl::sys::ncclCommMemStat_t::*;

use crate::lifecycle::assert_sums;
use crate::support::*;

#[test]
fn a_communicator_refuses_calls_until_it_is_resumed() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        let statistic = |which| answer(9, |value| ncclCommMemStats(comms[0].raw(), which, value));
        assert!(statistic(ncclStatGpuMemSuspend) > 1 << 20);
        fails(ncclCommResume(comms[0].raw()), ncclInvalidUsage, "is not suspended");
        ok(group(|| comms.iter().for_each(|comm| ok(ncclCommSuspend(comm.raw(), 1)))));
        assert_eq!(statistic(ncclStatGpuMemSuspended), 1);
        fails(ncclCommSuspend(comms[0].raw(), 1), ncclInvalidUsage, "suspended already");
        fails(comms[0].sum(&mut [1.0]), ncclInvalidUsage, "suspended");
        on_threads(2, |rank| {
            ok(ncclCommResume(comms[rank].raw()));
            assert_sums(comms[rank], 1.0, 2.0);
        });
        assert_eq!(statistic(ncclStatGpuMemSuspended), 0);
    });
}
