use std::io::Write;
use std::sync::mpsc;
use std::thread::{scope, sleep};
use std::time::Duration;

use super::rendezvous::socket_name;
use super::*;
use crate::Error;
use crate::platform::sharing::{Identity, random};

const LONG_TIMEOUT: Duration = Duration::from_secs(30);
const HASTY: Duration = Duration::from_millis(100);

type Members = Vec<Box<dyn Bootstrap + Send>>;

fn new_name() -> String {
    format!(
        "{}/a name far longer than a socket's, ünïcode and all: {}",
        random().unwrap(),
        "x".repeat(200)
    )
}

fn rendezvous(name: &str, world_size: usize) -> Members {
    (0..world_size)
        .map(|rank| Box::new(Rendezvous::join(name, rank, world_size).unwrap()) as _)
        .collect()
}

fn each_kind(world_size: usize) -> [Members; 2] {
    let threads = Threads::group(world_size).into_iter().map(|member| Box::new(member) as _);
    [threads.collect(), rendezvous(&new_name(), world_size)]
}

/// One all-gather in which every member sends `bytes` copies of its rank.
fn gather(
    members: &mut [Box<dyn Bootstrap + Send>],
    bytes: usize,
    timeout: Duration,
) -> Vec<Result<Vec<u8>, String>> {
    scope(|scope| {
        let threads: Vec<_> = members
            .iter_mut()
            .map(|member| {
                scope.spawn(move || member.all_gather(&vec![member.rank() as u8; bytes], timeout))
            })
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap().map_err(|error| error.to_string()))
            .collect()
    })
}

fn assert_gathers(members: &mut Members, bytes: usize) {
    let expected: Vec<_> = (0..members.len() as u8).flat_map(|rank| vec![rank; bytes]).collect();
    for gathered in gather(members, bytes, LONG_TIMEOUT) {
        assert!(gathered.unwrap() == expected);
    }
}

fn assert_all_say(outcomes: Vec<Result<Vec<u8>, String>>, words: &str) {
    for outcome in outcomes {
        let message = outcome.unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn gathers_any_length_in_rank_order() {
    for mut members in [1, 2, 5].into_iter().flat_map(each_kind) {
        [3, 0, 1 << 20, 256].into_iter().for_each(|bytes| assert_gathers(&mut members, bytes));
    }
}

#[test]
fn a_rank_that_leaves_is_named_without_waiting() {
    for gone in 0..3 {
        for mut members in each_kind(3) {
            assert_gathers(&mut members, 1);
            members.remove(gone);
            assert_all_say(
                gather(&mut members, 1, Duration::MAX),
                &format!("rank {gone} has left"),
            );
        }
    }
}

#[test]
fn a_silent_rank_is_named_at_the_deadline_and_learns_of_it() {
    for mut members in each_kind(3) {
        assert_gathers(&mut members, 1);
        assert_all_say(gather(&mut members[1..], 1, HASTY), "no answer from rank 0");
        // The late rank may still find the others' bytes for the round that it missed.
        let _ = gather(&mut members[..1], 1, LONG_TIMEOUT);
        assert_all_say(gather(&mut members, 1, LONG_TIMEOUT), "no answer from rank 0");
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    for absent in 0..3 {
        let mut members = rendezvous(&new_name(), 3);
        members.remove(absent);
        assert_all_say(gather(&mut members, 1, HASTY), &format!("rank {absent}"));
    }
}

#[test]
fn ranks_may_start_in_any_order_and_reuse_the_name_at_once() {
    let name = &new_name();
    scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                sleep(Duration::from_millis(30) * (2 - rank));
                for round in 0..20 {
                    let mut member = Rendezvous::join(name, rank as usize, 3).unwrap();
                    assert_eq!(member.all_gather(&[round], LONG_TIMEOUT).unwrap(), [round; 3]);
                }
            });
        }
    });
}

#[test]
fn stray_connections_neither_break_nor_stall_a_rendezvous() {
    let name = new_name();
    let mut members = rendezvous(&name, 3);
    let payloads: [&[u8]; 5] =
        [b"", b"\0all", b"GET / HTTP/1.1\r\n\r\n", b"\x02\x02no", &[1; 5000]];
    let strays: Vec<_> = (0..150)
        .map(|index| {
            let mut stray = socket::connect(&socket_name(&name, index % 2)).unwrap();
            stray.write_all(payloads[index % payloads.len()]).unwrap();
            (index % 3 > 0).then_some(stray)
        })
        .collect();
    assert_gathers(&mut members, 8);
    drop(strays);
}

#[test]
fn a_wrong_place_in_the_rendezvous_is_refused_by_name() {
    let name = new_name();
    let refusal = |rank| Rendezvous::join(&name, rank, 2).unwrap_err().to_string();
    let first = Rendezvous::join(&name, 0, 2).unwrap();
    assert!(refusal(0).contains("another process is already rank 0"));
    assert!(refusal(2).contains("rank 2 is not below the world size, 2"));

    let mut members: Members =
        vec![Box::new(first), Box::new(Rendezvous::join(&name, 1, 3).unwrap())];
    assert_all_say(gather(&mut members, 1, LONG_TIMEOUT), "world size: rank 0 has 2, rank 1 has 3");
}

#[test]
fn each_id_names_a_group_of_its_own() {
    let group = |_| -> Members {
        let id = UniqueId::from_bytes(*UniqueId::new().unwrap().as_bytes());
        (0..2).map(|rank| Box::new(Rendezvous::with_id(&id, rank, 2).unwrap()) as _).collect()
    };
    [0, 1].map(group).iter_mut().for_each(|members| assert_gathers(members, 4));
}

#[test]
fn a_foreign_id_is_refused_by_name() {
    let mut host = Identity::of_this_process(None).unwrap();
    (host.boot_id, host.host_name) = ("another boot".into(), "node-7".into());
    for (id, words) in [
        (UniqueId::made_on(&host, 1), "made on another host (node-7; this is "),
        (UniqueId::from_bytes([0; 128]), "not made by allfuse"),
    ] {
        let error = Rendezvous::with_id(&id, 0, 2).unwrap_err();
        assert!(matches!(error, Error::ForeignId { .. }));
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_blocking_all_gather_is_abandoned_at_the_deadline() {
    let (release, released) = mpsc::channel();
    let mut bootstrap = from_blocking_fn(0, 1, move |mine| {
        released.recv()?;
        Ok(mine.to_vec())
    })
    .unwrap();
    release.send(()).unwrap();
    assert_eq!(bootstrap.all_gather(b"first", LONG_TIMEOUT).unwrap(), b"first");
    let error = bootstrap.all_gather(b"second", HASTY).unwrap_err();
    assert_eq!(error.to_string(), "the all-gather did not return within 100ms");
    // The late answer must not pass for the next one.
    release.send(()).unwrap();
    assert!(bootstrap.all_gather(b"third", LONG_TIMEOUT).is_err());
}
