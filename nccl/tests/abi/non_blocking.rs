//! `blocking = 0`, and aborting a set-up or a split that waits.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use crate::lifecycle::{assert_sums, config};
use crate::support::*;

fn begin(id: ncclUniqueId, rank: i32) -> Comm {
    let mut config = ncclConfig_t { blocking: 0, ..config() };
    Comm::begun_by(|comm| unsafe { ncclCommInitRankConfig(comm, 2, id, rank, &mut config) })
}

/// One thread takes each step for both ranks, so a step that blocked would never end.
#[test]
fn set_up_split_and_finalize_go_on_in_the_background() {
    let errors = in_a_client(&[], || unsafe {
        let id = unique_id();
        let first = begin(id, 0);
        assert_eq!(first.async_error(), ncclInProgress);
        let parents = [first, begin(id, 1)];
        parents.iter().for_each(|parent| ok(parent.settle()));

        let split = |parent: Comm| {
            Comm::begun_by(|child| ncclCommSplit(parent.raw(), 0, 0, child, null_mut()))
        };
        let first = split(parents[0]);
        assert_eq!([parents[0], first].map(Comm::async_error), [ncclInProgress; 2]);
        let children = [first, split(parents[1])];
        parents.iter().chain(&children).for_each(|comm| ok(comm.settle()));
        on_threads(2, |rank| assert_sums(children[rank], 1.0, 2.0));

        for comm in parents.into_iter().chain(children) {
            assert_eq!(ncclCommFinalize(comm.raw()), ncclInProgress);
            ok(comm.settle());
            ok(ncclCommDestroy(comm.raw()));
        }
    });
    assert_eq!(errors, "");
}

#[test]
fn a_set_up_that_fails_in_the_background_says_why() {
    in_a_client(&[("ALLFUSE_TIMEOUT", "0.5"), ("NCCL_COMM_BLOCKING", "0")], || unsafe {
        let comm = Comm::begun_by(|comm| ncclCommInitRank(comm, 2, unique_id(), 0));
        fails(comm.settle(), ncclRemoteError, "another network namespace");
        ok(ncclCommAbort(comm.raw()));
    });
}

/// The deadline is too far for the test to end by it.
#[test]
fn abort_ends_a_set_up_and_a_split_that_wait() {
    in_a_client(&[("ALLFUSE_TIMEOUT", "100000")], || unsafe {
        let lonely = begin(unique_id(), 0);
        fails(lonely.sum(&mut [1.0]), ncclInvalidArgument, "is busy");
        ok(ncclCommAbort(lonely.raw()));

        ok(ncclGroupStart());
        let grouped = [(); 2].map(|()| {
            let (mut comm, mut config) = (null_mut(), ncclConfig_t { blocking: 0, ..config() });
            ok(ncclCommInitRankConfig(&mut comm, 2, unique_id(), 0, &mut config));
            comm
        });
        assert_eq!(ncclGroupEnd(), ncclInProgress);
        grouped.into_iter().for_each(|comm| ok(ncclCommAbort(comm)));

        let parent = Comm::all(2)[0];
        let split = move || ncclCommSplit(parent.raw(), 0, 0, &mut null_mut(), null_mut());
        let split = std::thread::spawn(split);
        std::thread::sleep(Duration::from_millis(300));
        ok(ncclCommAbort(parent.raw()));
        assert_ne!(split.join().unwrap(), ncclSuccess);

        static HANDLE: AtomicPtr<ncclComm> = AtomicPtr::new(null_mut());
        let init = std::thread::spawn(|| ncclCommInitRank(HANDLE.as_ptr(), 2, unique_id(), 0));
        while HANDLE.load(Ordering::Relaxed).is_null() {
            std::thread::yield_now();
        }
        ok(ncclCommAbort(HANDLE.load(Ordering::Relaxed)));
        fails(init.join().unwrap(), ncclRemoteError, "rank 0 was aborted");
    });
}
