//! A rank's two lanes, and the events that tie them to the caller's stream.

use std::array::from_fn;
use std::sync::Arc;

use super::gates::Map;
use super::{SLOTS, Transfer};
use crate::platform::sharing::Window;
use crate::platform::{Order, Platform, Queue, Shared, Signal, Timeline};
use crate::{Error, RawStream, Result};

/// The most calls between their two halves.
const MOST_IN_FLIGHT: usize = 64;
/// An ordinary call may come on top of those, with two chunks under way.
const LANDINGS: usize = MOST_IN_FLIGHT + 2;

pub(crate) struct Lanes {
    map: Map,
    slots: Window,
    /// The sending lane and the receiving one.
    queues: [Arc<dyn Queue>; 2],
    /// A graph's copies do not run on the lanes' streams, so these put them in line with the others.
    timelines: [Box<dyn Timeline>; 2],
    handover: Box<dyn Signal>,
    /// For each slot: the end of its last piece's receipt, and whether a transfer in flight recorded it.
    receipts: [(Box<dyn Signal>, bool); SLOTS],
    /// The ends of the transfers in flight, and whether each is taken.
    landings: Vec<(Box<dyn Signal>, bool)>,
    /// Whether the transfers in flight are being captured.
    are_captured: bool,
}

/// The end of a transfer, which its stream has yet to wait for.
#[must_use]
pub(crate) struct Landing(usize);

impl Lanes {
    pub(crate) fn new(
        platform: &dyn Platform,
        map: Map,
        slots: Window,
        needed_by_replays: &Shared,
    ) -> Result<Self> {
        let timeline = || platform.timeline(Order::OfIssue, Arc::clone(needed_by_replays));
        let signals = (0..SLOTS + LANDINGS).map(|_| Ok((platform.signal()?, false)));
        let mut landings = signals.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            map,
            slots,
            queues: [platform.create_queue()?, platform.create_queue()?],
            timelines: [timeline()?, timeline()?],
            handover: platform.signal()?,
            receipts: from_fn(|_| landings.swap_remove(0)),
            landings,
            are_captured: false,
        })
    }

    /// Refuses one more call in two halves.
    pub(crate) fn check_room(&self) -> Result<()> {
        let reason = "at most 64 calls can be in flight";
        (self.in_flight() < MOST_IN_FLIGHT).then_some(()).ok_or(Error::StreamMisuse { reason })
    }

    /// Refuses a stream that the lanes cannot follow: they stay in a capture until it ends.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    pub(crate) unsafe fn check_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the lanes are live.
        let capture_of = |stream| unsafe { self.timelines[0].capture_of(stream) };
        let (of_caller, of_lanes) = (capture_of(stream)?, capture_of(self.queues[0].raw())?);
        let reason = if of_lanes.is_some() && of_lanes != of_caller {
            "the copy engines are part of another stream's capture until that ends"
        } else if self.in_flight() > 0 && of_caller.is_some() != self.are_captured {
            "a call is in flight that was begun on the other side of a capture's start or end"
        } else {
            return Ok(());
        };
        Err(Error::StreamMisuse { reason })
    }

    /// Has the lanes run a transfer after the work that is on `stream` now.
    ///
    /// # Safety
    /// `stream` is a live stream of the device. The transfer's memory must stay valid until the lanes
    /// have run it, and the checks above must have allowed it.
    pub(crate) unsafe fn start(
        &mut self,
        transfer: Transfer,
        stream: RawStream,
        is_captured: bool,
    ) -> Result<Landing> {
        if self.in_flight() == 0 {
            self.receipts.iter_mut().for_each(|(_, is_recorded)| *is_recorded = false);
        }
        self.are_captured = is_captured;
        let Self { map, slots, queues: [sender, receiver], handover, receipts, .. } = self;
        let [sends, receives] = &mut self.timelines;
        // SAFETY: the caller's promise, and the lanes are live.
        unsafe {
            handover.record(stream)?;
            handover.hold(sender.raw())?;
            handover.hold(receiver.raw())?;
            // Each wait at a gate comes after this rank's own step that opens the peers' gates. So the
            // ranks cannot deadlock, in whatever order the driver runs a graph's branches.
            let mut queue_pieces = |_| {
                transfer.pieces().try_for_each(|piece| {
                    let (receipt, is_recorded) = &mut receipts[piece.slot];
                    if std::mem::replace(is_recorded, is_captured) {
                        receipt.hold(sender.raw())?;
                    }
                    piece.send(&**sender, *map, *slots)?;
                    handover.record(sender.raw())?;
                    handover.hold(receiver.raw())?;
                    piece.receive(&**receiver, *map, *slots)?;
                    if is_captured { receipt.record(receiver.raw()) } else { Ok(()) }
                })
            };
            sends.add(sender.raw(), &mut |_| receives.add(receiver.raw(), &mut queue_pieces))?;
            let index = self.landings.iter().position(|(_, is_taken)| !is_taken);
            let landing = Landing(index.expect("`check_room` has found one"));
            let (signal, is_taken) = &mut self.landings[landing.0];
            signal.record(receiver.raw())?;
            *is_taken = true;
            Ok(landing)
        }
    }

    /// Has `stream` wait until the transfer has been sent and received.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    pub(crate) unsafe fn join(
        &mut self,
        Landing(index): Landing,
        stream: RawStream,
        is_captured: bool,
    ) -> Result<()> {
        let (signal, is_taken) = &mut self.landings[index];
        *is_taken = false;
        if is_captured != self.are_captured {
            let reason = "a call must be begun and finished within one capture, or outside any";
            return Err(Error::StreamMisuse { reason });
        }
        // SAFETY: the caller's promise.
        unsafe { signal.hold(stream) }
    }

    /// Gives up on the transfers that were never joined. The lanes must be idle.
    pub(crate) fn forget_landings(&mut self) {
        self.landings.iter_mut().for_each(|(_, is_taken)| *is_taken = false);
    }

    /// Whether every transfer has ended, those of graphs too.
    pub(crate) fn are_idle(&mut self) -> Result<bool> {
        Ok(self.timelines[0].is_idle()? && self.timelines[1].is_idle()?)
    }

    fn in_flight(&self) -> usize {
        self.landings.iter().filter(|(_, is_taken)| *is_taken).count()
    }
}
