//! Real processes, which meet at a rendezvous and pass descriptors.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::{Deserialize, Serialize};

use super::machine::{Fault, Spec};
use super::rank::{ALL_GATHER, LONG_TIMEOUT, Rank, describe};
use super::{assert_says, unanimous};
use crate::bootstrap::Rendezvous;
use crate::platform::sharing::{Interconnect, random};
use crate::setup::Policy;

/// A worker is this test program again, diverted at the start of one test.
const WORKER_TEST: &str = "setup::tests::processes::groups_of_2_3_and_8";
const WORKER_VARIABLE: &str = "ALLFUSE_TEST_WORKER";

/// Set up once, then drop everything.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Order {
    group: u32,
    rank: usize,
    world_size: usize,
    spec: Spec,
    timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct Report {
    outcome: Result<String, String>,
    steps: Vec<String>,
    /// Counted after the drop. A socket has no file, and its name goes with its descriptor.
    descriptors_and_mappings: (usize, usize),
}

struct Worker {
    process: Child,
    channel: UnixStream,
}

impl Worker {
    fn start() -> Self {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let process = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", WORKER_TEST, "--nocapture"])
            .env(WORKER_VARIABLE, "1")
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { process, channel: ours.into() }
    }

    fn serve_if_worker() {
        if std::env::var_os(WORKER_VARIABLE).is_none() {
            return;
        }
        let channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        while let Some(Order { group, rank, world_size, spec, timeout }) = receive(&channel) {
            let me = Rank { timeout, mark: u64::from(group) << 8 | 1, ..Rank::on(spec) };
            let memory = Rendezvous::join(&format!("test {group}"), rank, world_size)
                .and_then(|mut bootstrap| me.establish(&mut bootstrap, Policy::default()));
            let (outcome, steps) = (describe(&memory), me.machine.take_log());
            drop(memory);
            let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
            let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
            send(
                &channel,
                &Report { outcome, steps, descriptors_and_mappings: (descriptors, mappings) },
            );
        }
        std::process::exit(0);
    }

    fn report(&self) -> Report {
        receive(&self.channel).expect("the worker is alive")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn send(mut channel: &UnixStream, message: &impl Serialize) {
    channel.write_all(&postcard::to_allocvec(message).unwrap()).unwrap();
}

fn receive<T: for<'a> Deserialize<'a>>(mut channel: &UnixStream) -> Option<T> {
    let mut message = [0; 1 << 14];
    let bytes = channel.read(&mut message).ok().filter(|&bytes| bytes > 0)?;
    Some(postcard::from_bytes(&message[..bytes]).unwrap())
}

fn workers(count: usize) -> Vec<Worker> {
    (0..count).map(|_| Worker::start()).collect()
}

/// Tells `members` to form a group, ranked in that order.
fn order<'a>(
    members: impl IntoIterator<Item = &'a Worker>,
    timeout: Duration,
    spec: impl Fn(usize) -> Spec,
) {
    let (members, group) = (Vec::from_iter(members), random().unwrap() as u32);
    for (rank, worker) in members.iter().enumerate() {
        send(
            &worker.channel,
            &Order { group, rank, world_size: members.len(), spec: spec(rank), timeout },
        );
    }
}

fn outcomes<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> Vec<Result<String, String>> {
    workers.into_iter().map(|worker| worker.report().outcome).collect()
}

fn no_imex(_rank: usize) -> Spec {
    Spec { multicast: true, ..Spec::default() }
}

fn assert_connected(workers: &[Worker], world_size: usize) {
    let chosen = unanimous(outcomes(workers)).unwrap();
    let broadcast = if world_size > 2 { "multicast" } else { "unicast" };
    let expected = format!("{broadcast} over file descriptors | fabric handles:");
    assert!(chosen.starts_with(&expected), "{chosen}");
}

#[test]
fn groups_of_2_3_and_8() {
    Worker::serve_if_worker();
    let workers = workers(8);
    for world_size in [2, 3, 8] {
        order(&workers[..world_size], LONG_TIMEOUT, no_imex);
        assert_connected(&workers[..world_size], world_size);
    }
}

#[test]
fn any_subset_forms_a_group_while_another_does() {
    let workers = workers(4);
    for groups in [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[3, 0], [2, 1]]] {
        for members in groups {
            order(members.map(|index| &workers[index]), LONG_TIMEOUT, no_imex);
        }
        assert_connected(&workers, 2);
    }
}

#[test]
fn a_frozen_rank_is_named_at_the_deadline() {
    let workers = workers(3);
    order(&workers, LONG_TIMEOUT, no_imex);
    assert_connected(&workers, 3);
    let fault = |rank| (rank == 1).then_some((Fault::Freeze, 12));
    order(&workers, Duration::from_secs(2), |rank| Spec { fault: fault(rank), ..no_imex(rank) });
    for outcome in outcomes([&workers[0], &workers[2]]) {
        assert_says(&outcome.unwrap_err(), &["no answer from rank 1 within 2s"]);
    }
}

#[test]
fn a_failure_or_death_at_any_step_ends_all_ranks_alike_and_leaks_nothing() {
    let (mut workers, mut rounds) = (workers(4), 0);
    let at_first = holdings(clean_round(&workers, no_imex));
    // Rank 0 creates the multicast object, so it takes other steps than the rest.
    for (faulty_rank, fabric) in [(0, true), (0, false), (2, true), (2, false)] {
        let machine = |rank| Spec { fabric: fabric || rank != 3, ..no_imex(rank) };
        rounds += spoil_each_step(&mut workers, faulty_rank, machine);
        assert_eq!(holdings(clean_round(&workers, no_imex)), at_first);
    }
    assert!(rounds >= 200, "only {rounds} rounds");
}

#[test]
fn the_same_holds_through_host_memory() {
    let mut workers = workers(3);
    let machine = |_| Spec { interconnect: Some(Interconnect::NoPeerAccess), ..Spec::default() };
    let reports = clean_round(&workers, machine);
    let chosen = reports[0].outcome.as_ref().unwrap();
    assert!(chosen.starts_with("unicast over file descriptors, through host memory"), "{chosen}");
    let at_first = holdings(reports);
    // Rank 0 allocates the memory.
    for faulty_rank in [0, 1] {
        assert!(spoil_each_step(&mut workers, faulty_rank, machine) >= 20);
        assert_eq!(holdings(clean_round(&workers, machine)), at_first);
    }
}

fn holdings(reports: Vec<Report>) -> Vec<(usize, usize)> {
    reports.iter().map(|report| report.descriptors_and_mappings).collect()
}

/// Has one rank die, and then fail, at each step of set-up. Returns the number of rounds.
fn spoil_each_step(
    workers: &mut [Worker],
    faulty_rank: usize,
    machine: impl Fn(usize) -> Spec,
) -> usize {
    let mut rounds = 0;
    let steps = clean_round(workers, &machine).swap_remove(faulty_rank).steps;
    for fault in [Fault::Die, Fault::Fail] {
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| !step.starts_with("undo"))
        {
            // A rank that is gone before it has met anyone is noticed only by its absence.
            let timeout = if index == 0 { Duration::from_millis(300) } else { LONG_TIMEOUT };
            let plan = |rank| (rank == faulty_rank).then_some((fault, index));
            order(&*workers, timeout, |rank| Spec { fault: plan(rank), ..machine(rank) });
            check_outcomes(workers, faulty_rank, fault, step);
            rounds += 1;
        }
    }
    rounds
}

fn clean_round(workers: &[Worker], machine: impl Fn(usize) -> Spec) -> Vec<Report> {
    order(workers, LONG_TIMEOUT, machine);
    let reports: Vec<_> = workers.iter().map(Worker::report).collect();
    assert!(reports.iter().all(|report| report.outcome.is_ok()));
    reports
}

fn check_outcomes(workers: &mut [Worker], faulty_rank: usize, fault: Fault, step: &str) {
    let culprit = format!("rank {faulty_rank}");
    if fault == Fault::Fail && step != ALL_GATHER {
        let (Ok(fallback_or_error) | Err(fallback_or_error)) = unanimous(outcomes(&*workers));
        return assert_says(&fallback_or_error, &[&culprit, &format!("planted fault in {step}")]);
    }
    // Dead, or with a broken bootstrap, the faulty rank cannot tell the others why.
    for (_, survivor) in workers.iter().enumerate().filter(|&(rank, _)| rank != faulty_rank) {
        assert_says(&survivor.report().outcome.unwrap_err(), &[&culprit]);
    }
    match fault {
        Fault::Die => workers[faulty_rank] = Worker::start(),
        _ => assert_says(&workers[faulty_rank].report().outcome.unwrap_err(), &["planted fault"]),
    }
}
