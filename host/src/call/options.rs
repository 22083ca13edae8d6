//! How a call is launched, which never changes its result.

use crate::plan::{Choice, Strategy};

#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchOptions {
    pub choice: Choice,
    pub pdl: bool,
    pub release: Release,
    pub label: u32,
}

impl Default for LaunchOptions {
    fn default() -> Self {
        Self {
            choice: Choice::Strategy(Strategy::Auto),
            pdl: true,
            release: Release::Early,
            label: 0,
        }
    }
}

/// The setters of the [`LaunchOptions`] in this field, for raw and typed calls.
macro_rules! launch_options {
    ($($field:ident).+) => {
        /// Overrides the automatic strategy, and any [`plan`](crate::Call::plan). All ranks must agree.
        pub fn strategy(mut self, strategy: crate::Strategy) -> Self {
            self.$($field).+.choice = crate::plan::Choice::Strategy(strategy);
            self
        }

        /// Turns programmatic dependent launch on (the default) or off.
        ///
        /// With it the kernel may start while the previous one on the stream still runs. It touches no
        /// tensor until that one has finished, so this is safe after any kernel.
        pub fn pdl(mut self, on: bool) -> Self {
            self.$($field).+.pdl = on;
            self
        }

        /// Sets when the *next* kernel may start, if that one uses programmatic dependent launch.
        pub fn release(mut self, release: crate::Release) -> Self {
            self.$($field).+.release = release;
            self
        }

        /// Names the call, with its layer's number for instance: 0 by default. Ranks whose labels
        /// differ get a [`Fault::Mismatch`](crate::Fault::Mismatch), at no cost in time.
        ///
        /// If a rank leaves a call out unknown to the library, or two threads launch in different orders
        /// on different ranks, calls with the same label, shape, pattern and plan are summed without a
        /// fault. A graph keeps the labels that it was captured with.
        pub fn label(mut self, label: u32) -> Self {
            self.$($field).+.label = label;
            self
        }
    };
}

pub(crate) use launch_options;

/// When the next kernel on the stream may start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Release {
    /// As soon as the previous kernel has finished, so that its launch overlaps this call.
    ///
    /// While the context has another rank, of any communicator, it counts as `Late`: the next kernel
    /// could otherwise take the SMs that this call is waiting for.
    #[default]
    Early,
    /// At this call's end, once it has heard from every peer. The next kernel must still wait for it
    /// before reading its outputs.
    Late,
}
