//! One rank's end of a group.

mod connect;
mod copied;
mod copier;
mod engine;
mod estate;
mod group;
mod halves;
mod lifecycle;
mod pending;
mod private;
mod quiet;
mod refusals;
mod registered;
mod self_test;
mod teardown;
mod transfer;
mod tuning;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use allfuse_kernels::abi::PACK_BYTES;
use parking_lot::Mutex;

pub(crate) use self::engine::entries;
use self::engine::{Engine, Planned};
use self::estate::Estate;
pub use self::halves::Flight;
use self::pending::{Pending, Tally};
use self::refusals::Refusals;
use self::registered::Registry;
use self::self_test::SelfTest;
use self::transfer::Messenger;
use crate::call::Recipe;
use crate::fault::Watcher;
use crate::plan::{Module, Work};
use crate::setup::SharedMemory;
use crate::shape::{Extent, RankInfo};
use crate::{
    Arch, Call, Collective, Config, DType, Device, Error, FaultReport, Monitor, Op, Pattern, Plan,
    RawStream, Result, Shape, Transport, copies,
};

/// The largest tensor: far above any GPU's memory, and small enough to count its tiles in 31 bits.
const MAX_TENSOR_BYTES: u64 = 1 << 39;

/// One rank's end of a group of ranks that reduce together.
///
/// All ranks must launch the same calls in the same order, and replay the same graphs in the same
/// order. A rank runs one call at a time: launch on one stream, order the streams yourself, or have
/// [`Config::issue_order`] do so.
///
/// A missing rank ends in a [`Fault`](crate::Fault), and so do calls that differ in a field of
/// [`CallInfo`](crate::CallInfo). Calls that are alike in all of those are summed, whatever their
/// tensors: if a rank can leave a call out without [`skip`](Self::skip), or two threads can launch in
/// either order, tell the calls apart by their [`label`](Call::label).
///
/// Dropping a communicator aborts its unfinished calls and waits for them to end, but for no peer
/// and no other work. Calls that other work holds up for half a second end after the drop, so keep
/// their tensors until their stream is done. A graph that is replayed afterwards writes NaN.
#[derive(derive_more::Debug)]
#[debug("Communicator(rank {} of {})", self.rank(), self.world_size())]
pub struct Communicator {
    pub(crate) config: Config,
    watcher: Watcher,
    pending: Arc<Pending>,
    /// The drop takes the memory, which may have to outlive it.
    memory: ManuallyDrop<SharedMemory>,
    estate: Arc<Estate>,
    refusals: Mutex<Refusals>,
    messenger: Messenger,
    registry: Registry,
    self_test: SelfTest,
    engine: Engine,
    /// Numbers each launch and refusal, so that ranks can tell if they are out of step. Unlike an epoch it
    /// selects nothing, so a graph may replay it for ever.
    next_call: AtomicU32,
    /// False once the host has seen that a call has run. The device knows sooner.
    awaits_first_call: bool,
}

impl Communicator {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.engine.rank as usize
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.engine.world_size as usize
    }

    /// A random number that all ranks have in common, by which they can sort their communicators alike.
    pub fn id(&self) -> u128 {
        self.engine.tenant.id.communicator
    }

    /// The device that this rank runs on.
    pub fn device(&self) -> &Device {
        &self.engine.stream.device
    }

    /// The memory that this rank holds for the exchange, whatever the number of tokens: on its
    /// device or on the host, as the [`transport`](Self::transport) says. Registered memory comes
    /// on top.
    pub fn workspace_bytes(&self) -> usize {
        let for_copies = if self.has_copy_engines() { copies::WORKSPACE_BYTES } else { 0 };
        self.memory.window().stride as usize - self.registry.range().len() + for_copies
    }

    /// How the ranks reach one another, and which better ways set-up tried in vain.
    pub fn transport(&self) -> &Transport {
        self.memory.transport()
    }

    /// The generation whose code all ranks run: the oldest of their GPUs and their [`Config::arch`].
    pub fn arch(&self) -> Arch {
        self.engine.limits.arch
    }

    /// Whether [`Call::pdl`] has any effect. Before [`Arch::Sm90`] every launch is an ordinary one.
    pub fn has_pdl(&self) -> bool {
        self.engine.has_pdl()
    }

    /// Whether it is between [`suspend`](Self::suspend) and [`resume`](Self::resume).
    pub fn is_suspended(&self) -> bool {
        self.memory.is_suspended()
    }

    /// Whether an all-reduce of rows, plain or fused, can have this shape. Every rank gives the same answer.
    pub fn supports(&self, shape: Shape) -> bool {
        self.check_shape(shape).is_ok()
    }

    /// Whether [`Call::flat_all_reduce`] can take this many elements. For any other call,
    /// [`plan`](Self::plan) says whether it is supported, and why not.
    pub fn supports_flat(&self, count: usize, dtype: DType) -> bool {
        self.check_recipe(Call::flat_all_reduce(count, dtype, Op::Sum, 0, 0).recipe()).is_ok()
    }

    /// The rows that are this rank's in a reduce-scatter or a sharded norm. Ranks take
    /// `ceil(rows / world_size)` each in their order, so the last may have fewer, or none.
    pub fn share(&self, rows: usize) -> Range<usize> {
        self.rank_info().share(rows)
    }

    /// The plan that [`launch`](Self::launch) would use. It does not check the call's addresses.
    pub fn plan(&self, call: &Call) -> Result<Plan> {
        self.engine.limits.plan(self.work(call)?, call.options.choice)
    }

    /// Every plan that the call could use. Their results are identical, bit for bit.
    pub fn plans(&self, call: &Call) -> Result<Vec<Plan>> {
        Ok(self.engine.limits.plans(self.work(call)?).collect())
    }

    /// Whether [`launch`](Self::launch) would take the call's shape, numbers and addresses. Unlike a
    /// refused launch, asking counts as no call.
    pub fn check(&self, call: &Call) -> Result<()> {
        let work = self.work(call)?;
        // Set-up has made sure that all work has an automatic plan.
        if !call.options.choice.is_automatic() {
            self.engine.limits.plan(work, call.options.choice)?;
        }
        call.check(self.rank_info())
    }

    /// Queues a call on a stream. It does not allocate, load or wait, so it can be captured in a
    /// CUDA graph.
    ///
    /// # Errors
    /// A bad shape, address or number is refused before anything is launched. That counts as a
    /// [skipped](Self::skip) call: harmless if every rank refuses it, and a [`Fault`](crate::Fault)
    /// if only some do. To ask first, use [`check`](Self::check). After a fault every call is
    /// refused until a [`reset`](Self::reset).
    ///
    /// # Safety
    /// `stream` must be a live stream of this communicator's device. Each address must point to
    /// that device's memory, as large as the shape says, which stays allocated until the call has
    /// run. Meanwhile nothing else may write the call's tensors or read its outputs.
    pub unsafe fn launch(&self, call: &Call, stream: RawStream) -> Result<()> {
        let is_admitted = |work, plan| self.engine.needs_admission(work, plan);
        // SAFETY: the caller's promise.
        unsafe { self.try_launch(call, stream, is_admitted).inspect_err(|_| self.skip_on(stream)) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn try_launch(
        &self,
        call: &Call,
        stream: RawStream,
        is_admitted: impl FnOnce(Work, Plan) -> bool,
    ) -> Result<()> {
        self.check_ready()?;
        let work = self.work(call)?;
        let plan = self.engine.limits.plan(work, call.options.choice)?;
        call.check(self.rank_info())?;
        if plan.variant.is_copied() {
            // SAFETY: the caller's promise, and the checks above.
            return unsafe { self.launch_in_chunks(call, work, plan, stream) };
        }
        let is_admitted = is_admitted(work, plan);
        // SAFETY: the caller's promise, and the checks above.
        unsafe {
            self.add_call(stream, |number, tally| {
                let counts_exits = !tally.is_captured;
                let planned = Planned { call, work, plan, number, is_admitted, counts_exits };
                self.engine.launch(planned, self.memory.window(), stream)?;
                tally.blocks += plan.blocks() as u32;
                Ok(())
            })
        }
    }

    /// Runs `launch` with the next call's number, which is used up if it succeeds.
    ///
    /// # Safety
    /// `stream` is a live stream of this device.
    unsafe fn add_call(
        &self,
        stream: RawStream,
        mut launch: impl FnMut(u32, &mut Tally) -> Result<()>,
    ) -> Result<()> {
        // Relaxed: the counter guards no other data, and `pending` lets one launch in at a time.
        let number_and_launch = |tally: &mut Tally| {
            launch(self.next_call.load(Ordering::Relaxed), tally)?;
            self.next_call.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.pending.add(stream, number_and_launch) }
    }

    /// Whether all of this rank's calls have ended, on any stream and in any graph.
    pub fn is_idle(&self) -> Result<bool> {
        self.pending.is_idle()
    }

    /// Waits until [`is_idle`](Self::is_idle), and for no other work. It looks every millisecond, so
    /// between steps wait for the stream instead.
    pub fn synchronize(&self) -> Result<()> {
        self.pending.wait(Duration::MAX).map(drop)
    }

    /// Reports a [`Fault`](crate::Fault) of any call that has run so far, without synchronising.
    ///
    /// Ask after the stream has been synchronised to know that its results are good.
    pub fn status(&self) -> Result<()> {
        self.engine.monitor.status()
    }

    /// Has `callback` told of every [`Fault`](crate::Fault) that costs this rank a call, without
    /// anyone asking and at no cost to calls. `tracing` gets the same at level `ERROR` in any case.
    ///
    /// A fault is reported about 50 ms after [`status`](Self::status) first shows it, or at once if
    /// it has been reported and nothing has been reset or suspended since.
    /// Calls that are lost after that are reported together, at the next
    /// [`reset`](Self::reset), [`suspend`](Self::suspend), [`resume`](Self::resume) or drop.
    ///
    /// Each callback has a thread of its own, which nothing waits for. It may block, panic, or
    /// reset or drop the communicator.
    ///
    /// ```
    /// # use allfuse::{Backend, Communicator, Config, DType, Device};
    /// # fn main() -> allfuse::Result<()> {
    /// # let devices = Device::for_ranks(Backend::Cpu, 1)?;
    /// # let communicator = Communicator::connect_all(&Config::new(DType::F32), &devices)?.remove(0);
    /// communicator.on_fault(|report| {
    ///     eprintln!("rank {} lost {} calls: {}", report.rank, report.lost_calls, report.fault);
    /// })?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn on_fault(&self, callback: impl FnMut(&FaultReport) + Send + 'static) -> Result<()> {
        self.watcher.add_callback(callback)
    }

    /// How many of this rank's calls have given up and written NaN since it connected, replayed ones
    /// included. Nothing clears the count, and refused launches are not in it.
    ///
    /// It does not synchronise. It is never zero once a call has ended in NaN, but can be off by one
    /// for each fault that struck overlapping calls, or a graph of a single call.
    pub fn lost_calls(&self) -> u64 {
        self.engine.monitor.lost_calls()
    }

    /// A handle through which another thread can watch and abort this rank.
    pub fn monitor(&self) -> Monitor {
        self.engine.monitor.clone()
    }

    pub(crate) fn rank_info(&self) -> RankInfo {
        self.engine.rank_info()
    }

    fn work(&self, call: &Call) -> Result<Work> {
        self.check_recipe(call.recipe())?;
        call.check_operands()?;
        self.check_pattern(call.recipe())?;
        let mut work = Work::of(call.recipe(), self.world_size());
        if call.collective() == Collective::AllReduce {
            work.registered = self.registry.find_input(call, self.workspace());
            work.overwrites_registered = work.registered.is_some() && call.overwrites_input();
        }
        Ok(work)
    }

    /// Refuses every call while the communicator is suspended, or after a fault.
    fn check_ready(&self) -> Result<()> {
        self.check_awake().and_then(|()| self.status())
    }

    fn check_awake(&self) -> Result<()> {
        if self.is_suspended() { Err(Error::Suspended) } else { Ok(()) }
    }

    /// The checks that do not depend on tensors.
    pub(crate) fn check_recipe(&self, recipe: &Recipe) -> Result<()> {
        let collective = recipe.collective;
        if collective != Collective::AllReduce && !self.config.collectives.contains(&collective) {
            return Err(recipe.refusal(
                "the communicator was not configured for it: add it with `Config::collective`",
            ));
        }
        recipe.check_collective(self.world_size())?;
        match recipe.extent {
            Extent::Rows(_) => self.check_shape(recipe.common_shape())?,
            Extent::Elements(shape) if !recipe.needs_any_type() => self.check_dtype(shape)?,
            Extent::Elements(_) | Extent::Bytes { .. } => {}
        }
        recipe.check_stages()
    }

    /// Refuses a pattern whose kernels set-up did not load.
    pub(crate) fn check_pattern(&self, recipe: &Recipe) -> Result<()> {
        let Module { dtype, pattern, .. } = Module::of(recipe);
        if self.config.is_plain_only && pattern != Pattern::all_reduce() {
            return Err(recipe.refusal(format!("`Config::plain_only` excludes `{pattern}`")));
        }
        if pattern.0.has_more_than_norm()
            && !self.config.staged.contains(&Module::all_reduce(dtype, pattern))
        {
            return Err(Error::UnsupportedPattern { dtype, pattern });
        }
        Ok(())
    }

    fn check_dtype(&self, shape: Shape) -> Result<()> {
        if self.config.dtypes.contains(&shape.dtype) {
            return Ok(());
        }
        let reason = match shape.dtype {
            dtype if DType::ALL.contains(&dtype) => {
                format!("the communicator was not configured for {dtype}")
            }
            dtype => {
                format!("only a flat all-reduce, a reduce and a plain reduce-scatter take {dtype}")
            }
        };
        Err(Error::UnsupportedShape { shape, reason })
    }

    pub(crate) fn check_shape(&self, shape: Shape) -> Result<()> {
        let Shape { tokens, hidden, dtype } = shape;
        self.check_dtype(shape)?;
        let reason = if !(1..=self.config.max_hidden).contains(&hidden) {
            format!("the hidden size must be 1 to {}", self.config.max_hidden)
        } else if !shape.row_bytes().is_multiple_of(PACK_BYTES as usize) {
            let per_pack = dtype.per_pack();
            format!("the hidden size must be a multiple of {per_pack}, which is 16 bytes")
        } else if tokens > Shape::MAX_TOKENS
            || (tokens * shape.row_bytes()) as u64 > MAX_TENSOR_BYTES
        {
            format!("a call takes at most {} tokens and 512 GiB", Shape::MAX_TOKENS)
        } else {
            return Ok(());
        };
        Err(Error::UnsupportedShape { shape, reason })
    }
}

/// What the verifier needs to know and to set.
#[cfg(test)]
impl Communicator {
    pub(crate) fn stop_watching(&mut self) {
        self.watcher.stop();
    }

    /// Where the workspaces lie, and how much of each the kernels may use.
    pub(crate) fn workspaces(&self) -> (crate::platform::sharing::Window, usize) {
        (self.memory.window(), self.engine.limits.workspace_bytes())
    }

    pub(crate) fn private_memory(&self) -> (crate::DeviceAddress, usize) {
        (self.engine.private.address(), self.engine.limits.private_bytes())
    }

    pub(crate) fn lock_address(&self) -> crate::DeviceAddress {
        self.engine.tenant.lock_address()
    }

    pub(crate) fn set_next_call(&self, number: u32) {
        // Relaxed: the counter guards no other data.
        self.next_call.store(number, Ordering::Relaxed);
    }
}
