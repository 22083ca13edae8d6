//! A GPU thread as a coroutine.

use std::rc::Rc;
use std::sync::Arc;

use allfuse_kernels::abi::Constants;
use corosensei::{Coroutine, CoroutineResult};

use crate::block::{Cluster, Machine, Wait};
use crate::stacks::{Stack, Stacks};
use crate::thread::Emulated;

/// A kernel, compiled for the CPU.
pub type Entry = allfuse_kernels::collective::Entry<Emulated>;

/// A kernel with its arguments and the shape of its grid.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub entry: Entry,
    /// The values that the loader would write into the kernel's PTX.
    pub constants: Constants,
    /// The number of clusters.
    pub clusters: u32,
    /// The number of blocks in a cluster.
    pub cluster_size: u32,
    /// The number of threads in a block.
    pub block_threads: u32,
    /// The kernel's one parameter.
    pub args: Arc<dyn Send + Sync>,
}

/// The threads of a resident cluster, in the order of their blocks.
pub(crate) struct Running {
    pub threads: Vec<Thread>,
    /// The threads point into the cluster and the arguments.
    pub cluster: Rc<Cluster>,
    _args: Arc<dyn Send + Sync>,
    stacks: Stacks,
}

impl Running {
    /// Prepares the threads of the cluster with this index. None runs yet.
    ///
    /// # Safety
    /// The arguments must be this kernel's, and valid on this machine for as long as it runs.
    pub(crate) unsafe fn start(
        machine: Machine,
        launch: &Launch,
        index: u32,
        stacks: &Stacks,
    ) -> std::io::Result<Self> {
        let Launch { entry, constants, cluster_size, block_threads, ref args, .. } = *launch;
        let cluster = Rc::new(Cluster::new(machine, constants, index, cluster_size, block_threads));
        let (shared, arguments) = (Rc::as_ptr(&cluster), Arc::as_ptr(args).cast::<()>());
        let start = |index| {
            let coroutine = Coroutine::with_stack(stacks.take()?, move |yielder, ()| {
                // SAFETY: `Running` keeps the cluster and the arguments for as long as its threads, and
                // a kernel stores its thread nowhere. The rest is the caller's promise.
                unsafe {
                    Emulated::run(yielder, &*shared, index, |thread| entry(thread, arguments))
                }
            });
            Ok(Thread { coroutine, wait: Some(Wait::Nothing) })
        };
        let threads = (0..cluster_size * block_threads).map(start);
        let threads = threads.collect::<std::io::Result<_>>()?;
        Ok(Self { threads, cluster, _args: Arc::clone(args), stacks: stacks.clone() })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.threads.iter().all(|thread| thread.wait.is_none())
    }
}

impl Drop for Running {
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
    /// `None` once the thread has exited.
    pub wait: Option<Wait>,
}

impl Thread {
    /// Runs the thread until it waits or exits.
    pub(crate) fn resume(&mut self) {
        self.wait = match self.coroutine.resume(()) {
            CoroutineResult::Yield(wait) => Some(wait),
            CoroutineResult::Return(()) => None,
        };
    }

    #[inline]
    pub(crate) fn can_go_on(&self) -> bool {
        self.wait.is_some_and(Wait::is_over)
    }

    pub(crate) fn is_polling(&self) -> bool {
        matches!(self.wait, Some(Wait::Poll))
    }
}
