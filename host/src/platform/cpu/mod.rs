//! The CPU back end: the same kernels, each GPU thread a coroutine.
