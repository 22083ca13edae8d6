//! The exhaustive search copies and hashes a memory for every transition, though each changes only a
//! few locations. So the copies share what is unchanged, and its hash.

use std::cell::OnceCell;
use std::ops::Deref;
use std::rc::Rc;

/// A value that is copied only when it is changed, and that remembers its hash.
#[derive(Clone, Default)]
pub(super) struct Shared<T>(Rc<(T, OnceCell<u64>)>);

impl<T: Clone> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Rc::new((value, OnceCell::new())))
    }

    pub(super) fn edit(&mut self) -> &mut T {
        let (value, hash) = Rc::make_mut(&mut self.0);
        hash.take();
        value
    }

    /// `hash` must be the same function every time.
    pub(super) fn hash_by(&self, hash: impl FnOnce(&T) -> u64) -> u64 {
        *self.0.1.get_or_init(|| hash(self))
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.0
    }
}
