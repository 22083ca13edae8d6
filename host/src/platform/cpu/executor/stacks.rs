//! The coroutines' stacks.

use std::rc::Rc;

use corosensei::stack::StackPointer;
use memmap2::{MmapOptions, MmapRaw};

/// Many times what a kernel needs even unoptimised; untouched pages cost nothing. The odd cache
/// lines keep the stacks' tops out of one cache set.
const STACK_BYTES: usize = 256 * 1024 + 9 * 64;

/// One mapping for all. With a guard page each, 72 ranks would exceed the system's limit on the
/// number of mappings.
#[derive(Default)]
pub(super) struct Stacks(Option<Rc<MmapRaw>>);

impl Stacks {
    pub(super) fn take(&mut self, count: usize) -> std::io::Result<impl Iterator<Item = Stack>> {
        let bytes = count * STACK_BYTES;
        let memory = match self.0.take() {
            Some(memory) if memory.len() >= bytes && Rc::strong_count(&memory) == 1 => memory,
            _ => {
                Rc::new(MmapOptions::new().len(bytes).stack().no_reserve_swap().map_anon()?.into())
            }
        };
        let memory = &*self.0.insert(memory);
        Ok((0..count).map(|index| {
            let limit = memory.as_mut_ptr().expose_provenance() + index * STACK_BYTES;
            Stack {
                limit: StackPointer::new(limit).expect("a mapping"),
                _memory: Rc::clone(memory),
            }
        }))
    }
}

pub(super) struct Stack {
    limit: StackPointer,
    _memory: Rc<MmapRaw>,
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
