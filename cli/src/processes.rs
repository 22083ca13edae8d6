//! `--processes`: a child process for each rank, watched so that none is waited for in vain or
//! left behind.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allfuse::bootstrap::{Bootstrap, Rendezvous};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_parent_process_death_signal,
    waitpid,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::CLOSED_PIPE;
use crate::console::{Closed, say};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Does `work` in a new process for each rank, with its bootstrap and its rank, and returns the results
/// in rank order. With `lists_pids` it first prints the processes' ids.
///
/// The first failure ends all ranks. So does a rank that stays stopped for `limit`.
///
/// # Safety
/// This process must have only one thread, and must not have started the CUDA driver.
pub unsafe fn run<T: Serialize + DeserializeOwned>(
    world_size: usize,
    limit: Duration,
    lists_pids: bool,
    work: impl Fn(&mut dyn Bootstrap, usize) -> Result<T>,
) -> Result<Vec<T>> {
    // A parent that ignores this signal would have the kernel discard our children's exits.
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let name = format!("allfuse-{}-{}", std::process::id(), fastrand::u64(..));
    let start = |rank| {
        // The rendezvous stays open until the process exits, so that a failed rank has written
        // its report before its peers notice that it has gone.
        let join = || Rendezvous::join(&name, rank, world_size).map(ManuallyDrop::new);
        // SAFETY: the caller's promise.
        unsafe { Child::fork(rank, || work(&mut *join()?, rank)) }
    };
    let mut children: Vec<_> = (0..world_size).map(start).try_collect()?;
    if lists_pids {
        say(format!("processes, by rank: {}", children.iter().map(|child| child.pid).join(" ")))?;
    }
    while children.iter().any(|child| child.state != State::Exited(0)) {
        std::thread::sleep(POLL_INTERVAL);
        children.iter_mut().try_for_each(Child::poll)?;
        if children.iter().any(|child| child.has_failed(limit)) {
            return Err(blame(&children));
        }
    }
    children.iter().map(|child| child.read()?.map_err(anyhow::Error::msg)).collect()
}

/// The error of a failed job. A rank that was killed or stopped is the cause of whatever the others report.
fn blame(children: &[Child]) -> anyhow::Error {
    let mut reports = BTreeMap::new();
    for child in children {
        let (rank, pid) = (child.rank, child.pid);
        match child.state {
            State::Killed(signal) => {
                return anyhow!("rank {rank} (process {pid}) was killed by signal {signal}");
            }
            State::Stopped(_) => {
                return anyhow!("rank {rank} (process {pid}) is stopped, and timed out");
            }
            State::Exited(CLOSED_PIPE) => return Closed.into(),
            State::Exited(_) | State::Running => {}
        }
        let report = match (child.read::<()>(), child.state) {
            (Ok(Err(report)), _) => report,
            (_, State::Exited(code @ 1..)) => format!("it exited with status {code}"),
            _ => continue,
        };
        reports.entry(report).or_insert(rank);
    }
    let line = |(report, rank)| format!("in the process of rank {rank}: {report}");
    anyhow!(reports.iter().map(line).join("\n"))
}

/// A rank's process, which is killed when this is dropped.
struct Child {
    rank: usize,
    pid: Pid,
    state: State,
    /// The file in which the child leaves its result, or its error.
    report: File,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// Stopped for this long. The time is counted in polls, so that Ctrl-Z on the whole job adds none.
    Stopped(Duration),
    Exited(u8),
    Killed(i32),
}

impl Child {
    /// # Safety
    /// As for [`run`].
    unsafe fn fork<T: Serialize>(rank: usize, work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let (parent, mut report) =
            (getpid(), File::from(memfd_create("report", MemfdFlags::CLOEXEC)?));
        // SAFETY: with no other thread, the child's copy of this process is consistent.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(io::Error::last_os_error()).context(format!("cannot start rank {rank}"));
        }
        if let Some(pid) = Pid::from_raw(pid) {
            return Ok(Self { rank, pid, state: State::Running, report });
        }
        let serve = || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            ensure!(getppid() == Some(parent), "the parent has already gone");
            work()
        };
        // Unwinding further would run the parent's destructors, which kill the other ranks.
        let outcome =
            catch_unwind(AssertUnwindSafe(serve)).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        let code = match &outcome {
            Ok(_) => 0,
            Err(error) if error.is::<Closed>() => CLOSED_PIPE,
            Err(_) => 1,
        };
        let bytes = postcard::to_allocvec(&outcome.map_err(|error| format!("{error:#}")));
        let reported = bytes.is_ok_and(|bytes| report.write_all(&bytes).is_ok());
        std::process::exit(if reported { code.into() } else { 1 })
    }

    fn poll(&mut self) -> Result<()> {
        if !self.is_alive() {
            return Ok(());
        }
        let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        self.state = match (waitpid(Some(self.pid), changes)?, self.state) {
            (None, State::Stopped(time)) => State::Stopped(time + POLL_INTERVAL),
            (None, state) => state,
            (Some((_, status)), _) => match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => State::Exited(code as u8),
                (_, Some(signal)) => State::Killed(signal),
                _ if status.stopped() => State::Stopped(Duration::ZERO),
                _ => State::Running,
            },
        };
        Ok(())
    }

    fn is_alive(&self) -> bool {
        matches!(self.state, State::Running | State::Stopped(_))
    }

    fn has_failed(&self, limit: Duration) -> bool {
        match self.state {
            State::Running | State::Exited(0) => false,
            State::Stopped(time) => time > limit,
            State::Exited(_) | State::Killed(_) => true,
        }
    }

    fn read<T: DeserializeOwned>(&self) -> Result<Result<T, String>> {
        let mut bytes = vec![0; self.report.metadata()?.len() as usize];
        self.report.read_exact_at(&mut bytes, 0)?;
        Ok(postcard::from_bytes(&bytes)?)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.is_alive() && kill_process(self.pid, Signal::KILL).is_ok() {
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}
