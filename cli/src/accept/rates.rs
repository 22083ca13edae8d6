//! How fast a long sum crosses the link: by the SMs' loads and stores, and by the copy engines.
//!
//! Some cards serve their SMs' loads of host memory at a tenth of the rate of their copies.

use allfuse::{Call, Plan, Shape, Wire};
use anyhow::Result;
use itertools::Itertools;

use super::report::Rates;
use crate::team::{Rank, Team};

/// The calls in a timed graph.
const CALLS: usize = 2;

/// The rates on the team's slowest rank.
pub fn measure(team: &Team, shape: Shape) -> Result<Rates> {
    let bytes = shape.tokens * shape.hidden * shape.dtype.bytes();
    let zeros = team.ranks.iter().map(|rank| rank.stream.zeros::<u8>(bytes));
    let tensors: Vec<_> = zeros.try_collect()?;
    let call =
        |index: usize| Call::all_reduce(shape, tensors[index].address(), tensors[index].address());
    let rate = |plan: Plan| {
        let launch = |index, rank: &Rank| {
            // SAFETY: the tensor has that shape, and dropping it waits for the stream.
            unsafe { rank.communicator.launch(&call(index).plan(plan), rank.stream.raw()) }
        };
        let graphs =
            team.capture(|index, rank| (0..CALLS).try_for_each(|_| launch(index, rank)))?;
        // One thread launches for every rank, so it must not fill a stream before the peers have theirs.
        let into_step = |_, rank: &Rank| {
            let nothing = Call::all_reduce(Shape::new(0, shape.hidden, shape.dtype), 0, 0);
            // SAFETY: the call has no tensors.
            unsafe { rank.communicator.launch(&nothing, rank.stream.raw()) }
        };
        team.run(|index, rank| {
            // SAFETY: as for the launches.
            unsafe { graphs[index].launch(&rank.stream) }
        })?;
        // SAFETY: as above.
        let micros = unsafe { team.time(&graphs, into_step) }?;
        anyhow::Ok((CALLS * bytes) as f64 / micros / 1e3)
    };
    let communicator = team.communicator();
    let copied = communicator.plan_of_halves(&call(0)).ok();
    // Zeros would compress, so the SMs get the widest raw plan like the automatic one.
    let automatic = communicator.plan(&call(0))?;
    let plans = communicator.plans(&call(0))?;
    let likeness = |plan: &Plan| {
        (
            *plan == automatic,
            plan.strategy() == automatic.strategy(),
            plan.blocks() * plan.threads_per_block(),
        )
    };
    let by_sms = plans.iter().filter(|plan| plan.wire() == Wire::Raw && !plan.uses_copy_engines());
    let by_sms = by_sms.copied().max_by_key(likeness).unwrap_or(automatic);
    let copy_engines = copied.filter(|plan| plans.contains(plan)).map(rate).transpose()?;
    Ok(Rates { sms: rate(by_sms)?, copy_engines })
}
