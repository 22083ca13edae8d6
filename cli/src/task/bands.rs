//! `--bands`: a call that is cut up, with every band begun before the first is finished.

use std::ops::Range;

use allfuse::fixture::Recipe;
use allfuse::{Buffer, Call, Collective, Config, Flight, Shape, Strategy};
use anyhow::{Result, bail, ensure};

use super::Name;
use crate::options::up_to;
use crate::team::Rank;

/// The most calls that the library lets be in flight.
const MOST: usize = 64;

#[derive(Clone, Copy, clap::Args)]
#[group(id = "in_bands")]
pub struct BandsFlag {
    /// Cut each all-reduce's tokens into N bands, begin them all on the copy engines, and then finish
    /// them. It never changes the results
    #[arg(long = "bands", value_name = "N", value_parser = up_to(MOST))]
    pub count: Option<usize>,
}

impl BandsFlag {
    pub fn apply(self, config: Config) -> Config {
        if self.count.is_some() { config.copy_engines() } else { config }
    }

    /// Refuses the collectives and strategies that have no two halves.
    pub fn check(self, collectives: &[Name], strategies: &[Strategy]) -> Result<()> {
        if self.count.is_none() {
            return Ok(());
        }
        if let Some(other) = collectives.iter().find(|&&other| other != Collective::AllReduce) {
            bail!("--bands is for all-reduce's sum of rows of whole 16 bytes, not {other}");
        }
        ensure!(strategies.iter().all(|&it| it == Strategy::Auto), "--bands takes no --strategy");
        Ok(())
    }
}

/// One rank's bands of a call, each with its scratch.
pub struct Bands(Vec<(Range<usize>, Buffer<u8>)>);

impl Bands {
    pub fn new(rank: &Rank, recipe: &Recipe, count: usize) -> Result<Self> {
        let Shape { tokens, hidden, dtype, .. } = recipe.extent.shape();
        let band = |index: usize| {
            let band = index * tokens / count..(index + 1) * tokens / count;
            let shape = Shape::new(band.len(), hidden, dtype);
            Ok((band, rank.stream.zeros(rank.communicator.scratch_bytes(recipe.pattern(), shape))?))
        };
        (0..count).map(band).collect::<Result<_>>().map(Self)
    }

    /// # Safety
    /// As for `Communicator::launch`, and the call must have the recipe's shape.
    pub unsafe fn launch(&self, rank: &Rank, call: &Call) -> allfuse::Result<()> {
        let flights = self.0.iter().map(|(band, scratch)| {
            let scratch = scratch.address()..scratch.address() + scratch.len() as u64;
            // SAFETY: the caller's promise. Dropping the scratch waits for the stream.
            unsafe { rank.communicator.begin_band(call, band.clone(), scratch, rank.stream.raw()) }
        });
        flights.collect::<allfuse::Result<Vec<_>>>()?.into_iter().try_for_each(Flight::finish)
    }
}
