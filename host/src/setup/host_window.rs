//! A window in host memory: rank 0 allocates all of it, and each rank maps it and pins it.
//!
//! The driver's own shareable host memory, from `cuMemCreate`, would not do. It needs NUMA system
//! calls that containers forbid, and before CUDA 13 it can fail on GPUs without peer access.

use std::sync::Arc;

use parking_lot::Mutex;

use super::placement::{Attached, Placement, Trial, round_up};
use super::transport::check_host_memory;
use super::{Broadcast, Group, handles, per_process};
use crate::Result;
use crate::platform::memfd::{self, Memfd};
use crate::platform::sharing::{HandleKind, Held, Sharing, Window};

pub(super) struct HostWindow {
    /// `None` while suspended.
    views: Option<Arc<Views>>,
    sharing: Arc<dyn Sharing>,
    stride: usize,
    addresses: Arc<Held<u64>>,
    communicator: u128,
}

/// One rank's access to the memory. The fields are in the order in which they must be released.
pub(crate) struct View {
    pinned: Held<()>,
    mapping: Held<()>,
    _addresses: Arc<Held<u64>>,
    bytes: usize,
    /// Whether a drop should put off unpinning, which waits for other communicators' kernels.
    may_linger: bool,
}

/// The views of dropped communicators that are still pinned.
static LINGERING: Mutex<Vec<View>> = Mutex::new(Vec::new());

/// Hands over the lingering views once they exceed 512 MiB. Dropping one unpins it.
pub(crate) fn take_overdue_views() -> Option<Vec<View>> {
    let mut lingering = LINGERING.lock();
    let bytes: usize = lingering.iter().map(|view| view.bytes).sum();
    (bytes > 512 << 20).then(|| std::mem::take(&mut *lingering))
}

/// The views of one process's ranks, which the last of them to let go releases.
///
/// Unpinning waits for every kernel of the context. If a rank unpinned while a peer's kernel was
/// waiting for that rank, both would hang until the peer's deadline.
#[derive(Default)]
struct Views(Mutex<Vec<View>>);

impl Drop for Views {
    fn drop(&mut self) {
        LINGERING.lock().extend(self.0.get_mut().extract_if(.., |view| view.may_linger));
    }
}

impl HostWindow {
    pub(super) fn reserve(
        sharing: &Arc<dyn Sharing>,
        group: &mut Group,
        bytes: usize,
        communicator: u128,
    ) -> Result<Self> {
        let stride = round_up(bytes, memfd::GRANULARITY, group.world_size())?;
        let reserved = memfd::reserve(stride * group.world_size());
        let addresses = Arc::new(group.confirm("reserving addresses", reserved)?);
        Ok(Self { views: None, sharing: Arc::clone(sharing), stride, addresses, communicator })
    }

    fn map_and_pin(&self, group: &mut Group, kind: HandleKind) -> Result<View> {
        let (address, bytes) = (self.addresses.get(), self.stride * group.world_size());
        let created = (group.rank() == 0).then(|| memfd::allocate(bytes)).transpose();
        let created = group.confirm("allocating host memory", created)?.map(Arc::new);
        let memory = handles::share_from_rank_0(&Memfd, group, kind, created)?;
        // SAFETY: the range is our reservation, which the view keeps, and only kernels use it. No
        // earlier view is left: each rank let go of its own before the exchanges above.
        let view = unsafe {
            memfd::map(&memory, address, bytes).and_then(|mapping| {
                memfd::keep_from_children(address, bytes)?;
                let pinned = self.sharing.pin(address, bytes)?;
                let may_linger = self.sharing.waits_to_unpin();
                let _addresses = Arc::clone(&self.addresses);
                Ok(View { pinned, mapping, _addresses, bytes, may_linger })
            })
        };
        group.confirm("pinning host memory", view)
    }
}

impl Placement for HostWindow {
    fn attach(&mut self, trial: &mut Trial) -> Result<Option<Attached>> {
        let handles = trial.policy.host_handles(trial.ranks);
        let (base, stride) = (self.addresses.get(), self.stride as u64);
        let window = Window { base, stride, multicast: None };
        let tested = check_host_memory(trial.ranks)
            .and_then(|()| handles.spans(trial.ranks))
            .and_then(|()| self.map_and_pin(trial.group, handles))
            .and_then(|view| match trial.test(window) {
                Ok(()) => Ok(view),
                Err(error) => {
                    trial.discard(view);
                    Err(error)
                }
            });
        let option = format!("host memory over {handles}");
        let Some(view) = trial.declined.note(option, tested)? else { return Ok(None) };
        let views = per_process::get_or_insert(self.communicator, Arc::<Views>::default);
        views.0.lock().push(view);
        self.views = Some(views);
        Ok(Some(Attached { window, handles, broadcast: Broadcast::Unicast }))
    }

    fn is_attached(&self) -> bool {
        self.views.is_some()
    }

    /// After the first failure the other views are dropped, which only logs their failures.
    fn release(&mut self) -> Result<()> {
        let Some(views) = self.views.take().and_then(Arc::into_inner) else { return Ok(()) };
        let release = |view: View| view.pinned.release().and(view.mapping.release());
        let views = std::mem::take(&mut *views.0.lock());
        views.into_iter().try_for_each(release)
    }
}
