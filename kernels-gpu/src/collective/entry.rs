//! How a function becomes an entry point, on the GPU and on the CPU back end.

use crate::abi::needs::Needs;

/// A kernel, whose second parameter points at its own type of arguments.
///
/// # Safety
/// For a collective, the launch must have the shape that `args.tiling` describes, the tensors must
/// cover it, and every workspace must have a channel for each block with room for its tile.
pub type Entry<T> = unsafe fn(T, *const ());

/// The entry point of the kernel that holds a call back. The host launches it as one warp, with
/// that call's arguments.
pub const ADMISSION: &str = "admission__admit";

/// The entry point of the kernel that transfers [messages](crate::abi::messages).
pub const TRANSFER: &str = "messages__transfer";

/// An algorithm as the host knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    /// What the algorithm needs.
    pub needs: Needs,
    /// The name that plans print and tuning files hold.
    pub name: &'static str,
}

/// Makes one kernel a PTX entry point, and returns it from the surrounding `find` if it is wanted.
macro_rules! entry {
    ($wanted:ident, $module:ident $($name:ident)+, |$thread:ident, $args:ident: $type:ty| $body:expr) => {{
        unsafe fn run<T: Thread>($thread: T, $args: &$type) {
            // SAFETY: whoever launches a kernel passes valid arguments, which outlive it.
            unsafe { $body }
        }
        #[cfg(target_arch = "nvptx64")]
        #[unsafe(export_name = concat!(stringify!($module) $(, "__", stringify!($name))+))]
        unsafe extern "ptx-kernel" fn entry(args: $type) {
            // SAFETY: the launch passes valid arguments, and no copy of the thread outlives `run`.
            unsafe { crate::hardware::ptx::Ptx::run(|thread| run(thread, &args)) }
        }
        if $wanted == concat!(stringify!($module) $(, "__", stringify!($name))+) {
            // SAFETY: whoever calls an `Entry` passes that kernel's arguments.
            return Some(|thread, args| unsafe { run(thread, &*args.cast()) });
        }
    }};
}

pub(super) use entry;
