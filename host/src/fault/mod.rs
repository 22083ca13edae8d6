//! Why a collective gave up, and how the host finds out.

mod call_info;
mod departures;
pub(crate) mod header;
mod late_ranks;
mod message;
mod monitor;
mod watcher;

pub use call_info::CallInfo;
pub use monitor::Monitor;
pub(crate) use watcher::Watcher;

/// Why the kernels of a communicator gave up.
///
/// Outputs that the kernels had not finished are NaN. Every later call is refused, or writes NaN if
/// it is in a graph or was queued already, until all ranks [`reset`](crate::Communicator::reset).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A rank waited for longer than the [`timeout`](crate::Config::timeout), or for a rank that has
    /// left.
    #[error("rank {rank} timed out in {call}: {}", describe_missing(missing, *departed))]
    #[non_exhaustive]
    Timeout {
        /// The lowest rank that timed out.
        rank: usize,
        /// The call that this rank was in.
        call: CallInfo,
        /// The ranks that did not take part.
        missing: Vec<usize>,
        /// A rank that the reporting one knows to have exited, or dropped its communicator.
        departed: Option<usize>,
    },

    /// Two ranks were in calls that differ in a field of [`CallInfo`].
    #[error(
        "ranks disagree: rank {rank} is in {call}, but rank {peer} is in {peer_call}{}",
        explain_numbers(call, peer_call)
    )]
    #[non_exhaustive]
    Mismatch {
        /// One of the two ranks.
        rank: usize,
        /// The call of `rank`.
        call: CallInfo,
        /// The other rank.
        peer: usize,
        /// The call of `peer`.
        peer_call: CallInfo,
    },

    /// A rank waited for the other end of a [message](crate::Messages) for longer than the timeout, or
    /// that end has left.
    #[error(
        "rank {rank} timed out {} rank {peer}{}",
        if *is_send { format!("sending {bytes} bytes to") } else { format!("receiving {bytes} bytes from") },
        if *has_peer_left { ", which has exited or ended its communicator" } else { "" }
    )]
    #[non_exhaustive]
    Undelivered {
        /// The lowest rank that timed out.
        rank: usize,
        /// The other end.
        peer: usize,
        /// The size of the message.
        bytes: usize,
        /// Whether `rank` is the sender.
        is_send: bool,
        /// Whether the reporting rank knows that `peer` has exited, or dropped its communicator.
        has_peer_left: bool,
    },

    /// The two ends of a [message](crate::Messages) differ in its size, or in how many of the messages
    /// between them they have refused.
    #[error(
        "ranks disagree: rank {rank} expects {expected} bytes from rank {peer}, which sends {sent}{}",
        if expected == sent { "; one of them has had a message refused" } else { "" }
    )]
    #[non_exhaustive]
    WrongMessage {
        /// The receiver.
        rank: usize,
        /// The sender.
        peer: usize,
        /// The size that the receiver gave.
        expected: usize,
        /// The size that the sender gave.
        sent: usize,
    },

    /// An index of a [`MoeFinalize`](crate::MoeFinalize) was neither -1 nor a row's number.
    #[error(
        "rank {rank} has the expert index {index} at token {token}, slot {slot} in {call}, but its \
         experts have {rows} rows"
    )]
    #[non_exhaustive]
    ExpertIndex {
        /// The lowest rank that found such an index.
        rank: usize,
        /// The call that this rank was in.
        call: CallInfo,
        /// The token of one such index.
        token: usize,
        /// The index's position among the token's `top_k`.
        slot: usize,
        /// The index's value.
        index: i32,
        /// The number of rows.
        rows: usize,
    },

    /// A rank ran two calls at once, from two streams or graphs.
    #[error("rank {rank} started {call} while another call of the communicator was running")]
    #[non_exhaustive]
    Overlap {
        /// The rank that ran both calls.
        rank: usize,
        /// The call that came second.
        call: CallInfo,
    },

    /// A graph was replayed while its communicator was [suspended](crate::Communicator::suspend).
    #[error("rank {rank} replayed {call} while its communicator was suspended")]
    #[non_exhaustive]
    Suspended {
        /// The rank that replayed the graph.
        rank: usize,
        /// The first call that ran.
        call: CallInfo,
    },

    /// A rank was [aborted](Monitor::abort), reset or dropped, or replayed messages while suspended.
    #[error("rank {rank} was aborted")]
    #[non_exhaustive]
    Aborted {
        /// The rank that was aborted, reset or dropped.
        rank: usize,
    },
}

/// What [`Communicator::on_fault`](crate::Communicator::on_fault) is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FaultReport {
    /// The rank that reports. The fault may name another.
    pub rank: usize,
    /// Why the rank's calls gave up.
    pub fault: Fault,
    /// How many of the rank's calls have ended in NaN since the last report.
    pub lost_calls: u64,
    /// False if the fault has been reported before, and only the lost calls are new.
    pub is_first: bool,
}

fn list_ranks(ranks: &[usize]) -> String {
    ranks.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ")
}

fn describe_missing(ranks: &[usize], departed: Option<usize>) -> String {
    let list = list_ranks(ranks);
    let missing = match ranks {
        [] => "every rank took part, but some data did not arrive".into(),
        [_] => format!("{list} is missing"),
        _ => format!("{list} are missing"),
    };
    match departed {
        Some(rank) => format!("{missing}; rank {rank} has exited or ended its communicator"),
        None => missing,
    }
}

/// The likely causes of a mismatch, if the calls differ only in `number` or `refusals`.
fn explain_numbers(call: &CallInfo, other: &CallInfo) -> &'static str {
    let CallInfo { number, refusals, .. } = *call;
    match (CallInfo { number, refusals, ..*other }) == *call {
        true => "; one of them has had a call refused, left one out or replayed another graph",
        false => "",
    }
}
