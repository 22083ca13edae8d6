//! Groups, which hold a thread's calls back until it has made them for all of its ranks.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, take};
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::launch::Launch;
use crate::lifetime::Lifetime;
use crate::streams;
use crate::wait::{self, Wait};

thread_local! {
    /// `ManuallyDrop` keeps this usable in exit handlers, which run after thread-local destructors.
    static GROUPS: ManuallyDrop<RefCell<Groups>> =
        const { ManuallyDrop::new(RefCell::new(Groups { open: None, abandoned: Vec::new() })) };
}

pub(crate) enum Task {
    /// `None` is an empty call.
    Launch(Option<Launch>),
    /// A set-up or a split. It waits for other ranks, which may be in the same group.
    SetUp(Wait),
    /// A finalize waits for the GPU, so it runs after all of the group's launches and aborts.
    Finalize(Wait),
    /// Finalizes last of all, and then drops the communicator.
    Destroy(Arc<Lifetime>),
}

struct Groups {
    open: Option<Group>,
    /// The error for each `ncclGroupEnd` that the client still owes to an abandoned group.
    abandoned: Vec<Error>,
}

#[derive(Default)]
struct Group {
    /// How many more groups are open inside this one.
    nested: usize,
    tasks: Vec<Task>,
    refusal: Option<Error>,
}

pub(crate) fn start() {
    with_groups(|groups| match &mut groups.open {
        Some(group) => group.nested += 1,
        none => *none = Some(Group::default()),
    });
}

/// Runs the task now, or at the end of the open group.
///
/// As in NCCL, a refusal fails that group: its other calls would only wait for the one that is
/// missing. So its later calls fail too, and a client that never ends the group still hears of it.
pub(crate) fn submit(task: Result<Task>) -> Result<()> {
    let Some(mut group) = with_groups(|groups| groups.open.take()) else {
        return run(vec![task?]);
    };
    let outcome = match (task, &group.refusal) {
        (Ok(task), None) => {
            group.tasks.push(task);
            Ok(())
        }
        (Ok(task), Some(refusal)) => {
            let advice = "its group has failed, and has not been ended";
            fail(vec![task], &Error::new(refusal.code, format!("{advice}: {}", refusal.message)))
        }
        (Err(error), _) => {
            let _ =
                fail(take(&mut group.tasks), group.refusal.get_or_insert_with(|| error.clone()));
            Err(error)
        }
    };
    with_groups(|groups| groups.open = Some(group));
    outcome
}

/// Fails and closes the open group, for a function that allfuse lacks.
///
/// PyTorch throws without ending the group, and the program may catch the exception and go on.
pub(crate) fn abandon(error: Error) -> Result<()> {
    if let Some(Group { nested, tasks, .. }) = with_groups(|groups| groups.open.take()) {
        with_groups(|groups| groups.abandoned = vec![error.clone(); nested + 1]);
        let _ = fail(tasks, &error);
    }
    Err(error)
}

pub(crate) fn end() -> Result<()> {
    match with_groups(|groups| groups.open.take()) {
        None => {
            let abandoned = with_groups(|groups| groups.abandoned.pop());
            Err(abandoned.unwrap_or_else(|| Error::usage("no group is open")))
        }
        Some(Group { nested: 0, tasks, refusal }) => refusal.map_or_else(|| run(tasks), Err),
        Some(group) => {
            with_groups(|groups| groups.open = Some(Group { nested: group.nested - 1, ..group }));
            Ok(())
        }
    }
}

/// Runs the open group's launches ahead of its [`end`], unless that will only leave a nested group.
pub(crate) fn launch_early() -> Result<()> {
    streams::launch_all(take_launches())
}

/// Ends the open group without running its launches, which count for nothing.
pub(crate) fn discard() {
    take_launches().into_iter().for_each(Launch::withdraw);
    let why = Error::usage("its group was only simulated");
    let _refused = (submit(Err(why)), end());
}

fn take_launches() -> Vec<Launch> {
    let launch =
        |task: &mut Task| if let Task::Launch(launch) = task { launch.take() } else { None };
    with_groups(|groups| {
        let outermost = groups.open.iter_mut().filter(|group| group.nested == 0);
        outermost.flat_map(|group| &mut group.tasks).filter_map(launch).collect()
    })
}

fn with_groups<T>(change: impl FnOnce(&mut Groups) -> T) -> T {
    GROUPS.with(|groups| change(&mut groups.borrow_mut()))
}

/// Drops the launches and set-ups, and runs only the clean-ups. Returns `error` if it dropped any.
fn fail(tasks: Vec<Task>, error: &Error) -> Result<()> {
    let (mut clean_up, mut outcome) = (Vec::new(), Ok(()));
    for task in tasks {
        match task {
            Task::Launch(_) => outcome = Err(error.clone()),
            Task::SetUp(wait) => {
                wait.abandon(error);
                outcome = Err(error.clone());
            }
            Task::Finalize(_) | Task::Destroy(_) => clean_up.push(task),
        }
    }
    outcome.and(run(clean_up))
}

fn run(tasks: Vec<Task>) -> Result<()> {
    let (mut launches, mut destroyed) = (Vec::new(), Vec::new());
    let (mut waits, mut finalizes) = (Vec::new(), Vec::new());
    for task in tasks {
        match task {
            Task::Launch(launch) => launches.extend(launch),
            Task::SetUp(wait) => waits.push(wait),
            Task::Finalize(wait) => finalizes.push(wait),
            Task::Destroy(lifetime) => destroyed.push(lifetime),
        }
    }
    let launched = streams::launch_all(launches);
    waits.extend(finalizes);
    let waited = wait::run_all(waits);
    destroyed.iter().for_each(|lifetime| await_end(lifetime));
    launched.and(waited)
}

/// Waits for a communicator's work. A fault has been printed, and must not stop the clean-up.
fn await_end(lifetime: &Lifetime) {
    lifetime.settle();
    let _ = lifetime.comm().map(|comm| comm.finalize(&|| lifetime.is_aborted()));
}
