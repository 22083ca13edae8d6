//! Shorthands for messages.

use allfuse::Messages;
use allfuse::typed::Transfer;
use candle_core::{DType, Result, Shape, Tensor, bail};

use crate::scalar::with_type;
use crate::{Comm, Output};

/// Messages, which meet in their order. For a ring or any other exchange, [`lend`](Comm::lend) the tensors
/// to one [`Transfer`]: a long send waits for its receive.
impl Comm {
    /// Sends `x` to `peer`.
    pub fn send(&self, peer: usize, x: &Tensor) -> Result<()> {
        self.attempt_messages(self.messages().send(peer, 0, 0), || {
            with_type!(x.dtype(), T: Scalar => self.with_lender(|lender| {
                Ok(Transfer::new(self, lender.stream()).send::<T>(peer, lender.read(x)?).launch())
            }))
        })
    }

    /// The tensor that `peer` sends, which must have as many bytes.
    pub fn receive(&self, peer: usize, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.attempt_messages(self.messages().receive(peer, 0, 0), || {
            with_type!(dtype, T: Scalar => {
                // SAFETY: the message writes every element of the output.
                let mut x = unsafe { Output::<T>::unset(shape, &self.device) }?;
                let launched = self.with_lender(|lender| {
                    Ok(Transfer::new(self, lender.stream()).receive(peer, lender.write(&mut x)).launch())
                })?;
                Ok(launched.map(|()| x.into_tensor()))
            })
        })
    }

    /// Cuts the first dimension into a part for each rank, and replaces part `r` with the one that rank
    /// `r` has for this rank.
    pub fn all_to_all(&self, x: &Tensor) -> Result<Tensor> {
        self.attempt_messages(self.messages().all_to_all(0, 0, 0), || {
            if !x.dim(0)?.is_multiple_of(self.world_size()) {
                bail!("{} ranks do not divide the first dimension of {x:?}", self.world_size());
            }
            with_type!(x.dtype(), T: Scalar => {
                // SAFETY: the messages write every element of the output.
                let mut exchanged = unsafe { Output::<T>::unset(x.shape(), &self.device) }?;
                let launched = self.with_lender(|lender| {
                    let (x, exchanged) = (lender.read(x)?, lender.write(&mut exchanged));
                    Ok(Transfer::new(self, lender.stream()).all_to_all(x, exchanged).launch())
                })?;
                Ok(launched.map(|()| exchanged.into_tensor()))
            })
        })
    }

    /// Counts `ends` as skipped if `transfer` fails before its launch, which counts its own refusals.
    fn attempt_messages<T>(
        &self,
        ends: Messages,
        transfer: impl FnOnce() -> Result<allfuse::Result<T>>,
    ) -> Result<T> {
        transfer().inspect_err(|_| self.skip_messages(&ends))?.map_err(candle_core::Error::wrap)
    }
}
