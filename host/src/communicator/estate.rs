//! What outlives a communicator for as long as one of its graphs or registered buffers does.

use parking_lot::Mutex;

use crate::platform::Shared;

#[derive(Default)]
pub(super) struct Estate(Mutex<Vec<Shared>>);

impl Estate {
    pub(super) fn keep(&self, part: Shared) {
        self.0.lock().push(part);
    }
}
