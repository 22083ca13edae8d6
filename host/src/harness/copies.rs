//! Timing calls through the copy engines, whose graphs can fill a stream.

use std::time::Duration;

use itertools::Itertools;

use crate::{Communicator, Graph, Interconnect, Plan, Result, Stream};

/// The most calls through the copy engines in a timed graph. Each is a dozen operations or more, and the
/// driver blocks a thread whose stream is full.
pub const MOST_COPIED_CALLS: usize = 2;

/// The most bytes that all ranks' copy engines fetch in one such call, for its graph to fit in a stream.
const MOST_COPIED_BYTES: usize = 192 << 20;

/// Whether a plan can be timed on an input of `bytes`. The launch of a graph that overfills its stream
/// holds up those of the other ranks on its GPU, which it is waiting for. All ranks get the same answer.
pub fn can_time(communicator: &Communicator, plan: Plan, bytes: usize) -> bool {
    let (ranks, transport) = (communicator.world_size(), communicator.transport());
    let share_a_gpu = |(a, b)| transport.interconnect(a, b) == Some(Interconnect::SameGpu);
    !plan.uses_copy_engines()
        || bytes * ranks * (ranks - 1) <= MOST_COPIED_BYTES
        || !(0..ranks).tuple_combinations().any(share_a_gpu)
}

/// Times one rank's graph without a gate, behind which its launch could block. Every rank needs a thread of
/// its own. An untimed replay brings them into step.
///
/// # Safety
/// As for [`Graph::launch`].
pub unsafe fn replay_ungated(stream: &Stream, graph: &Graph) -> Result<Duration> {
    // SAFETY: the caller's promise.
    let replay = || unsafe { graph.launch(stream) };
    // With two replays queued, a rank of the same process could be kept from launching its first.
    replay().and_then(|()| stream.synchronize())?;
    let start = stream.record()?;
    let end = replay().and_then(|()| stream.record())?;
    stream.synchronize()?;
    end.since(&start)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Call, Config, CpuOptions, DType, Device, Shape};

    #[test]
    fn long_copies_are_not_timed_among_ranks_of_one_gpu() {
        for (link, is_timed) in [(Interconnect::SameGpu, false), (Interconnect::Pcie, true)] {
            let devices = [(); 2].map(|()| Device::cpu(CpuOptions::new().interconnect(link)));
            let config = Config::new(DType::F32).plain_only().copy_engines();
            let rank = &Communicator::connect_all(&config, &devices).unwrap()[0];
            let plans = rank.plans(&Call::all_reduce(Shape::new(1, 64, DType::F32), 0, 0)).unwrap();
            assert!(plans.iter().all(|&plan| can_time(rank, plan, 1 << 20)));
            assert_eq!(plans.iter().all(|&plan| can_time(rank, plan, 1 << 30)), is_timed);
        }
    }
}
