//! A prefill whose calls hide behind its GEMMs.

use std::ops::Range;

use allfuse::adapter::in_turns;
use allfuse::bootstrap::BoxError;
use allfuse::typed::{AllReduce, Element};
use allfuse::{Flight, Pattern, Shape};
use cudarc::driver::{CudaSlice, CudaViewMut, DevicePtr, DeviceSlice};

use crate::Comm;

impl Comm {
    /// Runs a model's sublayers, with an [`add_rms_norm`](Self::add_rms_norm) after each.
    ///
    /// `sublayer` gets its index, some tokens and their rows of `x`, and replaces those with this rank's
    /// addend. `weights` has the norm that follows each sublayer. The calls' labels count up from
    /// `first_label`.
    ///
    /// Where that should win, the batch is [cut into bands](allfuse::Communicator::bands), and one band's
    /// call runs on the [copy engines](allfuse::Config::copy_engines) during the next band's sublayer. A
    /// sublayer gets its bands in order, so attention finds the earlier tokens in its cache. The bands'
    /// scratch is allocated on the stream.
    ///
    /// ```
    /// # use allfuse_cudarc::{Comm, allfuse::{bf16, bootstrap::BoxError}, cudarc::driver::*};
    /// # fn mlp(_: usize, _: usize, _: &mut CudaViewMut<bf16>) -> Result<(), BoxError> { Ok(()) }
    /// # fn prefill(comm: &Comm, x: &mut CudaSlice<bf16>, residual: &mut CudaSlice<bf16>,
    /// #     norms: &[CudaSlice<bf16>]) -> Result<(), BoxError> {
    /// let (x, residual) = (x.as_view_mut(), residual.as_view_mut());
    /// comm.add_rms_norm_in_bands(0, x, residual, norms, 1e-5, |layer, tokens, rows| {
    ///     mlp(layer, tokens.len(), rows)
    /// })
    /// # }
    /// ```
    pub fn add_rms_norm_in_bands<T: Element>(
        &self,
        first_label: u32,
        mut x: CudaViewMut<T>,
        mut residual: CudaViewMut<T>,
        weights: &[impl DevicePtr<T>],
        eps: f32,
        mut sublayer: impl FnMut(usize, Range<usize>, &mut CudaViewMut<T>) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let (stream, label) =
            (self.rank.stream(), |step: usize| first_label.wrapping_add(step as u32));
        let hidden = weights.first().map_or(1, DeviceSlice::len).max(1);
        let bands = self.bands(Shape::new(x.len() / hidden, hidden, T::DTYPE));
        // An ordinary call names what is wrong with tensors of different lengths.
        let ([first, second], true) = (&bands[..], x.len() == residual.len()) else {
            return weights.iter().enumerate().try_for_each(|(step, weight)| {
                self.attempt(stream, || sublayer(step, 0..x.len() / hidden, &mut x))?;
                Ok(self.add_rms_norm(label(step), &mut x, &mut residual, weight, eps)?)
            });
        };
        let (x, residual) =
            (x.split_at_mut(first.end * hidden), residual.split_at_mut(first.end * hidden));
        let cut = |(tokens, x, residual): (&Range<usize>, _, _)| {
            let bytes =
                self.scratch_bytes(Pattern::fused(), Shape::new(tokens.len(), hidden, T::DTYPE));
            // SAFETY: a call writes the scratch before it reads it, and nothing else does either.
            let scratch = unsafe { self.stream().alloc(bytes) }?;
            Ok::<_, BoxError>(Band {
                comm: self,
                flight: None,
                tokens: tokens.clone(),
                x,
                residual,
                scratch,
            })
        };
        // The second halves read the weights, so other streams' writes must come after those. This runs
        // after the bands' drops, on an error or a panic too.
        scopeguard::defer!(
            self.lend(|lender| weights.iter().for_each(|weight| _ = lender.read(weight)))
        );
        let parts = [(first, x.0, residual.0), (second, x.1, residual.1)];
        let bands: Vec<Band<T>> = self.attempt(stream, || parts.into_iter().map(cut).collect())?;
        in_turns(
            bands,
            weights.len(),
            |step, mut band| {
                self.attempt(stream, || sublayer(step, band.tokens.clone(), &mut band.x))?;
                band.begin(label(step), &weights[step], eps)
            },
            |mut band| Ok(band.finish().map(|()| band)?),
        )?;
        Ok(())
    }
}

/// Some tokens' rows, which nothing else can reach while their call is in flight.
struct Band<'c, 'v, T> {
    comm: &'c Comm,
    flight: Option<Flight<'c>>,
    tokens: Range<usize>,
    x: CudaViewMut<'v, T>,
    residual: CudaViewMut<'v, T>,
    scratch: CudaSlice<u8>,
}

impl<T: Element> Band<'_, '_, T> {
    fn begin(mut self, label: u32, weight: &impl DevicePtr<T>, eps: f32) -> Result<Self, BoxError> {
        let comm = self.comm;
        self.flight = Some(comm.lend(|lender| {
            let call = AllReduce::rms_norm_in_place(lender.write(&mut self.x), lender.read(weight));
            let call = call.residual(lender.write(&mut self.residual)).eps(eps).label(label);
            // SAFETY: the band keeps its tensors to itself until the call is finished, and the weights
            // are borrowed for longer than any band lives.
            unsafe { call.begin(comm, comm.rank.stream(), lender.write(&mut self.scratch)) }
        })?);
        Ok(self)
    }
}

impl<T> Band<'_, '_, T> {
    fn finish(&mut self) -> allfuse::Result<()> {
        let Some(flight) = self.flight.take() else { return Ok(()) };
        // Lending the outputs again orders other streams' uses of them after the second half.
        self.comm.lend(|lender| {
            let _outputs = (lender.write(&mut self.x), lender.write(&mut self.residual));
            flight.finish()
        })
    }
}

impl<T> Drop for Band<'_, '_, T> {
    fn drop(&mut self) {
        // After any error the communicator has a fault, which its status shows.
        _ = self.finish();
    }
}
