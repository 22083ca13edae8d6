//! Single-stepped threads: each stops at every request, so that the caller picks the interleaving.

use std::cell::Cell;
use std::io;

use allfuse_kernels::abi::Pack;

use crate::block::{Machine, Passed};
use crate::request::{AsyncStore, Request};
use crate::running::{Launch, Running};
use crate::stacks::Stacks;

/// The threads of one cluster, numbered through its blocks. They never touch the host's memory.
pub struct Stepped(Running);

impl Stepped {
    /// Prepares the threads of a launch's cluster. None runs yet.
    ///
    /// # Safety
    /// The launch's arguments must be of the type that its kernel takes.
    pub unsafe fn new(launch: &Launch, cluster: u32) -> io::Result<Self> {
        thread_local!(static STACKS: Stacks = Stacks::default());
        let machine = Machine::Stepped { request: Cell::new(None), answer: Cell::new(Pack::ZERO) };
        // SAFETY: the caller's promise. No address among the arguments is dereferenced.
        STACKS.with(|stacks| unsafe { Running::start(machine, launch, cluster, stacks) }).map(Self)
    }

    /// Whether every thread has exited.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }

    /// Whether the thread has yet to start, or waits at a barrier that has opened.
    #[inline]
    pub fn can_go_on(&self, thread: usize) -> bool {
        self.0.threads[thread].can_go_on()
    }

    /// Gives a thread the answer to its request, if it made one, and runs it to its next request.
    /// Returns `None` if the thread exits or stops at a barrier instead.
    #[inline]
    pub fn resume(&mut self, thread: usize, answer: Pack) -> Option<Request> {
        let Machine::Stepped { request, answer: slot } = &self.0.cluster.machine else {
            unreachable!()
        };
        slot.set(answer);
        self.0.threads[thread].resume();
        request.take()
    }

    /// The barriers that the thread has passed so far.
    #[inline]
    pub fn passed(&self, thread: usize) -> Passed {
        self.0.cluster.passed[thread].get()
    }

    /// Completes a [`Request::StoreAsync`].
    pub fn deliver(&self, store: AsyncStore) {
        self.0.cluster.deliver(store);
    }
}
