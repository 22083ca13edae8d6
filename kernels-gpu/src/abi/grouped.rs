//! The operands of a launch that runs several short calls side by side.
//!
//! Each call is a *member*. A member has adjacent channels of its own, and its blocks run exactly the
//! protocol of a lone call. So a rank may start the members in one launch or in several.

use super::args::{Args, Group, LaunchFlags, Tiling};
use super::numbers::NumberArgs;
use super::spans::SpanArgs;
use super::{Address, Pack};

/// The most members of one launch. The arguments of a kernel must fit in 4 KiB.
pub const MAX_MEMBERS: usize = 16;
/// The most blocks of all members together.
pub const MAX_MEMBER_BLOCKS: u32 = 128;
/// The most packs in a member's tile. A member holds its arguments in registers, so a kernel with
/// several packs a thread needs the launch bound of a smaller block.
pub const MAX_MEMBER_TILE_PACKS: u32 = 512;

/// The arguments of a [grouped kernel](crate::collective::GROUPED).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GroupedArgs {
    /// The channel after each member's last. Past the last member, [`u8::MAX`].
    pub(crate) ends: [u8; MAX_MEMBERS],
    /// What the members have in common: the rank, the workspaces and the size of a block.
    pub(crate) common: Args,
    pub(crate) members: [Member; MAX_MEMBERS],
}

const _: () = assert!(size_of::<GroupedArgs>() <= 4096 && MAX_MEMBER_BLOCKS < u8::MAX as u32);

impl GroupedArgs {
    /// Takes 1 to [`MAX_MEMBERS`] calls, each with its first channel, in ascending order.
    pub fn new(calls: &[(u32, Args)]) -> Self {
        let (ends, members) = ([u8::MAX; _], [Member::default(); _]);
        let mut grouped = Self { ends, common: calls[0].1, members };
        for (index, &(first_channel, args)) in calls.iter().enumerate() {
            let Args { input, sum, call, label, launch, tiling, spans, numbers, .. } = args;
            let Tiling { rows, row_packs, last_row_packs, clusters, .. } = tiling;
            let (multicast, tiling) =
                (args.group.multicast, [rows, row_packs, last_row_packs, clusters]);
            grouped.ends[index] = (first_channel + clusters) as u8;
            grouped.members[index] = Member {
                input,
                sum,
                call,
                tiling,
                multicast,
                first_channel,
                label,
                spans,
                numbers,
                launch,
            };
        }
        grouped
    }
}

/// The [`Args`] in which calls without a stage can differ.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub(crate) struct Member {
    input: Address,
    sum: Address,
    call: Pack,
    tiling: [u32; 4],
    multicast: Address,
    pub first_channel: u32,
    label: u32,
    spans: SpanArgs,
    numbers: NumberArgs,
    launch: LaunchFlags,
}

impl Member {
    /// The arguments that the call would have alone.
    pub(crate) fn args(&self, common: &Args) -> Args {
        let Self { input, sum, call, multicast, label, spans, numbers, launch, .. } = *self;
        let [rows, row_packs, last_row_packs, clusters] = self.tiling;
        let tiling = Tiling { rows, row_packs, last_row_packs, clusters, ..common.tiling };
        let group = Group { multicast, ..common.group };
        Args { input, sum, call, label, launch, tiling, group, spans, numbers, ..*common }
    }
}
