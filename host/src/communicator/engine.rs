//! A rank's loaded kernels, and the step from a planned call to a launch.

use std::collections::HashMap;
use std::sync::Arc;

use allfuse_kernels::abi::admission::owner_id;
use allfuse_kernels::abi::args::{self, Args, LaunchFlags, Tiling};
use allfuse_kernels::abi::layout::private;
use allfuse_kernels::abi::needs::Buffers;
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{Constants, Generation, Pack, SENTINEL, WARP_SIZE};
use allfuse_kernels::collective::{ADMISSION, TRANSFER};

use super::private::{PrivateMemory, Settings};
use super::quiet;
use crate::call::{Operand, Recipe};
use crate::fault::header;
use crate::plan::{GroupedKernel, Limits, Link, Module, Residency, Sms, Variant, Work};
use crate::platform::sharing::{Window, random};
use crate::platform::{Entry, Kernel, LaunchShape, Order, Platform, RankId, Shared, Tenant};
use crate::setup::Group;
use crate::shape::RankInfo;
use crate::{Arch, Call, Config, Device, Error, Monitor, Plan, RawStream, Release, Result, Stream};

/// A checked call, and how it will run.
#[derive(Clone, Copy)]
pub(super) struct Planned<'a> {
    pub call: &'a Call,
    pub work: Work,
    pub plan: Plan,
    pub number: u32,
    /// Whether the admission kernel goes first.
    pub is_admitted: bool,
    pub counts_exits: bool,
}

/// Everything of a communicator but its shared memory.
pub(super) struct Engine {
    pub rank: u32,
    pub world_size: u32,
    pub limits: Limits,
    pub monitor: Monitor,
    /// The tenant keeps a flag in the private memory, so it is dropped first.
    pub tenant: Arc<Tenant>,
    pub private: PrivateMemory,
    /// The stream for set-up's own work.
    pub stream: Stream,
    /// The kernel for messages, if the configuration has them.
    pub transfer: Option<Box<dyn Kernel>>,
    pub grouped: HashMap<GroupedKernel, Box<dyn Kernel>>,
    order: Order,
    cached_channels: u16,
    modules: Modules,
    admission: Box<dyn Kernel>,
}

type Modules = Vec<(Module, Kernels)>;
/// The kernels that a module has, at their variants' indices.
type Kernels = Vec<Option<Box<dyn Kernel>>>;

struct Loaded {
    modules: Modules,
    grouped: HashMap<GroupedKernel, Box<dyn Kernel>>,
    admission: Box<dyn Kernel>,
    transfer: Option<Box<dyn Kernel>>,
}

impl Engine {
    /// Loads the configured kernels, and agrees with the other ranks on what all can run.
    pub(super) fn load(
        config: &Config,
        device: &Device,
        group: &mut Group,
        link: Link,
    ) -> Result<Self> {
        let (rank, world_size) = (group.rank() as u32, group.world_size() as u32);
        let platform = &*device.0;
        let neighbours = group.ranks_on_my_device(&*platform.sharing())?;
        let sharers = if platform.has_own_sms() { 1 } else { neighbours as u32 };
        // Builds from two commits can have one version number.
        group.agree(&[("the kernels' checksum", &platform.kernels_checksum())])?;

        let own = Arch::of(platform.generation());
        let allowed = config.arch.map_or(own, |most| most.min(own));
        let generations = group.exchange("naming its generation", Ok(allowed.generation().0))?;
        let arch =
            generations.into_iter().map(|number| Arch::of(Generation(number))).fold(own, Arch::min);

        let entries = entries(config, arch.code_on(platform.generation()), link, world_size);
        // Ranks in other processes then find this share in the driver's cache.
        let share = entries.iter().skip(rank as usize).step_by(world_size as usize);
        group
            .confirm("compiling its kernels", platform.compile(&Vec::from_iter(share.cloned())))?;
        let load_all = || load(platform, config, link, &entries);
        let Loaded { modules, grouped, admission, transfer } =
            quiet::load_when_quiet(device, &entries, group, load_all)?;
        let mut residency = Vec::new();
        for &(module, ref kernels) in &modules {
            let mine = Ok(Residency::query(module, kernels, sharers));
            let all = group.exchange("asking how many blocks fit", mine)?;
            residency.extend(all.into_iter().reduce(Residency::least).map(|least| (module, least)));
        }
        let id = group.exchange("naming itself in its context", random())?[0];
        let joined = device.stream().and_then(|stream| {
            let (queue, id) = (Arc::clone(&stream.queue), RankId { communicator: id, rank });
            Ok((Tenant::join(platform, queue, id, sharers > 1)?, stream))
        });
        let (mut tenant, stream) = group.confirm("making its stream", joined)?;
        let (in_context, on_gpu) = (platform.sm_count(), platform.gpu_sm_count());
        let sms = Sms::of(in_context, on_gpu, sharers, tenant.must_leave_room());
        let sms = group.exchange("counting its SMs", Ok(sms))?;
        let sms = sms.into_iter().reduce(Sms::least).expect("there is a rank");
        let limits = Limits::new(config, world_size, arch, link, sms, residency);
        limits.check_widest_rows(config)?;

        let own = Monitor::new(platform, rank, world_size, config.modules().collect()).and_then(
            |monitor| {
                let settings = Settings {
                    host_page: monitor.address(),
                    lock: tenant.lock_address(),
                    owner_id: owner_id(id as u32),
                    timeout: config.usual_timeout(),
                };
                Ok((PrivateMemory::new(&stream, limits.private_bytes(), settings)?, monitor))
            },
        );
        let (private, monitor) = group.confirm("allocating its private memory", own)?;
        // SAFETY: the engine and the remains of a dropped communicator hold the memory for longer.
        let watching = unsafe { tenant.watch_for_company(private.address_of(private::IS_CROWDED)) };
        // The tenant is moved here so that an error drops it before the private memory.
        let tenant = Arc::new(tenant);
        group.confirm("joining its context", watching)?;
        let l2_bytes = group.confirm("asking for its cache's size", platform.l2_bytes())?;
        let cached_channels = limits.channels_in_cache(config.l2_cache_bytes.min(l2_bytes / 4));
        Ok(Self {
            rank,
            world_size,
            limits,
            monitor,
            tenant,
            private,
            stream,
            order: config.order,
            cached_channels,
            modules,
            grouped,
            admission,
            transfer,
        })
    }

    pub(super) fn rank_info(&self) -> RankInfo {
        RankInfo { rank: self.rank as usize, world_size: self.world_size as usize }
    }

    /// What a call touches even when it gives up at once.
    pub(super) fn needed_by_replays(&self) -> [Shared; 3] {
        let tenancy = Arc::clone(self.stream.device.0.tenancy());
        [self.private.share(), Arc::new(self.monitor.clone()), tenancy]
    }

    /// Whether a call must not wait for its peers in place, or is so long that admission costs it
    /// little. The answer is this rank's own.
    pub(super) fn needs_admission(&self, work: Work, plan: Plan) -> bool {
        let sms = (plan.blocks() as u32).min(self.stream.device.0.sm_count());
        let may_wait_in_place =
            || self.limits.may_wait_in_place(work, plan, sms) && self.tenant.claim(sms);
        self.world_size > 1 && !may_wait_in_place()
    }

    /// Gives this rank's memories and the monitor their starting state. No kernel may be running.
    pub(super) fn initialise(&self, window: Window) -> Result<()> {
        self.monitor.reset();
        if u32::try_from(window.stride).is_err() {
            let reason =
                format!("the driver's granularity of {} bytes is too coarse", window.stride);
            return Err(Error::UnsupportedDevice { reason });
        }
        self.private.initialise()?;
        let workspace = window.of_rank(self.rank);
        let words = self.limits.workspace_bytes() / size_of::<u32>();
        // SAFETY: the window was made for a workspace of that size.
        unsafe { self.stream.queue.fill(workspace, SENTINEL, words) }
    }

    /// # Safety
    /// As for `Communicator::launch`; the window has been initialised on every rank.
    pub(super) unsafe fn launch(
        &self,
        planned: Planned,
        window: Window,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(planned, &self.args(planned, window), stream) }
    }

    /// The header in which the ranks compare a call.
    pub(super) fn header(
        &self,
        number: u32,
        recipe: &Recipe,
        plan: Plan,
        page: Option<u32>,
    ) -> (Pack, [u32; 2]) {
        header::encode(number, recipe, self.index_of(Module::of(recipe)), plan, page)
    }

    pub(super) fn args(
        &self,
        Planned { call, work, plan, number, is_admitted, counts_exits }: Planned,
        window: Window,
    ) -> Args {
        let registered = work.registered.filter(|_| plan.variant.needs().buffers == Buffers::Ring);
        let (rank, tiling) = (self.rank_info(), work.tiling(plan));
        let (sum, (norm, staged, more, streams)) = call.operand_args(rank);
        let page = registered.map(|input| input.page);
        let (header, more_header) = self.header(number, call.recipe(), plan, page);
        let bare @ Args { mut launch, group, .. } = self.bare_args(window, counts_exits);
        launch.set(LaunchFlags::RELEASES_EARLY, call.options.release == Release::Early);
        launch.set(LaunchFlags::ADMITTED, is_admitted);
        let multicast = window.multicast.filter(|_| plan.is_multicast).unwrap_or(0);
        Args {
            call: header,
            label: call.options.label,
            group: args::Group { multicast, ..group },
            tiling,
            input: call.address(Operand::Input),
            sum,
            norm,
            registered: registered.map_or(0, |input| input.offset),
            launch,
            missing_bytes: work.missing_bytes,
            staged,
            more,
            streams,
            spans: call.span_args(rank.world_size, work, plan, more_header),
            numbers: call.number_args(),
            ..bare
        }
    }

    /// The arguments that are the rank's and not a call's, for a grid without clusters.
    pub(super) fn bare_args(&self, window: Window, counts_exits: bool) -> Args {
        let mut launch = LaunchFlags::empty();
        launch.set(LaunchFlags::COUNTS_EXITS, counts_exits);
        launch.set(LaunchFlags::IGNORES_NUMBERS, self.order == Order::OfIssue);
        Args {
            private: self.private.address(),
            cached_channels: self.cached_channels,
            launch,
            group: args::Group {
                base: window.base,
                multicast: 0,
                stride: window.stride as u32,
                rank: self.rank,
                layout: self.limits.layout,
            },
            tiling: Tiling { cluster_size: 1, ..Tiling::default() },
            ..Args::default()
        }
    }

    /// # Safety
    /// As for `launch`, and `args` must suit the plan's kernel and grid.
    pub(super) unsafe fn launch_with(
        &self,
        Planned { call, work, plan, is_admitted, .. }: Planned,
        args: &Args,
        stream: RawStream,
    ) -> Result<()> {
        let (_, kernels) = &self.modules[self.index_of(work.module)];
        let kernel = kernels[plan.variant.index()].as_ref().expect("a plan's kernel is loaded");
        if is_admitted {
            // SAFETY: the caller's promise.
            unsafe { self.admit(args, call.options.pdl, stream) }?;
        }
        let shape = plan.launch_shape(self.has_pdl() && (call.options.pdl || is_admitted));
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(shape, args, stream) }
    }

    /// Queues the kernel that holds back the call with these arguments, which must follow.
    ///
    /// # Safety
    /// As for `launch`.
    pub(super) unsafe fn admit(&self, args: &Args, pdl: bool, stream: RawStream) -> Result<()> {
        let pdl = self.has_pdl() && pdl;
        let one_warp = LaunchShape { clusters: 1, cluster_size: 1, block_threads: WARP_SIZE, pdl };
        // SAFETY: the caller's promise. It touches no tensor.
        unsafe { self.admission.launch(one_warp, args, stream) }
    }

    /// Older code does not wait for the previous kernel, also where a newer GPU runs it.
    pub(super) fn has_pdl(&self) -> bool {
        self.limits.arch.generation().has_dependent_launch()
    }

    fn index_of(&self, module: Module) -> usize {
        let index = self.modules.iter().position(|(loaded, _)| *loaded == module);
        index.expect("a supported call's module is loaded")
    }
}

/// Loads the [`entries`], and sorts them into their modules.
fn load(platform: &dyn Platform, config: &Config, link: Link, entries: &[Entry]) -> Result<Loaded> {
    let mut loaded = platform.load(entries)?.into_iter();
    let take = |module| {
        let mut kernels: Kernels = (0..Variant::COUNT).map(|_| None).collect();
        config
            .route(link)
            .variants(module)
            .for_each(|variant| kernels[variant.index()] = loaded.next());
        (module, kernels)
    };
    let modules = config.modules().map(take).collect();
    let grouped = grouped_kernels(config, link).zip(&mut loaded).collect();
    let admission = loaded.next().expect("the admission kernel follows the others");
    Ok(Loaded { modules, grouped, admission, transfer: loaded.next() })
}

fn grouped_kernels(config: &Config, link: Link) -> impl Iterator<Item = GroupedKernel> {
    config.grouped(link).map(|(_, (module, variant))| GroupedKernel::of(module, variant))
}

/// Each module's kernels for the link, those for groups, the admission kernel, and any for messages.
pub(crate) fn entries(
    config: &Config,
    generation: Generation,
    link: Link,
    world_size: u32,
) -> Vec<Entry> {
    let constants = Constants::new(generation, world_size, Stages::NONE);
    let kernels = config.modules().flat_map(|module| {
        config.route(link).variants(module).map(move |variant| Entry {
            name: format!("{}__{}", module.dtype.kind().name(), variant.listing().name),
            constants: Constants {
                stages: module.pattern.0,
                compresses: variant.needs().compresses,
                ..constants
            },
        })
    });
    let grouped = grouped_kernels(config, link).map(|GroupedKernel { variant, element }| {
        format!("grouped__{}__{}", element.name(), variant.listing().name)
    });
    let others = [ADMISSION].into_iter().chain(config.has_messages.then_some(TRANSFER));
    kernels
        .chain(grouped.chain(others.map(String::from)).map(|name| Entry { name, constants }))
        .collect()
}
