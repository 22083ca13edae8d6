//! What every rank's GPU and workspace can hold.

use std::collections::BTreeMap;

use allfuse_kernels::abi::kernel::{MAX_CHANNELS, MAX_CLUSTER_SIZE};
use allfuse_kernels::abi::layout::private;
use allfuse_kernels::abi::messages::Links;
use allfuse_kernels::abi::needs::MAX_TILE_PACKS;
use allfuse_kernels::abi::workspace::{self, LINE_BYTES, Layout, RUN_BYTES, WIDE_CHANNELS};
use allfuse_kernels::abi::{PACK_BYTES, WARP_SIZE};
use serde::{Deserialize, Serialize};

use super::{Link, MAX_WARPS, Module, Multicast, Plan, Route, Sms, Strategy, Table, Variant, Work};
use crate::platform::Kernel;
use crate::{Arch, Config, Error, Result, copies};

/// Leaves room below 64 MiB for rounding to the driver's granularity.
const WORKSPACE_BUDGET: u32 = 62 << 20;

/// How many clusters of each size are resident at once, for each loaded kernel by its index in the table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Residency(BTreeMap<usize, ByWarpsAndSize>);

type ByWarpsAndSize = [[u16; MAX_CLUSTER_SIZE as usize]; MAX_WARPS as usize];

impl Residency {
    /// Asks the driver, and takes one of `sharers` equal parts of the answers.
    pub(crate) fn query(module: Module, kernels: &[Option<Box<dyn Kernel>>], sharers: u32) -> Self {
        let mut table = Self(BTreeMap::new());
        let largest_cluster = if module.has_rows() { MAX_CLUSTER_SIZE } else { 1 };
        for variant in Variant::of(module) {
            let Some(kernel) = &kernels[variant.index()] else { continue };
            for (warps, by_size) in (1..).zip(table.0.entry(variant.index()).or_default()) {
                let threads = variant.kernel().block_threads(warps * WARP_SIZE);
                for (size, clusters) in (1..=largest_cluster).zip(by_size) {
                    let all = kernel.resident_clusters(size, threads).unwrap_or_else(|error| {
                        tracing::debug!(%error, size, threads, "the driver rules out a grid");
                        0
                    });
                    *clusters = (all / sharers).try_into().unwrap_or(u16::MAX);
                }
            }
        }
        table
    }

    /// The residency that both ranks have. They have loaded the same kernels.
    pub(crate) fn least(mut self, other: Self) -> Self {
        let others = other.0.values().flatten().flatten();
        let counts = self.0.values_mut().flatten().flatten();
        counts.zip(others).for_each(|(count, &other)| *count = other.min(*count));
        self
    }

    fn most_blocks(&self) -> u32 {
        self.0.values().flatten().map(|by_size| by_size[0].into()).max().unwrap_or(0)
    }
}

/// The limits on plans, which are the same on every rank.
#[derive(Debug)]
pub(crate) struct Limits {
    pub(crate) arch: Arch,
    pub(crate) layout: Layout,
    pub(super) world_size: u32,
    pub(crate) sm_count: u32,
    pub(super) waiting_sms: u32,
    pub(super) most_blocks: u32,
    /// Whether there is multicast is known once the workspaces are shared.
    pub(crate) multicast: Multicast,
    pub(crate) route: Route,
    pub(crate) table: Table,
    /// The links of messages follow the channels. There may be none.
    pub(crate) links: Links,
    /// For each module whose calls can share a launch: [`Route::grouped`].
    pub(super) grouped: BTreeMap<Module, (Module, Variant)>,
    pub(super) channels: u32,
    /// The most blocks of a kernel that talks to no peer, and so needs no channel of the workspace.
    most_local_blocks: u32,
    residency: BTreeMap<Module, Residency>,
}

impl Limits {
    /// `sms` and `residency` are the least of any rank.
    pub(crate) fn new(
        config: &Config,
        world_size: u32,
        arch: Arch,
        link: Link,
        sms: Sms,
        residency: Vec<(Module, Residency)>,
    ) -> Self {
        let element_bytes = config.dtypes.iter().map(|dtype| dtype.bytes()).max().unwrap_or(0);
        let widest_row = ((config.max_hidden * element_bytes) as u32).div_ceil(PACK_BYTES);
        // The tile is rounded up to whole warps, at any number of packs per thread.
        let its_tile =
            widest_row.div_ceil(MAX_CLUSTER_SIZE).next_multiple_of(MAX_TILE_PACKS / MAX_WARPS);
        let sum_packs =
            config.modules().map(|module| module.pattern.0.sum_packs()).fold(1, u32::max);
        let layout = |channels| match link {
            Link::HostMemory => Layout::in_host_memory(world_size),
            _ => Layout::new(world_size, channels, its_tile, sum_packs),
        };
        let most_blocks = sms.most_blocks.min(link.most_blocks()).min(config.most_blocks());
        let resident = residency.iter().map(|(_, table)| table.most_blocks()).max().unwrap_or(0);
        let for_copies = if config.has_copy_engines { copies::WORKSPACE_BYTES as u32 } else { 0 };
        let links = |channels| Links {
            per_peer: if config.has_messages { link.links_per_peer(world_size) } else { 0 },
            start: layout(channels).bytes(channels),
            counters: private::BYTES + inbox_bytes(arch, channels),
        };
        let fits = |&channels: &u32| {
            links(channels).end(world_size) + inbox_bytes(arch, channels) + for_copies
                <= WORKSPACE_BUDGET
        };
        let channels = (1..=resident.min(most_blocks)).take_while(fits).count() as u32;
        Self {
            arch,
            layout: layout(channels),
            route: config.route(link),
            world_size,
            sm_count: sms.own.min(config.most_blocks()),
            waiting_sms: sms.while_waiting,
            most_blocks,
            multicast: Multicast::Unavailable,
            table: Table::new(),
            links: links(channels),
            grouped: config.grouped(link).collect(),
            channels,
            most_local_blocks: MAX_CHANNELS.min(config.most_blocks()),
            residency: residency.into_iter().collect(),
        }
    }

    /// The module's kernels that are loaded, in the table's order.
    pub(super) fn variants(&self, module: Module) -> impl Iterator<Item = Variant> + Clone {
        let indices = self.residency.get(&module).into_iter().flat_map(|table| table.0.keys());
        indices.filter_map(|&index| Variant::from_index(index))
    }

    /// Makes sure that every shape of the configuration has a plan in each strategy.
    pub(crate) fn check_widest_rows(&self, config: &Config) -> Result<()> {
        for module in config.modules() {
            let row_packs =
                ((config.max_hidden * module.dtype.bytes()) as u32).div_ceil(PACK_BYTES);
            let work = Work::of_rows(module, 1, if module.scans_rows() { 1 } else { row_packs });
            if [Strategy::OneShot, Strategy::TwoShot, Strategy::Pull]
                .iter()
                .any(|&by| self.has_strategy(work, by) && self.choose(work, by).is_none())
            {
                let reason = format!(
                    "a rank with {} SMs cannot hold a row of {} {} at once; lower max_hidden{}",
                    self.sm_count,
                    config.max_hidden,
                    module.dtype,
                    if config.max_sms.is_some() { " or raise max_sms" } else { "" }
                );
                return Err(Error::UnsupportedDevice { reason });
            }
        }
        Ok(())
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.links.end(self.world_size) as usize
    }

    pub(crate) fn private_bytes(&self) -> usize {
        self.links.end_of_counters(self.world_size) as usize
    }

    /// The number of channels whose packs fit in this much of the L2 cache, beside all the channels'
    /// tickets and headers.
    pub(crate) fn channels_in_cache(&self, bytes: usize) -> u16 {
        if self.route.link == Link::HostMemory {
            return 0;
        }
        let headers = workspace::header(self.world_size, self.channels, 0);
        let for_packs = bytes.saturating_sub((headers + self.channels * LINE_BYTES) as usize);
        (for_packs / self.layout.cached_bytes() as usize).min(self.channels as usize) as u16
    }

    /// The most clusters like the plan's that can run at once: none if its tile does not fit.
    pub(super) fn most_clusters(&self, module: Module, plan: Plan) -> u32 {
        let resident = || {
            let table = self.residency.get(&module)?;
            let by_size = table.0.get(&plan.variant.index())?.get(plan.warps as usize - 1)?;
            by_size.get(plan.cluster_size as usize - 1)
        };
        let has_inboxes = plan.cluster_size > 1 && !self.arch.generation().has_clusters();
        let channels = if self.is_wide(module, plan) {
            WIDE_CHANNELS.min(self.channels)
        } else if plan.variant.is_copied() && !has_inboxes {
            self.most_local_blocks
        } else {
            self.channels
        };
        match resident() {
            Some(&clusters) if self.lamport_bytes(module, plan) <= self.layout.lamport_bytes(0) => {
                u32::from(clusters).min(channels / plan.cluster_size)
            }
            _ => 0,
        }
    }

    /// Whether its tile fits only in the few channels that have wide Lamport buffers.
    pub(super) fn is_wide(&self, module: Module, plan: Plan) -> bool {
        self.lamport_bytes(module, plan) > self.layout.narrow_bytes()
    }

    fn lamport_bytes(&self, module: Module, plan: Plan) -> u32 {
        let (runs, ranks) = (plan.tile_packs() / WARP_SIZE, self.world_size);
        let rows = plan.variant.needs().lamport_rows(
            runs,
            runs.div_ceil(ranks),
            module.pattern.0.sum_packs(),
        );
        rows * ranks * RUN_BYTES
    }
}

fn inbox_bytes(arch: Arch, channels: u32) -> u32 {
    if arch.generation().has_clusters() { 0 } else { private::inbox(channels) - private::inbox(0) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Choice, Work};
    use crate::{Call, DType, Pattern, RmsNorm, Shape};

    /// On a GPU that would hold any grid.
    fn limits(config: &Config, world_size: u32) -> Limits {
        let module = Module::all_reduce(config.dtypes[0], Pattern::fused());
        let roomy = Residency(
            config
                .route(Link::NvLink)
                .variants(module)
                .map(|it| (it.index(), [[u16::MAX; 8]; 16]))
                .collect(),
        );
        Limits::new(
            config,
            world_size,
            config.arch.unwrap_or(Arch::Sm90),
            Link::NvLink,
            Sms { own: 148, while_waiting: 74, most_blocks: u32::MAX },
            vec![(module, roomy)],
        )
    }

    #[test]
    fn the_workspace_has_the_documented_channels() {
        let channels = |config: Config| [2, 4, 8, 16, 72].map(|n| limits(&config, n).channels);
        let table = [
            channels(Config::new(DType::Bf16).max_hidden(8192)),
            channels(Config::new(DType::Bf16)),
            channels(Config::new(DType::F32)),
        ];
        assert_eq!(
            table,
            [[197, 197, 219, 231, 159], [197, 195, 211, 212, 95], [195, 190, 200, 189, 22]]
        );
    }

    #[test]
    fn rows_that_fill_no_block_cost_every_path_its_rounds() {
        let limits = limits(&Config::new(DType::Bf16), 2);
        let call = Call::fused(Shape::new(160, 4096, DType::Bf16), 0, RmsNorm::new(0, 0));
        let work = Work::of(call.recipe(), 2);
        let plan = limits.choose(work, Strategy::Auto).unwrap();
        assert_eq!((plan.variant.path().name, work.rounds(plan)), ("one-shot", 3));
    }

    #[test]
    fn copy_engines_that_failed_get_no_plan() {
        let mut limits = limits(&Config::new(DType::Bf16).copy_engines(), 2);
        let call = Call::fused(Shape::new(64, 4096, DType::Bf16), 0, RmsNorm::new(0, 0));
        let work = Work::of(call.recipe(), 2);
        let plan = limits.plans(work).find(Plan::uses_copy_engines).unwrap();
        limits.route.has_copy_engines = false;
        assert!(limits.plan(work, Choice::Plan(plan)).is_err());
    }

    #[test]
    fn the_inboxes_of_older_gpus_count_towards_the_workspace() {
        for world_size in [1, 2, 8, 72] {
            let limits = limits(&Config::new(DType::F32).arch(Arch::Sm80), world_size);
            let inboxes = limits.private_bytes() - private::BYTES as usize;
            assert_eq!(inboxes, limits.channels as usize * (36 << 10));
            assert!(limits.workspace_bytes() + inboxes <= WORKSPACE_BUDGET as usize);
        }
    }

    #[test]
    fn no_more_is_kept_in_the_l2_cache_than_is_allowed() {
        for world_size in [2, 8, 72] {
            let limits = limits(&Config::new(DType::Bf16), world_size);
            assert_eq!(limits.channels_in_cache(0), 0);
            assert_eq!(u32::from(limits.channels_in_cache(usize::MAX)), limits.channels);
            let channels = limits.channels_in_cache(Config::DEFAULT_L2_CACHE_BYTES);
            let bytes = usize::from(channels) * limits.layout.cached_bytes() as usize;
            assert!((1..=Config::DEFAULT_L2_CACHE_BYTES).contains(&bytes), "{bytes}");
        }
    }
}
