//! A Unix socket at which a rank receives its peers' descriptors.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::bootstrap::socket::{self, Listener};
use crate::platform::sharing::random;
use crate::{Error, Result};

/// What goes with a descriptor: the mailbox's password and the sender's rank.
type Header = [u128; 2];

/// The socket that one rank listens on.
pub(super) struct Mailbox {
    listener: Listener,
    address: Address,
}

/// What a peer needs to post to a mailbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Address {
    /// Part of the socket's name, which anyone on the host can list.
    number: u128,
    /// Only the group's ranks know this, so no other process can post a descriptor.
    password: u128,
}

impl Mailbox {
    pub(super) fn open() -> Result<Self> {
        let address = Address { number: random()?, password: random()? };
        let listener = Listener::bind(&address.name()).map_err(Error::system("bind"))?;
        Ok(Self { listener, address })
    }

    pub(super) fn address(&self) -> Address {
        self.address
    }

    /// The descriptors that `senders` have already posted. Anything else is thrown away.
    pub(super) fn collect(&self, mut senders: BTreeSet<usize>) -> Result<Vec<(usize, OwnedFd)>> {
        let mut collected = Vec::new();
        while let Some(&missing) = senders.first() {
            let Some(connection) = self.listener.accept().map_err(Error::system("accept"))? else {
                let reason = format!(
                    "rank {missing}'s descriptor did not arrive; is this process at its limit of \
                     open files?"
                );
                return Err(Error::Unavailable { reason });
            };
            match receive_descriptor(&connection) {
                Some(([password, sender], descriptor))
                    if password == self.address.password && senders.remove(&(sender as usize)) =>
                {
                    collected.push((sender as usize, descriptor));
                }
                _ => tracing::warn!("ignored a stray connection"),
            }
        }
        Ok(collected)
    }
}

impl Address {
    fn name(self) -> String {
        format!("mailbox/{:032x}", self.number)
    }

    /// Leaves `descriptor` in the mailbox of rank `owner`, without waiting for it to be collected.
    pub(super) fn post(self, sender: usize, owner: usize, descriptor: BorrowedFd) -> Result<()> {
        let header = [self.password, sender as u128];
        let posted = socket::connect(&self.name())
            .and_then(|connection| send_descriptor(&connection, header, descriptor));
        posted.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::ConnectionRefused => {
                    "; it has exited, or runs as another user or in another network namespace"
                }
                _ => "",
            };
            let reason = format!("cannot reach rank {owner}'s Unix socket: {error}{advice}");
            Error::Unavailable { reason }
        })
    }
}

fn send_descriptor(
    connection: &UnixStream,
    header: Header,
    descriptor: BorrowedFd,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let header = [IoSlice::new(bytemuck::bytes_of(&header))];
    sendmsg(connection, &header, &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive_descriptor(connection: &UnixStream) -> Option<(Header, OwnedFd)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut header = Header::default();
    let mut buffers = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut header))];
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(connection, &mut buffers, &mut control, flags).ok()?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    })?;
    (received.bytes == size_of::<Header>()).then_some((header, descriptor))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn only_expected_senders_with_the_password_are_heard() {
        let (mailbox, file) = (Mailbox::open().unwrap(), std::fs::File::open("/dev/null").unwrap());
        let address = mailbox.address();
        let _strays = [&b""[..], b"x", &[0; 32], &[0xff; 5000]].map(|bytes| {
            let mut stray = socket::connect(&address.name()).unwrap();
            stray.write_all(bytes).unwrap();
            stray
        });
        Address { password: 0, ..address }.post(1, 0, file.as_fd()).unwrap();
        for sender in [5, 2, 2] {
            address.post(sender, 0, file.as_fd()).unwrap();
        }
        let error = mailbox.collect([1, 2].into()).unwrap_err().to_string();
        assert!(error.starts_with("rank 1's descriptor did not arrive"), "{error}");

        address.post(1, 0, file.as_fd()).unwrap();
        assert_eq!(mailbox.collect([1].into()).unwrap()[0].0, 1);
    }
}
