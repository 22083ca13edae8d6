//! Putting a group's calls on the client's streams.

use std::sync::Arc;

use allfuse::RawStream;
use itertools::Itertools;

use crate::backend::Streams;
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::launch::{self, Launch};
use crate::lockstep::in_lockstep;
use crate::wait::side_by_side;

pub(crate) fn launch_all(mut launches: Vec<Launch>) -> Result<()> {
    // Most calls come alone, and need none of the rest.
    if launches.len() <= 1 {
        return launches.pop().map_or(Ok(()), Launch::run);
    }
    let named = Vec::from_iter(launches.iter().map(|call| (Arc::clone(&call.comm), call.stream)));
    let mut launches = launch::join(launches);
    // For each rank, the stream of each of its launches, in the order in which it runs them.
    let mut ranks = Vec::<(Arc<Comm>, Vec<RawStream>)>::new();
    for Launch { comm, stream, .. } in &launches {
        match ranks.iter_mut().find(|(rank, _)| Arc::ptr_eq(rank, comm)) {
            Some((_, streams)) => streams.push(*stream),
            None => ranks.push((Arc::clone(comm), vec![*stream])),
        }
    }
    // Joined calls have left their own streams, which belong between the first launch and the last.
    for (comm, streams) in &mut ranks {
        let last = streams[streams.len() - 1];
        let own = named.iter().filter(|(rank, _)| Arc::ptr_eq(rank, comm));
        streams.extend(own.map(|&(_, stream)| stream).chain([last]));
    }
    let (mut on_gpus, mut emulated) = (Vec::new(), Vec::<Vec<_>>::new());
    for (comm, streams) in &ranks {
        match comm.device.streams() {
            Some(gpu) => on_gpus.push((gpu, streams)),
            None => emulated
                .push(launches.extract_if(.., |call| Arc::ptr_eq(&call.comm, comm)).collect()),
        }
    }
    // SAFETY: each `Launch::new` was promised a live stream of its rank's GPU.
    on_gpus.iter().try_for_each(|&(gpu, streams)| unsafe { fork(gpu, streams) })?;
    let rank_and_stream =
        |call: &Launch| (Arc::as_ptr(&call.comm), (call.comm.device.ordinal(), call.stream));
    // Launches stay on this thread, because the client may have named its per-thread stream.
    in_lockstep(launches, rank_and_stream).into_iter().try_for_each(Launch::run)?;
    // SAFETY: as for `fork` above.
    on_gpus.iter().try_for_each(|&(gpu, streams)| unsafe { join(gpu, streams) })?;
    side_by_side(emulated, |calls| calls.into_iter().try_for_each(Launch::run))
}

/// As in NCCL, no call starts before the earlier work of all the streams is done.
///
/// # Safety
/// The streams are live, and of that GPU.
unsafe fn fork(gpu: &dyn Streams, streams: &[RawStream]) -> Result<()> {
    let first = streams[0];
    for other in others(streams, first) {
        // SAFETY: the caller's promise.
        if unsafe { gpu.capture(other)? != gpu.capture(first)? } {
            let rule = "must all be in the same capture, or in none";
            return Err(Error::usage(format!("the streams of a rank's calls in one group {rule}")));
        }
        // SAFETY: the caller's promise.
        unsafe { gpu.order(other, first) }?;
    }
    Ok(())
}

/// As in NCCL, no stream goes on before all the calls are done.
///
/// # Safety
/// As for [`fork`].
unsafe fn join(gpu: &dyn Streams, streams: &[RawStream]) -> Result<()> {
    let last = streams[streams.len() - 1];
    // SAFETY: the caller's promise.
    others(streams, last).try_for_each(|other| unsafe { gpu.order(last, other) })
}

/// Each stream but `except`, once.
fn others(streams: &[RawStream], except: RawStream) -> impl Iterator<Item = RawStream> {
    streams.iter().copied().filter(move |&stream| stream != except).unique()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    type Step = unsafe fn(&dyn Streams, &[RawStream]) -> Result<()>;

    /// Streams are numbers, and those from 10 on are being captured.
    #[derive(Default)]
    struct Log(RefCell<Vec<(usize, usize)>>);

    impl Streams for Log {
        unsafe fn capture(&self, stream: RawStream) -> Result<Option<u64>> {
            Ok((stream.as_ptr().addr() >= 10).then_some(1))
        }

        unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()> {
            self.0.borrow_mut().push((earlier.as_ptr().addr(), later.as_ptr().addr()));
            Ok(())
        }
    }

    fn edges(step: Step, streams: &[usize]) -> Result<Vec<(usize, usize)>> {
        let stream = |&number| RawStream::new(std::ptr::without_provenance_mut::<u8>(number));
        let log = Log::default();
        // SAFETY: the log touches no stream.
        unsafe { step(&log, &Vec::from_iter(streams.iter().map(stream))) }.map(|()| log.0.take())
    }

    #[test]
    fn the_first_call_follows_every_stream_and_every_stream_the_last() {
        assert_eq!(edges(fork, &[1, 2, 3, 2]).unwrap(), [(2, 1), (3, 1)]);
        assert_eq!(edges(join, &[1, 2, 3, 2]).unwrap(), [(2, 1), (2, 3)]);
        assert_eq!([fork as Step, join].map(|step| edges(step, &[4, 4]).unwrap()), [[], []]);
    }

    #[test]
    fn captured_and_eager_streams_do_not_mix() {
        assert!(edges(fork, &[1, 10]).unwrap_err().message.contains("same capture"));
    }
}
