//! NCCL's result codes, and which of them each failure gets.

use allfuse::Fault;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The values of `ncclResult_t` that are ever returned.
///
/// `ncclTimeout` is left out. It took the number of the older `ncclNumResults`, which cudarc reads
/// as a success if it is built for NCCL before 2.30.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Code {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7,
}

impl Code {
    /// The code that NVIDIA's NCCL means. Its `ncclTimeout` becomes a remote error.
    pub(crate) fn of(result: i32) -> Self {
        use Code::*;
        let all = [
            Success,
            UnhandledCudaError,
            SystemError,
            InternalError,
            InvalidArgument,
            InvalidUsage,
            InProgress,
        ];
        all.into_iter().find(|&code| code as i32 == result).unwrap_or(RemoteError)
    }
}

/// What to do about ranks on several hosts.
pub(crate) const PAST_ONE_HOST: &str =
    "for ranks on several hosts, set ALLFUSE_NCCL to the path of NVIDIA's libnccl.so.2";

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
    /// True for a fault, which its communicator prints once, and for a query that has no answer.
    pub is_silent: bool,
}

impl Error {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), is_silent: false }
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidUsage, message)
    }

    /// What a non-blocking communicator answers while it is busy. It is no failure.
    pub(crate) fn in_progress() -> Self {
        Self::new(Code::InProgress, "")
    }

    /// For `map_err`: names the operation that an I/O error came from.
    pub(crate) fn system(operation: &str) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::new(Code::SystemError, format!("{operation} failed: {cause}"))
    }
}

impl From<allfuse::Error> for Error {
    fn from(error: allfuse::Error) -> Self {
        use allfuse::Error::*;
        let code = match &error {
            Fault(fault) => code_of_fault(fault),
            UnsupportedShape { .. } | UnsupportedCall { .. } | InvalidConfig { .. } => {
                Code::InvalidArgument
            }
            NullAddress { .. } | Misaligned { .. } | Overlap { .. } => Code::InvalidArgument,
            UnsupportedMessages { .. } => Code::InvalidArgument,
            ForeignId { .. } => return Self::usage(format!("{error}; {PAST_ONE_HOST}")),
            Disagreement { .. } | LoadBlocked { .. } | Suspended => Code::InvalidUsage,
            Driver { .. } | UnsupportedDevice { .. } => Code::UnhandledCudaError,
            System { .. } | Setup { .. } | Unavailable { .. } => Code::SystemError,
            Bootstrap { .. } => Code::RemoteError,
            _ => Code::InternalError,
        };
        Self { code, message: error.to_string(), is_silent: matches!(error, Fault(_)) }
    }
}

fn code_of_fault(fault: &Fault) -> Code {
    match fault {
        Fault::Mismatch { .. } | Fault::Overlap { .. } | Fault::WrongMessage { .. } => {
            Code::InvalidUsage
        }
        _ => Code::RemoteError,
    }
}
