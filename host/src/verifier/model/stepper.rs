//! Single-stepped threads: each stops at every request, so that the driver decides the interleaving.

use std::cell::Cell;
use std::sync::Arc;

use allfuse_kernels::abi::{Constants, Pack};
use allfuse_kernels::collective;

use super::memory::{Issuer, LaunchId};
use crate::platform::cpu::executor::Launch;
use crate::platform::cpu::executor::block::Wait;
use crate::platform::cpu::executor::machine::{AsyncStore, Machine, Request, Span};
use crate::platform::cpu::executor::running::{Entry, Running};
use crate::platform::cpu::executor::stacks::Stacks;
use crate::platform::cpu::executor::thread::ThreadState;
use crate::platform::{Arguments, LaunchShape};

/// Passes one request at a time to the driver.
pub(crate) struct Stepper {
    request: Cell<Option<Request>>,
    answer: Cell<Pack>,
}

impl Machine for Stepper {
    const POLLS_PER_CHECK: u32 = 1;
    /// Lanes that leave a poll one by one give more interleavings than a warp that leaves together.
    const POLLS_BY_WARP: bool = false;

    unsafe fn perform(state: &ThreadState<Self>, request: Request) -> Pack {
        state.cluster.machine.request.set(Some(request));
        state.suspend(Wait::Poll);
        state.cluster.machine.answer.get()
    }
}

impl Request {
    /// The words that it returns.
    pub(crate) fn reads(self) -> Option<Span> {
        match self {
            Self::Load(from, _) => Some(from),
            Self::FetchAdd(at, _) | Self::CompareAndSwap { at, .. } => Some(Span::word(at)),
            _ => None,
        }
    }

    pub(crate) fn writes(self) -> bool {
        matches!(self, Self::Store(..) | Self::Multicast(..))
    }
}

/// A launch whose threads are single-stepped.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub entry: Entry<Stepper>,
    pub constants: Constants,
    pub shape: LaunchShape,
    /// The SMs that each cluster takes. The admission kernel's one warp fits beside any block.
    pub cluster_sms: u32,
    /// Of the type that `entry` takes.
    pub args: Arc<dyn Arguments>,
}

impl From<Launch> for Kernel {
    fn from(Launch { program, shape, args }: Launch) -> Self {
        Self {
            entry: collective::find(&program.name).expect("a kernel of the table"),
            constants: program.constants,
            shape,
            cluster_sms: if &*program.name == collective::ADMISSION {
                0
            } else {
                shape.cluster_size
            },
            args,
        }
    }
}

/// The threads of one cluster, numbered through its blocks.
pub(crate) struct SteppedCluster {
    running: Running<Stepper>,
    requests: Vec<Option<Request>>,
    issuers: Vec<Issuer>,
    block_threads: usize,
}

impl SteppedCluster {
    pub(crate) fn new(kernel: &Kernel, launch: LaunchId, cluster: u32) -> Self {
        thread_local!(static STACKS: Stacks = Stacks::default());
        let LaunchShape { cluster_size, block_threads, .. } = kernel.shape;
        let stepper = Stepper { request: Cell::new(None), answer: Cell::new(Pack::ZERO) };
        let program = (kernel.entry, kernel.constants, kernel.shape, &kernel.args);
        // SAFETY: the arguments are the kernel's own, and a stepper touches no memory.
        let running =
            STACKS.with(|pool| unsafe { Running::start(stepper, program, cluster, pool) });
        let issuer = |index| {
            let block = cluster * cluster_size + index / block_threads;
            Issuer::new(launch, block, index % block_threads)
        };
        let issuers: Vec<_> = (0..cluster_size * block_threads).map(issuer).collect();
        Self {
            running: running.expect("memory for the stacks"),
            requests: vec![None; issuers.len()],
            issuers,
            block_threads: block_threads as usize,
        }
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.issuers.len()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.running.has_ended()
    }

    /// Whether the thread has a request, or can leave a barrier.
    pub(crate) fn can_act(&self, thread: usize) -> bool {
        self.requests[thread].is_some() || self.can_leave_barrier(thread)
    }

    pub(crate) fn can_leave_barrier(&self, thread: usize) -> bool {
        self.running.threads[thread].can_go_on()
    }

    /// Runs a thread to its next request, unless it exits or a barrier holds it.
    pub(crate) fn request(&mut self, thread: usize) -> Option<Request> {
        if self.can_leave_barrier(thread) {
            self.resume(thread);
        }
        self.requests[thread]
    }

    /// Who makes the thread's request.
    pub(crate) fn issuer(&self, thread: usize) -> Issuer {
        self.issuers[thread]
    }

    pub(crate) fn answer(&mut self, thread: usize, answer: Pack) {
        if let Request::Fence = self.requests[thread].expect("a request") {
            self.issuers[thread].pass_fence();
        }
        self.running.cluster.machine.answer.set(answer);
        self.resume(thread);
    }

    pub(crate) fn deliver(&self, store: AsyncStore) {
        self.running.cluster.deliver(store);
    }

    fn resume(&mut self, thread: usize) {
        self.running.threads[thread].resume();
        let cluster = &self.running.cluster;
        self.requests[thread] = cluster.machine.request.take();
        let block = &cluster.blocks[thread / self.block_threads];
        self.issuers[thread].passed = block.passed[thread % self.block_threads].get();
    }
}
