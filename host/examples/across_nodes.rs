//! An all-reduce past one NVLink domain: allfuse within each node, and MPI between the nodes.
//!
//! `mpirun -n 16 across_nodes` takes each host as a node. To try it on one host, give the number
//! of ranks in a node: `mpirun -n 4 across_nodes 2`. It checks its own result.

use std::error::Error;

use allfuse::bootstrap::from_mpi;
use allfuse::typed::{Movement, Reduction};
use allfuse::{Buffer, Collective, Communicator, Config, CpuOptions, DType, Device};
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator as _, CommunicatorCollectives};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A prime, so the last rank of a node has a shorter share.
const COUNT: usize = 10_007;
const ROUNDS: usize = 3;

/// One rank's two groups.
struct Groups {
    node: Communicator,
    /// The rank of each node that has the same share as this one.
    across: SimpleCommunicator,
}

impl Groups {
    fn connect(world: &SimpleCommunicator, node_size: Option<i32>) -> Result<Self> {
        let host = world.split_shared(world.rank());
        let device = match cfg!(feature = "cuda") {
            true => Device::cuda(host.rank() as usize)?,
            false => Device::cpu(CpuOptions::new()),
        };
        let node = match node_size {
            Some(size) => split(&host, host.rank() / size),
            None => host,
        };
        let (size, mut largest) = (node.size(), 0);
        world.all_reduce_into(&size, &mut largest, SystemOperation::max());
        if size != largest {
            return Err(format!("the nodes differ in size: {size} and {largest} ranks").into());
        }
        let config = Config::new(DType::F32)
            .collective(Collective::ReduceScatter)
            .collective(Collective::AllGather);
        let across = split(world, node.rank());
        Ok(Self { node: Communicator::connect(&config, &device, &mut from_mpi(&node))?, across })
    }

    /// The sum of every rank's `input`, on every node.
    fn all_reduce(&self, input: &Buffer<f32>) -> Result<Vec<f32>> {
        let (stream, ranks) = (input.stream(), self.node.world_size());
        let mut share = stream.zeros(self.node.share(input.len()).len())?;
        Reduction::scatter(input, 1, &mut share).launch(&self.node, stream)?;
        let of_node = share.read()?;
        self.node.status()?;

        // An all-gather takes equal parts, so a short share is padded.
        let mut of_all = vec![0.0; input.len().div_ceil(ranks)];
        // Any MPI can sum host memory. A CUDA-aware one could take the share's address instead.
        let unpadded = &mut of_all[..of_node.len()];
        self.across.all_reduce_into(&of_node[..], unpadded, SystemOperation::sum());

        let (part, mut gathered) = (stream.upload(&of_all)?, stream.zeros(of_all.len() * ranks)?);
        Movement::all_gather(&part, &mut gathered).launch(&self.node, stream)?;
        let mut sum = gathered.read()?;
        self.node.status()?;
        sum.truncate(input.len());
        Ok(sum)
    }
}

fn split(ranks: &SimpleCommunicator, group: i32) -> SimpleCommunicator {
    ranks.split_by_color(Color::with_value(group)).expect("a rank with a colour has a group")
}

/// Small whole numbers, whose sum is exact in any order.
fn term(round: usize, rank: i32, index: usize) -> f32 {
    ((index * (rank as usize + 1) + round) % 1021) as f32
}

fn run(world: &SimpleCommunicator) -> Result<()> {
    let node_size = std::env::args().nth(1).map(|text| {
        let size = text.parse().ok().filter(|&size| size > 0);
        size.ok_or(format!("the ranks in a node must be a number from 1, not {text:?}"))
    });
    let groups = Groups::connect(world, node_size.transpose()?)?;
    let stream = groups.node.device().stream()?;
    for round in 0..ROUNDS {
        let mine = Vec::from_iter((0..COUNT).map(|index| term(round, world.rank(), index)));
        let sum = groups.all_reduce(&stream.upload(&mine)?)?;
        for (index, found) in sum.into_iter().enumerate() {
            let expected: f32 = (0..world.size()).map(|rank| term(round, rank, index)).sum();
            if found != expected {
                return Err(format!("element {index} is {found}, not {expected}").into());
            }
        }
    }
    world.barrier();
    if world.rank() == 0 {
        let (nodes, ranks) = (groups.across.size(), groups.node.world_size());
        let device = groups.node.device().backend();
        println!("ok: {ROUNDS} sums are right on {nodes} nodes of {ranks} ranks ({device:?})");
    }
    Ok(())
}

fn main() -> Result<()> {
    // allfuse has threads of its own, which never call MPI.
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).ok_or("cannot start MPI")?;
    let world = universe.world();
    if let Err(error) = run(&world) {
        eprintln!("error: rank {}: {error}", world.rank());
        // Finalising would wait for the other ranks, which may be waiting for this one.
        world.abort(1);
    }
    Ok(())
}
