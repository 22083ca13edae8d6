//! Lets a check that is too long for every commit take a different sample in each.

use anyhow::Result;
use xshell::{Shell, cmd};

/// The start of the current commit's hash, as a number.
pub fn commit_number(shell: &Shell) -> Result<usize> {
    let hash = cmd!(shell, "git rev-parse HEAD").quiet().read()?;
    Ok(usize::from_str_radix(&hash[..8], 16)?)
}
