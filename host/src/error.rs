//! Everything that can go wrong, by cause.

use crate::{Collective, DType, DeviceAddress, Fault, Pattern, Shape};

/// The result of any fallible operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The communicator cannot take this shape. Every rank says the same.
    #[error("{shape} is not supported: {reason}")]
    #[non_exhaustive]
    UnsupportedShape {
        /// The call's shape.
        shape: Shape,
        /// The limit that it breaks.
        reason: String,
    },

    /// The communicator has not loaded the kernels for the call's stages. Every rank says the same.
    #[error(
        "the communicator was not configured for {dtype} `{pattern}`: add it with `Config::pattern`"
    )]
    #[non_exhaustive]
    UnsupportedPattern {
        /// The call's element type.
        dtype: DType,
        /// Its pattern.
        pattern: Pattern,
    },

    /// The communicator has not loaded the collective's kernels, or the call breaks one of its limits.
    #[error("this {collective} is not supported: {reason}")]
    #[non_exhaustive]
    UnsupportedCall {
        /// The call's collective.
        collective: Collective,
        /// The setting that is missing, the option that it lacks, or the limit.
        reason: String,
    },

    /// The communicator has not been set up for [messages](crate::Messages), or one breaks a limit.
    #[error("these messages are not supported: {reason}")]
    #[non_exhaustive]
    UnsupportedMessages {
        /// The setting that is missing, or the message and its limit.
        reason: String,
    },

    /// The call cannot be launched in the way it asks for.
    #[error("no launch fits: {reason}")]
    #[non_exhaustive]
    UnsupportedPlan {
        /// Why not.
        reason: String,
    },

    /// A tensor's address is null.
    #[error("the address of `{tensor}` is null")]
    #[non_exhaustive]
    NullAddress {
        /// The tensor's name.
        tensor: &'static str,
    },

    /// A tensor's address is not a multiple of its alignment.
    #[error("the address of `{tensor}`, {address:#x}, is not aligned to {alignment} bytes")]
    #[non_exhaustive]
    Misaligned {
        /// The tensor's name.
        tensor: &'static str,
        /// Its address.
        address: DeviceAddress,
        /// What that must be a multiple of.
        alignment: u64,
    },

    /// An output overlaps another tensor, other than by replacing an input exactly.
    #[error(
        "`{first}` and `{second}` overlap; an unquantised output may only be the very same tensor \
         as `input`, `shared_expert` or `residual_in`, and a rank's share only its own rows"
    )]
    #[non_exhaustive]
    Overlap {
        /// One tensor's name.
        first: &'static str,
        /// The other's.
        second: &'static str,
    },

    /// A tensor has the wrong number of elements.
    #[error("`{tensor}` has {found} elements, not {expected}")]
    #[non_exhaustive]
    Length {
        /// The tensor's name.
        tensor: &'static str,
        /// Its number of elements.
        found: usize,
        /// The number that it should have.
        expected: usize,
    },

    /// A tensor belongs to another stream than the call's, which would not order its uses.
    #[error("`{tensor}` belongs to another stream than the one that the call is launched on")]
    #[non_exhaustive]
    OtherStream {
        /// The tensor's name.
        tensor: &'static str,
    },

    /// A number of the call is out of range.
    #[error("{name} is {value}; it must be {expected}")]
    #[non_exhaustive]
    InvalidNumber {
        /// The number's name.
        name: &'static str,
        /// Its value.
        value: f32,
        /// Its range.
        expected: &'static str,
    },

    /// A setting of the communicator is out of range.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidConfig {
        /// The setting, its value and its range.
        reason: String,
    },

    /// The communicator's registered memory has no free stretch long enough.
    #[error(
        "{bytes} bytes of registered memory are not to be had: {free} are free; raise Config::registered_bytes"
    )]
    #[non_exhaustive]
    RegisteredMemory {
        /// The size asked for.
        bytes: usize,
        /// All that is free, perhaps in several stretches.
        free: usize,
    },

    /// A stream or an event was used in a way that it does not allow.
    #[error("{reason}")]
    #[non_exhaustive]
    StreamMisuse {
        /// What is not allowed.
        reason: &'static str,
    },

    /// The communicator's kernels have given up.
    #[error(transparent)]
    Fault(Box<Fault>),

    /// The communicator has no workspace at the moment.
    #[error("the communicator is suspended: resume it first")]
    Suspended,

    /// A kernel crashed on the CPU back end.
    #[error("the emulated GPU failed: {cause}")]
    #[non_exhaustive]
    Emulation {
        /// What it did.
        cause: String,
    },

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

    /// A [`UniqueId`](crate::bootstrap::UniqueId) is from another host or another library.
    #[error("the unique id cannot be used: {reason}")]
    #[non_exhaustive]
    ForeignId {
        /// Where it is from.
        reason: String,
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

    /// Set-up cannot load its kernels yet. Nothing is lost, and every rank gets this same error.
    #[error(
        "rank {rank} cannot load its kernels while another communicator's call on its GPU waits \
         for the GPU of rank {peer}: make that call there first, and then connect again"
    )]
    #[non_exhaustive]
    LoadBlocked {
        /// The rank whose GPU has the call that waits.
        rank: usize,
        /// The rank on whose GPU the matching call has not been made.
        peer: usize,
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

    /// A text is not a [`Tuning`](crate::Tuning), or is damaged.
    #[error("not a valid tuning: {reason}")]
    #[non_exhaustive]
    InvalidTuning {
        /// What is wrong, and where.
        reason: String,
    },

    /// A tuning is in a format that this release does not know.
    #[error("the tuning has format version {found}; this release reads 1 to {newest}")]
    #[non_exhaustive]
    TuningVersion {
        /// Its version.
        found: u64,
        /// The newest that can be read.
        newest: u64,
    },

    /// A tuning was made on other hardware. Every rank says the same.
    #[error("the tuning is from other hardware: its {property} is {tuned}, not {found}")]
    #[non_exhaustive]
    ForeignTuning {
        /// What differs.
        property: &'static str,
        /// The tuning's value.
        tuned: String,
        /// This communicator's.
        found: String,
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
