//! The collectives, and groups of them.

use std::ffi::c_void;

use allfuse::{DeviceAddress, RawStream};

use super::index;
use crate::collective::{Buffers, Collective, DataType, RedOp, Reduction};
use crate::error::Result;
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::launch::Launch;

type Pointer = *mut c_void;

export! {
    fn ncclAllReduce(
        input: Pointer, output: Pointer, count: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Pointer,
    ) {
        let collective = |_| Reduction::new(count, datatype, op).map(Collective::AllReduce);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, input, output, stream, collective) }
    }

    fn ncclReduce(
        input: Pointer, output: Pointer, count: usize, datatype: DataType, op: RedOp, root: i32,
        comm: Handle, stream: Pointer,
    ) {
        let collective = |ranks| {
            Ok(Collective::Reduce(Reduction::new(count, datatype, op)?, index("root", root, ranks)?))
        };
        // SAFETY: the caller's promise.
        unsafe { submit(comm, input, output, stream, collective) }
    }

    fn ncclReduceScatter(
        input: Pointer, output: Pointer, count: usize, datatype: DataType, op: RedOp,
        comm: Handle, stream: Pointer,
    ) {
        let collective = |_| Reduction::new(count, datatype, op).map(Collective::ReduceScatter);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, input, output, stream, collective) }
    }

    fn ncclAllGather(
        input: Pointer, output: Pointer, count: usize, datatype: DataType,
        comm: Handle, stream: Pointer,
    ) {
        let collective = |_| Ok(Collective::AllGather { bytes: datatype.bytes(count)? });
        // SAFETY: the caller's promise.
        unsafe { submit(comm, input, output, stream, collective) }
    }

    fn ncclBroadcast(
        input: Pointer, output: Pointer, count: usize, datatype: DataType, root: i32,
        comm: Handle, stream: Pointer,
    ) {
        // SAFETY: the caller's promise.
        unsafe { submit(comm, input, output, stream, broadcast(count, datatype, root)) }
    }

    fn ncclBcast(
        buffer: Pointer, count: usize, datatype: DataType, root: i32, comm: Handle, stream: Pointer,
    ) {
        // SAFETY: the caller's promise.
        unsafe { submit(comm, buffer, buffer, stream, broadcast(count, datatype, root)) }
    }

    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        group::end()
    }
}

fn broadcast(count: usize, datatype: DataType, root: i32) -> impl Fn(usize) -> Result<Collective> {
    move |ranks| {
        let (bytes, root) = (datatype.bytes(count)?, index("root", root, ranks)?);
        Ok(Collective::Broadcast { bytes, root })
    }
}

/// Checks a call, and runs it or adds it to the open group. `collective` gets the number of ranks.
///
/// # Safety
/// As for [`Launch::new`].
unsafe fn submit(
    comm: Handle,
    input: Pointer,
    output: Pointer,
    stream: Pointer,
    collective: impl FnOnce(usize) -> Result<Collective>,
) -> Result<()> {
    let address = |pointer: Pointer| pointer.expose_provenance() as DeviceAddress;
    let buffers = Buffers { input: address(input), output: address(output) };
    let stream = RawStream::new(stream);
    group::submit(comm.lifetime().and_then(|lifetime| {
        // SAFETY: the caller's promise.
        let skip =
            |_: &_| lifetime.comm().into_iter().for_each(|comm| unsafe { comm.skip(stream) });
        let comm = lifetime.ready().inspect_err(skip)?;
        let collective = collective(comm.world_size());
        // SAFETY: the caller's promise.
        unsafe { Launch::new(comm, collective, buffers, stream) }.map(Task::Launch)
    }))
}
