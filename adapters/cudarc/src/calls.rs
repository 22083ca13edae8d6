//! Shorthands for the commonest calls.

use std::convert::Infallible;

use allfuse::Result;
use allfuse::typed::{AllReduce, Element, Movement, Reducible, Reduction, Transfer};
use cudarc::driver::{DevicePtr, DevicePtrMut};

use crate::{Comm, Norm};

/// A `label` tells a call from the others of a step: ranks that differ in it get a fault.
impl Comm {
    /// Adds the sum of every rank's `x` to `residual`, and replaces `x` with the norm of that.
    pub fn add_norm<T: Element>(
        &self,
        x: &mut impl DevicePtrMut<T>,
        residual: &mut impl DevicePtrMut<T>,
        norm: Norm<impl DevicePtr<T>>,
    ) -> Result<()> {
        self.lend(|lender| {
            let call = AllReduce::rms_norm_in_place(lender.write(x), lender.read(norm.weight()));
            let Ok(call) = norm.apply(call, |slice| Ok::<_, Infallible>(lender.read(slice)));
            call.residual(lender.write(residual)).launch(self, lender.stream())
        })
    }

    /// [`add_norm`](Self::add_norm) with a plain RMSNorm. Rows are as long as `weight`.
    pub fn add_rms_norm<T: Element>(
        &self,
        label: u32,
        x: &mut impl DevicePtrMut<T>,
        residual: &mut impl DevicePtrMut<T>,
        weight: &impl DevicePtr<T>,
        eps: f32,
    ) -> Result<()> {
        self.add_norm(x, residual, Norm::rms(weight, eps).label(label))
    }

    /// Replaces `x`, of any length, with the sum of every rank's.
    pub fn all_reduce<T: Reducible>(&self, label: u32, x: &mut impl DevicePtrMut<T>) -> Result<()> {
        self.lend(|lender| {
            Reduction::all_in_place(lender.write(x)).label(label).launch(self, lender.stream())
        })
    }

    /// Writes every rank's `part` to `gathered`, one after another.
    pub fn all_gather<T: bytemuck::Pod>(
        &self,
        label: u32,
        part: &impl DevicePtr<T>,
        gathered: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.lend(|lender| {
            let call = Movement::all_gather(lender.read(part), lender.write(gathered));
            call.label(label).launch(self, lender.stream())
        })
    }
}

/// Messages, which meet in their order. For a ring or any other exchange, [`lend`](Comm::lend) the slices
/// to one [`Transfer`]: a long send waits for its receive.
impl Comm {
    /// Sends `x` to `peer`.
    pub fn send<T: bytemuck::Pod>(&self, peer: usize, x: &impl DevicePtr<T>) -> Result<()> {
        self.lend(|lender| Transfer::new(self, lender.stream()).send(peer, lender.read(x)).launch())
    }

    /// Fills `x` with what `peer` sends.
    pub fn receive<T: bytemuck::Pod>(
        &self,
        peer: usize,
        x: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.lend(|lender| {
            Transfer::new(self, lender.stream()).receive(peer, lender.write(x)).launch()
        })
    }

    /// Sends part `r` of `x` to rank `r`, whose part for this rank becomes part `r` of `exchanged`.
    pub fn all_to_all<T: bytemuck::Pod>(
        &self,
        x: &impl DevicePtr<T>,
        exchanged: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.lend(|lender| {
            Transfer::new(self, lender.stream())
                .all_to_all(lender.read(x), lender.write(exchanged))
                .launch()
        })
    }
}
