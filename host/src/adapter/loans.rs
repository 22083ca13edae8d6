//! Another library's tensors as operands, for as long as it takes to launch on them.

use std::cell::RefCell;
use std::marker::PhantomData;

use bumpalo::Bump;

use crate::typed::DeviceSlice;
use crate::{Backend, DeviceAddress, Result, Stream};

/// The tensors that are lent to calls on one stream, and a `Guard` for each.
///
/// Dropping the loans drops the guards, after those calls have been launched. On the emulator,
/// whose tensors are host memory that no stream orders, the drop first waits for the calls.
///
/// A loan is always a reference into this struct. So users cannot make a shared loan an output,
/// cannot keep a guard from being dropped, and cannot swap a loan for one that lives longer:
///
/// ```compile_fail,E0597
/// # use allfuse::{Stream, adapter::Loans, typed::DeviceSlice};
/// fn escape(stream: &Stream) -> usize {
///     let outer = Loans::<()>::new(stream);
///     let kept = outer.foreign::<f32>(0);
///     {
///         let inner = Loans::<()>::new(stream);
///         std::mem::swap(kept, inner.foreign(1));
///     }
///     kept.element_count()
/// }
/// ```
pub struct Loans<'a, Guard> {
    stream: &'a Stream,
    arena: Bump,
    guards: RefCell<Vec<Guard>>,
}

#[allow(clippy::mut_from_ref, reason = "each loan is new")]
impl<'a, Guard> Loans<'a, Guard> {
    /// An empty set of loans for calls on `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, arena: Bump::new(), guards: RefCell::default() }
    }

    /// The only stream on which calls accept these loans.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Lends the `len` elements at `address`.
    ///
    /// # Safety
    /// The elements must meet the contract of [`DeviceSlice`] for this stream, given that `guard`
    /// is dropped with `self`. So `self` must be dropped, not forgotten. If the elements may only
    /// be read, hand the loan on as a shared reference.
    pub unsafe fn lend<T>(
        &self,
        address: DeviceAddress,
        len: usize,
        guard: Guard,
    ) -> &mut Loan<'_, T> {
        self.guards.borrow_mut().push(guard);
        self.arena.alloc(Loan { address, len, stream: Some(self.stream), element: PhantomData })
    }

    /// Stands for a tensor that the stream cannot use. A call refuses it by name, with
    /// [`Error::OtherStream`](crate::Error::OtherStream).
    pub fn foreign<T>(&self, len: usize) -> &mut Loan<'_, T> {
        self.arena.alloc(Loan { address: 0, len, stream: None, element: PhantomData })
    }

    /// Ends the loans as a drop does, but reports a failure of the emulator.
    pub fn end(self) -> Result<()> {
        self.wait_for_emulator()
    }

    fn wait_for_emulator(&self) -> Result<()> {
        let platform = &self.stream.device.0;
        // Wait for the device, since another thread's capture can cut a stream's wait short.
        if platform.backend() == Backend::Cpu { platform.synchronize() } else { Ok(()) }
    }
}

impl<Guard> Drop for Loans<'_, Guard> {
    fn drop(&mut self) {
        // The error can be ignored: a stream that has failed touches no tensor again.
        _ = self.wait_for_emulator();
    }
}

/// A tensor of another library, as an operand of a [`typed`](crate::typed) call.
#[derive(Debug)]
pub struct Loan<'a, T> {
    address: DeviceAddress,
    len: usize,
    stream: Option<&'a Stream>,
    /// The pointer keeps a loan on its thread, since each thread has its own per-thread stream.
    element: PhantomData<*mut T>,
}

// SAFETY: the caller of `Loans::lend` has promised this, and a foreign loan belongs to no stream.
unsafe impl<T> DeviceSlice<T> for Loan<'_, T> {
    fn address(&self) -> DeviceAddress {
        self.address
    }

    fn element_count(&self) -> usize {
        self.len
    }

    fn belongs_to(&self, stream: &Stream) -> bool {
        self.stream == Some(stream)
    }
}
