//! Adjacent bytes at any address, which a warp loads and stores together.
//!
//! The L2 cache takes as long over part of a sector as over all of it. So a store shifts the packs
//! between the lanes until they are aligned in memory, and only its two ends go byte by byte. Loads
//! need no such care, since the L1 cache serves all but the first of a sector's.

use core::array::from_fn;
use core::hint::select_unpredictable;

use super::bytes::Bytes;
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{Address, PACK_BYTES, Pack, WARP_SIZE};
use crate::block::{Context, Select};
use crate::hardware::{Target, Thread};

/// The bytes `start..end` of a warp's adjacent runs. All lanes have the same bytes.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// Where the first run would begin.
    origin: Address,
    start: u32,
    end: u32,
    /// This thread's lane, in a form that depends on the span, so that what follows from it holds no
    /// registers outside this rare code.
    lane: u32,
}

impl Span {
    /// The `count` bytes at `address`, which the warp holds from its pack `first` on.
    ///
    /// # Safety
    /// The bytes lie in a tensor of the arguments, and within the warp's runs.
    pub(crate) unsafe fn new<T: Thread>(
        cx: Context<T>,
        address: Address,
        first: u32,
        count: u32,
    ) -> Self {
        let start = first * PACK_BYTES;
        let lane = cx.lane | (cx.thread.opaque(count.into()) as u32) >> 31;
        Self { origin: address.wrapping_sub(start.into()), start, end: start + count, lane }
    }

    /// Loads this thread's packs of the span, the last padded with zeros. Those outside it are `others`.
    pub(crate) fn load<T: Thread, const K: usize>(
        self,
        cx: Context<T>,
        others: [Pack; K],
    ) -> [Pack; K] {
        let (first, head) = (self.address(self.offset(0)), (self.origin as u32).wrapping_neg() % 4);
        // A pack is three aligned words, and the four bytes around them.
        let part = |at: u32| first.wrapping_add(((head + at) % PACK_BYTES).into());
        let (words, bytes) = (part(0), [part(12), part(13), part(14), part(15)]);
        let packs: [_; K] = from_fn(|k| {
            let is_held = self.holds(self.offset(k));
            let at = |part: Address| Target::when(is_held, part.wrapping_add(run_offset(k).into()));
            // A pack that is not held passes through the same registers, unshifted.
            let Pack(other) = others[k];
            let (shift, mut ends) = if is_held { (head, 0) } else { (0, other[3]) };
            // SAFETY: each enabled access is aligned, and lies within the span.
            let [a, b, c] = unsafe {
                (0..4).for_each(|i| ends |= cx.thread.load_byte(at(bytes[i])) << (8 * i));
                from_fn(|i| cx.thread.load_word(at(words.wrapping_add(4 * i as u64)), other[i]))
            };
            let words = [ends, a, b, c, ends];
            Pack(from_fn(|i| funnel(words[i], words[i + 1], shift)))
        });
        let (last, rest) = (self.end / PACK_BYTES * PACK_BYTES, self.end % PACK_BYTES);
        if rest == 0 || last % RUN_BYTES != self.offset(0) {
            return packs;
        }
        // SAFETY: the span's last bytes.
        let tail = unsafe { Bytes::new(self.address(last), rest.into()) }.load(cx.thread);
        from_fn(|k| Pack::select(self.offset(k) == last, tail, packs[k]))
    }

    /// The whole warp: stores the span's bytes of `packs`.
    pub(crate) fn store<T: Thread, const K: usize>(self, cx: Context<T>, packs: [Pack; K]) {
        // A lane writes bytes that its neighbour may have read from the same tensor.
        cx.thread.sync_warp();
        let shift = self.origin as u32 % PACK_BYTES;
        let (origin, start, end) = (self.origin.wrapping_sub(shift.into()), self.start, self.end);
        let aligned = Self { origin, start: start + shift, end: end + shift, ..self };
        let ends = [aligned.start, aligned.end].map(|at| at / PACK_BYTES * PACK_BYTES);
        let (lane, first) = (self.lane, aligned.address(self.offset(0)));
        let mut at_ends = [Pack::ZERO; 2];
        for k in 0..K {
            // The runs form a ring, so what is shifted past their end lands at their start.
            let sent = Pack::select(lane == WARP_SIZE - 1, packs[(k + K - 1) % K], packs[k]);
            let before = sent.of_lane(cx.thread, (lane + WARP_SIZE - 1) % WARP_SIZE);
            let pack = shifted(before, packs[k], shift);
            let to = Target::when(
                aligned.holds(self.offset(k)),
                first.wrapping_add(run_offset(k).into()),
            );
            // SAFETY: an enabled pack is aligned, and lies within the span.
            unsafe { cx.store_once(to, pack) };
            let is_in_run = |i: usize| (ends[i] / RUN_BYTES) as usize % K == k;
            at_ends = from_fn(|i| Pack::select(is_in_run(i), pack, at_ends[i]));
        }
        aligned.store_part(cx, ends[0], at_ends[0], !aligned.holds(ends[0]));
        aligned.store_part(cx, ends[1], at_ends[1], ends[1] != ends[0]);
    }

    /// The whole warp: stores what the span has of the pack at `offset`, a byte to a lane.
    fn store_part<T: Thread>(self, cx: Context<T>, offset: u32, own: Pack, is_due: bool) {
        let Pack([a, b, c, d]) = own.of_lane(cx.thread, offset / PACK_BYTES % WARP_SIZE);
        let lane = self.lane;
        let [low, high] = if lane & 8 == 0 { [a, b] } else { [c, d] };
        let byte = (if lane & 4 == 0 { low } else { high }) >> (lane % 4 * 8);
        let at = offset + lane;
        let is_held = (lane < PACK_BYTES) & (self.start <= at) & (at < self.end);
        // SAFETY: an enabled byte lies within the span.
        unsafe { cx.thread.store_byte(Target::when(is_due & is_held, self.address(at)), byte) };
    }

    /// Whether all of the pack at `offset` lies within the span.
    fn holds(self, offset: u32) -> bool {
        (self.start <= offset) & (offset + PACK_BYTES <= self.end)
    }

    /// The offset of this thread's `k`th pack in the warp's runs.
    fn offset(self, k: usize) -> u32 {
        run_offset(k) + self.lane * PACK_BYTES
    }

    fn address(self, offset: u32) -> Address {
        self.origin.wrapping_add(offset.into())
    }
}

fn run_offset(k: usize) -> u32 {
    k as u32 * RUN_BYTES
}

/// The last `shift` bytes of `before`, and then the first of `own`.
fn shifted(Pack([a, b, c, d]): Pack, Pack([e, f, g, h]): Pack, shift: u32) -> Pack {
    let words = [a, b, c, d, e, f, g, h];
    // An `if` would choose between indices, which puts the words in local memory.
    let words: [_; 6] = from_fn(|i| select_unpredictable(shift & 8 == 0, words[i + 2], words[i]));
    let words: [_; 5] = from_fn(|i| select_unpredictable(shift & 4 == 0, words[i + 1], words[i]));
    Pack(from_fn(|i| funnel(words[i], words[i + 1], shift % 4)))
}

/// The last `bytes` of `before`, and then the first of `own`.
fn funnel(before: u32, own: u32, bytes: u32) -> u32 {
    // The compiler turns this form, in which no shift reaches 32, into one instruction.
    own << (8 * bytes) | before >> 1 >> (31 - 8 * bytes)
}
