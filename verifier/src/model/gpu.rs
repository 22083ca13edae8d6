//! One simulated GPU's streams: which clusters may start, and which launches have ended.

use std::time::Duration;

use fastrand::Rng;

use super::memory::LaunchId;
use super::stepper::Kernel;

struct Grid {
    kernel: Kernel,
    unstarted: Vec<u32>,
    unfinished: u32,
    /// Which blocks have released the next launch.
    released: Vec<bool>,
}

#[derive(Default)]
struct Stream {
    grids: Vec<Grid>,
    retired: usize,
}

impl Stream {
    fn may_start(&self, index: usize) -> bool {
        let is_released = || self.grids[index - 1].released.iter().all(|&released| released);
        index == self.retired || self.grids[index].kernel.pdl && is_released()
    }
}

pub struct Gpu {
    rank: u8,
    streams: [Stream; 2],
    /// How many more blocks can be resident.
    pub free_blocks: u32,
    /// After this many more stores the GPU stops for good.
    pub stores_until_crash: u64,
    /// After this many more stores the GPU stalls for this long.
    pub freeze: Option<(u64, Duration)>,
    pub stalled_until: u64,
}

impl Gpu {
    pub fn new(rank: usize, free_blocks: u32) -> Self {
        let streams = Default::default();
        Self {
            rank: rank as u8,
            streams,
            free_blocks,
            stores_until_crash: u64::MAX,
            freeze: None,
            stalled_until: 0,
        }
    }

    pub fn queue(&mut self, stream: usize, kernels: Vec<Kernel>) {
        self.streams[stream].grids.extend(kernels.into_iter().map(|kernel| {
            let (clusters, size) = (kernel.launch.clusters, kernel.launch.cluster_size);
            Grid {
                kernel,
                unstarted: (0..clusters).collect(),
                unfinished: clusters,
                released: vec![false; (clusters * size) as usize],
            }
        }));
    }

    /// The launches of the first stream.
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.streams[0].grids.iter().map(|grid| &grid.kernel)
    }

    pub fn count_store(&mut self, now_ns: u64) {
        self.stores_until_crash -= 1;
        self.freeze.iter_mut().for_each(|(stores, _)| *stores -= 1);
        if let Some((_, length)) = self.freeze.take_if(|(stores, _)| *stores == 0) {
            self.stalled_until = now_ns + length.as_nanos() as u64;
        }
    }

    pub fn is_dead(&self) -> bool {
        self.stores_until_crash == 0
    }

    pub fn is_done(&self) -> bool {
        self.is_dead() || self.streams.iter().all(|stream| stream.retired == stream.grids.len())
    }

    /// Starts a random cluster among those that may start and have room.
    pub fn start_any(&mut self, rng: &mut Rng) -> Option<(LaunchId, u32, &Kernel)> {
        let mut eligible = Vec::new();
        for (stream, queue) in (0..).zip(&self.streams) {
            for (index, grid) in queue.grids.iter().enumerate().skip(queue.retired) {
                let fits = grid.kernel.cluster_sms <= self.free_blocks;
                if fits && !grid.unstarted.is_empty() && queue.may_start(index) {
                    eligible.push(LaunchId { rank: self.rank, stream, index: index as u16 });
                }
            }
        }
        let launch = rng.choice(eligible)?;
        self.free_blocks -= self.grid(launch).kernel.cluster_sms;
        let grid = self.grid(launch);
        let cluster = grid.unstarted.swap_remove(rng.usize(..grid.unstarted.len()));
        Some((launch, cluster, &grid.kernel))
    }

    /// Whether this GPU has started the cluster. `launch` may be another rank's: only its stream
    /// and its index count.
    pub fn has_started(&self, launch: LaunchId, cluster: u32) -> bool {
        let grid = self.streams[usize::from(launch.stream)].grids.get(usize::from(launch.index));
        grid.is_some_and(|grid| !grid.unstarted.contains(&cluster))
    }

    /// Notes that a block lets the next launch start. Returns false if it had done so already.
    pub fn release(&mut self, launch: LaunchId, block: u32) -> bool {
        !std::mem::replace(&mut self.grid(launch).released[block as usize], true)
    }

    pub fn finish(&mut self, launch: LaunchId, cluster: u32) {
        let size = self.grid(launch).kernel.launch.cluster_size;
        (cluster * size..(cluster + 1) * size).for_each(|block| _ = self.release(launch, block));
        self.grid(launch).unfinished -= 1;
        self.free_blocks += self.grid(launch).kernel.cluster_sms;
    }

    /// Ends the oldest launch of a stream, if all its clusters have finished.
    pub fn retire_any(&mut self) -> Option<LaunchId> {
        (0..).zip(&mut self.streams).find_map(|(stream, queue)| {
            queue.grids.get(queue.retired).filter(|grid| grid.unfinished == 0)?;
            queue.retired += 1;
            Some(LaunchId { rank: self.rank, stream, index: queue.retired as u16 - 1 })
        })
    }

    pub fn has_retired_all_before(&self, launch: LaunchId) -> bool {
        self.streams[usize::from(launch.stream)].retired == usize::from(launch.index)
    }

    fn grid(&mut self, launch: LaunchId) -> &mut Grid {
        &mut self.streams[usize::from(launch.stream)].grids[usize::from(launch.index)]
    }
}
