//! The failures that every bootstrap reports in the same words.

use std::time::Duration;

use crate::{Error, Result};

pub(crate) fn check_rank(rank: usize, world_size: usize) -> Result<()> {
    if rank >= world_size {
        let cause = format!("rank {rank} is not below the world size, {world_size}").into();
        return Err(Error::Bootstrap { step: "starting", cause });
    }
    Ok(())
}

pub(super) fn cancelled(rank: usize) -> String {
    format!("rank {rank} was aborted")
}

/// Says which ranks a wait of `timeout` did not hear from.
pub(crate) fn no_answer(ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    format!("no answer from {} within {timeout:?}", ranks.join(", "))
}
