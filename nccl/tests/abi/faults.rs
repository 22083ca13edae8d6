//! Ranks that are missing, disagree or are aborted.

use std::ptr::null_mut;
use std::time::Duration;

use crate::support::*;

#[test]
fn a_missing_rank_is_printed_once_and_fails_every_later_call() {
    // Set-up has the same deadline, and must meet it on a loaded machine.
    let errors = in_a_client(&[("ALLFUSE_TIMEOUT", "6.5")], || unsafe {
        let (comms, mut values) = (Comm::all(2), [1.0; 4]);
        let comm = comms[0];
        fails(comm.sum(&mut values), ncclRemoteError, "rank 1 is missing");
        assert!(values.iter().all(|value| value.is_nan()));
        assert_eq!(comm.async_error(), ncclRemoteError);
        fails(comm.sum(&mut []), ncclRemoteError, "rank 1 is missing");
        let split = ncclCommSplit(comm.raw(), 0, 0, &mut null_mut(), null_mut());
        fails(split, ncclRemoteError, "rank 1 is missing");
        assert_eq!(comm.rank_and_size(), (0, 2));
        ok(ncclCommDeregister(comm.raw(), null_mut()));
        ok(ncclCommDestroy(comm.raw()));
    });
    let (warnings, faults): (Vec<_>, Vec<_>) =
        errors.lines().partition(|line| line.contains("WARN"));
    assert!(faults.len() == 1 && faults[0].contains("rank 1 is missing"), "{errors}");
    assert!(warnings.iter().any(|warning| warning.contains("for rank 1")), "{errors}");
}

#[test]
fn a_rank_that_never_joins_is_named() {
    in_a_client(&[("ALLFUSE_TIMEOUT", "0.1")], || unsafe {
        let mut comm = std::ptr::dangling_mut();
        fails(ncclCommInitRank(&mut comm, 2, unique_id(), 0), ncclRemoteError, "from rank 1");
        assert!(comm.is_null());
        // In a group the client has its handle by then, and will want to clean it up.
        let end = group(|| ok(ncclCommInitRank(&mut comm, 2, unique_id(), 1)));
        fails(end, ncclRemoteError, "from rank 0");
        ok(ncclCommAbort(comm));
    });
}

#[test]
fn ranks_that_disagree_are_told_at_once() {
    let errors = in_a_client(&[], || {
        let comms = Comm::all(2);
        on_threads(2, |rank| {
            let result = comms[rank].sum(&mut [1.0; 8][rank..]);
            fails(result, ncclInvalidUsage, "ranks disagree");
            ok(unsafe { ncclCommAbort(comms[rank].raw()) });
        });
    });
    assert_eq!(errors.lines().count(), 2, "{errors}");
}

/// The two calls would wrongly match if a long sum went in pieces of 16 MiB.
#[test]
#[ignore = "slow on the emulator"]
fn a_long_sum_does_not_meet_its_parts() {
    in_a_client(&[], || {
        let comms = Comm::all(2);
        on_threads(2, |rank| {
            let result = comms[rank].sum(&mut vec![1.0; (4 << 20) + 8 * rank]);
            fails(result, ncclInvalidUsage, "ranks disagree");
        });
    });
}

#[test]
fn a_destroyed_peer_is_reported_before_the_deadline() {
    in_a_client(&[], || {
        let comms = Comm::all(2);
        ok(unsafe { ncclCommDestroy(comms[1].raw()) });
        fails(comms[0].sum(&mut [1.0; 4]), ncclRemoteError, "rank 1 has exited or ended");
    });
}

#[test]
fn another_thread_can_abort_a_call_that_waits() {
    let errors = in_a_client(&[], || {
        let comm = Comm::all(2)[0];
        let call = std::thread::spawn(move || comm.sum(&mut [1.0; 4]));
        std::thread::sleep(Duration::from_millis(300));
        ok(unsafe { ncclCommAbort(comm.raw()) });
        match call.join().unwrap() {
            // On a loaded machine the abort can come first.
            result @ ncclInvalidArgument => fails(result, result, "has been destroyed"),
            result => fails(result, ncclRemoteError, "rank 0 was aborted"),
        }
    });
    assert!(!errors.contains("has failed"), "{errors}");
}
