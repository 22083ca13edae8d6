//! Keeps listening sockets out of forked children, such as a data loader's workers.
//!
//! A child's copy would keep a socket open after its parent had died, and peers would take the
//! parent for alive. `CLOEXEC` does not help, since such children never execute another program.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::libc;

type Descriptors = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    /// The forking thread holds the list's lock, so that the child finds the list whole.
    static DURING_FORK: Cell<Option<Descriptors>> = const { Cell::new(None) };
}

/// A socket that forked children do not inherit.
#[derive(Debug)]
pub(super) struct Uninherited(pub OwnedFd);

impl Uninherited {
    pub(super) fn new(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            // SAFETY: the hooks never unwind, and the child's makes only system calls. If the system
            // refuses them, children merely inherit the sockets.
            unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(disown)) };
        });
        let mut descriptors = descriptors();
        let socket = open()?;
        descriptors.push(socket.as_raw_fd());
        Ok(Self(socket))
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        descriptors().retain(|&descriptor| descriptor != self.0.as_raw_fd());
    }
}

fn descriptors() -> Descriptors {
    // The standard lock, since `parking_lot`'s may allocate when a child unlocks it.
    static DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn lock() {
    let _ = DURING_FORK.try_with(|held| held.set(Some(descriptors())));
}

extern "C" fn unlock() {
    let _ = DURING_FORK.try_with(Cell::take);
}

/// Puts a blank socket in place of each, so that the child's own drops close nothing else.
extern "C" fn disown() {
    let Ok(Some(mut descriptors)) = DURING_FORK.try_with(Cell::take) else { return };
    // The list is emptied, since the child may give these numbers to other files and fork again.
    for descriptor in descriptors.drain(..) {
        // SAFETY: the descriptor is open while it is listed, and stays so. `blank` is closed once.
        unsafe {
            let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
            libc::dup3(blank, descriptor, libc::O_CLOEXEC);
            libc::close(blank);
        }
    }
}
