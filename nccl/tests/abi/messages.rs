//! Send and receive, all-to-all, gather and scatter.

use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::lifecycle::assert_sums;
use crate::support::*;

#[test]
fn a_groups_messages_make_progress_together() {
    in_a_client(&[], || {
        let comms = Comm::all(3);
        on_threads(3, |rank| unsafe {
            let (comm, [ahead, behind]) =
                (comms[rank].raw(), [1, 2].map(|step| (rank as i32 + step) % 3));
            let (mut own, mut received, mut sum) =
                ([-1 - rank as i64; 100], [[0_i64; 100]; 4], [1.0]);
            // A link holds two of these, so one at a time the third send would wait for ever.
            ok(group(|| {
                for peer in [ahead, ahead, ahead, rank as i32] {
                    ok(ncclSend(at(&mut own), 100, ncclInt64, peer, comm, STREAM));
                }
                ok(comms[rank].sum(&mut sum));
                ok(ncclSend(null_mut(), 0, ncclInt64, behind, comm, STREAM));
                ok(ncclRecv(null_mut(), 0, ncclInt64, ahead, comm, STREAM));
                for (index, peer) in [behind, behind, behind, rank as i32].into_iter().enumerate() {
                    ok(ncclRecv(at(&mut received[index]), 100, ncclInt64, peer, comm, STREAM));
                }
            }));
            assert_eq!((sum, received[3]), ([3.0], own));
            assert_eq!(received[..3], [[-1 - i64::from(behind); 100]; 3]);
        });
    });
}

#[test]
fn an_empty_receive_waits_for_its_send_and_an_empty_collective_for_nobody() {
    in_a_client(&[], || unsafe {
        let (comms, is_sent) = (Comm::all(2), AtomicBool::new(false));
        ok(ncclAlltoAll(null_mut(), null_mut(), 0, ncclUint8, comms[1].raw(), STREAM));
        on_threads(2, |rank| {
            if rank == 0 {
                std::thread::sleep(Duration::from_millis(100));
                is_sent.store(true, SeqCst);
                ok(ncclSend(null_mut(), 0, ncclUint8, 1, comms[0].raw(), STREAM));
            } else {
                ok(ncclRecv(null_mut(), 0, ncclUint8, 0, comms[1].raw(), STREAM));
                assert!(is_sent.load(SeqCst));
            }
        });
    });
}

#[test]
fn each_part_reaches_its_place() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        let mut tensors = [
            [[1, 2, 3, 4_u8], [0; 4], [0; 4], [0; 4]],
            [[5, 6, 7, 8], [0; 4], [0, 0, 9, 9], [0; 4]],
        ];
        ok(group(|| {
            for (comm, [input, exchanged, gathered, part]) in
                comms.iter().map(|it| it.raw()).zip(&mut tensors)
            {
                let (input, gathered) = (at(input), at(gathered));
                ok(ncclAlltoAll(input, at(exchanged), 2, ncclUint8, comm, STREAM));
                let own = if comm == comms[1].raw() { gathered.byte_add(2) } else { input };
                ok(ncclGather(own, gathered, 2, ncclUint8, 1, comm, STREAM));
                ok(ncclScatter(input, at(part), 1, ncclFloat16, 0, comm, STREAM));
            }
        }));
        assert_eq!(tensors[0][1..], [[1, 2, 5, 6], [0; 4], [1, 2, 0, 0]]);
        assert_eq!(tensors[1][1..], [[3, 4, 7, 8], [1, 2, 9, 9], [3, 4, 0, 0]]);
    });
}

#[test]
fn a_refused_message_harms_only_a_pair_that_differs() {
    in_a_client(&[], || unsafe {
        let (comms, mut values) = (Comm::all(2), [1.0_f32]);
        let ([first, second], data) = ([0, 1].map(|rank| comms[rank].raw()), at(&mut values));
        fails(ncclSend(data, 1, ncclFloat32, 2, first, STREAM), ncclInvalidArgument, "`peer` is 2");
        fails(ncclSend(data, 1, ncclFloat32, 0, first, STREAM), ncclInvalidArgument, "to itself");
        fails(
            ncclSend(data, 1, ncclNumTypes, 1, first, STREAM),
            ncclInvalidArgument,
            "no ncclDataType_t",
        );
        on_threads(2, |rank| assert_sums(comms[rank], 1.0, 2.0));
        ok(ncclSend(data, 1, ncclFloat32, 1, first, STREAM));
        fails(
            ncclRecv(data, 1, ncclFloat32, 0, second, STREAM),
            ncclInvalidUsage,
            "a message refused",
        );
    });
}
