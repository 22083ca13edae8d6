//! Events by which one stream waits for another, and follows it into a capture.

use std::sync::Arc;

use super::stream::{Capture, Mark, Streams, Task};
use crate::platform::Signal;
use crate::{RawStream, Result};

pub(super) struct CpuSignal {
    pub streams: Streams,
    /// The latest record, and the capture that holds it.
    pub latest: Option<(Arc<Mark>, Option<Arc<Capture>>)>,
}

impl Signal for CpuSignal {
    unsafe fn record(&mut self, stream: RawStream) -> Result<()> {
        let (stream, mark) = (self.streams.find(stream)?, Arc::<Mark>::default());
        stream.submit(Task::QueueRecord(Arc::clone(&mark)));
        self.latest = Some((mark, stream.capture()));
        Ok(())
    }

    unsafe fn hold(&self, stream: RawStream) -> Result<()> {
        let (stream, Some((mark, capture))) = (self.streams.find(stream)?, &self.latest) else {
            return Ok(());
        };
        capture.iter().for_each(|capture| stream.join(capture));
        stream.submit(Task::QueueWait(Arc::clone(mark)));
        Ok(())
    }
}
