//! Groups: the calls that they join, and those that a client leaves open, as PyTorch does when it throws.

use std::ptr::null_mut;

use crate::lifecycle::assert_sums;
use crate::support::*;

#[test]
fn joined_calls_keep_their_order() {
    in_a_client(&[], || {
        let (comms, mut values) = (Comm::all(2), [[[1.0], [10.0], [100.0]]; 2]);
        ok(group(|| {
            for call in 0..20 {
                (0..2).for_each(|rank| ok(comms[rank].sum(&mut values[rank][call % 3])));
            }
        }));
        assert_eq!(values, [[[128.0], [1280.0], [6400.0]]; 2]);
    });
}

#[test]
fn ranks_whose_groups_differ_are_told_at_once() {
    in_a_client(&[], || {
        let (comms, mut values) = (Comm::all(2), [[1.0]; 5]);
        let calls = || {
            [0, 0, 0, 1, 1]
                .iter()
                .zip(&mut values)
                .for_each(|(&rank, own)| ok(comms[rank].sum(own)))
        };
        fails(group(calls), ncclInvalidUsage, "of a group of 3");
    });
}

#[test]
fn calls_after_a_missing_function_run_although_its_group_is_never_ended() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        on_threads(2, |rank| {
            (0..2).for_each(|_| ok(ncclGroupStart()));
            (0..=rank).for_each(|_| assert_eq!(missing("ncclSignal"), ncclInvalidUsage));
            assert_sums(comms[rank], 1.0 + rank as f32, 3.0);
            let mut values = [1.0];
            ok(group(|| ok(comms[rank].sum(&mut values))));
            assert_eq!(values, [2.0]);
        });
        let end = group(|| _ = missing("ncclSignal"));
        fails(end, ncclInvalidUsage, "no one-sided messages");
        fails(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    });
}

#[test]
fn no_call_succeeds_in_a_group_that_has_failed() {
    in_a_client(&[], || unsafe {
        let (comm, mut values) = (Comm::all(1)[0], [1.0]);
        ok(ncclGroupStart());
        let data = at(&mut values);
        let unknown = ncclAllReduce(data, data, 1, ncclFloat32, ncclNumOps, comm.raw(), STREAM);
        fails(unknown, ncclInvalidArgument, "no ncclRedOp_t");
        fails(comm.sum(&mut values), ncclInvalidArgument, "its group has failed");
        fails(
            ncclCommInitAll(&mut null_mut(), 1, null_mut()),
            ncclInvalidArgument,
            "group has failed",
        );
        ok(ncclCommDestroy(comm.raw()));
        fails(ncclGroupEnd(), ncclInvalidArgument, "no ncclRedOp_t");
    });
}

#[test]
fn a_query_on_the_way_to_a_fallback_prints_nothing_and_fails_no_group() {
    let errors = in_a_client(&[], || unsafe {
        let (comm, mut values) = (Comm::all(1)[0], [1.0]);
        ok(group(|| {
            fails(missing("ncclParamGetParameter"), ncclInvalidUsage, "no NCCL parameters");
            ok(comm.sum(&mut values));
        }));
        let mut properties = [56, 23207 << 32 | 0xcafebeef, 9, 9, 9, 9, 9, 9_u64];
        let query = culib().get::<Query>("ncclCommQueryProperties").unwrap();
        ok(query(comm.raw(), at(&mut properties)));
        assert_eq!(properties[2..], [1 << 32, 0, 0, 0, 0, 9]);
    });
    assert_eq!(errors, "");
}

type Query = extern "C" fn(ncclComm_t, *mut std::ffi::c_void) -> ncclResult_t;

fn missing(name: &str) -> ncclResult_t {
    unsafe { culib().get::<extern "C" fn() -> ncclResult_t>(name) }.unwrap()()
}
