//! The coroutines' stacks.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use corosensei::stack::StackPointer;
use memmap2::{MmapOptions, MmapRaw};

/// Several times what a kernel needs even unoptimised. Untouched pages take no memory, but they do
/// count against `ulimit -v`. The odd cache lines keep the stacks' tops out of one cache set.
const STACK_BYTES: usize = 64 * 1024 + 9 * 64;
/// Spare room below a mapping's first stack, because printing a panic's backtrace outgrows a stack.
const HEADROOM_BYTES: usize = 256 * 1024;

/// The memory of some stacks.
#[derive(Clone, Debug)]
pub struct StackMapping(Arc<MmapRaw>);

impl StackMapping {
    /// How many stacks share a mapping. With a mapping and a guard page for each stack, 72 ranks
    /// would exceed the system's limit on mappings.
    pub const STACKS: usize = 512;

    /// Maps [`Self::STACKS`] stacks.
    pub fn new() -> io::Result<Self> {
        let bytes = HEADROOM_BYTES + Self::STACKS * STACK_BYTES;
        let memory = MmapOptions::new().len(bytes).stack().no_reserve_swap().map_anon()?;
        Ok(Self(Arc::new(memory.into())))
    }
}

/// The stacks that are not in use. Clones refer to the same ones.
#[derive(Clone, Default)]
pub struct Stacks(Rc<RefCell<Vec<Stack>>>);

impl Stacks {
    /// Makes the stacks of a mapping available.
    ///
    /// # Safety
    /// The mapping must not be added anywhere else.
    pub unsafe fn add(&self, mapping: StackMapping) {
        let first = mapping.0.as_mut_ptr().expose_provenance() + HEADROOM_BYTES;
        self.0.borrow_mut().extend((0..StackMapping::STACKS).map(|index| {
            let limit = StackPointer::new(first + index * STACK_BYTES).expect("a mapping");
            Stack { limit, _memory: mapping.clone() }
        }));
    }

    pub(crate) fn take(&self) -> io::Result<Stack> {
        if self.0.borrow().is_empty() {
            // SAFETY: the mapping is new.
            unsafe { self.add(StackMapping::new()?) };
        }
        Ok(self.0.borrow_mut().pop().expect("filled above"))
    }

    pub(crate) fn give_back(&self, stack: Stack) {
        assert!(stack.has_room() || std::thread::panicking(), "a kernel has outgrown its stack");
        self.0.borrow_mut().push(stack);
    }
}

pub(crate) struct Stack {
    limit: StackPointer,
    _memory: StackMapping,
}

impl Stack {
    /// Whether the stack's far end still holds the zeros that it was mapped with.
    fn has_room(&self) -> bool {
        let end = std::ptr::with_exposed_provenance::<[u64; 64]>(self.limit.get());
        // SAFETY: that is within this stack, on which nothing runs any more.
        unsafe { *end == [0; 64] }
    }
}

// SAFETY: the memory is aligned and this stack's alone. It has no guard page, which is sound only
// because nothing runs on it but our kernels, which do not recurse and stay far below its size.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        self.limit.saturating_add(STACK_BYTES)
    }

    fn limit(&self) -> StackPointer {
        self.limit
    }
}
