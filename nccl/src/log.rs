//! What goes to standard error, and what `ncclGetLastError` returns.

use std::cell::Cell;
use std::ffi::c_char;
use std::io::Write;

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::error::Error;

/// The last error of any thread, as in NCCL, since a client may ask on another thread.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());
const MAX_MESSAGE_BYTES: usize = 2047;

pub(crate) fn print(message: &str) {
    // One write, so that ranks' lines do not mix. A closed stream is no reason to fail a call.
    let _ = std::io::stderr().write_all(format!("allfuse: {message}\n").as_bytes());
}

/// Prints allfuse's `tracing` warnings, which a C client cannot subscribe to. Errors are left out:
/// the only one is a fault, which the communicator prints itself.
pub(crate) fn print_warnings() {
    let warnings = filter_fn(|event| *event.level() == Level::WARN);
    let printer =
        fmt::layer().with_writer(std::io::stderr).without_time().log_internal_errors(false);
    // This fails only if the printer is installed already.
    let _ = tracing_subscriber::registry().with(printer.with_filter(warnings)).try_init();
}

/// Keeps the error for `ncclGetLastError`. Prints it too, unless it repeats the last, because most
/// clients show only the code.
pub(crate) fn record(function: &str, error: &Error) {
    let message = format!("{function}: {}", error.message);
    let is_new = std::mem::replace(&mut *LAST_ERROR.lock(), message.clone()) != message;
    if is_new && !error.is_silent {
        print(&message);
    }
}

/// Leaves the last error to NVIDIA's NCCL.
pub(crate) fn forget_error() {
    LAST_ERROR.lock().clear();
}

pub(crate) fn has_error() -> bool {
    !LAST_ERROR.lock().is_empty()
}

/// The last error, in a copy that does not change until this thread asks again.
pub(crate) fn last_error() -> *const c_char {
    thread_local!(static COPY: Cell<[u8; MAX_MESSAGE_BYTES + 1]> = const { Cell::new([0; _]) });
    let (mut copy, message) = ([0; _], LAST_ERROR.lock());
    let end = message.floor_char_boundary(MAX_MESSAGE_BYTES);
    copy[..end].copy_from_slice(&message.as_bytes()[..end]);
    COPY.set(copy);
    COPY.with(|copy| copy.as_ptr().cast_const().cast())
}
