//! Single-stepped threads: each stops at every request, so that the driver decides the interleaving.

use allfuse_emulator::{AsyncStore, Launch, Request, Stepped};
use allfuse_kernels::abi::Pack;

use super::memory::{Issuer, LaunchId};

/// A launch whose threads are single-stepped.
#[derive(Clone)]
pub struct Kernel {
    /// The arguments must be of the type that the entry point takes.
    pub launch: Launch,
    /// Whether the launch may start as soon as the previous launch releases it.
    pub pdl: bool,
    /// The SMs that each cluster takes. The admission kernel's one warp fits beside any block.
    pub cluster_sms: u32,
}

/// The threads of one cluster, numbered through its blocks.
pub struct SteppedCluster {
    threads: Stepped,
    requests: Vec<Option<Request>>,
    issuers: Vec<Issuer>,
}

impl SteppedCluster {
    pub fn new(kernel: &Kernel, launch: LaunchId, cluster: u32) -> Self {
        let Launch { cluster_size, block_threads, .. } = kernel.launch;
        // SAFETY: the arguments are the kernel's own.
        let threads = unsafe { Stepped::new(&kernel.launch, cluster) };
        let issuer = |index| {
            let block = cluster * cluster_size + index / block_threads;
            Issuer::new(launch, block, index % block_threads)
        };
        let issuers: Vec<_> = (0..cluster_size * block_threads).map(issuer).collect();
        let threads = threads.expect("memory for the stacks");
        Self { threads, requests: vec![None; issuers.len()], issuers }
    }

    pub fn thread_count(&self) -> usize {
        self.issuers.len()
    }

    pub fn has_ended(&self) -> bool {
        self.threads.has_ended()
    }

    /// Whether the thread has a request, or can leave a barrier.
    pub fn can_act(&self, thread: usize) -> bool {
        self.requests[thread].is_some() || self.can_leave_barrier(thread)
    }

    pub fn can_leave_barrier(&self, thread: usize) -> bool {
        self.threads.can_go_on(thread)
    }

    /// Runs a thread to its next request, unless it exits or a barrier holds it.
    pub fn request(&mut self, thread: usize) -> Option<Request> {
        if self.can_leave_barrier(thread) {
            self.resume(thread, Pack::ZERO);
        }
        self.requests[thread]
    }

    /// The thread's identity and progress, by which the memory model orders its request.
    pub fn issuer(&self, thread: usize) -> Issuer {
        self.issuers[thread]
    }

    pub fn answer(&mut self, thread: usize, answer: Pack) {
        if let Request::Fence = self.requests[thread].expect("a request") {
            self.issuers[thread].pass_fence();
        }
        self.resume(thread, answer);
    }

    pub fn deliver(&self, store: AsyncStore) {
        self.threads.deliver(store);
    }

    fn resume(&mut self, thread: usize, answer: Pack) {
        self.requests[thread] = self.threads.resume(thread, answer);
        self.issuers[thread].passed = self.threads.passed(thread);
    }
}
