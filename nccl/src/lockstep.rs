//! The order in which one thread queues the kernels of several ranks.
//!
//! A launch blocks once about a thousand are pending. Were one rank's all queued first, the thread
//! would then wait for a kernel that waits for a rank which it has yet to launch.

use std::collections::HashMap;
use std::hash::Hash;

/// Sorts into every rank's first launch, then every rank's second, and so on. Launches that share a
/// rank or a stream keep their order.
pub(crate) fn in_lockstep<T, Rank: Eq + Hash, Stream: Eq + Hash>(
    launches: Vec<T>,
    rank_and_stream: impl Fn(&T) -> (Rank, Stream),
) -> Vec<T> {
    let (mut of_ranks, mut of_streams) = (HashMap::new(), HashMap::new());
    let with_step = |launch| {
        let (rank, stream) = rank_and_stream(&launch);
        let last = [of_ranks.entry(rank).or_insert(0_usize), of_streams.entry(stream).or_insert(0)];
        let step = 1 + (*last[0]).max(*last[1]);
        last.into_iter().for_each(|last| *last = step);
        (step, launch)
    };
    let mut steps = Vec::from_iter(launches.into_iter().map(with_step));
    steps.sort_by_key(|&(step, _)| step);
    steps.into_iter().map(|(_, launch)| launch).collect()
}

#[cfg(test)]
mod tests {
    /// Each launch is a rank, a stream and a number.
    fn order(launches: &str) -> String {
        let of = |launch: &&str| (launch.as_bytes()[0], launch.as_bytes()[1]);
        super::in_lockstep(launches.split(' ').collect(), of).join(" ")
    }

    #[test]
    fn ranks_take_turns() {
        assert_eq!(order("Ax1 Ax2 Ax3 By1 By2 By3"), "Ax1 By1 Ax2 By2 Ax3 By3");
    }

    #[test]
    fn a_rank_and_a_stream_each_keep_their_order() {
        assert_eq!(order("Ax1 Ay2 Cy3 Bz1 Bz2"), "Ax1 Bz1 Ay2 Bz2 Cy3");
    }
}
