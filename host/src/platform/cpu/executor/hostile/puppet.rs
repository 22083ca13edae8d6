//! Threads that stop at every request, so that whoever drives them decides what happens, and when.

use std::cell::Cell;
use std::sync::Arc;

use allfuse_kernels::catalog;
use allfuse_kernels::pack::Pack;

use super::super::Launch;
use super::super::block::Wait;
use super::super::machine::{AsyncStore, Machine, Request, Span};
use super::super::running::{Entry, Running};
use super::super::stacks::Stacks;
use super::super::thread::Place;
use super::memory::{Author, LaunchId};
use crate::platform::{Arguments, LaunchShape};

/// Passes one request at a time to the driver.
pub(super) struct Puppet {
    request: Cell<Option<Request>>,
    answer: Cell<Pack>,
}

impl Machine for Puppet {
    const POLLS_PER_CHECK: u32 = 1;
    /// A lane that goes on as soon as it can has more ways to race.
    const POLLS_BY_WARP: bool = false;

    unsafe fn perform(place: &Place<Self>, request: Request) -> Pack {
        place.cluster.machine.request.set(Some(request));
        place.suspend(Wait::Poll);
        place.cluster.machine.answer.get()
    }
}

impl Request {
    /// The words that it returns.
    pub(super) fn reads(self) -> Option<Span> {
        match self {
            Self::Load(from, _) => Some(from),
            Self::FetchAdd(at, _) => Some(Span::word(at)),
            _ => None,
        }
    }

    pub(super) fn writes(self) -> bool {
        matches!(self, Self::Store(..) | Self::Multicast(..))
    }
}

/// A launch on puppets.
#[derive(Clone)]
pub(super) struct Kernel {
    pub entry: Entry<Puppet>,
    pub shape: LaunchShape,
    /// Of the type that `entry` takes.
    pub args: Arc<dyn Arguments>,
}

impl From<Launch> for Kernel {
    fn from(Launch { program, shape, args }: Launch) -> Self {
        Self { entry: catalog::find(&program.name).expect("a kernel of the catalog"), shape, args }
    }
}

/// The threads of one cluster, numbered through its blocks.
pub(super) struct Troupe {
    running: Running<Puppet>,
    requests: Vec<Option<Request>>,
    authors: Vec<Author>,
    block_threads: usize,
}

impl Troupe {
    pub(super) fn new(kernel: &Kernel, launch: LaunchId, cluster: u32) -> Self {
        thread_local!(static STACKS: Stacks = Stacks::default());
        let LaunchShape { cluster_size, block_threads, .. } = kernel.shape;
        let puppet = Puppet { request: Cell::new(None), answer: Cell::new(Pack::ZERO) };
        let program = (kernel.entry, kernel.shape, &kernel.args);
        // SAFETY: the arguments are the kernel's own, and a puppet touches no memory.
        let running = STACKS.with(|pool| unsafe { Running::start(puppet, program, cluster, pool) });
        let author = |index| {
            let block = cluster * cluster_size + index / block_threads;
            Author::new(launch, block, index % block_threads)
        };
        let authors: Vec<_> = (0..cluster_size * block_threads).map(author).collect();
        Self {
            running: running.expect("memory for the stacks"),
            requests: vec![None; authors.len()],
            authors,
            block_threads: block_threads as usize,
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.authors.len()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.running.has_ended()
    }

    /// Whether the thread has a request, or can leave a barrier.
    pub(super) fn can_act(&self, thread: usize) -> bool {
        self.requests[thread].is_some() || self.can_leave_barrier(thread)
    }

    pub(super) fn can_leave_barrier(&self, thread: usize) -> bool {
        self.running.threads[thread].can_go_on()
    }

    /// Runs a thread to its next request, unless it exits or a barrier holds it.
    pub(super) fn request(&mut self, thread: usize) -> Option<Request> {
        if self.can_leave_barrier(thread) {
            self.resume(thread);
        }
        self.requests[thread]
    }

    /// Who makes the thread's request.
    pub(super) fn author(&self, thread: usize) -> Author {
        self.authors[thread]
    }

    pub(super) fn answer(&mut self, thread: usize, answer: Pack) {
        if let Request::Fence = self.requests[thread].expect("a request") {
            self.authors[thread].pass_fence();
        }
        self.running.cluster.machine.answer.set(answer);
        self.resume(thread);
    }

    pub(super) fn deliver(&self, store: AsyncStore) {
        self.running.cluster.deliver(store);
    }

    fn resume(&mut self, thread: usize) {
        self.running.threads[thread].resume();
        let cluster = &self.running.cluster;
        self.requests[thread] = cluster.machine.request.take();
        let block = &cluster.blocks[thread / self.block_threads];
        self.authors[thread].barriers = block.barrier.generation.get() as u16;
    }
}
