//! What the program does about the signals that end or pause it.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use libc::{c_int, sighandler_t};

const ENDING: [c_int; 5] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGXFSZ];

// Every access to these two is relaxed, since they guard no other data.
static POSTPONED: AtomicI32 = AtomicI32::new(0);
static WAS_PAUSED: AtomicBool = AtomicBool::new(false);

/// While this guard lives, a signal that would end the program waits. Dropping the guard raises it.
///
/// Blocking the signals would not do: any other thread could take them.
pub struct Postponed([sighandler_t; ENDING.len()]);

impl Postponed {
    pub fn new() -> Self {
        extern "C" fn postpone(signal: c_int) {
            POSTPONED.store(signal, Ordering::Relaxed);
        }
        Self(ENDING.map(|signal| {
            let before = handle(signal, postpone);
            if before == libc::SIG_IGN {
                // SAFETY: ignoring a signal runs no code.
                unsafe { libc::signal(signal, before) };
            }
            before
        }))
    }

    pub fn is_waiting(&self) -> bool {
        POSTPONED.load(Ordering::Relaxed) != 0
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        for (signal, before) in ENDING.into_iter().zip(self.0) {
            // SAFETY: this restores the handler that the signal had before.
            unsafe { libc::signal(signal, before) };
        }
        if let signal @ 1.. = POSTPONED.swap(0, Ordering::Relaxed) {
            // SAFETY: `raise` has no precondition.
            unsafe { libc::raise(signal) };
        }
    }
}

/// From now on, notes when this process or a fork of it is continued after a stop.
pub fn note_pauses() {
    extern "C" fn note(_: c_int) {
        WAS_PAUSED.store(true, Ordering::Relaxed);
    }
    handle(libc::SIGCONT, note);
}

/// Whether this process was paused since it last asked, or else since it started. The first answer
/// must reach that far back: peers can be in their first call before this rank has left set-up.
pub fn take_pause() -> bool {
    WAS_PAUSED.swap(false, Ordering::Relaxed)
}

/// Installs a handler, and returns the one that it replaces.
fn handle(signal: c_int, handler: extern "C" fn(c_int)) -> sighandler_t {
    // SAFETY: this module's handlers only touch an atomic.
    unsafe { libc::signal(signal, handler as sighandler_t) }
}
