//! Being one rank of a job that `mpirun` started.

use std::env;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::job::Job;

/// The variables in which launchers put the number of processes.
const SIZES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// Whether a launcher started this process: Open MPI's, or one that speaks PMI or PMIx.
///
/// A build without MPI ignores a launcher that started only one process.
pub fn is_launched() -> bool {
    if cfg!(feature = "mpi") {
        SIZES.into_iter().chain(["PMIX_RANK"]).any(|variable| env::var_os(variable).is_some())
    } else {
        has_siblings()
    }
}

/// Refuses a launcher for a command that holds all its ranks itself. Several copies of such a command
/// would fight over GPUs and files.
pub fn refuse(command: &str) -> Result<()> {
    ensure!(!has_siblings(), "`{command}` starts its own ranks: run it once, without mpirun");
    Ok(())
}

fn has_siblings() -> bool {
    SIZES.into_iter().filter_map(env::var_os).any(|size| size != "1")
}

/// Does `work` as one rank of the launcher's job, whose calls have this timeout. A failure ends the
/// job, and so does a `--ranks` that differs from its size.
#[cfg(feature = "mpi")]
pub fn run(
    ranks: Option<usize>,
    timeout: Duration,
    work: impl FnOnce(&mut Job) -> Result<()>,
) -> Result<()> {
    use anyhow::{Context, anyhow};
    use mpi::traits::Communicator;

    // The back ends have threads of their own, which never call MPI.
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("cannot start MPI")?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size() as usize);
    let local_rank = world.split_shared(rank).rank() as usize;
    let outcome = match ranks.filter(|&ranks| ranks != size) {
        Some(ranks) => Err(anyhow!("--ranks is {ranks}, but mpirun started {size}")),
        None => work(&mut Job::of(&mut allfuse::bootstrap::from_mpi(&world), local_rank, timeout)),
    };
    if let Err(error) = outcome {
        crate::console::note(format_args!("error: in the process of rank {rank}: {error:#}"));
        // Finalising would wait for the other ranks, which may be waiting for this one.
        world.abort(1);
    }
    Ok(())
}

/// Refuses, since each process would pass on its own and prove nothing about the job.
#[cfg(not(feature = "mpi"))]
pub fn run(_: Option<usize>, _: Duration, _: impl FnOnce(&mut Job) -> Result<()>) -> Result<()> {
    anyhow::bail!("an MPI launcher started this program, but it was built without `--features mpi`")
}
