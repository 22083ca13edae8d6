//! Releasing a communicator's memory for a while.

use allfuse::{Bootstrap, Communicator, TransportKind};

use super::Out;
use super::twins::has_begun;
use crate::error::{Error, Result};
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::nvidia::{self, call};
use crate::wait::Wait;

const SUSPEND_MEM: i32 = 1;

export! {
    fn ncclCommSuspend(comm: Handle, flags: i32) [comm] {
        if flags & SUSPEND_MEM == 0 {
            return comm.get().map(drop);
        }
        comm.get()?;
        // SAFETY: a handle that allfuse serves beside NVIDIA's NCCL is one of that library's.
        let theirs = nvidia::loaded().map_or(Ok(()), |nvidia| unsafe { call!(nvidia, ncclCommSuspend(comm, flags)) });
        has_begun(theirs.clone())?;
        submit(comm, false, Communicator::suspend_together).and(theirs)
    }

    fn ncclCommResume(comm: Handle) [comm] {
        comm.get()?;
        // SAFETY: as above.
        let theirs = nvidia::loaded().map_or(Ok(()), |nvidia| unsafe { call!(nvidia, ncclCommResume(comm)) });
        has_begun(theirs.clone())?;
        submit(comm, true, Communicator::resume).and(theirs)
    }

    fn ncclCommMemStats(comm: Handle, statistic: u32, value: Out<u64>) [comm] {
        let comm = comm.get()?;
        let communicator = comm.communicator();
        let is_on_gpu = communicator.transport().kind == TransportKind::Peer;
        let bytes = if is_on_gpu { communicator.workspace_bytes() as u64 } else { 0 };
        // What can be suspended, whether it is, what stays, and the total.
        let values = [bytes, communicator.is_suspended().into(), 0, bytes];
        let unknown = || Error::argument(format!("{statistic} is no ncclCommMemStat_t"));
        value.set("value", *values.get(statistic as usize).ok_or_else(unknown)?).map(drop)
    }
}

/// Submits a step that all ranks take, and that the communicator must be suspended for, or awake.
fn submit(
    comm: Handle,
    must_be_suspended: bool,
    step: fn(&mut Communicator, &mut dyn Bootstrap) -> allfuse::Result<()>,
) -> Result<()> {
    group::submit(comm.lifetime().and_then(|lifetime| {
        let comm = lifetime.ready()?;
        comm.check_usable()?;
        Ok(Task::SetUp(Wait::new([lifetime], move |is_cancelled| {
            let is_suspended = comm.communicator().is_suspended();
            match (is_suspended, must_be_suspended) {
                (true, false) => Err(Error::usage("the communicator is suspended already")),
                (false, true) => Err(Error::usage("the communicator is not suspended")),
                _ => comm.together(is_cancelled, step),
            }
        })))
    }))
}
