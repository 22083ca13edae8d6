//! Several calls in one launch. A block finds the [member](crate::abi::grouped) that has its channel,
//! and then runs that call's kernel.

use core::mem::offset_of;

use crate::abi::grouped::{GroupedArgs, MAX_MEMBERS, Member};
use crate::abi::kernel::Kernel;
use crate::block::Context;
use crate::hardware::Thread;

/// # Safety
/// As for [`Context::run`], with each member's arguments. The grid ends with the last member's blocks.
pub(super) unsafe fn run_member<T: Thread>(
    thread: T,
    args: &GroupedArgs,
    kernel: &'static Kernel,
    body: impl FnOnce(Context<T>),
) {
    let channel = thread.cluster_idx();
    let index = (0..MAX_MEMBERS).filter(|&i| u32::from(args.ends[i]) <= channel).count();
    let offset = offset_of!(GroupedArgs, members) + index * size_of::<Member>();
    // SAFETY: the channel lies before the last member's end, so that member exists.
    let member: Member = unsafe { thread.load_argument(args, offset as u32) };
    // The channels before the first member's belong to members that an earlier launch has started.
    if channel >= member.first_channel {
        // SAFETY: the caller's promise.
        unsafe {
            Context::run_from(
                member.first_channel,
                thread,
                &member.args(&args.common),
                kernel,
                body,
            )
        }
    }
}
