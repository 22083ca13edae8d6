//! Real all-reduces at the end of set-up, one for each route that a later call's data can travel.
//! Some machines map memory and then drop the writes, and some pass writes but fail reads.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use super::engine::{Engine, Planned};
use super::quiet;
use super::registered::Registry;
use crate::plan::{Module, Path, RegisteredInput, Variant, Work};
use crate::platform::sharing::Window;
use crate::platform::{Class, Memory, Pool};
use crate::setup::Watchdogs;
use crate::{Call, Config, DType, Error, Pattern, Plan, Result, Shape};
use allfuse_kernels::abi::needs::Buffers;

const LONGEST: Duration = Duration::from_secs(10);
/// With room for a busy host.
const LONGEST_ROLL_CALL: Duration = Duration::from_secs(2);
/// A cache line for each rank, so that each owns a slice in a two-stage pull.
const LINE_WORDS: usize = 32;
const WORD_BYTES: usize = size_of::<u32>();

/// It lives as long as its communicator, which runs it again on resuming.
pub(super) struct SelfTest {
    words: Arc<dyn Memory>,
    len: usize,
    /// The configuration's type that has kernels for the most paths.
    dtype: DType,
    timeout: Duration,
    /// The start of the registered memory, if there is any, and its number of words.
    registered: Option<(RegisteredInput, usize)>,
}

/// A path, and how it is used.
#[derive(Clone, Copy)]
struct Route {
    path: Path,
    is_multicast: bool,
    registered: Option<(RegisteredInput, usize)>,
}

impl SelfTest {
    pub(super) fn new(
        config: &Config,
        engine: &Engine,
        registry: &Registry,
        watchdogs: &Watchdogs,
    ) -> Result<Self> {
        let len = engine.world_size as usize * LINE_WORDS;
        let words = Pool::take(&*engine.stream.device.0, Class::Device(len * WORD_BYTES))?.into();
        let kernels =
            |&dtype: &DType| Variant::of(Module::all_reduce(dtype, Pattern::all_reduce())).count();
        let dtype = config.dtypes.iter().copied().max_by_key(kernels);
        let dtype = dtype.expect("a configuration has a type");
        // The limit is below the set-up timeout: a rank whose test fails at once must still be waiting when the
        // others' tests time out, or they could not fall back together.
        let timeout = watchdogs.cap((config.setup_timeout / 2).min(LONGEST));
        let registered = registry.first_page().map(|page| (page, registry.bytes() / WORD_BYTES));
        Ok(Self { words, len, dtype, timeout, registered })
    }

    pub(super) fn run(&self, engine: &Engine, window: Window) -> Result<()> {
        let _undisturbed = quiet::begin_self_test(&engine.stream.device);
        engine.private.with_timeout(self.timeout, || {
            let mut outcome = Ok(());
            // Wrong sums do not end the test, or the peers would wait out their deadline for this rank.
            for (number, route) in (0..).zip(self.routes(window)) {
                let is_right = self.reduce(engine, window, route, number)?;
                engine
                    .monitor
                    .status()
                    .map_err(|fault| route.failure(&format!("failed: {fault}")))?;
                if !is_right {
                    outcome = outcome.and(Err(route.failure("gave wrong sums")));
                }
            }
            outcome
        })
    }

    fn routes(&self, window: Window) -> impl Iterator<Item = Route> {
        let registered = self.registered;
        let mut paths = Vec::from_iter(
            Variant::of(Module::all_reduce(self.dtype, Pattern::all_reduce())).map(Variant::path),
        );
        // The copy engines touch no workspace, and have a test of their own.
        paths.retain(|path| path.needs.buffers != Buffers::Copied);
        paths.sort_by_key(|path| (path.needs.buffers as u8, path.needs.has_second_hop));
        paths.dedup();
        paths.into_iter().flat_map(move |path| {
            let plain = Route { path, is_multicast: false, registered: None };
            let has_multicast = path.needs.broadcasts() && window.multicast.is_some();
            let reads_in_place = path.needs.buffers == Buffers::Ring && registered.is_some();
            let multicast = has_multicast.then_some(Route { is_multicast: true, ..plain });
            [Some(plain), multicast, reads_in_place.then_some(Route { registered, ..plain })]
                .into_iter()
                .flatten()
        })
    }

    /// Each rank fills its own share of the words and leaves zeros in the rest. Returns whether no
    /// sum was wrong.
    fn reduce(&self, engine: &Engine, window: Window, route: Route, number: u32) -> Result<bool> {
        let output = self.words.address();
        let (input, len) = match route.registered {
            Some((page, room)) => {
                (window.of_rank(engine.rank) + u64::from(page.offset), self.len.min(room))
            }
            None => (output, self.len),
        };
        let shape = Shape::new(1, len * WORD_BYTES / self.dtype.bytes(), self.dtype);
        let call = Call::all_reduce(shape, input, output);
        let mut work = Work::of(call.recipe(), engine.world_size as usize);
        work.has_its_path = true;
        work.registered = route.registered.map(|(input, _)| input);
        let plans = engine.limits.plans(work).filter(|plan| plan.variant.path() == route.path);
        let threads = |plan: &Plan| plan.blocks() * plan.threads_per_block();
        // No later call can take a path that has no kernel, or no room for so small a one.
        let Some(mut plan) = plans.min_by_key(threads) else { return Ok(true) };
        plan.is_multicast = route.is_multicast;

        // Each value is finite in every element type, and so unchanged by adding zeros. What an earlier call left
        // behind differs.
        let value = |index: usize| 0x3C00_3C00 + (number << 16) + (index % 1024) as u32;
        let is_mine = |index: usize| index as u32 % engine.world_size == engine.rank;
        let mine: Vec<_> = (0..len).map(|i| if is_mine(i) { value(i) } else { 0 }).collect();
        let planned =
            Planned { call: &call, work, plan, number, is_admitted: false, counts_exits: false };
        let mut sums = vec![0_u32; len];
        // SAFETY: both tensors have that shape. They outlive the call, which is waited for.
        unsafe {
            engine.stream.queue.write(input, bytemuck::cast_slice(&mine))?;
            engine.launch(planned, window, engine.stream.raw())?;
            self.await_call(engine)?;
            engine.stream.queue.read(output, bytemuck::cast_slice_mut(&mut sums))?;
        }
        Ok(sums.into_iter().eq((0..len).map(value)))
    }

    /// A link that wedges the GPU stops the kernel's own deadline too.
    fn await_call(&self, engine: &Engine) -> Result<()> {
        let limit = 2 * self.timeout + LONGEST_ROLL_CALL;
        if engine.stream.queue.synchronize_within(limit)? {
            return Ok(());
        }
        // The kernel may yet use these, and its stream can never be waited for.
        std::mem::forget((
            Arc::clone(&self.words),
            engine.needed_by_replays(),
            engine.stream.clone(),
            Arc::clone(&engine.tenant),
        ));
        let cause = format!(
            "it has not ended within {limit:?}, so the link may have wedged the GPU; keep clear of \
             peer access with `TransportKind::Host`, or NCCL_P2P_DISABLE=1 in the NCCL library"
        );
        Err(Error::system("an all-reduce")(std::io::Error::new(ErrorKind::TimedOut, cause)))
    }
}

impl Route {
    fn failure(self, outcome: &str) -> Error {
        let how = match self {
            Self { is_multicast: true, .. } => " by multicast",
            Self { registered: Some(_), .. } => " from registered memory",
            _ => "",
        };
        let reason = format!("a {} all-reduce{how} {outcome}", self.path.name);
        Error::Unavailable { reason }
    }
}
