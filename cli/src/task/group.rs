//! `--group`: several calls at once, whose short ones share a launch.

use allfuse::{Collective, Config, Strategy};
use anyhow::{Result, bail, ensure};

use super::{Kind, Name, either};
use crate::options::up_to;

const MOST: usize = 64;

#[derive(Clone, Copy, clap::Args)]
#[group(id = "in_groups", conflicts_with = "in_bands")]
pub struct GroupFlag {
    /// Launch N calls at a time as a group. It never changes the results
    #[arg(long = "group", value_name = "N", value_parser = up_to(MOST))]
    pub size: Option<usize>,
}

impl GroupFlag {
    /// The collectives whose calls can share a launch.
    pub fn collectives() -> Vec<Name> {
        let can_share = |&name: &Name| {
            name.collective().is_some()
                && name != Collective::AllReduce
                && Kind::from(name).takes_any_type()
        };
        Name::all().into_iter().filter(can_share).collect()
    }

    pub fn apply(self, config: Config) -> Config {
        if self.size.is_some() { config.groups() } else { config }
    }

    /// Refuses the collectives and strategies whose calls would each be a launch.
    pub fn check(self, names: &[Name], strategies: &[Strategy]) -> Result<()> {
        if self.size.is_none() {
            return Ok(());
        }
        if let Some(other) = names.iter().find(|name| !Self::collectives().contains(name)) {
            bail!(
                "--group is for --collective {}, not {other}",
                either(Self::collectives().iter())
            );
        }
        ensure!(strategies.iter().all(|&it| it == Strategy::Auto), "--group takes no --strategy");
        Ok(())
    }
}
