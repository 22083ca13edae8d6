//! Unix sockets between the processes of one user. Nothing here waits for a peer.
//!
//! Names are in Linux's abstract namespace: they vanish with their process, however it ends, so
//! there is never a file to clean up or a stale one to trip over. That namespace has no
//! permissions, so both ends ask the kernel who the other is before a byte is exchanged.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Uid, geteuid};

use super::forks::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How long to retry a name in use. A process that exits or starts a child holds it for a moment.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);

/// A named socket that admits this user's processes only.
#[derive(Debug)]
pub(crate) struct Listener(Uninherited);

impl Listener {
    pub(crate) fn bind(name: &str) -> io::Result<Self> {
        let listener = Self(Uninherited::new(new_socket)?);
        let (address, start) = (address(name)?, Instant::now());
        while let Err(error) = net::bind(&listener, &address) {
            if error != Errno::ADDRINUSE || start.elapsed() > BIND_TIMEOUT {
                return Err(error.into());
            }
            std::thread::sleep(BIND_TIMEOUT / 100);
        }
        // The kernel lowers this backlog to the largest that it allows.
        net::listen(&listener, i32::MAX)?;
        Ok(listener)
    }

    /// The next connection, if one is queued.
    pub(crate) fn accept(&self) -> io::Result<Option<UnixStream>> {
        loop {
            match net::accept_with(self, FLAGS) {
                Ok(connection) => match owned_by(geteuid(), connection) {
                    Ok(connection) => return Ok(Some(connection)),
                    Err(error) => tracing::warn!(%error, "refused a connection"),
                },
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Closing is not enough to refuse callers while a spawned child still has its copy.
        let _ = net::shutdown(&*self, net::Shutdown::Both);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

/// Connects to a [`Listener`] of this user, which need not be accepting yet.
pub(crate) fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    net::connect(&socket, &address(name)?)?;
    owned_by(geteuid(), socket)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

/// The user is part of the name, so that two users' jobs can choose the same one.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    let name = format!("allfuse/{}/{name}", geteuid().as_raw());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn owned_by(expected: Uid, connection: OwnedFd) -> io::Result<UnixStream> {
    // `rustix` would fail here on a peer in another PID namespace, whose pid reads as 0.
    let user = getsockopt(&connection, sockopt::PeerCredentials)?.uid();
    if user != expected.as_raw() {
        let reason = format!("the other end belongs to another user, {user}");
        return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    }
    Ok(connection.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_does_not_keep_a_dead_parents_name() {
        use std::io::Read;
        use std::os::fd::AsRawFd;

        use nix::libc;

        let name = format!("forks/{}", std::process::id());
        let listener = Listener::bind(&name).unwrap();
        let (mut parent_end, child_end) = UnixStream::pair().unwrap();
        // SAFETY: the child makes only system calls, and is killed. The listener's descriptor stays
        // open, and loses its socket without a shutdown as it would in a crash.
        let refusal = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::write(child_end.as_raw_fd(), c"!".as_ptr().cast(), 1);
                libc::sleep(60);
                libc::_exit(0);
            }
            parent_end.read_exact(&mut [0]).unwrap();
            connect(&name).unwrap();
            libc::dup2(parent_end.as_raw_fd(), listener.as_fd().as_raw_fd());
            // A child that another test spawns holds the socket until it executes its program.
            let is_refused = || Ok(connect(&name).is_err());
            let refusal = crate::deadline::poll_until(Duration::from_secs(10), is_refused);
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, &mut 0, 0);
            refusal
        };
        assert!(refusal.unwrap());
    }

    #[test]
    fn another_users_socket_is_refused() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let someone_else = Uid::from_raw(geteuid().as_raw() + 1);
        let error = owned_by(someone_else, ours.into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }
}
