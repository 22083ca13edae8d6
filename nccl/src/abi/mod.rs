//! The functions of NCCL 2.32.7's `nccl.h`.
//!
//! # Safety
//! Each function demands what NCCL's does: a pointer is null or valid, and buffers and streams are
//! of the communicator's device and live until the call has run.

/// Exports a function under its name, and under NCCL's second name for profilers.
macro_rules! export_twice {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        #[allow(non_snake_case, reason = "the names are NCCL's")]
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the caller's promise.
                unsafe { profiled($($argument),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> $result $body
        };
    };
}

/// Exports functions that return an `ncclResult_t`. Each body is a `Result<()>`.
///
/// A handle in brackets sends the call to NVIDIA's NCCL if [that serves it](crate::handles::Handle::nvidia).
/// The null handle does so whenever that library is loaded.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $([$handle:expr])? $body:block)*) => {$(
        export_twice!($name($($argument: $type),*) -> std::ffi::c_int {
            let owner: Option<&$crate::nvidia::Nvidia> = None$(.or($handle.nvidia()))?;
            let name = stringify!($name);
            // SAFETY: NVIDIA's function has this signature, and the same demands.
            let theirs = owner.map(|nvidia| unsafe {
                nvidia.function::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(name)
            });
            match theirs {
                // SAFETY: the caller's promise.
                Some(Ok(theirs)) => $crate::abi::forwarded(unsafe { theirs($($argument),*) }),
                Some(Err(error)) => $crate::abi::guard(name, || Err(error)) as _,
                None => $crate::abi::guard(name, || $body) as _,
            }
        });
    )*};
}

/// As `export!`, for a collective and its twin that also takes an `ncclCollConfig_t`. The body gets the
/// outcome of that config's check.
macro_rules! export_with_config {
    ($(fn $name:ident | $twin:ident($($argument:ident: $type:ty),* $(,)?) [$handle:expr] |$config:ident| $body:block)*) => {
        export! {$(
            fn $name($($argument: $type),*) [$handle] {
                let $config = Ok(());
                $body
            }

            fn $twin($($argument: $type,)* config: *const $crate::abi::config::CollectiveConfig) [$handle] {
                // SAFETY: the caller's promise.
                let $config = unsafe { $crate::abi::config::check_for_collective(config) };
                $body
            }
        )*}
    };
}

mod collectives;
mod config;
mod lifecycle;
mod memory;
mod messages;
mod missing;
mod operations;
mod queries;
mod suspension;
mod twins;
mod types;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Code, Error, Result};
use crate::log;

/// Turns an error into its code, and a panic too, which would otherwise end the client.
fn guard(function: &str, body: impl FnOnce() -> Result<()>) -> Code {
    let panicked = |_| Err(Error::new(Code::InternalError, "allfuse has panicked"));
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) {
        Ok(()) => Code::Success,
        Err(Error { code: Code::InProgress, .. }) => Code::InProgress,
        Err(error) => {
            log::record(function, &error);
            error.code
        }
    }
}

/// Passes on a result of NVIDIA's NCCL, which then has the last error.
fn forwarded(result: std::ffi::c_int) -> std::ffi::c_int {
    if ![Code::Success, Code::InProgress].contains(&Code::of(result)) {
        log::forget_error();
    }
    result
}

type Stream = *mut std::ffi::c_void;
/// A `void*`, which Linux's 64-bit C ABIs pass as they do an integer.
type Buffer = allfuse::DeviceAddress;
const _: () = assert!(size_of::<Buffer>() == size_of::<Stream>());

/// An output argument, which may be null.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut std::mem::MaybeUninit<T>>);

impl<'a, T> Out<'a, T> {
    fn set(self, name: &str, value: T) -> Result<&'a mut T> {
        Ok(self.0.ok_or_else(|| Error::argument(format!("`{name}` is null")))?.write(value))
    }
}

/// Checks that the argument `name`, a rank or a root, is below the world size.
fn index(name: &str, value: i32, world_size: usize) -> Result<usize> {
    usize::try_from(value).ok().filter(|&index| index < world_size).ok_or_else(|| {
        Error::argument(format!("`{name}` is {value}; it must be 0 to {}", world_size - 1))
    })
}
