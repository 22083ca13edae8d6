//! A window on the GPUs: each rank allocates its own memory, and maps every peer's.

use std::sync::Arc;

use super::multicast::{self, Multicast};
use super::placement::{Attached, Placement, Trial, round_up};
use super::{Broadcast, handles};
use crate::platform::sharing::{HandleKind, Held, Memory, Sharing, Window};
use crate::{Arch, Error, Result};

pub(super) struct PeerWindow {
    /// `None` while suspended. Declared before the addresses, so that it is released first.
    backing: Option<Backing>,
    sharing: Arc<dyn Sharing>,
    stride: usize,
    unicast: Held<u64>,
    multicast: Option<Held<u64>>,
}

/// The memory behind the addresses. The fields are in the order in which they must be released.
struct Backing {
    multicast: Option<Multicast>,
    mappings: Vec<Held<()>>,
    own: Arc<Memory>,
}

impl PeerWindow {
    pub(super) fn reserve(
        sharing: &Arc<dyn Sharing>,
        trial: &mut Trial,
        bytes: usize,
        arch: Arch,
    ) -> Result<Self> {
        let Trial { group, ranks, policy, declined, .. } = trial;
        let world_size = group.world_size();
        let granularities = group.exchange("asking for the page size", sharing.granularity())?;
        let granularity = granularities.into_iter().fold(1, usize::max);
        let bytes = round_up(bytes, granularity, world_size)?;

        let mut for_multicast = None;
        if policy.broadcasts(world_size).contains(&Broadcast::Multicast) {
            let asked = multicast::granularity(&**sharing, group, ranks, bytes, arch);
            for_multicast = declined.note(Broadcast::Multicast, asked)?;
        }
        // Both granularities are powers of two, so the larger is a multiple of the smaller.
        let granularity = granularity.max(for_multicast.unwrap_or(1));
        let stride = round_up(bytes, granularity, world_size)?;

        let reserved = sharing.reserve(stride * world_size, granularity).and_then(|unicast| {
            Ok((unicast, for_multicast.map(|_| sharing.reserve(stride, granularity)).transpose()?))
        });
        let (unicast, multicast) = trial.confirm_room("reserving addresses", reserved)?;
        Ok(Self { backing: None, sharing: Arc::clone(sharing), stride, unicast, multicast })
    }

    fn window(&self, broadcast: Broadcast) -> Window {
        let multicast = self.multicast.as_ref().filter(|_| broadcast == Broadcast::Multicast);
        let (base, stride) = (self.unicast.get(), self.stride as u64);
        Window { base, stride, multicast: multicast.map(Held::get) }
    }

    /// Allocates this rank's memory, and maps it and every peer's.
    fn map_all(&self, trial: &mut Trial, kind: HandleKind) -> Result<Backing> {
        let Self { sharing, stride, .. } = self;
        let own =
            Arc::new(trial.confirm_room("allocating memory", sharing.allocate(*stride, kind))?);
        let group = &mut *trial.group;
        let mut mappings = Vec::new();
        let mut map = |rank: usize, memory: Arc<Memory>| {
            let address = self.unicast.get() + (rank * stride) as u64;
            // SAFETY: each rank's range in our reservation is mapped once, while no other
            // `Backing` exists, and the backing is dropped first.
            mappings.push(unsafe { sharing.map(&memory, address, *stride) }?);
            Ok(())
        };
        let mapped = map(group.rank(), Arc::clone(&own));
        group.confirm("mapping its own memory", mapped)?;
        handles::share(&**sharing, group, kind, Some(&own), &mut map)?;
        Ok(Backing { multicast: None, mappings, own })
    }

    /// Attaches the multicast object, if the window has one, and runs the self-test.
    fn test(
        &self,
        trial: &mut Trial,
        kind: HandleKind,
        own: &Arc<Memory>,
        window: Window,
    ) -> Result<Option<Multicast>> {
        // SAFETY: the address is our reservation of one stride, and `Backing` drops the multicast
        // mapping before the members'.
        let attach = |address| unsafe {
            Multicast::attach(&*self.sharing, trial.group, kind, own, window, address)
        };
        let multicast = window.multicast.map(attach).transpose()?;
        let Err(error) = trial.test(window) else { return Ok(multicast) };
        // Every rank gets this error after its self-test, so only a hung kernel still runs.
        if let (Error::Setup { .. }, Some(multicast)) = (&error, &multicast) {
            multicast.bindings.note_all_stopped();
        }
        trial.discard(multicast);
        Err(error)
    }
}

impl Placement for PeerWindow {
    fn attach(&mut self, trial: &mut Trial) -> Result<Option<Attached>> {
        let mut broadcasts = trial.policy.broadcasts(trial.ranks.len());
        broadcasts.retain(|&broadcast| broadcast == Broadcast::Unicast || self.multicast.is_some());
        if broadcasts.is_empty() {
            return Ok(None);
        }
        for handles in trial.policy.handle_kinds(trial.ranks) {
            let mapped = handles.spans(trial.ranks).and_then(|()| self.map_all(trial, handles));
            let Some(backing) = trial.declined.note(handles, mapped)? else { continue };
            for &broadcast in &broadcasts {
                let window = self.window(broadcast);
                let tested = self.test(trial, handles, &backing.own, window);
                let option = format!("{broadcast} over {handles}");
                match trial.declined.note(option, tested) {
                    Ok(None) => {}
                    Ok(Some(multicast)) => {
                        self.backing = Some(Backing { multicast, ..backing });
                        return Ok(Some(Attached { window, handles, broadcast }));
                    }
                    Err(error) => {
                        trial.discard(backing);
                        return Err(error);
                    }
                }
            }
        }
        Ok(None)
    }

    fn is_attached(&self) -> bool {
        self.backing.is_some()
    }

    /// After the first failure the other parts are dropped, which only logs their failures.
    fn release(&mut self) -> Result<()> {
        let Some(backing) = self.backing.take() else { return Ok(()) };
        backing.multicast.map_or(Ok(()), Multicast::release)?;
        backing.mappings.into_iter().try_for_each(Held::release)?;
        Arc::into_inner(backing.own).map_or(Ok(()), Held::release)
    }

    fn note_all_stopped(&self) {
        if let Some(Backing { multicast: Some(multicast), .. }) = &self.backing {
            multicast.bindings.note_all_stopped();
        }
    }
}
