//! Send and receive, and the collectives that are made of them.

use allfuse::{Messages, RawStream};

use super::types::DataType;
use super::{Buffer, Stream, index};
use crate::error::Result;
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::launch::{Launch, Work};

export! {
    fn ncclSend(
        from: Buffer, count: usize, datatype: DataType, peer: i32, comm: Handle, stream: Stream,
    ) [comm] {
        let list = |messages: Messages, bytes, peer| messages.send(peer, from, bytes);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, datatype.bytes(count), Named::Peer(peer), stream, list) }
    }

    fn ncclRecv(
        to: Buffer, count: usize, datatype: DataType, peer: i32, comm: Handle, stream: Stream,
    ) [comm] {
        let list = |messages: Messages, bytes, peer| messages.receive(peer, to, bytes);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, datatype.bytes(count), Named::Peer(peer), stream, list) }
    }
}

export_with_config! {
    fn ncclAlltoAll | ncclAlltoAllConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let list = |messages: Messages, bytes, _| messages.all_to_all(bytes, input, output);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, config.and(datatype.bytes(count)), Named::Root(0), stream, list) }
    }

    fn ncclGather | ncclGatherConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, root: i32,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let list = |messages: Messages, bytes, root| messages.gather(bytes, root, input, output);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, config.and(datatype.bytes(count)), Named::Root(root), stream, list) }
    }

    fn ncclScatter | ncclScatterConfig(
        input: Buffer, output: Buffer, count: usize, datatype: DataType, root: i32,
        comm: Handle, stream: Stream,
    ) [comm] |config| {
        let list = |messages: Messages, bytes, root| messages.scatter(bytes, root, input, output);
        // SAFETY: the caller's promise.
        unsafe { submit(comm, config.and(datatype.bytes(count)), Named::Root(root), stream, list) }
    }
}

/// The rank that a function names: the other end of a message, or the root of a collective.
#[derive(Clone, Copy)]
enum Named {
    Peer(i32),
    Root(i32),
}

/// Checks the messages that `list` makes of a size and a rank, and runs them or adds them to the open group.
///
/// Refused messages count as skipped. As in NCCL, an empty collective is left out, but an empty
/// receive waits for its send.
///
/// # Safety
/// As for [`Launch::new`].
unsafe fn submit(
    comm: Handle,
    bytes: Result<usize>,
    named: Named,
    stream: Stream,
    list: impl FnOnce(Messages, usize, usize) -> Messages,
) -> Result<()> {
    group::submit(comm.get().and_then(|comm| {
        let rank = match named {
            Named::Peer(peer) => index("peer", peer, comm.world_size()),
            Named::Root(root) => index("root", root, comm.world_size()),
        }?;
        let messages = list(comm.communicator().messages(), bytes.clone().unwrap_or(0), rank);
        let checked =
            comm.check_usable().and_then(|()| Ok(comm.communicator().check_messages(&messages)?));
        if matches!((named, &bytes), (Named::Root(_), Ok(0))) {
            return checked.map(|()| Task::Launch(None));
        }
        // SAFETY: the caller's promise.
        let launch = unsafe { Launch::new(comm, Work::Messages(messages), RawStream::new(stream)) };
        bytes.and(checked).map(|()| Task::Launch(Some(launch)))
    }))
}
