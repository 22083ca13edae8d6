//! What every typed call can be told, and its launch.

use super::operands::Operands;
use crate::call::Operand;
use crate::{Call, Communicator, Error, Release, Result, Shape, Strategy, Stream, Strides};

pub(super) struct Options {
    pub tokens: Option<usize>,
    pub strategy: Strategy,
    pub pdl: bool,
    pub release: Release,
    pub label: u32,
    pub strides: Option<Strides>,
}

impl Options {
    pub(super) const DEFAULT: Self = Self {
        tokens: None,
        strategy: Strategy::Auto,
        pdl: true,
        release: Release::Early,
        label: 0,
        strides: None,
    };

    /// The rows to use of `count` elements. A ragged tensor is short of its last, and refused later.
    pub(super) fn rows_in(&self, count: usize, width: usize) -> usize {
        self.tokens.unwrap_or_else(|| count.div_ceil(self.stride(Operand::Input, width)))
    }

    /// Never zero.
    pub(super) fn stride(&self, operand: Operand, width: usize) -> usize {
        self.strides.and_then(|strides| strides.of(operand)).unwrap_or(0).max(width).max(1)
    }

    pub(super) fn operands<'a>(&self, shape: Shape, stream: &'a Stream) -> Operands<'a> {
        Operands {
            shape,
            stream,
            spare_rows: self.tokens.is_some(),
            strides: self.strides.unwrap_or_default(),
        }
    }

    /// `describe` must take every address from [`Operands`] of this stream, and write only to
    /// tensors that were borrowed mutably.
    pub(super) fn launch(
        &self,
        communicator: &Communicator,
        stream: &Stream,
        describe: impl FnOnce() -> Result<Call>,
    ) -> Result<()> {
        let described = match stream.device == *communicator.device() {
            true => describe(),
            false => Err(Error::StreamMisuse {
                reason: "the stream was not made by the communicator's device",
            }),
        };
        let Self { strategy, pdl, release, label, .. } = *self;
        let call = described.inspect_err(|_| communicator.skip())?;
        let call = call.strategy(strategy).pdl(pdl).release(release).label(label);
        let call = self.strides.map_or(call, |strides| call.strides(strides));
        // SAFETY: the stream is live and this device's. Every tensor is long enough and belongs
        // to it, so by `DeviceSlice`'s contract it outlasts the call and nothing races with it.
        unsafe { communicator.launch(&call, stream.raw()) }
    }
}

/// The setters of a call that has a field `options`.
macro_rules! setters {
    () => {
        /// Uses only the first `tokens` rows, of tensors that were allocated for the largest batch.
        /// A flat tensor is rows of one element.
        pub fn tokens(mut self, tokens: usize) -> Self {
            self.options.tokens = Some(tokens);
            self
        }

        /// As [`Call::strategy`](crate::Call::strategy).
        pub fn strategy(mut self, strategy: crate::Strategy) -> Self {
            self.options.strategy = strategy;
            self
        }

        /// As [`Call::pdl`](crate::Call::pdl).
        pub fn pdl(mut self, on: bool) -> Self {
            self.options.pdl = on;
            self
        }

        /// As [`Call::release`](crate::Call::release).
        pub fn release(mut self, release: crate::Release) -> Self {
            self.options.release = release;
            self
        }

        /// As [`Call::label`](crate::Call::label).
        pub fn label(mut self, label: u32) -> Self {
            self.options.label = label;
            self
        }
    };
}

pub(super) use setters;
