//! Connecting through the stack's NCCL communicator.

use std::thread::sleep;
use std::time::{Duration, Instant};

use allfuse::adapter::Rank;
use allfuse::bootstrap::{self, BoxError};
use allfuse::{Bootstrap, Config, Result};
use cudarc::nccl;

use crate::Comm;
use crate::comm::open;

const POLL_EVERY: Duration = Duration::from_micros(100);

impl Comm {
    /// Joins the ranks of `nccl`, on its stream. Every one of them must call this, each on a thread or in a
    /// process of its own. They may span the hosts of an NVLink domain.
    ///
    /// A failure is also logged through `tracing`. **This has run only among ranks of one GPU.**
    pub fn from_nccl(config: &Config, nccl: &nccl::Comm) -> Result<Self> {
        let stream = nccl.stream();
        let rank = Rank::connect_through(config, &mut nccl_bootstrap(nccl), || open(&stream))?;
        Ok(Self::new(rank, stream))
    }
}

/// A bootstrap over NCCL's all-gather. Ranks on several hosts give it to the steps of [`Comm::together`].
///
/// After a timeout the all-gather still waits on NCCL's stream, so abort `nccl`.
pub fn nccl_bootstrap(nccl: &nccl::Comm) -> impl Bootstrap {
    bootstrap::from_fn(nccl.rank(), nccl.world_size(), |mine, timeout| {
        all_gather(nccl, mine, timeout)
    })
}

fn all_gather(nccl: &nccl::Comm, mine: &[u8], timeout: Duration) -> Result<Vec<u8>, BoxError> {
    let (stream, start) = (nccl.stream(), Instant::now());
    let (own, mut all) =
        (stream.clone_htod(mine)?, stream.alloc_zeros(mine.len() * nccl.world_size())?);
    nccl.all_gather(&own, &mut all)
        .map_err(|error| format!("NCCL's all-gather failed: {:?}", error.0))?;
    let end = stream.record_event(None)?;
    while !end.is_complete() {
        if start.elapsed() > timeout {
            // Freeing the buffers could wait for the all-gather.
            std::mem::forget((own, all));
            return Err(format!("not every NCCL rank answered within {timeout:?}").into());
        }
        sleep(POLL_EVERY);
    }
    Ok(stream.clone_dtoh(&all)?)
}
