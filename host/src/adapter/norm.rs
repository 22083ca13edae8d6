//! The norm of a fused call, on another library's tensors.

use allfuse_kernels::abi::stages::Stages;

use crate::call::{Builder, IntoTensor, Number, Operand, Parts, builders, norm_forms};
use crate::typed::{self, AllReduce, DeviceSlice, Element};

/// What follows the sum in an adapter's `add_norm`. `W` is the stack's tensor.
///
/// The adapters' [`config`](super::config) serves an RMSNorm with any one of a bias, a norm before the add
/// and a multiplier. Other forms need their [`Config::pattern`](crate::Config::pattern).
#[must_use]
pub struct Norm<'a, W> {
    weight: &'a W,
    forms: Parts<&'a W>,
    label: u32,
}

builders!(Norm<'a, W>; field: forms, tensor: &'a W);

impl<'a, W> IntoTensor<&'a W, ()> for &'a W {
    fn into_tensor(self) -> Self {
        self
    }
}

impl<'a, W> Norm<'a, W> {
    /// An RMSNorm. Rows are as long as `weight`.
    pub fn rms(weight: &'a W, eps: f32) -> Self {
        Self { weight, forms: Parts::new(), label: 0 }.eps(eps)
    }

    /// A [LayerNorm](crate::RmsNorm::layer_norm), with its own bias if it has one.
    pub fn layer(weight: &'a W, bias: Option<&'a W>, eps: f32) -> Self {
        let norm = Self::rms(weight, eps).with_stage(Stages::LAYER_NORM);
        bias.into_iter().fold(norm, |norm, bias| norm.with_tensor(Operand::NormBias, bias))
    }

    /// Adds the linear layer's bias to the sum, if it has one. See [`Call::bias`](crate::Call::bias).
    pub fn bias(self, bias: Option<&'a W>) -> Self {
        let add = |norm: Self, bias| norm.with_stage(Stages::BIAS).with_tensor(Operand::Bias, bias);
        bias.into_iter().fold(self, add)
    }

    norm_forms!(of any norm);
    norm_forms!(around the add);
    norm_forms!(with weights &'a W);

    /// As [`Call::label`](crate::Call::label).
    pub fn label(self, label: u32) -> Self {
        Self { label, ..self }
    }

    /// The weight of the norm that follows the add.
    pub fn weight(&self) -> &'a W {
        self.weight
    }

    /// Gives this norm's forms to a plain RMSNorm of its [`weight`](Self::weight). `read` lends a tensor.
    pub fn apply<'l, T: Element, S: DeviceSlice<T> + 'l, E>(
        &self,
        mut call: AllReduce<'l, T, typed::Norm<'l, T>>,
        read: impl Fn(&'a W) -> Result<&'l S, E>,
    ) -> Result<AllReduce<'l, T, typed::Norm<'l, T>>, E> {
        let mut forms = Parts::new().with(|recipe| *recipe = self.forms.recipe);
        for (operand, tensor) in self.forms.tensors() {
            forms = forms.with_tensor(operand, read(tensor)?);
        }
        *call.parts() = call.parts().merged(&forms);
        Ok(call.label(self.label))
    }
}
