//! Everything that can go wrong, by cause.

/// The result of any fallible operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no device that can run the kernels.
    #[error("no usable GPU: {reason}")]
    #[non_exhaustive]
    UnsupportedDevice {
        /// What is missing.
        reason: String,
    },

    /// The CUDA driver refused an operation.
    #[error("{operation} failed: {description} (CUDA error {code})")]
    #[non_exhaustive]
    Driver {
        /// The driver function that was called.
        operation: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's words for that code.
        description: String,
    },

    /// The ranks could not talk to one another: one is missing or late, or the bootstrap broke.
    #[error("the bootstrap failed while {step}: {cause}")]
    #[non_exhaustive]
    Bootstrap {
        /// What set-up was doing.
        step: &'static str,
        /// The bootstrap's own error.
        cause: crate::bootstrap::BoxError,
    },

    /// A step of set-up failed on one rank. Every rank of the group gets this same error.
    #[error("rank {rank} failed while {step}: {cause}")]
    #[non_exhaustive]
    Setup {
        /// The lowest rank that failed.
        rank: usize,
        /// What set-up was doing.
        step: &'static str,
        /// That rank's error.
        cause: String,
    },

    /// Ranks differ in a setting, or in the version of this library.
    #[error("ranks disagree on {setting}: rank 0 has {expected}, rank {rank} has {found}")]
    #[non_exhaustive]
    Disagreement {
        /// What they differ in.
        setting: &'static str,
        /// The lowest rank that differs from rank 0.
        rank: usize,
        /// Rank 0's value.
        expected: String,
        /// That rank's value.
        found: String,
    },

    /// The ranks cannot reach one another's memory in any way that the configuration allows.
    #[error("{reason}")]
    #[non_exhaustive]
    Unavailable {
        /// Each way that was tried, and why it failed.
        reason: String,
    },

    /// The operating system refused an operation.
    #[error("{operation} failed: {cause}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        operation: &'static str,
        /// The system's error.
        cause: std::io::Error,
    },
}

impl Error {
    /// For `map_err`: names the operation that an I/O error came from.
    pub(crate) fn system<E: Into<std::io::Error>>(operation: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { operation, cause: cause.into() }
    }
}
