//! Shorthands for the commonest calls.

use allfuse::Result;
use allfuse::typed::{AllReduce, Element, Movement, Reducible, Reduction};
use cudarc::driver::{DevicePtr, DevicePtrMut};

use crate::Comm;

/// `label` tells a call from the others of a step: ranks that differ in it get a fault.
impl Comm {
    /// Adds the sum of every rank's `x` to `residual`, and replaces `x` with the RMSNorm of that.
    /// Rows are as long as `weight`.
    pub fn add_rms_norm<T: Element>(
        &self,
        label: u32,
        x: &mut impl DevicePtrMut<T>,
        residual: &mut impl DevicePtrMut<T>,
        weight: &impl DevicePtr<T>,
        eps: f32,
    ) -> Result<()> {
        self.lend(|lender| {
            let call = AllReduce::rms_norm_in_place(lender.write(x), lender.read(weight));
            call.residual(lender.write(residual))
                .eps(eps)
                .label(label)
                .launch(self, lender.stream())
        })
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
