//! The collectives, and groups of them.

use std::ffi::c_void;

use allfuse::{Call, DeviceAddress, RawStream, Shape};

use super::index;
use super::types::{DataType, RedOp};
use crate::error::Result;
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::launch::Launch;

type Stream = *mut c_void;
/// A `void*`, which Linux's 64-bit C ABIs pass as they do an integer.
type Buffer = DeviceAddress;
const _: () = assert!(size_of::<Buffer>() == size_of::<*mut c_void>());

export! {
    fn ncclAllReduce(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Stream,
    ) {
        let call = |_| Ok(Call::flat_all_reduce(count, datatype.dtype()?, op.op()?, input, output));
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, call) }
    }

    fn ncclReduce(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, op: RedOp, root: i32,
        comm: Handle, stream: Stream,
    ) {
        let call = |ranks| {
            let (dtype, op) = (datatype.dtype()?, op.op()?);
            Ok(Call::reduce(count, dtype, op, index("root", root, ranks)?, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, call) }
    }

    fn ncclReduceScatter(
        input: Buffer, output: Buffer, share: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Stream,
    ) {
        let call = |ranks| {
            let shape = Shape::new(ranks, share, datatype.dtype()?);
            Ok(Call::reduce_scatter(shape, op.op()?, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, share, stream, call) }
    }

    fn ncclAllGather(
        input: Buffer, output: Buffer, count: usize, datatype: DataType,
        comm: Handle, stream: Stream,
    ) {
        let call = |_| Ok(Call::all_gather(datatype.bytes(count)?, input, output));
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, call) }
    }

    fn ncclBroadcast(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, root: i32,
        comm: Handle, stream: Stream,
    ) {
        let call = |ranks| {
            Ok(Call::broadcast(datatype.bytes(count)?, index("root", root, ranks)?, input, output))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, call) }
    }

    fn ncclBcast(
        buffer: Buffer, count: usize, datatype: DataType, root: i32, comm: Handle, stream: Stream,
    ) {
        let call = |ranks| {
            Ok(Call::broadcast(datatype.bytes(count)?, index("root", root, ranks)?, buffer, buffer))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, count, stream, call) }
    }

    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        group::end()
    }
}

/// Checks a call, and runs it or adds it to the open group. `call` gets the number of ranks.
///
/// A refused call counts as skipped. With a `count` of 0 nothing is launched, because NCCL does not
/// wait for the other ranks then.
///
/// # Safety
/// As for [`Launch::new`].
unsafe fn submit(
    comm: Handle,
    count: usize,
    stream: Stream,
    call: impl FnOnce(usize) -> Result<Call>,
) -> Result<()> {
    let stream = RawStream::new(stream);
    group::submit(comm.lifetime().and_then(|lifetime| {
        let launch = lifetime.ready().and_then(|comm| {
            let call = call(comm.world_size())?;
            comm.check_usable()?;
            comm.communicator.check(&call)?;
            // SAFETY: the caller's promise.
            Ok((count > 0).then(|| unsafe { Launch::new(comm, call, stream) }))
        });
        if let (Err(_), Some(comm)) = (&launch, lifetime.comm()) {
            // SAFETY: the caller's promise.
            unsafe { comm.skip(stream) };
        }
        launch.map(Task::Launch)
    }))
}
