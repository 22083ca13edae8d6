//! The capture that a stream is in.

use std::ptr::{null, null_mut};

use super::driver::*;
use crate::Result;

/// A stream's capture, at one moment.
pub(super) struct Capture {
    pub id: u64,
    pub graph: CUgraph,
    /// What the stream's next node will depend on.
    pub frontier: Vec<CUgraphNode>,
}

impl Capture {
    /// `None` if the stream is not capturing, or its capture has failed and refuses launches.
    ///
    /// # Safety
    /// `stream` is a live stream of the current context.
    pub(super) unsafe fn of(driver: &Driver, stream: CUstream) -> Result<Option<Self>> {
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        let (mut nodes, mut edges, mut count) = (null(), null(), 0);
        // SAFETY: the caller's promise. The driver's list of nodes lasts until its next call.
        unsafe {
            driver.cuStreamGetCaptureInfo(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count,
            )?;
            if status != CU_STREAM_CAPTURE_STATUS_ACTIVE {
                return Ok(None);
            }
            let frontier = (0..count).map(|index| *nodes.add(index)).collect();
            Ok(Some(Self { id, graph, frontier }))
        }
    }
}
