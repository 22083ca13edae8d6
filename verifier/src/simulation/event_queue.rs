//! The pending events, and the virtual clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Events in the order of their times, and then of their scheduling.
pub(super) struct EventQueue<E> {
    now_ns: u64,
    due: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<E>,
}

impl<E: Copy> EventQueue<E> {
    pub(super) fn new() -> Self {
        Self { now_ns: 0, due: BinaryHeap::new(), events: Vec::new() }
    }

    pub(super) fn now_ns(&self) -> u64 {
        self.now_ns
    }

    pub(super) fn schedule(&mut self, delay_ns: u64, event: E) {
        self.due.push(Reverse((self.now_ns + delay_ns, self.events.len())));
        self.events.push(event);
    }

    /// Moves the clock to the next event.
    pub(super) fn advance(&mut self) -> Option<E> {
        let Reverse((time_ns, index)) = self.due.pop()?;
        self.now_ns = time_ns;
        Some(self.events[index])
    }
}
