//! Unix sockets between the processes of one user. Nothing here waits.
//!
//! Names are in Linux's abstract namespace: they vanish with their process, however it ends, so
//! there is never a file to clean up or a stale one to trip over. That namespace has no
//! permissions, so both ends ask the kernel who the other is before a byte is exchanged.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A named socket that admits this user's processes only.
#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl Listener {
    pub(crate) fn bind(name: &str) -> io::Result<Self> {
        let socket = new_socket()?;
        net::bind(&socket, &address(name)?)?;
        // The kernel lowers this to the longest queue that it allows.
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The next connection, if one is queued.
    pub(crate) fn accept(&self) -> io::Result<Option<UnixStream>> {
        loop {
            match net::accept_with(&self.0, FLAGS) {
                Ok(connection) => match same_user(connection) {
                    Ok(connection) => return Ok(Some(connection)),
                    Err(error) => tracing::warn!(%error, "refused a connection"),
                },
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Connects to a [`Listener`] of this user, which need not be accepting yet.
pub(crate) fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    net::connect(&socket, &address(name)?)?;
    same_user(socket)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

/// The user is part of the name, so that two users' jobs can choose the same one.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    let name = format!("allfuse/{}/{name}", geteuid().as_raw());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn same_user(connection: OwnedFd) -> io::Result<UnixStream> {
    let user = sockopt::socket_peercred(&connection)?.uid;
    if user != geteuid() {
        let reason = format!("the other end belongs to another user, {}", user.as_raw());
        return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    }
    Ok(connection.into())
}
