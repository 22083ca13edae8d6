//! Ranks on several hosts, as `NCCL_HOSTID` makes of two processes. A second copy of the library stands
//! in for NVIDIA's.

use std::process::{Child, Command};
use std::ptr::null_mut;
use std::time::Duration;

use crate::lifecycle::{assert_sums, config};
use crate::support::*;

/// Starts the second host from the first. Returns the id, this host's first rank, and that process.
fn two_hosts() -> (ncclUniqueId, i32, Option<Child>) {
    if let Ok(text) = std::env::var("ID") {
        let bytes: Vec<_> = text.split(' ').map(|byte| byte.parse().unwrap()).collect();
        return (ncclUniqueId { internal: bytes.try_into().unwrap() }, 2, None);
    }
    let id = unique_id();
    let text = id.internal.map(|byte| byte.to_string()).join(" ");
    (id, 0, Some(another_client(&["NCCL_HOSTID=second"], "ID", &text)))
}

fn stand_in() -> tempfile::TempPath {
    let path =
        tempfile::NamedTempFile::new_in(library().parent().unwrap()).unwrap().into_temp_path();
    if std::env::var_os("ALLFUSE_NCCL").is_none() {
        std::fs::copy(library(), &path).unwrap();
    } else {
        // A client exits without dropping it.
        std::fs::remove_file(&path).unwrap();
    }
    path
}

#[test]
fn nvidias_library_serves_what_spans_hosts_and_allfuse_the_rest() {
    let path = stand_in();
    let errors =
        in_a_client(&[("ALLFUSE_NCCL", path.to_str().unwrap()), ("NCCL_DEBUG", "INFO")], || {
            let (id, first, other) = two_hosts();
            on_threads(2, |index| unsafe {
                let rank = first + index as i32;
                let world = Comm::made_by(|comm| ncclCommInitRank(comm, 4, id, rank));
                let split = |color| {
                    Comm::made_by(|child| ncclCommSplit(world.raw(), color, 0, child, null_mut()))
                };
                let ([within, across], mine) =
                    ([rank / 2, rank % 2].map(split), (1 << rank) as f32);
                assert_eq!(split(-1).raw(), null_mut());
                assert_eq!([world, within].map(Comm::rank_and_size), [(rank, 4), (rank % 2, 2)]);
                assert_sums(within, mine, (3 << first) as f32);
                let mut values = [[mine]; 3];
                ok(group(|| {
                    [world, within, across]
                        .iter()
                        .zip(&mut values)
                        .for_each(|(comm, own)| ok(comm.sum(own)))
                }));
                assert_eq!(values, [[15.0], [(3 << first) as f32], [(5 << index) as f32]]);
                ok(ncclCommAbort(across.raw()));
                [within, world].iter().for_each(|comm| ok(ncclCommDestroy(comm.raw())));
            });
            assert!(other.is_none_or(|mut other| other.wait().unwrap().success()));
        });
    let count = |words: &str| errors.matches(words).count();
    assert_eq!(count("of 4 is served by NVIDIA's NCCL: its ranks span hosts"), 4, "{errors}");
    assert_eq!(count("of 2 is served by NVIDIA's NCCL"), 4, "{errors}");
    // The stand-in says so of both splits, and allfuse of the one that it serves.
    assert_eq!(count("of 2 on GPU emulated"), 12, "{errors}");
}

#[test]
fn a_set_up_beside_nvidias_may_be_grouped_or_non_blocking() {
    let path = stand_in();
    in_a_client(&[("ALLFUSE_NCCL", path.to_str().unwrap())], || unsafe {
        let (all, id) = (Comm::all(2), unique_id());
        let mut config = ncclConfig_t { blocking: 0, ..config() };
        let late = [0, 1].map(|rank| {
            Comm::begun_by(|comm| ncclCommInitRankConfig(comm, 2, id, rank, &mut config))
        });
        on_threads(2, |rank| {
            assert_eq!(late[rank].settle(), ncclSuccess);
            [all[rank], late[rank]].into_iter().for_each(|comm| assert_sums(comm, 1.0, 2.0));
        });
    });
}

/// The stand-in lacks these functions too, so its refusals show that they have reached it.
#[test]
fn a_simulated_group_counts_for_nothing_and_a_revoke_ends_allfuses_calls() {
    let path = stand_in();
    in_a_client(&[("ALLFUSE_NCCL", path.to_str().unwrap())], || unsafe {
        let comms = Comm::all(2);
        ok(ncclGroupStart());
        ok(comms[0].sum(&mut [1.0]));
        fails(ncclGroupSimulateEnd(null_mut()), ncclInvalidUsage, "allfuse has no simulation");
        on_threads(2, |rank| assert_sums(comms[rank], 1.0, 2.0));

        on_threads(2, |thread| {
            if thread == 0 {
                return assert_eq!(comms[0].sum(&mut [1.0]), ncclRemoteError);
            }
            std::thread::sleep(Duration::from_millis(300));
            assert_eq!(ncclCommRevoke(comms[0].raw(), 0), ncclInvalidUsage);
        });
        assert_eq!(comms[0].async_error(), ncclSuccess);
        comms.iter().for_each(|comm| ok(ncclCommDestroy(comm.raw())));
    });
}

#[test]
fn a_replaced_allocator_is_refused_before_it_can_crash() {
    let (path, allocator) = (stand_in(), library().with_file_name("libreplaced_allocator.so"));
    if std::env::var_os("ALLFUSE_NCCL").is_none() {
        let source = "void *memalign(long, long);
            int posix_memalign(void **to, long step, long size) { return !(*to = memalign(step, size)); }";
        let script = r#"echo "$0" | cc -w -shared -fPIC -xc - -o "$1""#;
        assert!(
            Command::new("sh")
                .args(["-c", script, source])
                .arg(&allocator)
                .status()
                .unwrap()
                .success()
        );
    }
    let variables =
        [("ALLFUSE_NCCL", path.to_str().unwrap()), ("LD_PRELOAD", allocator.to_str().unwrap())];
    in_a_client(&variables, || unsafe {
        fails(
            ncclCommInitAll(&mut null_mut(), 1, null_mut()),
            ncclInvalidUsage,
            "allocator is replaced",
        );
    });
}

#[test]
fn without_the_variable_every_rank_is_told_of_it() {
    in_a_client(&[], || {
        let (id, first, other) = two_hosts();
        let outcome = unsafe { ncclCommInitRank(&mut null_mut(), 2, id, first / 2) };
        fails(outcome, ncclInvalidUsage, "set ALLFUSE_NCCL");
        assert!(other.is_none_or(|mut other| other.wait().unwrap().success()));
    });
}

#[test]
fn a_library_that_cannot_be_loaded_is_named() {
    in_a_client(&[("ALLFUSE_NCCL", "absent/libnccl.so.2")], || unsafe {
        fails(
            ncclCommInitAll(&mut null_mut(), 1, null_mut()),
            ncclInvalidUsage,
            "\"absent/libnccl.so.2\", which",
        );
    });
}
