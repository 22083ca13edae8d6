//! Groups that a client leaves open after an error, as PyTorch does when it throws.

use std::ptr::null_mut;

use crate::lifecycle::assert_sums;
use crate::support::*;

#[test]
fn calls_after_a_missing_function_run_although_its_group_is_never_ended() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        on_threads(2, |rank| {
            (0..2).for_each(|_| ok(ncclGroupStart()));
            // As in a gather, the ranks have different numbers of calls refused.
            for _ in 0..=rank {
                let sent = ncclSend(null_mut(), 1, ncclFloat32, 0, comms[rank].raw(), STREAM);
                assert_eq!(sent, ncclInvalidUsage);
            }
            assert_sums(comms[rank], 1.0 + rank as f32, 3.0);
            let mut values = [1.0];
            ok(group(|| ok(comms[rank].sum(&mut values))));
            assert_eq!(values, [2.0]);
        });
        let end = group(|| _ = ncclSend(null_mut(), 1, ncclFloat32, 0, comms[0].raw(), STREAM));
        fails(end, ncclInvalidUsage, "no point-to-point");
        fails(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    });
}

#[test]
fn no_call_succeeds_in_a_group_that_has_failed() {
    in_a_client(&[], || unsafe {
        let (comm, mut values) = (Comm::all(1)[0], [1.0]);
        ok(ncclGroupStart());
        let data = at(&mut values);
        let product = ncclAllReduce(data, data, 1, ncclFloat32, ncclProd, comm.raw(), STREAM);
        fails(product, ncclInvalidArgument, "no ncclProd");
        fails(comm.sum(&mut values), ncclInvalidArgument, "its group has failed");
        fails(
            ncclCommInitAll(&mut null_mut(), 1, null_mut()),
            ncclInvalidArgument,
            "group has failed",
        );
        ok(ncclCommDestroy(comm.raw()));
        fails(ncclGroupEnd(), ncclInvalidArgument, "no ncclProd");
    });
}
