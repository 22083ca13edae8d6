//! A prefill whose calls hide behind its GEMMs.

use std::ops::Range;

use allfuse::adapter::in_turns;
use allfuse::typed::{AllReduce, Element};
use allfuse::{Flight, Pattern, Shape};
use candle_core::{Error, Result, Tensor, bail};

use crate::scalar::with_type;
use crate::{Comm, Output, Scalar};

impl Comm {
    /// Runs a model's sublayers, with an [`add_rms_norm`](Self::add_rms_norm) after each. Takes and
    /// returns the residual and its norm, both `[tokens, hidden]`.
    ///
    /// `sublayer` gets its index, some tokens and their norm, and returns this rank's addend for them.
    /// `weights` has the norm that follows each sublayer. The calls' labels count up from `first_label`.
    ///
    /// Where that should win, the batch is [cut into bands](allfuse::Communicator::bands), and one band's
    /// call runs on the [copy engines](allfuse::Config::copy_engines) during the next band's sublayer. A
    /// sublayer gets its bands in order, so attention finds the earlier tokens in its cache.
    pub fn add_rms_norm_in_bands(
        &self,
        first_label: u32,
        [residual, normed]: [Tensor; 2],
        weights: &[Tensor],
        eps: f32,
        mut sublayer: impl FnMut(usize, Range<usize>, &Tensor) -> Result<Tensor>,
    ) -> Result<[Tensor; 2]> {
        let (stream, label) =
            (self.rank.stream(), |step: usize| first_label.wrapping_add(step as u32));
        let (tokens, hidden) = self.attempt(stream, || residual.dims2())?;
        with_type!(residual.dtype(), T: Element => {
            let bands = self.bands(Shape::new(tokens, hidden, T::DTYPE));
            if bands.len() == 1 {
                return weights.iter().enumerate().try_fold([residual, normed], |[residual, normed], (step, weight)| {
                    let addend = self.attempt(stream, || sublayer(step, 0..tokens, &normed))?;
                    self.add_rms_norm(label(step), &addend, &residual, weight, eps)
                });
            }
            let cut = |tokens: Range<usize>| {
                let rows = |whole: &Tensor| whole.narrow(0, tokens.start, tokens.len());
                let bytes = self.scratch_bytes(Pattern::fused(), Shape::new(tokens.len(), hidden, T::DTYPE));
                // SAFETY: the scratch never becomes a tensor.
                let scratch = unsafe { Output::unset(bytes, &self.device) }?;
                let (residual, normed) = (Output::<T>::copy_of(&rows(&residual)?)?, rows(&normed)?);
                Ok::<_, Error>((Band { tokens, residual, scratch }, normed))
            };
            let bands = self.attempt(stream, || bands.into_iter().map(cut).collect())?;
            let begin = |step: usize, (band, normed): (Band<T>, Tensor)| {
                self.attempt(stream, || {
                    let addend = sublayer(step, band.tokens.clone(), &normed)?;
                    InFlight::begin(self, label(step), band, &addend, &weights[step], eps)
                })
            };
            let bands = in_turns(bands, weights.len(), begin, InFlight::finish)?.into_iter();
            let (residuals, norms): (Vec<_>, Vec<_>) =
                bands.map(|(band, normed)| (band.residual.into_tensor(), normed)).unzip();
            Ok([Tensor::cat(&residuals, 0)?, Tensor::cat(&norms, 0)?])
        })
    }
}

/// What a band keeps from one sublayer to the next.
struct Band<T> {
    tokens: Range<usize>,
    residual: Output<T>,
    scratch: Output<u8>,
}

/// A begun call, which owns all its tensors, so that nothing else can reach them meanwhile.
struct InFlight<'a, T> {
    /// Declared first, so that a drop finishes the call before it frees the tensors.
    call: Begun<'a>,
    band: Band<T>,
    x: Output<T>,
    _weight: Output<T>,
}

impl<'a, T: Element + Scalar> InFlight<'a, T> {
    fn begin(
        comm: &'a Comm,
        label: u32,
        mut band: Band<T>,
        addend: &Tensor,
        weight: &Tensor,
        eps: f32,
    ) -> Result<Self> {
        if addend.dims() != [band.tokens.len(), weight.dims1()?] {
            bail!("shapes differ: tokens {:?}, addend {addend:?}, weight {weight:?}", band.tokens);
        }
        let (mut x, mut weight) = (Output::copy_of(addend)?, Output::copy_of(weight)?);
        let mut call = Begun { comm, flight: None };
        comm.lend(|lender| {
            let fused =
                AllReduce::rms_norm_in_place(lender.write(&mut x), &*lender.write(&mut weight));
            let fused = fused.residual(lender.write(&mut band.residual)).eps(eps).label(label);
            // SAFETY: the result owns the tensors, and hands them on only once the call is finished.
            call.flight = Some(unsafe {
                fused.begin(comm, comm.rank.stream(), lender.write(&mut band.scratch))
            }?);
            Ok(())
        })?;
        Ok(Self { call, band, x, _weight: weight })
    }

    fn finish(mut self) -> Result<(Band<T>, Tensor)> {
        let (comm, flight) = (self.call.comm, self.call.flight.take());
        // Lending the outputs again orders their later uses after the second half.
        comm.lend(|lender| {
            let _outputs = (lender.write(&mut self.x), lender.write(&mut self.band.residual));
            Ok(flight.map_or(Ok(()), Flight::finish)?)
        })?;
        Ok((self.band, self.x.into_tensor()))
    }
}

/// A flight whose drop also waits for the emulator, which no stream orders with the freeing of tensors.
struct Begun<'a> {
    comm: &'a Comm,
    flight: Option<Flight<'a>>,
}

impl Drop for Begun<'_> {
    fn drop(&mut self) {
        if let Some(flight) = self.flight.take() {
            // After any error the communicator has a fault, which its status shows.
            _ = self.comm.lend(|_| Ok(flight.finish()?));
        }
    }
}
