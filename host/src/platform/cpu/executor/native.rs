//! The ordinary machine: the host's own memory and clock, and one launch at a time.

use std::array::from_fn;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Instant;

use allfuse_kernels::abi::{Address, Pack};

use super::block::Wait;
use super::machine::{Machine, Order, Request, Span, time};
use super::thread::ThreadState;
use crate::platform::cpu::defect::Unreadable;
use crate::platform::cpu::multicast_members;

/// What the threads of a launch share.
#[derive(Default)]
pub(super) struct Grid {
    progress: Cell<bool>,
    /// Where the multicast window starts, and where each member's does.
    multicast: OnceCell<(Address, Vec<Address>)>,
    unreadable: Option<Unreadable>,
}

impl Grid {
    pub(super) fn new(unreadable: Option<Unreadable>) -> Self {
        Self { unreadable, ..Self::default() }
    }

    pub(super) fn note_progress(&self) {
        self.progress.set(true);
    }

    pub(super) fn take_progress(&self) -> bool {
        self.progress.take()
    }

    fn store(&self, words: &[AtomicU32], pack: Pack) {
        (0..words.len()).for_each(|i| words[i].store(pack.0[i], Ordering::Relaxed));
        self.note_progress();
    }
}

// Each ordering below is the one that was requested; the kernels say what it pairs with. Weak
// accesses are relaxed atomics, so that a racing kernel is not undefined behaviour.
impl Machine for Rc<Grid> {
    /// A failed poll may cost a sleep, so look at the clock often.
    const POLLS_PER_CHECK: u32 = 4;
    const POLLS_BY_WARP: bool = true;

    // Every caller's request is of one kind, so the match folds away.
    #[inline(always)]
    unsafe fn perform(state: &ThreadState<Self>, request: Request) -> Pack {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let grid = &state.cluster.machine;
        let words = |span: Span| {
            span.check_alignment();
            let start = std::ptr::with_exposed_provenance::<AtomicU32>(span.address as usize);
            // SAFETY: the caller's promise. While kernels run, every access to it is atomic.
            unsafe { std::slice::from_raw_parts(start, span.words) }
        };
        let double_word = |span: Span| {
            span.check_alignment();
            // SAFETY: as above, and every access to such a place is of this size.
            unsafe { &*std::ptr::with_exposed_provenance::<AtomicU64>(span.address as usize) }
        };
        match request {
            Request::Load(from, Order::RelaxedU64) => {
                return Pack(bytemuck::cast([double_word(from).load(Ordering::Relaxed), 0]));
            }
            Request::Store(to, pack, Order::RelaxedU64) => {
                double_word(to).store(bytemuck::cast::<_, [u64; 2]>(pack.0)[0], Ordering::Relaxed);
                grid.note_progress();
            }
            Request::Load(from, _)
                if grid.unreadable.as_ref().is_some_and(|it| it.contains(from.address)) => {}
            Request::Load(from, order) => {
                let words = words(from);
                let order =
                    if order == Order::Acquire { Ordering::Acquire } else { Ordering::Relaxed };
                return Pack(from_fn(|i| words.get(i).map_or(0, |word| word.load(order))));
            }
            Request::FetchAdd(at, addend) => {
                return Pack([words(Span::word(at))[0].fetch_add(addend, Ordering::Relaxed); 4]);
            }
            Request::CompareAndSwap { at, expected, new } => {
                let (word, order) = (&words(Span::word(at))[0], Ordering::Relaxed);
                let (Ok(old) | Err(old)) = word.compare_exchange(expected, new, order, order);
                return Pack([old; 4]);
            }
            Request::Clock => return time(START.elapsed().as_nanos() as u64),
            Request::Store(to, pack, _) => grid.store(words(to), pack),
            Request::StoreByte(to, byte) => {
                let shift = to % 4 * 8;
                let replace = |word: u32| word & !(0xFF << shift) | u32::from(byte) << shift;
                let (word, order) = (&words(Span::word(to & !3))[0], Ordering::Relaxed);
                _ = word.fetch_update(order, order, |word| Some(replace(word)));
            }
            Request::Multicast(to, pack) => {
                let window =
                    || multicast_members(to).expect("a multicast address, bound on every rank");
                let (start, members) = grid.multicast.get_or_init(window);
                for member in members {
                    grid.store(words(Span::pack(member + (to - start))), pack);
                }
            }
            Request::Fence | Request::FenceOnGpu => fence(Ordering::AcqRel),
            Request::StoreAsync(store) => state.cluster.deliver(store),
            Request::Spin => state.suspend(Wait::Poll),
            // A stream runs one launch at a time, which dependent launch always permits.
            Request::WaitForPreviousGrid | Request::ReleaseNextGrid | Request::Prefetch(_) => {}
        }
        Pack::ZERO
    }
}
