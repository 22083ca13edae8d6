//! A GPU thread as a coroutine.

use std::rc::Rc;
use std::sync::Arc;

use allfuse_kernels::abi::Constants;
use corosensei::{Coroutine, CoroutineResult};

use super::block::{Cluster, Wait};
use super::machine::Machine;
use super::stacks::{Stack, Stacks};
use super::thread::{Emulated, ThreadState};
use crate::platform::{Arguments, LaunchShape};

pub(crate) type Entry<M> = allfuse_kernels::collective::Entry<Emulated<M>>;

/// The threads of a resident cluster, in the order of their blocks.
pub(crate) struct Running<M> {
    pub threads: Vec<Thread>,
    #[cfg_attr(not(test), expect(dead_code, reason = "the threads point into it"))]
    pub cluster: Rc<Cluster<M>>,
    _args: Arc<dyn Arguments>,
    stacks: Stacks,
}

impl<M: Machine> Running<M> {
    /// Readies the threads. None runs yet.
    ///
    /// # Safety
    /// The arguments must be this kernel's, and valid on this machine for as long as it runs.
    pub(crate) unsafe fn start(
        machine: M,
        (entry, constants, shape, args): (Entry<M>, Constants, LaunchShape, &Arc<dyn Arguments>),
        index: u32,
        stacks: &Stacks,
    ) -> std::io::Result<Self> {
        let cluster = Rc::new(Cluster::new(machine, constants, index, shape));
        let (shared, arguments) = (Rc::as_ptr(&cluster), args.as_ref().as_ptr());
        let start = |index| {
            let (block, thread_idx) = (index / shape.block_threads, index % shape.block_threads);
            let coroutine = Coroutine::with_stack(stacks.take()?, move |yielder, ()| {
                // SAFETY: `Running` keeps the cluster for as long as its threads.
                let state = ThreadState::new(yielder, unsafe { &*shared }, block, thread_idx);
                // SAFETY: `state` and the arguments outlive the kernel; the caller's promise.
                unsafe { entry(Emulated::new(&state), arguments) };
                state.exit();
            });
            Ok(Thread { coroutine, wait: Some(Wait::Nothing) })
        };
        let threads = (0..shape.cluster_size * shape.block_threads).map(start);
        let threads = threads.collect::<std::io::Result<_>>()?;
        Ok(Self { threads, cluster, _args: Arc::clone(args), stacks: stacks.clone() })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.threads.iter().all(|thread| thread.wait.is_none())
    }
}

impl<M> Drop for Running<M> {
    fn drop(&mut self) {
        for Thread { mut coroutine, .. } in self.threads.drain(..) {
            // SAFETY: nothing on a kernel's stack has a destructor, or is pointed at from outside.
            unsafe { coroutine.force_reset() };
            self.stacks.give_back(coroutine.into_stack());
        }
    }
}

pub(crate) struct Thread {
    coroutine: Coroutine<(), Wait, (), Stack>,
    /// `None` once it has exited.
    pub wait: Option<Wait>,
}

impl Thread {
    /// Runs it until it waits or exits.
    pub(crate) fn resume(&mut self) {
        self.wait = match self.coroutine.resume(()) {
            CoroutineResult::Yield(wait) => Some(wait),
            CoroutineResult::Return(()) => None,
        };
    }

    pub(crate) fn can_go_on(&self) -> bool {
        self.wait.is_some_and(Wait::is_over)
    }

    pub(super) fn is_polling(&self) -> bool {
        matches!(self.wait, Some(Wait::Poll))
    }
}
