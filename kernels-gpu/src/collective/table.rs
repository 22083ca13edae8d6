//! The table of kernels. The PTX entries, the CPU back end and the planner all follow from it.

use super::flagged::{FlaggedOneStage, FlaggedTwoStage};
use super::gather::{Gather, PushedGather};
use super::one_shot::OneShot;
use super::posted::{PostedOneStage, PostedTwoStage};
use super::pull::{PullOneStage, PullTwoStage};
use super::scatter::{PushedScatter, Scatter, Sharded};
use super::summarize::{PushedSummary, Summarize};
use super::two_shot::TwoShot;
use super::{Algorithm, roles};
use crate::abi::Context;
use crate::abi::args::Args;
use crate::abi::kernel::{Fusions, Kernel, Path, Rounds, stages_of};
use crate::abi::stages::Stages;
use crate::hardware::{Bf16, Element, F16, F32, Thread};
use crate::sync::admission::admit;
use crate::{fusion, harness};

/// A kernel, whose second parameter points at its own type of arguments.
///
/// # Safety
/// For a collective, the launch must have the shape that `args.tiling` describes, the tensors must
/// cover it, and every workspace must have a channel for each block with room for its tile.
pub type Entry<T> = unsafe fn(T, *const ());

/// The entry point of the kernel that holds a call back, which is launched as one warp with that
/// call's arguments.
pub const ADMISSION: &str = "admission__admit";

/// As this kernel, admission can report a fault of any call, on either transport.
const ADMISSION_KERNEL: Kernel = Kernel {
    name: "admit",
    path: Path::FlaggedOneStage,
    packs: 1,
    rounds: Rounds::One,
    fusions: Fusions::Flat,
    stages: Stages::NONE,
    elements: &[],
};

macro_rules! fusion {
    (Any) => {
        fusion::Selected
    };
    (Rows) => {
        fusion::Selected
    };
    (Norm) => {
        fusion::Selected
    };
    (None) => {
        fusion::Plain
    };
    ($other:ident) => {
        fusion::$other
    };
}

type OfSquares = Summarize<fusion::SplitNorm>;
type OfBest = Summarize<fusion::Argmax>;
type PushedSquares = PushedSummary<fusion::SplitNorm>;
type PushedBest = PushedSummary<fusion::Argmax>;

/// Makes one kernel a PTX entry point, and returns it from the surrounding `find` if it is asked for.
macro_rules! entry {
    ($wanted:ident, $module:ident $name:ident, |$thread:ident, $args:ident: $type:ty| $body:expr) => {{
        unsafe fn run<T: Thread>($thread: T, $args: &$type) {
            // SAFETY: whoever launches a kernel passes valid arguments, which outlive it.
            unsafe { $body }
        }
        #[cfg(target_arch = "nvptx64")]
        #[unsafe(export_name = concat!(stringify!($module), "__", stringify!($name)))]
        unsafe extern "ptx-kernel" fn entry(args: $type) {
            // SAFETY: as above.
            unsafe { crate::hardware::ptx::Ptx::run(|thread| run(thread, &args)) }
        }
        if $wanted == concat!(stringify!($module), "__", stringify!($name)) {
            // SAFETY: whoever calls an `Entry` passes that kernel's arguments.
            return Some(|thread, args| unsafe { run(thread, &*args.cast()) });
        }
    }};
}

macro_rules! kernels {
    (
        $($name:ident $algorithm:ident $packs:literal $rounds:ident $fusions:ident [$($module:ident $element:ident),*];)*
        @harness $($helper:ident $helper_args:ident),*
    ) => {
        #[allow(non_upper_case_globals, reason = "each is named as its entry point is")]
        mod rows {
            use super::*;
            $(pub(super) const $name: Kernel = Kernel {
                name: stringify!($name),
                path: $algorithm::PATH,
                packs: $packs,
                rounds: Rounds::$rounds,
                fusions: Fusions::$fusions,
                stages: stages_of($algorithm::PATH, Fusions::$fusions),
                elements: &[$($element::KIND),*],
            };)*
        }

        /// The kernels of the collectives.
        pub const KERNELS: &[Kernel] = &[$(rows::$name),*];

        /// The kernel whose entry point has this name, for an emulator.
        pub fn find<T: Thread>(name: &str) -> Option<Entry<T>> {
            $($(entry!(name, $module $name, |thread, args: Args| {
                Context::run(thread, args, &rows::$name, |cx| {
                    roles::run::<$algorithm, T, $element, $packs>(cx, fusion!($fusions));
                })
            });)*)*
            entry!(name, admission admit, |thread, args: Args| {
                Context::run(thread, args, &ADMISSION_KERNEL, admit)
            });
            $(entry!(name, harness $helper, |thread, args: harness::$helper_args| {
                harness::$helper(thread, args)
            });)*
            None
        }
    };
}

kernels! {
    // Name, algorithm, packs a thread, rounds, fusions, element types.
    one_shot_once_x1 OneShot        1 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    one_shot_once_x2 OneShot        2 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    one_shot_x2      OneShot        2 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    two_shot_once_x1 TwoShot        1 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    two_shot_once_x2 TwoShot        2 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    two_shot_x2      TwoShot        2 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    pull_one_x4      PullOneStage   4 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    pull_two_x4      PullTwoStage   4 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    pull_two_x8      PullTwoStage   8 Many None [f16 F16, bf16 Bf16, f32 F32];
    // Only f32 has rows too wide for a cluster at two packs a thread.
    one_shot_x4      OneShot        4 Many Rows [f32 F32];
    two_shot_x4      TwoShot        4 Many Rows [f32 F32];
    // Those rows do not fit in staging buffers either.
    posted_one_x2    PostedOneStage 2 Many Any  [f16 F16, bf16 Bf16];
    posted_two_x4    PostedTwoStage 4 Many Any  [f16 F16, bf16 Bf16];
    // Through host memory, where none of the above runs.
    flagged_one_x2   FlaggedOneStage 2 Many Any [f16 F16, bf16 Bf16];
    flagged_two_x2   FlaggedTwoStage 2 Many Any [f16 F16, bf16 Bf16];
    flagged_one_x4   FlaggedOneStage 4 Many Any [f32 F32];
    flagged_two_x4   FlaggedTwoStage 4 Many Any [f32 F32];
    // The other collectives, on either transport.
    flat_one_x2      FlaggedOneStage 2 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    flat_two_x2      FlaggedTwoStage 2 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    flat_scatter_x4  Scatter        4 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    scatter_x4       Scatter        4 Many Norm [f16 F16, bf16 Bf16, f32 F32];
    sharded_x4       Sharded        4 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    split_norm_x2    OfSquares      2 Many SplitNorm [f16 F16, bf16 Bf16];
    split_norm_x4    OfSquares      4 Many SplitNorm [f32 F32];
    argmax_x1        OfBest         1 Many Argmax [f16 F16, bf16 Bf16, f32 F32];
    // It only moves bytes, so one type serves all.
    gather_x4        Gather         4 Many Joined [f32 F32];
    // The same at decode, with peer access.
    flat_once_x1     OneShot        1 One  Flat [f16 F16, bf16 Bf16, f32 F32];
    gather_once_x1   PushedGather   1 One  Joined [f32 F32];
    scatter_once_x1  PushedScatter  1 One  Flat [f16 F16, bf16 Bf16, f32 F32];
    split_once_x2    PushedSquares  2 One  SplitNorm [f16 F16, bf16 Bf16, f32 F32];
    argmax_once_x1   PushedBest     1 One  Argmax [f16 F16, bf16 Bf16, f32 F32];
    // Long flat tensors, with peer access.
    flat_pull_x4     PullTwoStage   4 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    @harness flush FlushArgs, gate GateArgs, producer ProducerArgs
}
