//! The hardware operations as inline PTX.
//!
//! A line that starts with `/*sm_NN*/` is only for that generation and later ones. The loader takes
//! it out for older GPUs, and fills in each `/*=name*/`.

use core::arch::{asm, global_asm};
use core::mem::MaybeUninit;

use super::{Ref, SharedOffset, Target, Thread, stand_ins};
use crate::abi::stages::Stages;
use crate::abi::{Address, Constants, Divisor, Generation, Pack};

global_asm!(
    // The loops worth unrolling already are; unrolling the others costs registers.
    ".pragma \"nounroll\";",
    ".shared .align 16 .b8 allfuse_shared[/*=shared_bytes*/];",
);

/// A thread of the GPU.
#[derive(Clone, Copy)]
pub(crate) struct Ptx {
    fixed: Ref<Fixed>,
    /// The L2 cache policy of strong accesses.
    cache_policy: u64,
}

struct Fixed {
    constants: Constants,
    shared_memory: u32,
}

/// An instruction without effects, whose first operand is its 32-bit result.
macro_rules! compute {
    ($instruction:literal $(, $class:ident $operand:expr)*) => {{
        let result;
        // SAFETY: the instruction only reads and writes registers.
        unsafe { asm!($instruction, out(reg32) result, $(in($class) $operand,)* options(pure, nomem, nostack)) };
        result
    }};
}

/// Instructions that synchronise threads or use shared memory. The compiler keeps their order.
macro_rules! effect {
    ($($assembly:tt)*) => {
        // SAFETY: the instructions reach no memory but `allfuse_shared`, which holds no Rust value.
        unsafe { asm!($($assembly)*, options(nostack)) }
    };
}

/// A value that the loader fills in. As an `effect!` its mark stays in the kernel, exactly once.
macro_rules! constant {
    ($name:literal) => {{
        let value: u32;
        effect!(concat!("mov.u32 {}, /*=", $name, "*/;"), out(reg32) value);
        value
    }};
}

/// A predicated load of a pack. `$hint` is the text of one more operand: the cache policy.
macro_rules! load_pack {
    ($instruction:literal, $from:expr, $otherwise:expr $(, $hint:literal $policy:expr)?) => {{
        let Pack([mut a, mut b, mut c, mut d]) = $otherwise;
        // SAFETY: the caller answers for the address.
        unsafe {
            asm!(
                concat!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0; @p ", $instruction, ".v4.b32 {{{0}, {1}, {2}, {3}}}, [{4}]", $($hint,)? "; }}"),
                inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d,
                in(reg64) $from.address, in(reg32) u32::from($from.enabled), $(in(reg64) $policy,)?
                options(nostack),
            )
        };
        Pack([a, b, c, d])
    }};
}

macro_rules! store_pack {
    ($instruction:literal, $to:expr, $pack:expr $(, $hint:literal $policy:expr)?) => {{
        let Pack([a, b, c, d]) = $pack;
        // SAFETY: the caller answers for the address.
        unsafe {
            asm!(
                concat!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0; @p ", $instruction, " [{4}], {{{0}, {1}, {2}, {3}}}", $($hint,)? "; }}"),
                in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg64) $to.address, in(reg32) u32::from($to.enabled), $(in(reg64) $policy,)?
                options(nostack),
            )
        }
    }};
}

/// A predicated access of less than a pack. `{0}` is the address, and the data starts at `{2}`.
macro_rules! access {
    ($instruction:literal, $target:expr, $($data:tt)*) => {
        // SAFETY: the caller answers for the address.
        unsafe {
            asm!(
                concat!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; @p ", $instruction, "; }}"),
                in(reg64) $target.address, in(reg32) u32::from($target.enabled), $($data)*,
                options(nostack),
            )
        }
    };
}

impl Ptx {
    /// Runs `body` as this thread, with the loader's constants. The whole warp takes part.
    ///
    /// # Safety
    /// No copy of the thread outlives `body`.
    pub(crate) unsafe fn run(body: impl FnOnce(Self)) {
        let constants = Constants {
            generation: Generation(constant!("generation")),
            world_size: constant!("world_size"),
            per_rank: Divisor(constant!("per_rank")),
            stages: Stages::from_bits_retain(constant!("stages")),
            compresses: constant!("compresses") != 0,
        };
        let shared_memory = from_lane_0(compute!("mov.u32 {}, allfuse_shared;"));
        let fixed = Fixed { constants, shared_memory };
        // SAFETY: the caller's promise.
        body(Self { fixed: unsafe { Ref::new(&fixed) }, cache_policy: 0 }.keeping_in_cache(false));
    }

    fn shared(self, offset: SharedOffset) -> u32 {
        self.fixed.shared_memory + offset
    }

    /// The address of `offset` in the shared memory of another block of the cluster.
    fn shared_in(self, block: u32, offset: SharedOffset) -> u32 {
        compute!("/*sm_90*/mapa.shared::cluster.u32 {}, {}, {};", reg32 self.shared(offset), reg32 block)
    }
}

/// Lane 0's value. The assembler keeps the result of a shuffle in a register, where it would read
/// a special register again, slowly, at every use.
fn from_lane_0(value: u32) -> u32 {
    let first;
    effect!("shfl.sync.idx.b32 {}, {}, 0, 31, -1;", out(reg32) first, in(reg32) value);
    first
}

/// One `mul.hi`, because `ptxas` 13.0 can get the upper half of a 64-bit product wrong where it
/// knows that a factor is a power of two.
pub(super) fn upper_half_of_product(a: u32, b: u32) -> u32 {
    compute!("mul.hi.u32 {}, {}, {};", reg32 a, reg32 b)
}

impl Thread for Ptx {
    /// About 50 µs of polling.
    const POLLS_PER_CHECK: u32 = 128;

    fn thread_idx(self) -> u32 {
        compute!("mov.u32 {}, %tid.x;")
    }

    // Not `%clusterid`, which the GPU works out from constants that are slow to fetch.
    fn cluster_idx(self) -> u32 {
        compute!("mov.u32 {}, %ctaid.y;")
    }

    fn block_in_cluster(self) -> u32 {
        compute!("mov.u32 {}, %ctaid.x;")
    }

    fn constants(self) -> Constants {
        self.fixed.constants
    }

    fn uniform(self, value: u32) -> u32 {
        from_lane_0(value)
    }

    fn opaque(self, value: u64) -> u64 {
        let copy;
        // SAFETY: the instruction only reads and writes registers.
        unsafe {
            asm!("mov.b64 {}, {};", out(reg64) copy, in(reg64) value, options(pure, nomem, nostack))
        };
        copy
    }

    fn compute_now(self, value: u64) {
        effect!("// {}", in(reg64) value);
    }

    unsafe fn load_argument<A, V: Copy>(self, _: &A, offset: u32) -> V {
        let mut value = MaybeUninit::<V>::uninit();
        for i in 0..size_of::<V>() / size_of::<Pack>() {
            let (a, b, c, d);
            let at = u64::from(offset + (i * size_of::<Pack>()) as u32);
            // SAFETY: the caller answers for the offset, and the parameter never changes.
            unsafe {
                asm!(
                    "{{ .reg .b64 at; mov.u64 at, /*=parameter*/; add.u64 at, at, {4}; ld.param.v4.b32 {{{0}, {1}, {2}, {3}}}, [at]; }}",
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) at,
                    options(pure, nomem, nostack),
                );
                value.as_mut_ptr().cast::<Pack>().add(i).write(Pack([a, b, c, d]));
            }
        }
        // SAFETY: a type that is aligned to a pack consists of whole packs, which have all been written.
        unsafe { value.assume_init() }
    }

    fn now_ns(self) -> u64 {
        let now;
        effect!("mov.u64 {}, %globaltimer;", out(reg64) now);
        now
    }

    fn spin(self) {}

    fn sleep_ns(self, enabled: bool, ns: u32) {
        effect!(
            "{{ .reg .pred p; setp.ne.u32 p, {0}, 0; @p nanosleep.u32 {1}; }}",
            in(reg32) u32::from(enabled), in(reg32) ns
        );
    }

    fn wait_for_previous_grid(self) {
        effect!("/*sm_90*/griddepcontrol.wait;");
    }

    fn release_next_grid(self) {
        effect!("/*sm_90*/griddepcontrol.launch_dependents;");
    }

    fn keeping_in_cache(self, keeps: bool) -> Self {
        let (last, normal): (u64, u64);
        // SAFETY: the instructions only write registers.
        unsafe {
            asm!(
                "createpolicy.fractional.L2::evict_last.b64 {};",
                "createpolicy.fractional.L2::evict_normal.b64 {};",
                out(reg64) last, out(reg64) normal, options(pure, nomem, nostack),
            )
        };
        Self { cache_policy: if keeps { last } else { normal }, ..self }
    }

    unsafe fn load(self, from: Target, otherwise: Pack) -> Pack {
        load_pack!("ld.global", from, otherwise)
    }

    unsafe fn load_streaming(self, from: Target, otherwise: Pack) -> Pack {
        load_pack!("ld.global.cs", from, otherwise)
    }

    unsafe fn store(self, to: Target, pack: Pack) {
        store_pack!("st.global.v4.b32", to, pack);
    }

    unsafe fn store_streaming(self, to: Target, pack: Pack) {
        store_pack!("st.global.cs.v4.b32", to, pack);
    }

    unsafe fn load_word(self, from: Target, mut word: u32) -> u32 {
        access!("ld.global.b32 {2}, [{0}]", from, inout(reg32) word);
        word
    }

    unsafe fn load_half(self, from: Target) -> u32 {
        let mut half = 0;
        access!("ld.global.u16 {2}, [{0}]", from, inout(reg32) half);
        half
    }

    unsafe fn load_byte(self, from: Target) -> u32 {
        let mut byte = 0;
        access!("ld.global.u8 {2}, [{0}]", from, inout(reg32) byte);
        byte
    }

    unsafe fn store_byte(self, to: Target, byte: u32) {
        access!("st.global.u8 [{0}], {2}", to, in(reg32) byte);
    }

    unsafe fn store_word(self, to: Target, word: u32) {
        access!("st.global.b32 [{0}], {2}", to, in(reg32) word);
    }

    unsafe fn store_pair(self, to: Target, [a, b]: [u32; 2]) {
        access!("st.global.v2.b32 [{0}], {{{2}, {3}}}", to, in(reg32) a, in(reg32) b);
    }

    unsafe fn prefetch(self, from: Address, bytes: u32) {
        // SAFETY: the caller answers for the address.
        unsafe {
            asm!("/*sm_90*/cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) from, in(reg32) bytes)
        };
    }

    unsafe fn load_relaxed_sys(self, from: Target, otherwise: Pack) -> Pack {
        load_pack!("ld.relaxed.sys.global.L2::cache_hint", from, otherwise, ", {6}" self.cache_policy)
    }

    unsafe fn load_acquire_sys(self, from: Target, otherwise: Pack) -> Pack {
        load_pack!("ld.acquire.sys.global.L2::cache_hint", from, otherwise, ", {6}" self.cache_policy)
    }

    unsafe fn store_relaxed_sys(self, to: Target, pack: Pack) {
        store_pack!("st.relaxed.sys.global.L2::cache_hint.v4.b32", to, pack, ", {6}" self.cache_policy);
    }

    unsafe fn multicast_relaxed_sys(self, to: Target, Pack([a, b, c, d]): Pack) {
        // A branch, because ptxas 13.0 drops this instruction's predicate and always stores.
        if to.enabled {
            // SAFETY: the caller answers for the address.
            // Multicast vectors must be floating-point. The bits are stored as they are.
            unsafe {
                asm!(
                    "/*sm_90*/multimem.st.relaxed.sys.global.v4.f32 [{}], {{{}, {}, {}, {}}};",
                    in(reg64) to.address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                    options(nostack),
                )
            };
        }
    }

    unsafe fn load_word_relaxed_sys(self, from: Target, mut word: u32) -> u32 {
        access!(
            "ld.relaxed.sys.global.L2::cache_hint.b32 {2}, [{0}], {3}",
            from, inout(reg32) word, in(reg64) self.cache_policy
        );
        word
    }

    unsafe fn load_pair_relaxed_sys(self, from: Address) -> [u32; 2] {
        let (a, b);
        // SAFETY: the caller answers for the address.
        unsafe {
            asm!(
                "ld.relaxed.sys.global.L2::cache_hint.v2.b32 {{{}, {}}}, [{}], {};",
                out(reg32) a, out(reg32) b, in(reg64) from, in(reg64) self.cache_policy,
                options(nostack),
            )
        };
        [a, b]
    }

    unsafe fn store_word_relaxed_sys(self, to: Target, word: u32) {
        access!(
            "st.relaxed.sys.global.L2::cache_hint.b32 [{0}], {2}, {3}",
            to, in(reg32) word, in(reg64) self.cache_policy
        );
    }

    unsafe fn store_word_release_gpu(self, to: Target, word: u32) {
        access!(
            "st.release.gpu.global.L2::cache_hint.b32 [{0}], {2}, {3}",
            to, in(reg32) word, in(reg64) self.cache_policy
        );
    }

    unsafe fn load_u64_relaxed_gpu(self, from: Target, mut value: u64) -> u64 {
        access!(
            "ld.relaxed.gpu.global.L2::cache_hint.b64 {2}, [{0}], {3}",
            from, inout(reg64) value, in(reg64) self.cache_policy
        );
        value
    }

    unsafe fn store_u64_relaxed_gpu(self, to: Target, value: u64) {
        access!(
            "st.relaxed.gpu.global.L2::cache_hint.b64 [{0}], {2}, {3}",
            to, in(reg64) value, in(reg64) self.cache_policy
        );
    }

    unsafe fn increment_relaxed_gpu(self, at: Target) -> u32 {
        let mut old = 0;
        // `inc`, since the assembler aggregates an `add` over the warp and waits for it at once.
        access!(
            "atom.relaxed.gpu.global.inc.L2::cache_hint.u32 {2}, [{0}], 0x7FFFFFFF, {3}",
            at, inout(reg32) old, in(reg64) self.cache_policy
        );
        old
    }

    unsafe fn compare_and_swap_relaxed_gpu(self, at: Target, mut word: u32, new: u32) -> u32 {
        access!(
            "atom.relaxed.gpu.global.cas.b32 {2}, [{0}], {2}, {3}",
            at, inout(reg32) word, in(reg32) new
        );
        word
    }

    fn fence_sys(self) {
        effect!("fence.acq_rel.sys;");
    }

    fn fence_gpu(self) {
        effect!("fence.acq_rel.gpu;");
    }

    fn shuffle(self, value: u32, lane: u32) -> u32 {
        let other;
        effect!(
            "shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
            out(reg32) other, in(reg32) value, in(reg32) lane
        );
        other
    }

    fn shuffle_xor(self, value: u32, mask: u32) -> u32 {
        let other;
        effect!(
            "shfl.sync.bfly.b32 {}, {}, {}, 31, -1;",
            out(reg32) other, in(reg32) value, in(reg32) mask
        );
        other
    }

    fn warp_max(self, value: u32) -> u32 {
        let most;
        effect!("redux.sync.max.u32 {}, {}, -1;", out(reg32) most, in(reg32) value);
        most
    }

    fn ballot(self, vote: bool) -> u32 {
        let votes;
        effect!(
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}",
            out(reg32) votes, in(reg32) u32::from(vote)
        );
        votes
    }

    fn sync_warp(self) {
        effect!("bar.warp.sync -1;");
    }

    // Not `.aligned`, since warps of different roles reach different copies of the instruction.
    // Barrier 0 is left to the compilers, which use it by default.
    fn barrier<const ID: u32>(self, threads: u32) {
        effect!("barrier.sync {}, {};", const ID + 1, in(reg32) threads);
    }

    fn cluster_arrive_relaxed(self) {
        effect!("/*sm_90*/barrier.cluster.arrive.relaxed;");
    }

    fn cluster_wait(self) {
        effect!("/*sm_90*/barrier.cluster.wait;");
    }

    fn load_shared(self, from: SharedOffset) -> u32 {
        let word;
        effect!("ld.relaxed.cta.shared.b32 {}, [{}];", out(reg32) word, in(reg32) self.shared(from));
        word
    }

    fn load_shared_pack(self, from: SharedOffset) -> Pack {
        let (a, b, c, d);
        effect!(
            "ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) self.shared(from)
        );
        Pack([a, b, c, d])
    }

    fn store_shared(self, to: SharedOffset, word: u32) {
        effect!("st.relaxed.cta.shared.b32 [{}], {};", in(reg32) self.shared(to), in(reg32) word);
    }

    fn init_mbarrier(self, mbarrier: SharedOffset) {
        // The fence pairs with `cluster_wait` in the blocks that will store here.
        effect!(
            "/*sm_90*/mbarrier.init.shared.b64 [{}], 1; fence.mbarrier_init.release.cluster;",
            in(reg32) self.shared(mbarrier)
        );
    }

    fn expect_bytes(self, mbarrier: SharedOffset, bytes: u32) {
        effect!(
            "/*sm_90*/mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
            in(reg32) self.shared(mbarrier), in(reg32) bytes
        );
    }

    fn store_async(self, block: u32, to: SharedOffset, word: u32, mbarrier: SharedOffset) {
        effect!(
            "/*sm_90*/st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [{}], {}, [{}];",
            in(reg32) self.shared_in(block, to),
            in(reg32) word,
            in(reg32) self.shared_in(block, mbarrier)
        );
    }

    fn wait_mbarrier(self, mbarrier: SharedOffset, parity: u32) {
        let mut ended = 0u32;
        while ended == 0 {
            // Acquires what `store_async` released at cluster scope.
            effect!(
                "{{ .reg .pred p;",
                "/*sm_90*/mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [{1}], {2};",
                "selp.u32 {0}, 1, 0, p; }}",
                out(reg32) ended, in(reg32) self.shared(mbarrier), in(reg32) parity
            );
        }
    }

    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        compute!("fma.rn.f32 {}, {}, {}, {};", reg32 a, reg32 b, reg32 c)
    }

    fn max_or_nan(self, a: f32, b: f32) -> f32 {
        compute!("max.NaN.f32 {}, {}, {};", reg32 a, reg32 b)
    }

    fn sqrt(self, value: f32) -> f32 {
        compute!("sqrt.rn.f32 {}, {};", reg32 value)
    }

    fn widen_f16(self, bits: u16) -> f32 {
        compute!("cvt.f32.f16 {}, {};", reg16 bits)
    }

    fn round_f16x2(self, low: f32, high: f32) -> u32 {
        compute!("cvt.rn.f16x2.f32 {}, {}, {};", reg32 high, reg32 low)
    }

    fn round_bf16x2(self, low: f32, high: f32) -> u32 {
        compute!("cvt.rn.bf16x2.f32 {}, {}, {};", reg32 high, reg32 low)
    }

    fn round_e4m3x4(self, values @ [a, b, c, d]: [f32; 4]) -> u32 {
        if self.fixed.constants.generation < Generation::ADA {
            return u32::from_le_bytes(values.map(stand_ins::round_e4m3));
        }
        compute!(
            "/*sm_89*/{{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, {2}, {1}; cvt.rn.satfinite.e4m3x2.f32 h, {4}, {3}; mov.b32 {0}, {{l, h}}; }}",
            reg32 a, reg32 b, reg32 c, reg32 d
        )
    }

    fn add_f16x2(self, a: u32, b: u32) -> u32 {
        compute!("add.rn.f16x2 {}, {}, {};", reg32 a, reg32 b)
    }

    fn add_bf16x2(self, a: u32, b: u32) -> u32 {
        // `a * 1 + b`, since `add` has this type only from Hopper on.
        compute!("fma.rn.bf16x2 {}, {}, {}, {};", reg32 a, reg32 0x3F80_3F80_u32, reg32 b)
    }
}

/// `cargo xtask build-ptx` refuses a kernel that can get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: ends the kernel.
    unsafe { asm!("trap;", options(noreturn)) }
}
