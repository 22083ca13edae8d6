//! A group's name in the form that NCCL's users already pass around.

use bytemuck::{Pod, Zeroable};

use crate::platform::sharing::{Identity, random};
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"allfuse1";

/// Names a group of threads or processes on one host, in 128 bytes, as `ncclUniqueId` does.
///
/// Make one anywhere on the host, and send its bytes to every rank. It holds no resource, so its
/// maker may exit.
///
/// ```
/// # use allfuse::bootstrap::{Rendezvous, UniqueId};
/// # let (rank, world_size) = (1, 2);
/// let sent = *UniqueId::new()?.as_bytes();
/// // On each rank:
/// let bootstrap = Rendezvous::with_id(&UniqueId::from_bytes(sent), rank, world_size)?;
/// # Ok::<(), allfuse::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("UniqueId({:032x})", u128::from_le_bytes(self.fields().nonce))]
pub struct UniqueId([u8; 128]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    magic: [u8; 8],
    nonce: [u8; 16],
    /// Identifies the host. Its containers have different host names, but one boot id.
    boot_id: [u8; 40],
    /// Used only in error messages.
    host_name: [u8; 64],
}

impl UniqueId {
    /// An id that no other group has.
    pub fn new() -> Result<Self> {
        Ok(Self::made_on(&Identity::of_this_process(None)?, random()?))
    }

    pub(super) fn made_on(host: &Identity, nonce: u128) -> Self {
        Self(bytemuck::cast(Fields {
            magic: MAGIC,
            nonce: nonce.to_le_bytes(),
            boot_id: padded(&host.boot_id),
            host_name: padded(&host.host_name),
        }))
    }

    /// The id with these bytes. [`Rendezvous::with_id`](super::Rendezvous::with_id) checks them.
    pub const fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// The bytes to send to the other ranks.
    pub const fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    /// The rendezvous's name. Fails at once for an id from another host or library.
    pub(super) fn local_name(&self) -> Result<String> {
        let (fields, here) = (self.fields(), Identity::of_this_process(None)?);
        let reason = if fields.magic != MAGIC {
            "it was not made by allfuse".into()
        } else if fields.boot_id != padded(&here.boot_id) {
            format!(
                "it was made on another host ({}; this is {}), and an id joins the ranks of one \
                 host only",
                String::from_utf8_lossy(&fields.host_name).trim_end_matches('\0').escape_debug(),
                here.host_name
            )
        } else {
            return Ok(format!("{self:?}"));
        };
        Err(Error::ForeignId { reason })
    }

    fn fields(&self) -> &Fields {
        bytemuck::cast_ref(&self.0)
    }
}

/// The text, cut or filled with zeros to `N` bytes.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}
