//! What every rank's GPU and workspace can hold.

use allfuse_kernels::layout::{Layout, MAX_CLUSTER_SIZE, MAX_TILE_PACKS};
use allfuse_kernels::pack::PACK_BYTES;
use serde::{Deserialize, Serialize};

use super::{MAX_WARPS, Module, Path, Plan, Table, Work, block_threads};
use crate::platform::Kernel;
use crate::{Config, Error, Result, Strategy};

/// Leaves room below 64 MiB for rounding to the driver's granularity.
const WORKSPACE_BUDGET: u32 = 62 << 20;

/// How many clusters of each size are resident at once, for each kernel of a module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Residency(Vec<[[u16; MAX_CLUSTER_SIZE as usize]; MAX_WARPS as usize]>);

impl Residency {
    /// Asks the driver, and takes one of `sharers` equal parts of the answers.
    pub(crate) fn query(module: Module, kernels: &[Box<dyn Kernel>], sharers: u32) -> Result<Self> {
        let mut table = Self(vec![Default::default(); kernels.len()]);
        let largest_cluster = if module.has_rows() { MAX_CLUSTER_SIZE } else { 1 };
        for (kernel, by_warps) in kernels.iter().zip(&mut table.0) {
            for (warps, by_size) in (1..).zip(by_warps) {
                for (size, clusters) in (1..=largest_cluster).zip(by_size) {
                    let all = kernel.resident_clusters(size, block_threads(warps))?;
                    *clusters = (all / sharers).try_into().unwrap_or(u16::MAX);
                }
            }
        }
        Ok(table)
    }

    /// What both can hold.
    pub(crate) fn least(mut self, other: Self) -> Self {
        let others = other.0.as_flattened().as_flattened();
        let counts = self.0.as_flattened_mut().as_flattened_mut();
        counts.iter_mut().zip(others).for_each(|(count, &other)| *count = other.min(*count));
        self
    }

    fn most_blocks(&self) -> u32 {
        self.0.as_flattened().iter().map(|by_size| by_size[0].into()).max().unwrap_or(0)
    }
}

/// The same on every rank.
#[derive(Debug)]
pub(crate) struct Limits {
    pub(crate) layout: Layout,
    pub(super) world_size: u32,
    pub(crate) sm_count: u32,
    /// Known once the workspaces are shared.
    pub(crate) multicast: bool,
    pub(crate) table: Table,
    channels: u32,
    residency: Vec<(Module, Residency)>,
}

impl Limits {
    /// `sm_count` and `residency` are the least of any rank.
    pub(crate) fn new(
        config: &Config,
        world_size: u32,
        sm_count: u32,
        residency: Vec<(Module, Residency)>,
    ) -> Self {
        let element_bytes = config.dtypes.iter().map(|dtype| dtype.bytes()).max().unwrap_or(0);
        let widest_row = ((config.max_hidden * element_bytes) as u32).div_ceil(PACK_BYTES);
        // Whole warps, at any number of packs per thread.
        let its_tile =
            widest_row.div_ceil(MAX_CLUSTER_SIZE).next_multiple_of(MAX_TILE_PACKS / MAX_WARPS);
        let slots = Path::OneShot.slots(its_tile, world_size);
        let layout =
            Layout::new(slots.max(Path::TwoShot.slots(MAX_TILE_PACKS, world_size)), world_size);
        let most_blocks = residency.iter().map(|(_, table)| table.most_blocks()).max().unwrap_or(0);
        let channels = layout.channels_in(WORKSPACE_BUDGET).min(most_blocks);
        Self {
            layout,
            world_size,
            sm_count,
            multicast: false,
            table: Table::new(),
            channels,
            residency,
        }
    }

    /// Makes sure that every shape of the configuration has a plan in each strategy.
    pub(crate) fn check_widest_rows(&self, config: &Config) -> Result<()> {
        for module in config.modules() {
            let row_packs =
                ((config.max_hidden * module.dtype.bytes()) as u32).div_ceil(PACK_BYTES);
            let work = Work {
                module,
                tokens: 1,
                row_packs,
                registered: None,
                overwrites_registered: false,
            };
            if [Strategy::OneShot, Strategy::TwoShot, Strategy::Pull]
                .iter()
                .any(|&by| self.choose(work, by).is_none())
            {
                let reason = format!(
                    "a rank with {} SMs cannot hold a row of {} {} at once; lower max_hidden",
                    self.sm_count, config.max_hidden, module.dtype
                );
                return Err(Error::UnsupportedDevice { reason });
            }
        }
        Ok(())
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.layout.bytes(self.channels) as usize
    }

    /// The most clusters like the plan's that can run at once: none if its tile does not fit.
    pub(super) fn most_clusters(&self, module: Module, plan: Plan) -> u32 {
        let slots = plan.variant.path().slots(plan.tile_packs(), self.world_size);
        let resident = || {
            let (_, table) = self.residency.iter().find(|(loaded, _)| *loaded == module)?;
            let by_size = table.0.get(plan.variant.index())?.get(plan.warps as usize - 1)?;
            by_size.get(plan.cluster_size as usize - 1)
        };
        match resident() {
            Some(&clusters) if slots <= self.layout.slots() => {
                u32::from(clusters).min(self.channels / plan.cluster_size)
            }
            _ => 0,
        }
    }
}
