//! The parts of an adapter to a tensor library, such as `allfuse-cudarc` or `allfuse-candle`.
//!
//! A [`Rank`] connects on the library's stream, and [`Loans`] make its tensors operands of the
//! [`typed`](crate::typed) calls. So an adapter offers every call without naming one.

mod bands;
mod loans;
mod rank;

pub use bands::in_turns;
pub use loans::{Loan, Loans};
pub use rank::Rank;

use crate::{Collective, Config, DType};

/// Settings for every element type and collective, messages and groups, for programs that cannot list
/// them in advance.
///
/// Set-up compiles kernels for each, so narrower settings connect sooner. Fusions beyond the
/// residual and the norm still need their [`Config::pattern`], and a prefill in bands
/// [`Config::copy_engines`].
pub fn config() -> Config {
    let config = DType::ALL.iter().copied().fold(Config::new(DType::Bf16), Config::dtype);
    Collective::ALL.iter().copied().fold(config, Config::collective).messages().groups()
}
