//! A call in two halves, between which the caller queues other work.

use std::ops::Range;

use allfuse_kernels::abi::copies::is_staged;

use super::Communicator;
use super::copied::{Band, Copied};
use super::pending::Tally;
use crate::copies::Landing;
use crate::plan::Choice;
use crate::{Call, Collective, DeviceAddress, Pattern, Plan, RawStream, Result, Shape, Strategy};

/// A call that has been [begun](Communicator::begin). Dropping it finishes it.
#[derive(derive_more::Debug)]
#[debug("Flight(rows {:?})", band.rows)]
#[must_use = "dropping it finishes the call at once"]
pub struct Flight<'a> {
    /// `None` once it has been finished.
    copied: Option<Copied<'a>>,
    band: Band,
    /// `None` if there are no rows.
    landing: Option<Landing>,
}

impl Communicator {
    /// Whether set-up has readied the [copy engines](crate::Config::copy_engines). If they were asked
    /// for in vain, set-up has logged why, and [`begin`](Self::begin) says it. Every rank gives the same answer.
    pub fn has_copy_engines(&self) -> bool {
        self.pending.copier.is_ok()
    }

    /// The scratch memory that [`begin`](Self::begin) needs for a call or a band of this shape: about
    /// an addend for each peer, and one more with experts, strides or the INT8 wire.
    pub fn scratch_bytes(&self, pattern: Pattern, shape: Shape) -> usize {
        let addends = self.world_size() - 1 + usize::from(is_staged(pattern.0));
        let bytes = shape.tokens.saturating_mul(shape.hidden).saturating_mul(shape.dtype.bytes());
        let for_states = self.pending.copier.as_ref().map_or(0, |copier| copier.states_bytes);
        addends.saturating_mul(bytes).saturating_add(for_states)
    }

    /// How to cut a batch so that each band's call hides behind the next band's GEMMs. There is only
    /// one band where that would lose, or without copy engines: make an ordinary call then. Every rank
    /// gives the same answer.
    pub fn bands(&self, shape: Shape) -> Vec<Range<usize>> {
        /// GEMMs work in tiles of this many rows.
        const TILE: usize = 128;
        let work = self.work(&Call::all_reduce(shape, 0, 0));
        let is_cut = work.is_ok_and(|work| self.engine.limits.is_worth_cutting(work, shape.tokens));
        let length = if is_cut { (shape.tokens / 2).next_multiple_of(TILE) } else { shape.tokens };
        let starts = (0..shape.tokens.max(1)).step_by(length.max(1));
        starts.take(2).map(|start| start..if start > 0 { shape.tokens } else { length }).collect()
    }

    /// The plan that [`begin`](Self::begin) would use. It does not check the call's addresses.
    pub fn plan_of_halves(&self, call: &Call) -> Result<Plan> {
        if let Err(cause) = &self.pending.copier {
            return Err(call.recipe().refusal(format!("two halves need copy engines: {cause}")));
        }
        let reason = match self.engine.limits.plan_halves(self.work(call)?) {
            _ if call.collective() != Collective::AllReduce => {
                "only the all-reduce of rows has two halves"
            }
            _ if !matches!(call.options.choice, Choice::Strategy(Strategy::Auto)) => {
                "a call in two halves takes no plan and no strategy"
            }
            Some(plan) => return Ok(plan),
            None => "a row needs more blocks at once than every rank's GPU holds",
        };
        Err(call.recipe().refusal(reason))
    }

    /// Starts the exchange of an all-reduce of rows, plain or fused, on the copy engines. The stream
    /// goes on at once, and the call holds no SM until it is [finished](Flight::finish). Its results
    /// have the bits of an ordinary [`launch`](Self::launch).
    ///
    /// Up to 64 calls can be in flight, with ordinary ones between them. All ranks must begin and finish
    /// them at the same points among their calls. A graph must hold both halves.
    ///
    /// # Errors
    /// As for `launch`; without [copy engines](Self::has_copy_engines); if the call has a plan or a
    /// strategy; and if `scratch` is shorter than [`scratch_bytes`](Self::scratch_bytes), is not aligned
    /// to 16 bytes, or overlaps one of the call's tensors.
    ///
    /// # Safety
    /// As for `launch`, from now until the second half has run. `scratch` counts as one more output.
    /// If the flight is forgotten, the call has run only once the communicator [is idle](Self::is_idle).
    pub unsafe fn begin(
        &self,
        call: &Call,
        scratch: Range<DeviceAddress>,
        stream: RawStream,
    ) -> Result<Flight<'_>> {
        // SAFETY: the caller's promise.
        unsafe { self.begin_band(call, 0..call.recipe().extent.shape().tokens, scratch, stream) }
    }

    /// As [`begin`](Self::begin), for only some of the call's tokens. Bands that cover all tokens write
    /// the outputs of one call, in any layout of its scales.
    ///
    /// # Safety
    /// As for `begin`, for those rows of the tensors that have one for each token.
    pub unsafe fn begin_band(
        &self,
        call: &Call,
        tokens: Range<usize>,
        scratch: Range<DeviceAddress>,
        stream: RawStream,
    ) -> Result<Flight<'_>> {
        // SAFETY: the caller's promise.
        unsafe {
            self.try_begin(call, tokens, scratch, stream).inspect_err(|_| self.skip_on(stream))
        }
    }

    unsafe fn try_begin(
        &self,
        call: &Call,
        tokens: Range<usize>,
        scratch: Range<DeviceAddress>,
        stream: RawStream,
    ) -> Result<Flight<'_>> {
        self.check_ready()?;
        self.plan_of_halves(call)?;
        self.check_band(call, &tokens, &scratch)?;
        let copier = self.pending.copier.as_ref().expect("a plan of halves has its copier");
        let narrowed = call.narrowed(tokens.clone());
        let plan = self.plan_of_halves(&narrowed)?;
        // Stages find their operands by a token's index in the whole call. A plain sum has no rows.
        let has_rows = call.pattern() != Pattern::all_reduce();
        let call = if has_rows { *call } else { narrowed };
        let work = self.work(&call)?;
        let rows = tokens.start as u32..tokens.end as u32;
        let rows = if has_rows { rows } else { 0..work.tiling(plan).rows };
        let mut flight =
            Flight { copied: None, band: Band { rows, scratch: scratch.start }, landing: None };
        // The handshake compares neither the band's place, nor the refusals as they are now.
        let position = [tokens.start as u32, self.refusals.lock().digest.into_bits()];
        let start = |number, tally: &mut Tally| {
            copier.lanes.lock().check_room()?;
            // SAFETY: the caller's promise.
            unsafe { copier.lanes.lock().check_stream(stream) }?;
            let (header, _) = self.engine.header(number, narrowed.recipe(), plan, None);
            let copied = Copied { communicator: self, copier, call, work, plan, header, stream };
            // SAFETY: the caller's promise, and the checks above.
            let landing = (!tokens.is_empty())
                .then(|| unsafe { copied.start(&flight.band, position, tally) });
            (flight.landing, flight.copied) = (landing.transpose()?, Some(copied));
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.add_call(stream, start) }.map(|()| flight)
    }

    fn check_band(
        &self,
        call: &Call,
        tokens: &Range<usize>,
        scratch: &Range<DeviceAddress>,
    ) -> Result<()> {
        call.check(self.rank_info())?;
        let shape = call.recipe().extent.shape();
        let needed = self.scratch_bytes(call.pattern(), Shape { tokens: tokens.len(), ..shape });
        let lent = scratch.end.saturating_sub(scratch.start);
        let reason = if tokens.start > tokens.end || tokens.end > shape.tokens {
            format!("the band {tokens:?} does not lie within its {} tokens", shape.tokens)
        } else if tokens.is_empty() {
            return Ok(());
        } else if lent < needed as u64 {
            format!("its scratch has {lent} bytes, and needs {needed}")
        } else {
            return call.check_scratch(scratch.start, needed, self.rank_info());
        };
        Err(call.recipe().refusal(reason))
    }
}

impl Flight<'_> {
    /// Queues the second half on the stream of the first: it waits for the peers, adds, and runs the
    /// epilogue.
    ///
    /// # Errors
    /// The communicator's [`Fault`](crate::Fault), if it has one by now: the outputs then become NaN.
    /// A call that cannot be finished, as after the start of a capture, aborts the rank.
    pub fn finish(mut self) -> Result<()> {
        self.queue_second_half()
    }

    fn queue_second_half(&mut self) -> Result<()> {
        let Some(copied) = self.copied.take() else { return Ok(()) };
        // SAFETY: the promise of `begin`.
        let queued = unsafe {
            copied.communicator.pending.add(copied.stream, |tally| {
                copied.shake_hands(tally)?;
                self.landing.take().map_or(Ok(()), |landing| copied.add(&self.band, landing, tally))
            })
        };
        queued.inspect_err(|_| copied.stop_copies())?;
        copied.communicator.status()
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        // After any error the communicator has a fault, which its status shows.
        _ = self.queue_second_half();
    }
}
