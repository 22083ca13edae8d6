//! Tracks and orders a rank's calls across streams and graphs, by numbering them as they are queued.

use std::sync::Arc;

use super::calls::Calls;
use super::stream::{Streams, Task};
use crate::platform::{Order, Timeline};
use crate::{RawStream, Result};

pub(super) struct CpuTimeline {
    pub streams: Streams,
    pub calls: Arc<Calls>,
}

impl Timeline for CpuTimeline {
    unsafe fn add(
        &mut self,
        stream: RawStream,
        call: &mut dyn FnMut(bool) -> Result<()>,
    ) -> Result<()> {
        let stream = self.streams.find(stream)?;
        let is_captured = stream.is_capturing();
        if !is_captured && self.calls.order == Order::OfStreams {
            return call(false);
        }
        stream.submit(Task::QueueCall(Arc::clone(&self.calls)));
        let launched = call(is_captured);
        stream.submit(Task::EndCall(Arc::clone(&self.calls)));
        launched
    }

    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // Another device's stream is refused, and that refusal is counted too.
        let capture = self.streams.find(stream).ok().and_then(|stream| stream.capture());
        Ok(capture.map(|capture| Arc::as_ptr(&capture).addr() as u64))
    }

    fn has_graphs(&self) -> bool {
        Arc::strong_count(&self.calls) > 1
    }

    fn is_idle(&mut self) -> Result<bool> {
        let is_idle = self.calls.have_all_ended();
        self.streams.check().map(|()| is_idle)
    }
}
