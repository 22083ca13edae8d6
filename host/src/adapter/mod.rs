//! The parts of an adapter to a tensor library, such as `allfuse-cudarc` or `allfuse-candle`.
//!
//! A [`Rank`] connects on the library's stream, and [`Loans`] make its tensors operands of the
//! [`typed`](crate::typed) calls. So an adapter offers every call without naming one.

mod bands;
mod loans;
mod norm;
mod rank;
mod watchlist;

pub use bands::in_turns;
pub use loans::{Loan, Loans};
pub use norm::Norm;
pub use rank::Rank;
pub use watchlist::Watchlist;

use crate::{Collective, Config, DType, Pattern};

/// Settings for programs that cannot list their calls in advance: every element type and collective,
/// messages, groups, and the common forms of a [`Norm`].
///
/// Set-up compiles kernels for each, so narrower settings connect sooner. Other fusions still need
/// their [`Config::pattern`], and a prefill in bands [`Config::copy_engines`].
pub fn config() -> Config {
    let forms =
        [Pattern::bias, Pattern::pre_norm, Pattern::multiplier].map(|add| add(Pattern::fused()));
    let with_forms = |config, &dtype| {
        forms.into_iter().fold(config, |config: Config, form| config.pattern(dtype, form))
    };
    let config = DType::ALL.iter().fold(Config::new(DType::Bf16), with_forms);
    Collective::ALL.iter().copied().fold(config, Config::collective).messages().groups()
}
