//! Every way to make and to end a communicator.

use std::ptr::null_mut;

use cudarc::nccl::result;

use crate::support::*;

pub fn assert_sums(comm: Comm, mine: f32, expected: f32) {
    let mut values = [mine; 8];
    ok(comm.sum(&mut values));
    assert_eq!(values, [expected; 8]);
}

/// `NCCL_CONFIG_INITIALIZER`, as far as the library reads it.
pub fn config() -> ncclConfig_t {
    let (size, unset) = (size_of::<ncclConfig_t>(), i32::MIN);
    let zeros = unsafe { std::mem::zeroed() };
    ncclConfig_t { size, magic: 0xcafebeef, blocking: unset, maxCTAs: unset, ..zeros }
}

#[test]
fn ranks_may_be_threads() {
    let errors = in_a_client(&[], || {
        let id = unique_id();
        on_threads(3, |rank| unsafe {
            let mut config = ncclConfig_t { maxCTAs: 1, ..config() };
            let comm =
                Comm::made_by(|comm| ncclCommInitRankConfig(comm, 3, id, rank as i32, &mut config));
            assert_eq!(comm.rank_and_size(), (rank as i32, 3));
            assert_sums(comm, rank as f32, 3.0);
            ok(ncclCommFinalize(comm.raw()));
            assert_eq!(comm.async_error(), ncclSuccess);
            ok(ncclCommDestroy(comm.raw()));
        });
    });
    assert_eq!(errors, "");
}

#[test]
fn ranks_may_be_processes() {
    let errors = in_a_client(&[("NCCL_DEBUG", "VERSION")], || two_processes(&[]));
    assert!(errors.contains("rank 1 of 2 on GPU emulated on the CPU"), "{errors}");
}

/// As the containers of one Kubernetes pod. There each sees the other's pid as 0.
#[test]
#[ignore = "needs user namespaces"]
fn ranks_may_be_in_separate_pid_namespaces() {
    in_a_client(&[], || two_processes(&["unshare", "--map-current-user", "--pid", "--fork"]));
}

fn two_processes(launcher: &[&str]) {
    unsafe {
        let (id, peer) = match std::env::var("ID") {
            Ok(text) => {
                let bytes: Vec<_> = text.split(' ').map(|byte| byte.parse().unwrap()).collect();
                (ncclUniqueId { internal: bytes.try_into().unwrap() }, None)
            }
            Err(_) => {
                let id = unique_id();
                (
                    id,
                    Some(another_client(
                        launcher,
                        "ID",
                        &id.internal.map(|byte| byte.to_string()).join(" "),
                    )),
                )
            }
        };
        let (mut comm, rank) = (null_mut(), i32::from(peer.is_none()));
        result::comm_init_rank(&mut comm, 2, id, rank).unwrap();
        let reversed = Comm::made_by(|child| ncclCommSplit(comm, 0, -rank, child, null_mut()));
        assert_eq!(reversed.rank_and_size(), (1 - rank, 2));
        assert_sums(reversed, 1.0 + rank as f32, 3.0);
        let mut all = [0_i64; 2];
        result::all_gather(
            at(&mut [7 + i64::from(rank)]),
            at(&mut all),
            1,
            ncclInt64,
            comm,
            STREAM,
        )
        .unwrap();
        assert_eq!(all, [7, 8]);
        // This is how cudarc drops one.
        result::comm_abort(comm).unwrap();
        assert!(peer.is_none_or(|mut peer| peer.wait().unwrap().success()));
    }
}

#[test]
fn one_thread_sets_up_and_ends_several_ranks_in_groups() {
    in_a_client(&[], || unsafe {
        let (id, mut comms) = (unique_id(), Vec::new());
        ok(group(|| {
            comms
                .extend((0..2).map(|rank| Comm::made_by(|out| ncclCommInitRank(out, 2, id, rank))));
            fails(ncclCommCount(comms[0].raw(), &mut 0), ncclInvalidUsage, "group has not ended");
        }));
        let mut values = [[1.0], [2.0]];
        ok(group(|| {
            for (comm, values) in comms.iter().zip(&mut values) {
                ok(comm.sum(values));
                ok(ncclCommDestroy(comm.raw()));
            }
        }));
        assert_eq!(values, [[3.0]; 2]);
    });
}

#[test]
fn a_split_orders_each_colour_by_key_and_then_by_rank() {
    in_a_client(&[], || unsafe {
        let mut parents = [null_mut(); 5];
        ok(ncclCommInitAll(parents.as_mut_ptr(), 5, [3, 3, 0, 1, 4].as_ptr()));
        let (wishes, mut children) = ([(7, 1), (-1, 0), (7, -5), (2, 0), (7, 1)], Vec::new());
        ok(group(|| {
            children.extend(parents.iter().zip(wishes).map(|(&parent, (color, key))| {
                Comm::made_by(|child| ncclCommSplit(parent, color, key, child, null_mut()))
            }));
        }));
        parents.into_iter().for_each(|parent| ok(ncclCommDestroy(parent)));
        assert!(children.remove(1).raw().is_null());
        let ranks = Vec::from_iter(children.iter().map(|child| child.rank_and_size()));
        assert_eq!(ranks, [(1, 3), (0, 3), (0, 1), (2, 3)]);
        assert_eq!(answer(-1, |device| ncclCommCuDevice(children[3].raw(), device)), 4);
        let sums = [1.0 + 2.0 + 8.0, 11.0, 4.0, 11.0];
        on_threads(4, |index| assert_sums(children[index], (1 << index) as f32, sums[index]));
    });
}

#[test]
fn splits_of_one_parent_in_one_group_stay_apart() {
    in_a_client(&[], || unsafe {
        let parents = Comm::all(4);
        for _ in 0..6 {
            on_threads(4, |rank| {
                let (parent, mut children) = (parents[rank].raw(), Vec::new());
                ok(group(|| {
                    children.extend([rank / 2, rank % 2].map(|color| {
                        Comm::made_by(|out| ncclCommSplit(parent, color as i32, 0, out, null_mut()))
                    }));
                }));
                assert_sums(children[0], (1 << rank) as f32, [3.0, 12.0][rank / 2]);
                assert_sums(children[1], (1 << rank) as f32, [5.0, 10.0][rank % 2]);
                children.iter().for_each(|child| ok(ncclCommDestroy(child.raw())));
            });
        }
    });
}

#[test]
fn allocated_and_registered_memory_serves_calls() {
    in_a_client(&[], || unsafe {
        let comms = Comm::all(2);
        on_threads(2, |rank| {
            let (comm, memory) =
                (comms[rank].raw(), answer(null_mut(), |out| ncclMemAlloc(out, 64)));
            let handle = answer(null_mut(), |out| ncclCommRegister(comm, memory, 64, out));
            let window = answer(null_mut(), |out| ncclCommWindowRegister(comm, memory, 64, out, 1));
            assert!(!handle.is_null() && !window.is_null());
            let values = std::slice::from_raw_parts_mut(memory.cast(), 16);
            values.fill(1.5);
            ok(comms[rank].sum(values));
            assert_eq!(values, [3.0; 16]);
            ok(ncclCommDeregister(comm, handle));
            ok(ncclCommWindowDeregister(comm, window));
            ok(ncclMemFree(memory));
        });
        ok(ncclMemFree(answer(at(&mut [0]), |out| ncclMemAlloc(out, 0))));
        fails(ncclMemFree(at(&mut [0])), ncclInvalidArgument, "no live result of ncclMemAlloc");
        fails(ncclMemAlloc(&mut null_mut(), usize::MAX), ncclSystemError, "allocating memory");
    });
}
