//! A rank's loaded kernels, and the step from a planned call to a launch.

use allfuse_kernels::abi::args::{self, Args};
use allfuse_kernels::hardware::SENTINEL;
use allfuse_kernels::hardware::{Constants, Generation};

use super::private::PrivateMemory;
use crate::call::Seat;
use crate::fault::CallInfo;
use crate::plan::{Limits, Link, Module, Residency, Variant, Work};
use crate::platform::sharing::Window;
use crate::platform::{Entry, Kernel, Platform};
use crate::setup::Group;
use crate::{Arch, Call, Config, Device, Error, Monitor, Plan, RawStream, Release, Result, Stream};

/// A checked call, and how it will run.
pub(super) struct Planned<'a> {
    pub call: &'a Call,
    pub work: Work,
    pub plan: Plan,
    pub number: u32,
}

/// Everything of a communicator but its shared memory.
pub(super) struct Engine {
    pub rank: u32,
    pub world_size: u32,
    pub limits: Limits,
    pub monitor: Monitor,
    pub private: PrivateMemory,
    /// For set-up's own work.
    pub stream: Stream,
    /// Whether a peer runs on the same SMs, which a successor that started early could take from it.
    shares_sms: bool,
    cached_channels: u16,
    modules: Vec<(Module, Kernels)>,
}

/// The kernels that a module has, at their variants' indices.
type Kernels = Vec<Option<Box<dyn Kernel>>>;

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
        let arch = generations.into_iter().map(|it| Arch::of(Generation(it))).fold(own, Arch::min);

        let modules = load(platform, config, arch, link, world_size);
        let modules = group.confirm("loading its kernels", modules)?;
        let mut residency = Vec::new();
        for &(module, ref kernels) in &modules {
            let mine = Ok(Residency::query(module, kernels, sharers));
            let all = group.exchange("asking how many blocks fit", mine)?;
            residency.extend(all.into_iter().reduce(Residency::least).map(|least| (module, least)));
        }
        let sm_counts = group.exchange("counting its SMs", Ok(platform.sm_count() / sharers))?;
        let sm_count = sm_counts.into_iter().min().unwrap_or(0);
        let limits = Limits::new(config, world_size, arch, link, sm_count, residency);
        limits.check_widest_rows(config)?;

        let own = device.stream().and_then(|stream| {
            let monitor = Monitor::new(platform, rank, world_size)?;
            let (bytes, timeout) = (limits.private_bytes(), config.usual_timeout());
            Ok((PrivateMemory::new(&stream, bytes, &monitor, timeout)?, monitor, stream))
        });
        let (private, monitor, stream) = group.confirm("making its stream", own)?;
        let l2_bytes = group.confirm("asking for its cache's size", platform.l2_bytes())?;
        let cached_channels = limits.channels_in_cache(config.l2_cache_bytes.min(l2_bytes / 4));
        Ok(Self {
            rank,
            world_size,
            limits,
            monitor,
            private,
            stream,
            shares_sms: sharers > 1,
            cached_channels,
            modules,
        })
    }

    pub(super) fn seat(&self) -> Seat {
        Seat { rank: self.rank as usize, world_size: self.world_size as usize }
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
        Planned { call, work, plan, number }: Planned,
        window: Window,
        stream: RawStream,
    ) -> Result<()> {
        let registered = work.registered.filter(|_| plan.variant.path().reads_in_place());
        let (seat, tiling) = (self.seat(), work.tiling(plan));
        let (sum, norm) = call.output_args(seat);
        let (header, more_header) = CallInfo::new(number, call, plan, registered).encode();
        let args = Args {
            call: header,
            label: call.label,
            private: self.private.address(),
            cached_channels: self.cached_channels,
            group: args::Group {
                base: window.base,
                multicast: window.multicast.filter(|_| plan.is_multicast).unwrap_or(0),
                stride: window.stride as u32,
                rank: self.rank,
                layout: self.limits.layout,
            },
            tiling,
            input: call.input.address,
            sum,
            norm,
            registered: registered.map_or(0, |place| place.offset),
            release_early: call.release == Release::Early && !self.shares_sms,
            staged: call.stage_args(),
            more: call.more_stage_args(),
            spans: call.span_args(seat.world_size, tiling, plan, more_header),
        };
        let kernels = self.modules.iter().find(|(module, _)| *module == work.module);
        let kernel = kernels.and_then(|(_, kernels)| kernels[plan.variant.index()].as_ref());
        let kernel = kernel.expect("a plan's kernel is loaded");
        // Older code does not wait for the previous kernel, also where a newer GPU runs it.
        let pdl = call.pdl && self.limits.arch.generation().has_dependent_launch();
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(plan.launch_shape(pdl), &args, stream) }
    }
}

/// Loads all the modules at once, so that the driver can compile them side by side.
fn load(
    platform: &dyn Platform,
    config: &Config,
    arch: Arch,
    link: Link,
    world_size: u32,
) -> Result<Vec<(Module, Kernels)>> {
    let variants = |module| Variant::over(link, module).map(move |variant| (module, variant));
    let entry = |(module, variant): (Module, Variant)| Entry {
        name: format!("{}__{}", module.dtype, variant.kernel().name),
        constants: Constants::new(arch.generation(), world_size, module.pattern.0.0),
    };
    let entries: Vec<_> = config.modules().flat_map(variants).map(entry).collect();
    let mut loaded = platform.load(&entries)?.into_iter();
    let take = |module| {
        let mut kernels: Kernels = (0..Variant::COUNT).map(|_| None).collect();
        Variant::over(link, module).for_each(|variant| kernels[variant.index()] = loaded.next());
        (module, kernels)
    };
    Ok(config.modules().map(take).collect())
}
