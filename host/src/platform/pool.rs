//! A communicator's small allocations, which its context keeps for the next one.
//!
//! Freeing them would wait for every kernel of the context, those of other communicators included.

use std::sync::Arc;

use parking_lot::Mutex;

use super::sharing::Held;
use super::{Memory, Platform};
use crate::Result;

/// Where an allocation lies, and its size in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    Device(usize),
    Host(usize),
}

type Spares = Mutex<Vec<(Class, Box<dyn Memory>)>>;

/// The allocations of a context that are not in use.
#[derive(Default)]
pub(crate) struct Pool(Arc<Spares>);

impl Pool {
    /// Memory with unspecified contents, which returns to the platform's pool on drop.
    pub(crate) fn take(platform: &dyn Platform, class: Class) -> Result<Box<dyn Memory>> {
        let pool = &platform.pool().0;
        let spare = pool.lock().extract_if(.., |(spare, _)| *spare == class).next();
        let memory = match spare {
            Some((_, memory)) => memory,
            None => platform.allocate_for_pool(class)?,
        };
        let (address, pool) = (memory.address(), Arc::downgrade(pool));
        Ok(Box::new(Held::infallible(address, move || {
            if let Some(pool) = pool.upgrade() {
                pool.lock().push((class, memory));
            }
        })))
    }
}

#[cfg(test)]
mod tests {
    use crate::{Communicator, Config, CpuOptions, DType, Device};

    #[test]
    fn one_communicator_after_another_uses_the_same_allocations() {
        let device = [Device::cpu(CpuOptions::new())];
        let spares = || device[0].0.pool().0.lock().len();
        for _ in 0..2 {
            let ranks = Communicator::connect_all(&Config::new(DType::F32), &device).unwrap();
            assert_eq!(spares(), 0);
            drop(ranks);
            assert_eq!(spares(), 3, "the private memory, the host's page and the self-test's");
        }
    }
}
