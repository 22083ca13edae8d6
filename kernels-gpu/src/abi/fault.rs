//! The header that describes a call, and the record that a rank leaves when it gives up.

use super::{PACK_BYTES, Pack, SENTINEL};

/// The size of a [`Header`].
pub const HEADER_BYTES: u32 = size_of::<Header>() as u32;
/// The size of a [`Record`].
pub const RECORD_BYTES: u32 = RECORD_PACKS as u32 * PACK_BYTES;
pub(crate) const RECORD_PACKS: usize = 5;

/// What ranks compare of a call. Every word's top bit is clear, for the handshake's flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub(crate) [Pack; 2]);

impl Header {
    pub(crate) const fn new(call: Pack, label: u32) -> Self {
        Self([call, Pack([label % (1 << 16), label >> 16, 0, 0])])
    }

    /// Adds the words of [`SpanArgs::header`](super::spans::SpanArgs::header).
    pub(crate) const fn with_spans(self, [first, second]: [u32; 2]) -> Self {
        let Self([call, Pack([low, high, refusals, _])]) = self;
        Self([call, Pack([low | first << 16, high | second << 16, refusals, 0])])
    }

    pub(crate) const fn with_refusals(self, refusals: u32) -> Self {
        let Self([call, Pack([low, high, ..])]) = self;
        Self([call, Pack([low, high, refusals, 0])])
    }

    /// Zeroes the last word, which is zero in every valid header, so that it takes no register.
    pub(crate) const fn trimmed(self) -> Self {
        self.with_spans([0; 2])
    }

    /// The sender's count of [refused calls](super::layout::private::REFUSALS).
    pub const fn refusals(self) -> u32 {
        self.0[1].0[2]
    }

    /// The sender's [`SpanArgs::header`](super::spans::SpanArgs::header).
    pub const fn spans(self) -> [u32; 2] {
        let Pack([low, high, ..]) = self.0[1];
        [low >> 16, high >> 16]
    }

    /// The sender's [`Args::call`](super::args::Args::call).
    pub const fn call(self) -> Pack {
        self.0[0]
    }

    /// The sender's [`Args::label`](super::args::Args::label).
    pub const fn label(self) -> u32 {
        let Pack([low, high, ..]) = self.0[1];
        (high << 16) | (low % (1 << 16))
    }
}

/// Why a rank gave up. Root causes come first, and those that may only be their effects last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Cause {
    /// A call ran while the workspaces were unmapped.
    Suspended,
    /// A peer's header differed.
    Mismatch,
    /// An index named no row of the experts.
    ExpertIndex,
    /// Another kernel of this rank held the channel.
    Overlap,
    /// The host aborted.
    Abort,
    /// A deadline passed.
    Timeout,
    /// Another rank gave up first.
    Alarm,
}

impl Cause {
    const ALL: [Self; 7] = {
        use Cause::*;
        [Suspended, Mismatch, ExpertIndex, Overlap, Abort, Timeout, Alarm]
    };
}

/// What a block found wrong.
#[derive(Clone, Copy, Debug)]
pub struct Finding {
    /// Why the block gave up.
    pub cause: Cause,
    /// The rank whose header differed or never came, or [`Self::NOBODY`].
    pub peer: u32,
    /// The peer's header, after a mismatch. After a bad expert index, its `call` holds the token,
    /// the slot, the index and the number of rows.
    pub header: Header,
}

impl Finding {
    /// The `peer` of a finding that blames no rank.
    pub const NOBODY: u32 = SENTINEL - 1;

    pub(crate) const fn of(cause: Cause) -> Self {
        Self { cause, peer: Self::NOBODY, header: Header::new(Pack::ZERO, 0) }
    }
}

/// A finding and its call's header. No word is the sentinel, so a reader can tell when it is whole.
#[derive(Clone, Copy, Debug)]
pub struct Record(pub [Pack; RECORD_PACKS]);

impl Record {
    pub(crate) fn new(Header([call, label]): Header, finding: Finding) -> Self {
        let Finding { cause, peer, header: Header([detail, peer_label]) } = finding;
        Self([call, label, Pack([cause as u32, peer, 0, 0]), detail.sendable(), peer_label])
    }

    pub(crate) fn is_abort(self) -> bool {
        self.0[2].0[0] == Cause::Abort as u32
    }

    /// The call's header and the finding, if the whole record has arrived.
    pub fn decode(self) -> Option<(Header, Finding)> {
        let [call, label, Pack([cause, peer, ..]), detail, peer_label] = self.0;
        let cause = *Cause::ALL.get(cause as usize)?;
        let finding = Finding { cause, peer, header: Header([detail, peer_label]) };
        Pack::all_arrived(&self.0).then_some((Header([call, label]), finding))
    }
}
