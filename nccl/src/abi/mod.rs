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
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        export_twice!($name($($argument: $type),*) -> $crate::error::Code {
            $crate::abi::guard(stringify!($name), || $body)
        });
    )*};
}

mod collectives;
mod config;
mod lifecycle;
mod memory;
mod missing;
mod queries;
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
