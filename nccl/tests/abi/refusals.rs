//! Bad arguments.

use std::ptr::null_mut;

use crate::lifecycle::config;
use crate::support::*;

#[test]
fn a_bad_call_is_refused_by_name_and_harms_only_ranks_that_differ() {
    let errors = in_a_client(&[], || unsafe {
        let (comms, mut values) = (Comm::all(2), [[1.0; 8]; 2]);
        let (comm, data) = (comms[0].raw(), at(&mut values));
        let sum =
            |from, to, count| ncclAllReduce(from, to, count, ncclFloat32, ncclSum, comm, STREAM);
        let reduce =
            |datatype, op, root| ncclReduce(data, data, 1, datatype, op, root, comm, STREAM);
        let refused = |result, words| fails(result, ncclInvalidArgument, words);
        refused(reduce(ncclNumTypes, ncclSum, 0), "12 is no ncclDataType_t");
        refused(reduce(ncclFloat32, ncclNumOps, 0), "5 is no ncclRedOp_t");
        refused(reduce(ncclFloat32, ncclSum, 2), "`root` is 2; it must be 0 to 1");
        refused(reduce(ncclFloat32, ncclSum, -1), "`root` is -1");
        refused(sum(null_mut(), data, 4), "`input` is null");
        refused(sum(data, data.byte_add(4), 8), "overlap");
        refused(sum(data, data.byte_add(33), 4), "not aligned to 4 bytes");
        for count in [1 << 40, usize::MAX] {
            refused(sum(data, data, count), "not supported");
            let scatter = ncclReduceScatter(data, data, count, ncclFloat32, ncclSum, comm, STREAM);
            refused(scatter, "not supported");
            refused(ncclAllGather(data, data, count, ncclInt8, comm, STREAM), "not supported");
        }
        refused(ncclBcast(data, usize::MAX, ncclInt64, 0, comm, STREAM), "exceed any memory");
        refused(ncclCommCount(comm, null_mut()), "`count` is null");

        // Rank 0 alone has made those calls, so its next would meet rank 1's first.
        let end = group(|| comms.iter().for_each(|comm| ok(comm.sum(&mut values[0][..4]))));
        fails(end, ncclInvalidUsage, "has had a call refused");

        let (comms, mut values) = (Comm::all(2), [[1.0; 8]; 2]);
        let (comm, data) = (comms[0].raw(), at(&mut values));
        let sum =
            |from, to, count| ncclAllReduce(from, to, count, ncclFloat32, ncclSum, comm, STREAM);
        // Rank 1's call would wait in vain, so it is not made.
        let end = group(|| {
            ok(comms[1].sum(&mut values[1]));
            refused(sum(data, null_mut(), 8), "`output` is null");
        });
        refused(end, "ncclGroupEnd: the address of `output` is null");
        ok(group(|| comms.iter().zip(&mut values).for_each(|(comm, mine)| ok(comm.sum(mine)))));
        assert_eq!(values, [[2.0; 8]; 2]);
    });
    assert!(errors.contains("allfuse: ncclReduce: 12 is no ncclDataType_t"), "{errors}");
}

#[test]
fn a_null_or_ended_communicator_is_an_error() {
    in_a_client(&[], || unsafe {
        let (comm, null) = (Comm::all(1)[0], Comm::NULL);
        ok(ncclCommFinalize(comm.raw()));
        fails(comm.sum(&mut [1.0]), ncclInvalidUsage, "has been finalized");
        ok(ncclCommDestroy(comm.raw()));
        // The new communicator must not inherit the old handle.
        Comm::all(1);
        for (comm, words) in [(comm, "has been destroyed"), (null, "is null")] {
            fails(comm.sum(&mut [1.0]), ncclInvalidArgument, words);
            fails(ncclCommCount(comm.raw(), &mut 0), ncclInvalidArgument, words);
        }
        for end in [ncclCommFinalize, ncclCommDestroy, ncclCommAbort] {
            fails(end(comm.raw()), ncclInvalidArgument, "has been destroyed");
            ok(end(null_mut()));
        }
    });
}

#[test]
fn a_bad_set_up_is_refused_at_once() {
    in_a_client(&[], || unsafe {
        let (id, comm) = (unique_id(), &mut null_mut());
        let refused = |result, words| fails(result, ncclInvalidArgument, words);
        refused(ncclCommInitRank(comm, 0, id, 0), "`nranks` is 0; it must be 1 to 72");
        refused(ncclCommInitRank(comm, 2, id, 2), "`rank` is 2");
        refused(ncclCommInitRank(null_mut(), 2, id, 0), "`comm` is null");
        refused(ncclCommInitAll(comm, 73, null_mut()), "`ndev` is 73");
        refused(ncclCommInitAll(comm, 1, &-1), "names device -1");
        for (mut config, words) in [
            (ncclConfig_t { magic: 0, ..config() }, "NCCL_CONFIG_INITIALIZER"),
            (ncclConfig_t { blocking: 2, ..config() }, "`blocking` is 2"),
            (ncclConfig_t { maxCTAs: 0, ..config() }, "`maxCTAs` is 0"),
        ] {
            refused(ncclCommInitRankConfig(comm, 2, id, 0, &mut config), words);
        }
        let mut foreign = id;
        foreign.internal[24..].fill(b'x' as _);
        fails(ncclCommInitRank(comm, 2, foreign, 0), ncclInvalidUsage, "made on another host");
        fails(ncclCommInitRank(comm, 2, foreign, 0), ncclInvalidUsage, "set ALLFUSE_NCCL");
        foreign.internal.fill(0);
        fails(ncclCommInitRank(comm, 2, foreign, 0), ncclInvalidUsage, "not made by allfuse");
    });
}
