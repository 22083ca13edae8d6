//! A reference to something that outlives the kernel's body.

use core::ops::Deref;

/// Unlike `&V`, a `Ref` adds no lifetime to the types that hold it. A copy of `V` would be slower:
/// the compiler moves structs in 64-bit pieces or through local memory, not field by field.
pub(crate) struct Ref<V>(*const V);

impl<V> Ref<V> {
    /// # Safety
    /// `value` must outlive every copy of the result.
    pub(crate) unsafe fn new(value: &V) -> Self {
        Self(value)
    }
}

impl<V> Clone for Ref<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Ref<V> {}

impl<V> Deref for Ref<V> {
    type Target = V;

    fn deref(&self) -> &V {
        // SAFETY: the caller of `new` promised that the value outlives this copy.
        unsafe { &*self.0 }
    }
}
