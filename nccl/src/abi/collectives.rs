//! The collectives that all ranks take part in at once, and groups.

use allfuse::{Call, RawStream, Shape};

use super::operations::RedOp;
use super::twins::has_begun;
use super::types::DataType;
use super::{Buffer, Stream, index};
use crate::comm::Comm;
use crate::error::Result;
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::launch::{Launch, Work};
use crate::nvidia::{self, call};

export_with_config! {
    fn ncclAllReduce | ncclAllReduceConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let call = |comm: &Comm| {
            op.reduce(comm, datatype, |dtype, op| Call::flat_all_reduce(count, dtype, op, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, config, call) }
    }

    fn ncclReduce | ncclReduceConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, op: RedOp, root: i32,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let call = |comm: &Comm| {
            let root = index("root", root, comm.world_size())?;
            op.reduce(comm, datatype, |dtype, op| Call::reduce(count, dtype, op, root, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, config, call) }
    }

    fn ncclReduceScatter | ncclReduceScatterConfig(
        input: Buffer, output: Buffer, share: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let call = |comm: &Comm| {
            let shape = |dtype| Shape::new(comm.world_size(), share, dtype);
            op.reduce(comm, datatype, |dtype, op| Call::reduce_scatter(shape(dtype), op, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, share, stream, config, call) }
    }

    fn ncclAllGather | ncclAllGatherConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let call = |_: &Comm| Ok(Call::all_gather(datatype.bytes(count)?, input, output));
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, config, call) }
    }

    fn ncclBroadcast | ncclBroadcastConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, root: i32,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let call = |comm: &Comm| broadcast(comm, datatype.bytes(count)?, root, input, output);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, config, call) }
    }
}

export! {
    fn ncclBcast(
        buffer: Buffer, count: usize, datatype: DataType, root: i32, comm: Handle, stream: Stream,
    ) [comm] {
        let call = |comm: &Comm| broadcast(comm, datatype.bytes(count)?, root, buffer, buffer);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, Ok(()), call) }
    }

    fn ncclGroupStart() {
        group::start();
        // SAFETY: the function has no arguments.
        nvidia::loaded().map_or(Ok(()), |nvidia| unsafe { call!(nvidia, ncclGroupStart()) })
    }

    // NVIDIA's group may launch from a thread of its own, so only ours can go first on every rank. The rest
    // of ours follows, because it may adopt the communicators that NVIDIA's makes.
    fn ncclGroupEnd() {
        let Some(nvidia) = nvidia::loaded() else { return group::end() };
        let launched = group::launch_early();
        // SAFETY: the function has no arguments.
        let theirs = unsafe { call!(nvidia, ncclGroupEnd()) };
        if let Err(error) = has_begun(theirs.clone()) {
            let _ = group::submit(Err(error));
        }
        launched.and(group::end()).and(theirs)
    }
}

fn broadcast(comm: &Comm, bytes: usize, root: i32, input: Buffer, output: Buffer) -> Result<Call> {
    Ok(Call::broadcast(bytes, index("root", root, comm.world_size())?, input, output))
}

/// Checks a call, and runs it or adds it to the open group.
///
/// A refused call counts as skipped. With a `count` of 0 nothing is launched, because NCCL does not
/// wait for the other ranks then.
///
/// # Safety
/// The buffers and the stream are as [`Launch::new`] demands.
unsafe fn submit(
    comm: Handle,
    count: usize,
    stream: Stream,
    config: Result<()>,
    call: impl FnOnce(&Comm) -> Result<Call>,
) -> Result<()> {
    let stream = RawStream::new(stream);
    group::submit(comm.lifetime().and_then(|lifetime| {
        let launch = lifetime.ready().and_then(|comm| {
            let call = config.and(call(&comm))?;
            comm.check_usable()?;
            comm.communicator().check(&call)?;
            // SAFETY: the caller's promise, and the check above.
            Ok((count > 0).then(|| unsafe { Launch::new(comm, Work::Calls(vec![call]), stream) }))
        });
        if let (Err(_), Some(comm)) = (&launch, lifetime.comm()) {
            // SAFETY: the caller's promise.
            unsafe { comm.skip(stream) };
        }
        launch.map(Task::Launch)
    }))
}
