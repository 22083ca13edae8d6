//! Values that the ranks of one process find by name, for as long as any of those ranks holds them.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

static VALUES: Mutex<BTreeMap<u128, Weak<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

pub(super) fn get<T: Any + Send + Sync>(name: u128) -> Option<Arc<T>> {
    VALUES.lock().get(&name)?.upgrade()?.downcast().ok()
}

pub(super) fn get_or_insert<T: Any + Send + Sync>(
    name: u128,
    new: impl FnOnce() -> Arc<T>,
) -> Arc<T> {
    let mut values = VALUES.lock();
    values.retain(|_, value| value.strong_count() > 0);
    let value = values.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| new());
    values.insert(name, Arc::downgrade(&value));
    value.downcast().expect("values of different types have different names")
}
