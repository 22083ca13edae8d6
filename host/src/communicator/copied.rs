//! The steps of a call whose addends the copy engines exchange.
//!
//! The first half starts the copies. The second shakes hands in a kernel of one block, which has a
//! deadline and compares the ranks' calls as any other does, then waits for the copies, and adds.

use std::ops::Range;
use std::time::Duration;

use allfuse_kernels::abi::args::Args;
use allfuse_kernels::abi::copies::{CopyArgs, Half, is_staged};
use allfuse_kernels::abi::{PACK_BYTES, Pack};

use super::Communicator;
use super::copier::Copier;
use super::engine::Planned;
use super::pending::Tally;
use crate::call::Operand;
use crate::copies::{Landing, Transfer};
use crate::plan::{Choice, Work};
use crate::platform::Order;
use crate::{Call, DeviceAddress, Plan, RawStream, Result, Shape, Strategy};

/// A checked call with a copied plan, and its stream.
///
/// The caller of each step promises what [`Communicator::launch`] demands, and that the band's scratch
/// is large enough and is left alone from its `start` to its `add`.
#[derive(Clone, Copy)]
pub(super) struct Copied<'a> {
    pub communicator: &'a Communicator,
    pub copier: &'a Copier,
    pub call: Call,
    pub work: Work,
    pub plan: Plan,
    /// What the ranks compare. Its first word is the call's number.
    pub header: Pack,
    pub stream: RawStream,
}

/// Some rows of the plan's tiling, and the scratch for their addends.
#[derive(Clone)]
pub(super) struct Band {
    pub rows: Range<u32>,
    pub scratch: DeviceAddress,
}

impl Copied<'_> {
    /// Starts the band's copies, after the work that is on the stream now. `position` tells it from
    /// other bands with the same header.
    pub(super) unsafe fn start(
        &self,
        band: &Band,
        position: [u32; 2],
        tally: &mut Tally,
    ) -> Result<Landing> {
        let Range { start, end } = self.offsets(band);
        let (to, bytes) = (band.scratch + self.copier.states_bytes as u64, end - start);
        let mut from = self.call.address(Operand::Input) + start;
        if is_staged(self.call.pattern().0) {
            // SAFETY: the caller's promise.
            unsafe { self.launch(Half::Stage, band, tally) }?;
            from = to + (self.communicator.world_size() as u64 - 1) * bytes;
        }
        let Pack([number, a, b, c]) = self.header;
        let number = if self.communicator.config.order == Order::OfIssue { 0 } else { number };
        let words = [number, a, b, c, self.call.options.label, position[0], position[1]];
        let name = crc32fast::hash(bytemuck::bytes_of(&words));
        let transfer = Transfer { name, from, to, states: band.scratch, bytes: bytes as usize };
        // SAFETY: the caller's promise.
        let landing =
            unsafe { self.copier.lanes.lock().start(transfer, self.stream, tally.is_captured) };
        landing.inspect_err(|_| self.stop_copies())
    }

    /// Compares the call with the peers', by an all-reduce of nothing that carries its header.
    pub(super) unsafe fn shake_hands(&self, tally: &mut Tally) -> Result<()> {
        let Communicator { engine, memory, .. } = self.communicator;
        let dtype = self.work.module.dtype;
        let mut call = Call::all_reduce(Shape::new(0, dtype.per_pack(), dtype), 0, 0);
        call.options = self.call.options;
        let work = Work::of(call.recipe(), self.communicator.world_size());
        let plan = engine.limits.plan(work, Choice::Strategy(Strategy::Auto))?;
        let is_admitted = engine.needs_admission(work, plan);
        let planned = Planned { is_admitted, work, plan, ..self.planned(&call, tally) };
        let args = Args { call: self.header, ..engine.args(planned, memory.window()) };
        // SAFETY: the caller's promise. The call has no tensors.
        unsafe { engine.launch_with(planned, &args, self.stream) }?;
        tally.blocks += plan.blocks() as u32;
        Ok(())
    }

    /// Waits for the band's copies, then adds and runs the epilogue.
    pub(super) unsafe fn add(
        &self,
        band: &Band,
        landing: Landing,
        tally: &mut Tally,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.copier.lanes.lock().join(landing, self.stream, tally.is_captured)?;
            self.launch(Half::Add, band, tally)
        }
    }

    /// After a failure no stream waits for the copies, so they must end before their memory is reused.
    pub(super) fn stop_copies(&self) {
        self.communicator.engine.monitor.abort();
        // The gates are open now. A context that cannot tell has failed, and runs no copy.
        let are_idle = || self.copier.lanes.lock().are_idle();
        _ = crate::deadline::poll_until(Duration::MAX, are_idle);
    }

    unsafe fn launch(&self, half: Half, band: &Band, tally: &mut Tally) -> Result<()> {
        let Communicator { engine, memory, .. } = self.communicator;
        // The kernel may follow a wait for an event, and not for a kernel.
        let call = self.call.pdl(false);
        let plan = Plan { clusters: self.plan.clusters.min(band.rows.len() as u32), ..self.plan };
        let (planned, offsets) =
            (Planned { plan, ..self.planned(&call, tally) }, self.offsets(band));
        let copies = CopyArgs {
            addends: (band.scratch + self.copier.states_bytes as u64).wrapping_sub(offsets.start),
            stride: offsets.end - offsets.start,
            states: band.scratch,
            first_row: band.rows.start,
            end_row: band.rows.end,
            half,
        };
        let args = Args { call: self.header, copies, ..engine.args(planned, memory.window()) };
        // SAFETY: the caller's promise. Each cluster has a row of the band.
        unsafe { engine.launch_with(planned, &args, self.stream) }?;
        tally.blocks += plan.blocks() as u32;
        Ok(())
    }

    fn planned<'c>(&self, call: &'c Call, tally: &Tally) -> Planned<'c> {
        let (Self { work, plan, header: Pack([number, ..]), .. }, counts_exits) =
            (*self, !tally.is_captured);
        Planned { call, work, plan, number, is_admitted: false, counts_exits }
    }

    /// The band's bytes in a contiguous addend, whose last row may be short.
    fn offsets(&self, band: &Band) -> Range<u64> {
        let row_bytes = u64::from(self.work.tiling(self.plan).row_packs * PACK_BYTES);
        let offset = |row: u32| (u64::from(row) * row_bytes).min(self.work.bytes());
        offset(band.rows.start)..offset(band.rows.end)
    }
}

impl Communicator {
    /// Queues an ordinary call with a copied plan. One chunk of its rows is added while the next is copied.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), whose checks the call has passed.
    pub(super) unsafe fn launch_in_chunks(
        &self,
        call: &Call,
        work: Work,
        plan: Plan,
        stream: RawStream,
    ) -> Result<()> {
        let copier = self.pending.copier.as_ref().expect("a copied plan has its copier");
        let tiling = work.tiling(plan);
        let rows = if work.bytes() == 0 { 0 } else { tiling.rows };
        let length = self.engine.limits.chunk_rows(tiling.row_packs);
        let band = |index: u32| Band {
            rows: index * length..rows.min((index + 1) * length),
            scratch: copier.scratch(index as usize),
        };
        let queue = |number, tally: &mut Tally| {
            // SAFETY: the caller's promise.
            unsafe { copier.lanes.lock().check_stream(stream) }?;
            let (header, _) = self.engine.header(number, call.recipe(), plan, None);
            let copied =
                Copied { communicator: self, copier, call: *call, work, plan, header, stream };
            // SAFETY: the caller's promise. The stream orders a chunk's `start` after the `add` of the
            // one that had its buffer, and `scratch_users` orders the calls.
            let mut queue_chunks = |_| unsafe {
                let (count, mut previous) = (rows.div_ceil(length), None);
                for index in 0..=count {
                    let next =
                        (index < count).then(|| copied.start(&band(index), [index, 0], tally));
                    let next = next.transpose()?;
                    match std::mem::replace(&mut previous, next) {
                        None => copied.shake_hands(tally),
                        Some(landing) => copied.add(&band(index - 1), landing, tally),
                    }
                    .inspect_err(|_| copied.stop_copies())?;
                }
                Ok(())
            };
            // SAFETY: the caller's promise.
            unsafe { copier.scratch_users.lock().add(stream, &mut queue_chunks) }
        };
        // SAFETY: the caller's promise.
        unsafe { self.add_call(stream, queue) }
    }
}
