//! What the raw and the typed builders share, so that each option is written once for both.

use allfuse_kernels::abi::stages::Stages;
use strum::EnumCount;

use super::{Number, Operand, Recipe};
use crate::DeviceAddress;

/// A call, or what a builder has collected of one. `Tensor` is an address, or a typed slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts<Tensor> {
    pub recipe: Recipe,
    tensors: [Option<Tensor>; Operand::COUNT],
}

impl<Tensor: Copy> Parts<Tensor> {
    pub(crate) fn new() -> Self {
        Self { recipe: Recipe::EMPTY, tensors: [None; _] }
    }

    pub(crate) fn get(&self, operand: Operand) -> Option<Tensor> {
        self.tensors[operand as usize]
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (Operand, Tensor)> {
        Operand::ALL
            .iter()
            .zip(&self.tensors)
            .filter_map(|(&operand, &tensor)| Some((operand, tensor?)))
    }

    /// Adds the stages and operands that another builder has collected: an input's, or a quantiser's.
    pub(crate) fn merged(mut self, other: &Self) -> Self {
        self.recipe.merge(&other.recipe);
        for (own, &other) in self.tensors.iter_mut().zip(&other.tensors) {
            *own = own.or(other);
        }
        self
    }
}

impl<Tensor> Parts<Tensor> {
    pub(crate) fn set(&mut self, operand: Operand, tensor: Option<Tensor>) {
        self.tensors[operand as usize] = tensor;
    }
}

/// A user's tensor, as a builder keeps it. `Element` only tells the implementations apart.
pub(crate) trait IntoTensor<Tensor, Element> {
    fn into_tensor(self) -> Tensor;
}

impl IntoTensor<DeviceAddress, ()> for DeviceAddress {
    fn into_tensor(self) -> DeviceAddress {
        self
    }
}

/// A type whose setters fill in [`Parts`].
pub(crate) trait Builder: Sized {
    type Tensor;

    fn parts(&mut self) -> &mut Parts<Self::Tensor>;

    fn with(mut self, change: impl FnOnce(&mut Recipe)) -> Self {
        change(&mut self.parts().recipe);
        self
    }

    fn with_stage(self, stage: Stages) -> Self {
        self.with(|recipe| recipe.stages |= stage)
    }

    fn with_number(self, number: Number, value: f32) -> Self {
        self.with(|recipe| recipe.set_number(number, value))
    }

    fn with_tensor<E>(
        mut self,
        operand: Operand,
        tensor: impl IntoTensor<Self::Tensor, E>,
    ) -> Self {
        self.parts().set(operand, Some(tensor.into_tensor()));
        self
    }
}

impl<Tensor> Builder for Parts<Tensor> {
    type Tensor = Tensor;

    fn parts(&mut self) -> &mut Self {
        self
    }
}

/// Makes builders of types whose `field` is a builder, such as their [`Parts`].
macro_rules! builders {
    ($($name:ident$(<$($generic:tt),*>)?),*; field: $field:tt, tensor: $tensor:ty) => {$(
        impl$(<$($generic),*>)? crate::call::Builder for $name$(<$($generic),*>)? {
            type Tensor = $tensor;

            fn parts(&mut self) -> &mut crate::call::Parts<$tensor> {
                crate::call::Builder::parts(&mut self.$field)
            }
        }
    )*};
}

pub(crate) use builders;
