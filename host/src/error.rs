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
