//! Global memory and the clock of the ordinary machine, which are the host's own.

use std::array::from_fn;
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Instant;

use allfuse_kernels::abi::{Address, Pack};

use crate::request::{Order, Request, Span, pack_of, u64_of};

/// The addresses that do not behave as the host's ordinary memory.
pub struct Host {
    /// Finds the start of the multicast window around an address, and the start of each member's.
    pub multicast_members: fn(Address) -> Option<(Address, Vec<Address>)>,
    /// Says which loads return zeros, to emulate a defect.
    pub is_unreadable: Option<Box<dyn Fn(Address) -> bool>>,
}

/// Words of global memory, and the values that were read from them.
#[derive(Default)]
pub(crate) struct Readings(Vec<(Span, Pack)>);

impl Readings {
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Whether there are readings, and reading again would give the same values.
    ///
    /// # Safety
    /// The launch that made them must still be running.
    pub(crate) unsafe fn are_unchanged(&self) -> bool {
        // SAFETY: the launch has read these words. Relaxed: a warp that wakes reads them again.
        let is_unchanged = |&(span, seen): &_| unsafe { load(span, Ordering::Relaxed) } == seen;
        !self.0.is_empty() && self.0.iter().all(is_unchanged)
    }
}

/// # Safety
/// The span must be valid memory, to which every access is atomic while kernels run.
#[inline(always)]
unsafe fn words<'a>(span: Span) -> &'a [AtomicU32] {
    span.check_alignment();
    let start = std::ptr::with_exposed_provenance(span.address as usize);
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, span.words) }
}

/// # Safety
/// As for [`words`].
#[inline(always)]
unsafe fn load(span: Span, order: Ordering) -> Pack {
    // SAFETY: the caller's promise.
    let words = unsafe { words(span) };
    Pack(from_fn(|i| words.get(i).map_or(0, |word| word.load(order))))
}

/// What the threads of a launch share.
pub(crate) struct Grid {
    host: Host,
    /// Whether any thread has got further in this pass over the warps.
    pub progress: Cell<bool>,
    /// What the warp that is running has read with strong accesses.
    pub readings: RefCell<Readings>,
    /// The result of [`Host::multicast_members`], which is the same throughout a launch.
    multicast: OnceCell<(Address, Vec<Address>)>,
}

impl Grid {
    pub(crate) fn new(host: Host) -> Self {
        let (progress, readings, multicast) = Default::default();
        Self { host, progress, readings, multicast }
    }

    fn store(&self, words: &[AtomicU32], pack: Pack) {
        (0..words.len()).for_each(|i| words[i].store(pack.0[i], Ordering::Relaxed));
        self.progress.set(true);
    }

    /// Each ordering below is the one that was requested; the kernels say what it pairs with. Weak
    /// accesses are relaxed atomics, so that a racing kernel is not undefined behaviour.
    ///
    /// # Safety
    /// As for the method of `Thread` that makes the request.
    // Every caller's request is of one kind, so the match folds away.
    #[inline(always)]
    pub(crate) unsafe fn perform(&self, request: Request) -> Pack {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        // SAFETY: the caller's promise.
        let words = |span| unsafe { words(span) };
        let double_word = |span: Span| {
            span.check_alignment();
            // SAFETY: as above, and every access to these 8 bytes is a 64-bit one.
            unsafe { &*std::ptr::with_exposed_provenance::<AtomicU64>(span.address as usize) }
        };
        match request {
            Request::Load(from, Order::RelaxedU64) => {
                return pack_of(double_word(from).load(Ordering::Relaxed));
            }
            Request::Store(to, pack, Order::RelaxedU64) => {
                double_word(to).store(u64_of(pack), Ordering::Relaxed);
                self.progress.set(true);
            }
            Request::Load(from, _)
                if self.host.is_unreadable.as_ref().is_some_and(|test| test(from.address)) => {}
            Request::Load(from, order) => {
                let ordering =
                    if order == Order::Acquire { Ordering::Acquire } else { Ordering::Relaxed };
                // SAFETY: the caller's promise.
                let pack = unsafe { load(from, ordering) };
                if order != Order::Weak {
                    self.readings.borrow_mut().0.push((from, pack));
                }
                return pack;
            }
            Request::Increment(at) => {
                return Pack([words(Span::word(at))[0].fetch_add(1, Ordering::Relaxed); 4]);
            }
            Request::CompareAndSwap { at, expected, new } => {
                let (word, order) = (&words(Span::word(at))[0], Ordering::Relaxed);
                let (Ok(old) | Err(old)) = word.compare_exchange(expected, new, order, order);
                self.readings.borrow_mut().0.push((Span::word(at), Pack([old, 0, 0, 0])));
                return Pack([old; 4]);
            }
            Request::Clock => return pack_of(START.elapsed().as_nanos() as u64),
            Request::Store(to, pack, _) => self.store(words(to), pack),
            Request::StoreByte(to, byte) => {
                let shift = to % 4 * 8;
                let replace = |word: u32| word & !(0xFF << shift) | u32::from(byte) << shift;
                let (word, order) = (&words(Span::word(to & !3))[0], Ordering::Relaxed);
                _ = word.fetch_update(order, order, |word| Some(replace(word)));
            }
            Request::Multicast(to, pack) => {
                let window = || {
                    (self.host.multicast_members)(to)
                        .expect("a multicast address, bound on every rank")
                };
                let (start, members) = self.multicast.get_or_init(window);
                for member in members {
                    self.store(words(Span::pack(member + (to - start))), pack);
                }
            }
            Request::Fence | Request::FenceOnGpu => fence(Ordering::AcqRel),
            Request::StoreAsync(_) | Request::Spin => unreachable!("the thread handles these"),
            // A stream runs one launch at a time, which dependent launch always permits.
            Request::WaitForPreviousGrid | Request::ReleaseNextGrid | Request::Prefetch(_) => {}
        }
        Pack::ZERO
    }
}
