//! The table of kernels. The PTX entries, the CPU back end and the planner all follow from it.

use super::copied::Copied;
use super::entry::{Entry, Path, entry};
use super::flagged::{FlaggedOneStage, FlaggedTwoStage};
use super::gather::{Gather, PullGather, PushedGather};
use super::grouped::run_member;
use super::messages::transfer;
use super::one_shot::OneShot;
use super::posted::{PostedOneStage, PostedTwoStage};
use super::pull::{PullOneStage, PullTwoStage};
use super::scatter::{OneHopSharded, PushedScatter, PushedSharded, Scatter, Sharded};
use super::summarize::{PushedSummary, Summarize};
use super::two_shot::TwoShot;
use super::{Algorithm, roles};
use crate::abi::args::Args;
use crate::abi::grouped::GroupedArgs;
use crate::abi::kernel::{Kernel, Rounds};
use crate::abi::messages::MessageArgs;
use crate::abi::needs::{Adder, Needs};
use crate::abi::stages::Stages;
use crate::block::Context;
use crate::hardware::{Bf16, Element, ElementKind, F16, F32, Thread};
use crate::harness;
use crate::sync::admission::admit;

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing {
    /// The kernel's entry point is `<element type>__<name>`.
    pub name: &'static str,
    /// The kernel's algorithm.
    pub path: Path,
    /// The calls that the kernel is built for.
    pub family: Family,
    /// The element types that the kernel is built for.
    pub elements: &'static [ElementKind],
    /// What the kernel's code knows about itself.
    pub kernel: Kernel,
}

/// The calls that a kernel is built for. Each family has one prologue and epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// Rows with any set of [`Stages`].
    Any,
    /// Like `Any`, but never the plain all-reduce, which has a better kernel on that path.
    Staged,
    /// The plain all-reduce alone, which has registers to spare.
    Plain,
    /// The norm in any form, but no experts and no quantiser.
    Norm,
    /// Reductions of tensors of any length, at any address.
    Flat,
    /// The same, in any [element type](crate::abi::numbers) and with any operation.
    AnyType,
    /// Bytes that are only moved.
    Moved,
    /// The norm of rows that are spread over the ranks.
    SplitNorm,
    /// The largest element of rows that are spread over the ranks.
    Argmax,
}

impl Family {
    /// Whether the family's kernels reduce flat tensors, with an operation of the call's choice.
    pub const fn is_flat(self) -> bool {
        matches!(self, Self::Flat | Self::AnyType)
    }

    /// The stages that the family's kernels have code for.
    pub const fn stages(self) -> Stages {
        let strided_norm = Stages::NORM.union(Stages::STRIDED);
        match self {
            Self::Any | Self::Staged => Stages::ANY.difference(Stages::NORM_GATE),
            Self::Norm => strided_norm.union(Stages::BIAS).union(Stages::NORM_FORMS),
            Self::SplitNorm => {
                let of_weights = Stages::F32_WEIGHTS.union(Stages::ROUND_BEFORE_WEIGHT);
                strided_norm.union(of_weights).union(Stages::NORM_GATE)
            }
            Self::Plain | Self::Flat | Self::AnyType | Self::Moved | Self::Argmax => Stages::NONE,
        }
    }
}

/// The prologue and epilogue of each family, under the family's name.
mod fusion {
    pub(super) use crate::fusion::{
        Flat as Moved, Selected as Any, Selected as Norm, Selected as Staged, *,
    };
}

const fn kernel(needs: Needs, packs: u32, rounds: Rounds, family: Family) -> Kernel {
    let is_of_rows = matches!(family, Family::Any | Family::Staged | Family::Plain);
    let unfit = if needs.holds_f32_sums { Stages::NONE } else { Stages::F32_RESIDUAL };
    Kernel {
        needs,
        packs,
        rounds,
        stages: family.stages().difference(unfit),
        has_spans: !is_of_rows || matches!(needs.adder, Adder::RowOwner),
        has_operation: family.is_flat(),
        has_any_type: matches!(family, Family::AnyType),
    }
}

impl Listing {
    /// The row for the same entry point, loaded to [compress](crate::abi::Constants::compresses).
    const fn compressed(self, name: &'static str) -> Self {
        let needs = Needs { compresses: true, ..self.path.needs };
        Self { path: Path { needs, name }, kernel: Kernel { needs, ..self.kernel }, ..self }
    }
}

/// Admission poses as a flat, flagged kernel, which can report any call's fault on any transport.
const ADMISSION_KERNEL: Kernel = kernel(FlaggedOneStage::NEEDS, 1, Rounds::One, Family::Flat);
/// So does the transfer of messages. It has no control warp, so its last warp works like the others.
const TRANSFER_KERNEL: Kernel = Kernel { rounds: Rounds::Many, ..ADMISSION_KERNEL };

type OfSquares = Summarize<fusion::SplitNorm>;
type OfBest = Summarize<fusion::Argmax>;
type PushedSquares = PushedSummary<fusion::SplitNorm>;
type PushedBest = PushedSummary<fusion::Argmax>;

macro_rules! kernels {
    (
        $($name:ident $algorithm:ident $packs:literal $rounds:ident $family:ident [$($module:ident $element:ident),*];)*
        @compressed $($($twin:ident),* => $path:literal;)*
        @grouped $($member:ident [$($member_module:ident $member_element:ident),*];)*
        @harness $($helper:ident $helper_args:ident),*
    ) => {
        #[allow(non_upper_case_globals, reason = "each is named as its entry point is")]
        mod rows {
            use super::*;
            $(pub(super) const $name: Listing = Listing {
                name: stringify!($name),
                path: Path { needs: $algorithm::NEEDS, name: $algorithm::NAME },
                family: Family::$family,
                elements: &[$($element::KIND),*],
                kernel: kernel($algorithm::NEEDS, $packs, Rounds::$rounds, Family::$family),
            };)*
        }

        /// What each kernel does, once its thread has a context.
        mod bodies {
            use super::*;
            $(pub(super) fn $name<T: Thread, E: Element>(cx: Context<T>) {
                roles::run::<$algorithm, T, E, $packs>(cx, fusion::$family);
            })*
        }

        /// The kernels that can also run [several calls](crate::abi::grouped) in one launch, the fastest
        /// first. The entry point for that is `grouped__<element type>__<name>`.
        pub const GROUPED: &[Listing] = &[$(rows::$member),*];

        /// The kernels of the collectives.
        pub const KERNELS: &[Listing] = &[$(rows::$name,)* $($(rows::$twin.compressed($path),)*)*];

        /// The kernel whose entry point has this name, for an emulator.
        pub fn find<T: Thread>(name: &str) -> Option<Entry<T>> {
            $($(entry!(name, $module $name, |thread, args: Args| {
                Context::run(thread, args, &rows::$name.kernel, bodies::$name::<T, $element>)
            });)*)*
            $($(entry!(name, grouped $member_module $member, |thread, args: GroupedArgs| {
                run_member(thread, args, &rows::$member.kernel, bodies::$member::<T, $member_element>)
            });)*)*
            entry!(name, admission admit, |thread, args: Args| {
                Context::run(thread, args, &ADMISSION_KERNEL, admit)
            });
            entry!(name, messages transfer, |thread, args: MessageArgs| {
                Context::run(thread, &args.common, &TRANSFER_KERNEL, |cx| transfer(cx, args))
            });
            $(entry!(name, harness $helper, |thread, args: harness::$helper_args| {
                harness::$helper(thread, args)
            });)*
            None
        }
    };
}

kernels! {
    // Name, algorithm, packs a thread, rounds, family, element types.
    one_shot_once_x1 OneShot        1 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    one_shot_once_x2 OneShot        2 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    one_shot_x2      OneShot        2 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    two_shot_once_x2 TwoShot        2 One  Any  [f16 F16, bf16 Bf16, f32 F32];
    two_shot_x2      TwoShot        2 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    pull_one_x4      PullOneStage   4 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    pull_two_x4      PullTwoStage   4 Many Staged [f16 F16, bf16 Bf16, f32 F32];
    pull_two_x8      PullTwoStage   8 Many Plain [f16 F16, bf16 Bf16, f32 F32];
    // Only f32 has rows too wide for a cluster at two packs a thread.
    one_shot_x4      OneShot        4 Many Staged [f32 F32];
    two_shot_x4      TwoShot        4 Many Staged [f32 F32];
    // The widest rows of f32 do not fit in a cluster's staging buffers.
    posted_one_x2    PostedOneStage 2 Many Any  [f16 F16, bf16 Bf16];
    posted_two_x4    PostedTwoStage 4 Many Any  [f16 F16, bf16 Bf16];
    // The all-reduce through host memory, which has only flagged buffers.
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
    // A gather only moves bytes, so one type serves all.
    gather_x4        Gather         4 Many Moved [f32 F32];
    // The other collectives at decode, with peer access.
    flat_once_x1     OneShot        1 One  Flat [f16 F16, bf16 Bf16, f32 F32];
    gather_once_x1   PushedGather   1 One  Moved [f32 F32];
    scatter_once_x1  PushedScatter  1 One  Flat [f16 F16, bf16 Bf16, f32 F32];
    sharded_once_x1  OneHopSharded  1 One  Norm [f16 F16, bf16 Bf16, f32 F32];
    split_once_x2    PushedSquares  2 One  SplitNorm [f16 F16, bf16 Bf16, f32 F32];
    argmax_once_x1   PushedBest     1 One  Argmax [f16 F16, bf16 Bf16, f32 F32];
    // Scatters that outgrow those, with peer access.
    flat_push_x2     PushedScatter  2 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    sharded_push_x2  PushedSharded  2 Many Norm [f16 F16, bf16 Bf16];
    // Long flat tensors, with peer access.
    flat_pull_x4     PullTwoStage   4 Many Flat [f16 F16, bf16 Bf16, f32 F32];
    gather_pull_x8   PullGather     8 Many Moved [f32 F32];
    // A call in two halves, or a long one by the copy engines, on either transport.
    copied_x4        Copied         4 Many Any  [f16 F16, bf16 Bf16, f32 F32];
    // Reductions of the other types, and products. The last is for long ones, with peer access.
    any_one_x1       FlaggedOneStage 1 Many AnyType [f32 F32];
    any_two_x2       FlaggedTwoStage 2 Many AnyType [f32 F32];
    any_scatter_x2   Scatter        2 Many AnyType [f32 F32];
    any_pull_x4      PullTwoStage   4 Many AnyType [f32 F32];
    // The kernels that can also be loaded to compress, and their paths then.
    @compressed
    flagged_one_x2, flagged_one_x4, flat_one_x2 => "compressed one-shot";
    flagged_two_x2, flagged_two_x4, flat_two_x2 => "compressed two-shot";
    flat_scatter_x4, scatter_x4 => "compressed scatter";
    sharded_x4 => "compressed scatter and gather";
    gather_x4 => "compressed gather";
    // Each of these adds to set-up's time, so through host memory the kernels for any type serve all.
    @grouped
    flat_once_x1    [f16 F16, bf16 Bf16, f32 F32];
    scatter_once_x1 [f16 F16, bf16 Bf16, f32 F32];
    gather_once_x1  [f32 F32];
    any_one_x1      [f32 F32];
    any_scatter_x2  [f32 F32];
    gather_x4       [f32 F32];
    @harness flush FlushArgs, gate GateArgs, producer ProducerArgs
}
