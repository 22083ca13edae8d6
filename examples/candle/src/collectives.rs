//! What the model asks of the other ranks, and allfuse's answer.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use allfuse_candle::Comm;
use allfuse_candle::allfuse::Bootstrap;
use allfuse_candle::allfuse::bootstrap::Threads;
use anyhow::{Result, anyhow};
use candle_core::Tensor;

/// Takes a sublayer's index, some of the step's tokens and their norm. Returns this rank's addend.
pub type Sublayer<'a> =
    &'a mut dyn FnMut(usize, Range<usize>, &Tensor) -> candle_core::Result<Tensor>;

pub trait Collectives {
    /// Runs each sublayer on the norm, adds the sum of every rank's result to the residual, and
    /// normalises that with the sublayer's weight. Takes and returns the residual and its norm.
    fn run(
        &self,
        state: [Tensor; 2],
        weights: &[Tensor],
        eps: f32,
        sublayer: Sublayer,
    ) -> Result<[Tensor; 2]>;

    /// The token with the largest logit. This rank has those from `first_token` on.
    fn best_token(&self, label: u32, logits: &Tensor, first_token: usize) -> Result<u32>;
}

pub struct Allfuse {
    pub comm: Comm,
    pub lockstep: Lockstep,
}

impl Collectives for Allfuse {
    /// A long prompt is cut into bands, whose calls hide behind the other band's GEMMs.
    fn run(
        &self,
        state: [Tensor; 2],
        weights: &[Tensor],
        eps: f32,
        sublayer: Sublayer,
    ) -> Result<[Tensor; 2]> {
        let Self { comm, lockstep } = self;
        let sublayer =
            |index, tokens, x: &Tensor| lockstep.between_calls(|| sublayer(index, tokens, x));
        let state = comm.add_rms_norm_in_bands(0, state, weights, eps, sublayer)?;
        lockstep.meet().map(|()| state)
    }

    fn best_token(&self, label: u32, logits: &Tensor, first_token: usize) -> Result<u32> {
        let Self { comm, lockstep } = self;
        let argmax = || Ok(comm.argmax(label, logits, first_token)?);
        let [token, _] = lockstep.around(argmax)?;
        Ok(allfuse_candle::to_host(&token)?.to_scalar()?)
    }
}

/// Makes the ranks launch each call together. Only ranks that share a GPU need this.
///
/// candle loads its kernels when it first uses them. A load waits for the whole GPU, and so for a
/// call that is itself waiting for a rank that the load holds up.
pub struct Lockstep(Option<RefCell<Threads>>);

impl Lockstep {
    pub fn group(world_size: usize, is_needed: bool) -> Vec<Self> {
        let ranks = Threads::group(world_size).into_iter();
        ranks.map(|rank| Self(is_needed.then_some(rank.into()))).collect()
    }

    /// Runs work that may load kernels once every rank has launched its calls, and before any launches more.
    pub fn between_calls<T>(
        &self,
        work: impl FnOnce() -> candle_core::Result<T>,
    ) -> candle_core::Result<T> {
        self.around(|| Ok(work()?)).map_err(candle_core::Error::msg)
    }

    pub fn around<T>(&self, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        self.meet()?;
        let launched = launch()?;
        self.meet().map(|()| launched)
    }

    fn meet(&self) -> Result<()> {
        let Some(ranks) = &self.0 else { return Ok(()) };
        let met = ranks.borrow_mut().all_gather(&[0], Duration::from_secs(600));
        met.map(drop).map_err(|error| anyhow!(error))
    }
}
