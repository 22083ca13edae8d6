//! An all-reduce past one NVLink domain: allfuse within each node, and MPI between the nodes.
//!
//! `mpirun -n 16 across_nodes` takes each host as a node. To try it on one host, give the number
//! of ranks in a node: `mpirun -n 4 across_nodes 2`. It checks its own result.

use std::error::Error;

use allfuse::bootstrap::from_mpi;
use allfuse::{Buffer, Call, Collective, Communicator, Config, DType, Device, Op, Shape};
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
        let device = device(host.rank() as usize)?;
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
        // An all-gather takes equal parts, so a short share is padded.
        let share_len = input.len().div_ceil(ranks);
        let mut share = stream.zeros::<f32>(share_len)?;
        let gathered = stream.zeros::<f32>(share_len * ranks)?;

        let shape = Shape::new(input.len(), 1, DType::F32);
        let scatter = Call::reduce_scatter(shape, Op::Sum, input.address(), share.address());
        // SAFETY: the buffers fit the call, and wait for this stream before they are freed.
        unsafe { self.node.launch(&scatter, stream.raw()) }?;

        // Any MPI can sum host memory. A CUDA-aware one could take the share's address instead.
        let (of_node, mut of_all) = (share.read()?, vec![0.0; share_len]);
        self.node.status()?;
        self.across.all_reduce_into(&of_node[..], &mut of_all[..], SystemOperation::sum());
        share.write(&of_all)?;

        let gather = Call::all_gather(size_of_val(&*of_all), share.address(), gathered.address());
        // SAFETY: as for the reduce-scatter.
        unsafe { self.node.launch(&gather, stream.raw()) }?;
        let mut sum = gathered.read()?;
        self.node.status()?;
        sum.truncate(input.len());
        Ok(sum)
    }
}

fn split(ranks: &SimpleCommunicator, group: i32) -> SimpleCommunicator {
    ranks.split_by_color(Color::with_value(group)).expect("a rank with a colour has a group")
}

#[cfg(feature = "cuda")]
fn device(rank_on_host: usize) -> allfuse::Result<Device> {
    Device::cuda(rank_on_host)
}

#[cfg(not(feature = "cuda"))]
fn device(_rank_on_host: usize) -> allfuse::Result<Device> {
    Ok(Device::cpu(allfuse::CpuOptions::new()))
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
