//! Detects that a peer has exited, or has dropped its communicator.
//!
//! Each rank listens on a socket for as long as its communicator lives. The kernel closes it however
//! the process ends, and a peer that can reach it finds that out by connecting.

use std::io::ErrorKind;

use super::Group;
use crate::Result;
use crate::bootstrap::socket::{self, Listener};
use crate::platform::sharing::random;

pub(crate) struct Lifelines {
    own: Option<Listener>,
    /// Each rank's socket name. `None` if it is out of reach, on another host or network namespace.
    peers: Vec<Option<String>>,
}

impl Lifelines {
    /// Connects to each peer once. Another exchange must follow, or a peer could leave before that.
    pub(crate) fn exchange(group: &mut Group) -> Result<Self> {
        let name = random().map(|nonce| format!("lifeline/{nonce:032x}"));
        let own = name.as_ref().ok().and_then(|name| Listener::bind(name).ok());
        let names = group.exchange("naming its lifeline", name)?.into_iter();
        let peers = names.map(|name| socket::connect(&name).is_ok().then_some(name)).collect();
        Ok(Self { own, peers })
    }

    pub(crate) fn has_left(&self, peer: usize) -> bool {
        let refusal = self.peers[peer].as_deref().and_then(|name| socket::connect(name).err());
        refusal.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Accepts and closes the peers' probes, so that the socket's queue does not fill.
    pub(crate) fn answer(&self) {
        while self.own.as_ref().is_some_and(|own| matches!(own.accept(), Ok(Some(_)))) {}
    }
}
