//! What a communicator is set up for.

use std::collections::BTreeSet;
use std::time::Duration;

use allfuse_kernels::abi::stages::Stages;

use crate::fault::header::MAX_MODULES;
use crate::plan::{Link, Module, Route, Variant};
use crate::platform::Order;
use crate::setup::Policy;
use crate::{
    Arch, Broadcast, Collective, DType, Error, HandleKind, Interconnect, Pattern, Result, Shape,
    TransportKind, Wire,
};

/// Keeps every offset in a rank's memory within 32 bits.
const MAX_REGISTERED_BYTES: usize = 2 << 30;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Stacks connect and then load their weights, so ranks can come to their first call minutes apart.
const DEFAULT_FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// The settings of a [`Communicator`](crate::Communicator). Set-up fails unless all ranks have
/// the same, timeouts, the generation and the share of the L2 cache aside.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Config {
    pub(crate) dtypes: Vec<DType>,
    /// The modules that were asked for by their patterns.
    pub(crate) staged: BTreeSet<Module>,
    /// Beside the all-reduce of rows.
    pub(crate) collectives: BTreeSet<Collective>,
    pub(crate) is_plain_only: bool,
    pub(crate) order: Order,
    pub(crate) wire: Wire,
    pub(crate) has_copy_engines: bool,
    pub(crate) has_messages: bool,
    pub(crate) has_groups: bool,
    pub(crate) max_sms: Option<usize>,
    pub(crate) max_hidden: usize,
    pub(crate) registered_bytes: usize,
    pub(crate) l2_cache_bytes: usize,
    timeout: Option<Duration>,
    first_call_timeout: Option<Duration>,
    pub(crate) setup_timeout: Duration,
    pub(crate) arch: Option<Arch>,
    pub(crate) policy: Policy,
}

impl Config {
    /// The most ranks in a communicator.
    pub const MAX_WORLD_SIZE: usize = allfuse_kernels::abi::kernel::MAX_WORLD as usize;

    /// The [`l2_cache_bytes`](Self::l2_cache_bytes) of settings that do not set it.
    pub const DEFAULT_L2_CACHE_BYTES: usize = 9 << 20;

    /// Settings for calls on one element type. Only its kernels are loaded.
    pub fn new(dtype: DType) -> Self {
        Self {
            dtypes: vec![dtype],
            staged: BTreeSet::new(),
            collectives: BTreeSet::new(),
            is_plain_only: false,
            order: Order::OfStreams,
            wire: Wire::Auto,
            has_copy_engines: false,
            has_messages: false,
            has_groups: false,
            max_sms: None,
            max_hidden: Shape::MAX_HIDDEN,
            registered_bytes: 0,
            l2_cache_bytes: Self::DEFAULT_L2_CACHE_BYTES,
            timeout: None,
            first_call_timeout: None,
            setup_timeout: DEFAULT_TIMEOUT,
            arch: None,
            policy: Policy::default(),
        }
    }

    /// Also allows calls on this element type.
    pub fn dtype(mut self, dtype: DType) -> Self {
        if let Err(place) = self.dtypes.binary_search(&dtype) {
            self.dtypes.insert(place, dtype);
        }
        self
    }

    /// Also allows calls of this pattern on this element type. Set-up compiles kernels for each such
    /// pair. [`Pattern::all_reduce`] and [`Pattern::fused`] come with every element type.
    pub fn pattern(mut self, dtype: DType, pattern: Pattern) -> Self {
        let module = Module::all_reduce(dtype, pattern);
        if module.pattern.0.has_more_than_norm() {
            self.staged.insert(module);
        }
        self.dtype(dtype)
    }

    /// Also allows calls of this collective, for each element type and pattern that it can take. A
    /// reduction without a norm then takes [every type](DType::REDUCIBLE) that is not one to list here.
    pub fn collective(mut self, collective: Collective) -> Self {
        if collective != Collective::AllReduce {
            self.collectives.insert(collective);
        }
        self
    }

    /// Also allows [`Messages`](crate::Messages): send and receive, all-to-all, gather and scatter. Their
    /// links take up to 8.6 MB of each rank's workspace.
    pub fn messages(self) -> Self {
        Self { has_messages: true, ..self }
    }

    /// Loads the kernels with which the short calls of a
    /// [group](crate::Communicator::launch_group) share a launch. Without them each call is a launch.
    pub fn groups(self) -> Self {
        Self { has_groups: true, ..self }
    }

    /// Refuses every call with a norm or another stage, and so compiles about half as many kernels.
    ///
    /// ```
    /// # use allfuse::{Backend, Call, Communicator, Config, DType, Device, RmsNorm, Shape};
    /// let (config, shape) = (Config::new(DType::F32).plain_only(), Shape::new(1, 64, DType::F32));
    /// let ranks = Communicator::connect_all(&config, &Device::for_ranks(Backend::Cpu, 1)?)?;
    /// ranks[0].check(&Call::all_reduce(shape, 0x1000, 0x1000))?;
    /// let refusal = ranks[0].check(&Call::fused(shape, 0x1000, RmsNorm::new(0x2000, 0x1000)));
    /// assert!(refusal.unwrap_err().to_string().contains("plain_only"));
    /// # Ok::<(), allfuse::Error>(())
    /// ```
    pub fn plain_only(self) -> Self {
        Self { is_plain_only: true, ..self }
    }

    /// Orders and matches calls as NCCL does.
    ///
    /// A rank's calls then run in the order in which it launched them or replayed their graphs, on
    /// whichever streams. That costs each eager call an event. Ranks compare how many calls they have
    /// [skipped](crate::Communicator::skip) in place of the calls' numbers, so equal calls meet
    /// whether they come from different graphs or from none.
    pub fn issue_order(self) -> Self {
        Self { order: Order::OfIssue, ..self }
    }

    /// Demands or forbids compression, in place of each plan's own choice.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire, ..self }
    }

    /// Readies the GPU's copy engines to exchange the addends of the all-reduce of rows: for calls in
    /// [two halves](crate::Communicator::begin), and for ordinary ones where tuning finds them faster.
    ///
    /// It takes two streams and 16 MiB of each rank's workspace, which suspending does not release.
    /// The ranks must be on one host: see [`has_copy_engines`](crate::Communicator::has_copy_engines).
    pub fn copy_engines(self) -> Self {
        Self { has_copy_engines: true, ..self }
    }

    /// Caps the SMs that a call occupies: it has at most this many blocks. The widest rows need 8; with
    /// fewer, lower [`max_hidden`](Self::max_hidden). To hide a call behind GEMMs, use
    /// [`begin`](crate::Communicator::begin) instead.
    pub fn max_sms(self, max_sms: usize) -> Self {
        Self { max_sms: Some(max_sms), ..self }
    }

    pub(crate) fn most_blocks(&self) -> u32 {
        self.max_sms.and_then(|sms| sms.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// Lowers the widest row from [`Shape::MAX_HIDDEN`]. From about 8 ranks on, narrower rows let
    /// more blocks work at once within the workspace's 64 MiB.
    pub fn max_hidden(self, max_hidden: usize) -> Self {
        Self { max_hidden, ..self }
    }

    /// Sets aside memory on each rank for [`Communicator::allocate`](crate::Communicator::allocate):
    /// none by default, and at most 2 GiB. It is handed out in about 500 equal pages.
    pub fn registered_bytes(self, registered_bytes: usize) -> Self {
        Self { registered_bytes, ..self }
    }

    /// Caps how much of its GPU's L2 cache a rank asks to keep between calls. 0 turns that off.
    ///
    /// A layer's GEMMs would otherwise push the workspace out of the cache, and a decode call would
    /// wait for memory. Only what calls touch is kept: about six times the largest decode input.
    /// It is never more than a quarter of the cache, and no limit of the CUDA context is changed.
    pub fn l2_cache_bytes(self, l2_cache_bytes: usize) -> Self {
        Self { l2_cache_bytes, ..self }
    }

    /// Sets how long a kernel waits for another rank before it reports a [`Fault`](crate::Fault).
    /// The default is 60 s, and 10 minutes in the first call. A wait of 10 s, or of half the
    /// timeout if that is less, is logged at level `WARN` with the late ranks.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets that for the first call that runs after [`connect`](crate::Communicator::connect), eager
    /// or replayed. The default is the [`timeout`](Self::timeout) if one is set, or else 10 minutes.
    ///
    /// Resetting, suspending and tuning neither use up the first call nor bring it back.
    pub fn first_call_timeout(self, timeout: Duration) -> Self {
        Self { first_call_timeout: Some(timeout), ..self }
    }

    pub(crate) fn route(&self, link: Link) -> Route {
        Route { link, wire: self.wire, has_copy_engines: self.has_copy_engines }
    }

    pub(crate) fn usual_timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn first_timeout(&self) -> Duration {
        self.first_call_timeout.or(self.timeout).unwrap_or(DEFAULT_FIRST_CALL_TIMEOUT)
    }

    /// Sets how long each step of set-up waits for another rank. The default is 60 s.
    pub fn setup_timeout(self, setup_timeout: Duration) -> Self {
        Self { setup_timeout, ..self }
    }

    /// The modules that its calls can need.
    pub(crate) fn modules(&self) -> impl Iterator<Item = Module> {
        let rows = self.patterns().filter_map(|base| base.for_collective(Collective::AllReduce));
        let others = self.collectives.iter().flat_map(|&collective| {
            self.patterns().filter_map(move |module| module.for_collective(collective))
        });
        let reductions = self.collectives.iter().filter(|it| it.definition().is_reduction());
        let others =
            BTreeSet::from_iter(others.chain(reductions.copied().map(Module::of_any_type)));
        rows.chain(others)
    }

    /// Each type with each of its patterns, as a module of the all-reduce, which may lack that pattern.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = Module> {
        let basic = [Pattern::all_reduce(), Pattern::fused()];
        let of_dtype = move |&dtype| basic.map(|pattern| Module::all_reduce(dtype, pattern));
        let all = self.dtypes.iter().flat_map(of_dtype).chain(self.staged.iter().copied());
        all.filter(|module| !self.is_plain_only || module.pattern == Pattern::all_reduce())
    }

    /// The modules whose calls can share a launch, each with its [`Route::grouped`].
    pub(crate) fn grouped(&self, link: Link) -> impl Iterator<Item = (Module, (Module, Variant))> {
        let modules = self.modules().filter(|_| self.has_groups);
        modules.filter_map(move |module| Some((module, self.route(link).grouped(module)?)))
    }

    /// Uses no newer instructions than this generation has. By default all ranks run the code of
    /// the oldest GPU among them, which [`Communicator::arch`](crate::Communicator::arch) tells.
    pub fn arch(self, arch: Arch) -> Self {
        Self { arch: Some(arch), ..self }
    }

    /// Demands one transport, which forbids the other. By default set-up tries peer access, and
    /// falls back to host memory, unless multicast or fabric handles are demanded.
    pub fn transport(mut self, kind: TransportKind) -> Self {
        self.policy.transport = Some(kind);
        self
    }

    /// Forbids peer access if two ranks are farther apart than this, or their link is unknown.
    ///
    /// By default ranks use it up to [`Interconnect::PcieBridges`], and beyond that only if host
    /// memory does not work.
    pub fn farthest_peer(mut self, link: Interconnect) -> Self {
        self.policy.farthest_peer = Some(link);
        self
    }

    /// Demands one kind of handle, which forbids the others. By default threads of one process
    /// share memory directly, and processes try fabric handles, then file descriptors.
    pub fn handles(mut self, kind: HandleKind) -> Self {
        self.policy.handles = Some(kind);
        self
    }

    /// Demands one broadcast, which forbids the other. By default set-up prepares multicast for three
    /// ranks or more if it works, and each call's plan uses it if it saves enough bytes.
    pub fn broadcast(mut self, broadcast: Broadcast) -> Self {
        self.policy.broadcast = Some(broadcast);
        self
    }

    /// How long to wait for the others even if this configuration is wrong, to tell them so.
    pub(crate) fn bootstrap_timeout(&self) -> Duration {
        if self.setup_timeout.is_zero() { DEFAULT_TIMEOUT } else { self.setup_timeout }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let reason = if !(1..=Shape::MAX_HIDDEN).contains(&self.max_hidden) {
            format!("max_hidden is {}; it must be 1 to {}", self.max_hidden, Shape::MAX_HIDDEN)
        } else if let Some(dtype) = self.dtypes.iter().find(|dtype| !DType::ALL.contains(dtype)) {
            format!(
                "only reductions without a norm take {dtype}, and they need no `Config::dtype` for it"
            )
        } else if self.max_sms == Some(0) {
            "max_sms is 0; it must be at least 1".into()
        } else if self.registered_bytes > MAX_REGISTERED_BYTES {
            format!("registered_bytes is {}; it must be at most 2 GiB", self.registered_bytes)
        } else if [self.usual_timeout(), self.first_timeout(), self.setup_timeout]
            .contains(&Duration::ZERO)
        {
            "a timeout is zero".into()
        } else if self
            .modules()
            .any(|m| m.dtype == DType::F32 && m.pattern.0.contains(Stages::NVFP4))
        {
            "NVFP4 takes f16 or bf16, not f32".into()
        } else if self.modules().count() > MAX_MODULES {
            format!("it has over {MAX_MODULES} combinations of a collective, a type and a pattern")
        } else if let Some(conflict) =
            self.staged.iter().find_map(|module| module.pattern.conflict())
        {
            conflict.into()
        } else if let Some(conflict) = self.policy.conflict() {
            conflict
        } else {
            return Ok(());
        };
        Err(Error::InvalidConfig { reason })
    }
}

pub(crate) fn check_world_size(world_size: usize) -> Result<()> {
    let most = Config::MAX_WORLD_SIZE;
    if !(1..=most).contains(&world_size) {
        let reason = format!("the world size is {world_size}; it must be 1 to {most}");
        return Err(Error::InvalidConfig { reason });
    }
    Ok(())
}
