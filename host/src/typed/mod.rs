//! Calls without `unsafe`, on typed tensors: [`Buffer`](crate::Buffer)s, or yours through
//! [`DeviceSlice`].
//!
//! ```
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::rms_norm_in_place(&mut x, &weight).residual(&mut residual).eps(1e-6);
//! # }
//! ```
//!
//! For a LayerNorm, a norm before the add or f32 weights, see [`AllReduce::norm`] and [`Weights`]. For several
//! residual streams, see [`HyperConnections`].
//!
//! The other [`Collective`](crate::Collective)s each need their
//! [`Config::collective`](crate::Config::collective):
//!
//! | For | See |
//! |---|---|
//! | all-reduce of any length, reduce, reduce-scatter | [`Reduction`] |
//! | all-gather, broadcast | [`Movement`] |
//! | several of those in one launch, with [`Config::groups`](crate::Config::groups) | [`Group`] |
//! | send, receive, all-to-all, gather, scatter, with [`Config::messages`](crate::Config::messages) | [`Transfer`] |
//! | a norm that keeps only a share of the rows | [`AllReduce::sharded`], [`AllReduce::scattered`] |
//! | rows whose columns are spread over the ranks | [`SplitNorm`], [`Argmax`] |
//!
//! A tensor of the wrong length is an [`Error::Length`](crate::Error::Length), and one of another
//! stream an [`Error::OtherStream`](crate::Error::OtherStream). Both name the tensor, and nothing
//! is launched.
//!
//! # Mistakes that do not compile
//!
//! Mixed element types:
//! ```compile_fail,E0277
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::rms_norm_in_place(&mut x, &f32_weight);
//! # }
//! ```
//! A type that has no kernels:
//! ```compile_fail,E0277
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::sum_in_place(&mut integers, 4096);
//! # }
//! ```
//! An output that is also an input, other than through the in-place forms:
//! ```compile_fail,E0502
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::rms_norm(&x, &weight, &mut x);
//! # }
//! ```
//! One tensor as two outputs:
//! ```compile_fail,E0499
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::rms_norm_in_place(&mut x, &weight).residual(&mut x);
//! # }
//! ```
//! A residual without a norm:
//! ```compile_fail,E0599
//! # use allfuse::{Buffer, bf16, typed::AllReduce};
//! # fn layer(mut x: Buffer<bf16>, weight: Buffer<bf16>, mut residual: Buffer<bf16>,
//! #     f32_weight: Buffer<f32>, mut integers: Buffer<i32>) {
//! let call = AllReduce::sum_in_place(&mut x, 4096).residual(&mut residual);
//! # }
//! ```

mod all_reduce;
mod argmax;
mod draft;
mod group;
mod hyper_connections;
mod input;
mod movement;
mod norm;
mod quantized;
mod reduction;
mod slice;
mod split_norm;
mod tensor;
mod transfer;
mod weights;

pub use all_reduce::{AllReduce, Sum};
pub use argmax::Argmax;
pub use group::{Group, Groupable};
pub use hyper_connections::HyperConnections;
pub use input::{Input, MoeFinalize, MoeReduction};
pub use movement::Movement;
pub use norm::Norm;
pub use quantized::Quantized;
pub use reduction::Reduction;
pub use slice::{DeviceSlice, Element, Reducible};
pub use split_norm::SplitNorm;
pub use transfer::Transfer;
pub use weights::Weights;
