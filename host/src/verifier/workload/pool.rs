//! Worlds that the tests share, because connecting one costs as much as hundreds of schedules.

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::world::{World, WorldSpec};

/// Connecting grows with the square of the ranks. Beyond this many, waiting for a world is quicker.
const FEW_RANKS: usize = 4;

/// It is empty until its first user has connected it.
type Slot = &'static Mutex<Option<World>>;

impl World {
    /// A world that no other test uses meanwhile, since a run writes its call numbers and host pages.
    /// [`World::begin`] undoes what earlier runs did.
    pub(crate) fn lease(spec: WorldSpec) -> MappedMutexGuard<'static, Self> {
        let slot = slot_for(spec).lock();
        MutexGuard::map(slot, |world| world.get_or_insert_with(|| Self::connect(spec)))
    }
}

fn slot_for(spec: WorldSpec) -> Slot {
    static SLOTS: Mutex<Vec<(WorldSpec, Slot)>> = Mutex::new(Vec::new());
    let mut slots = SLOTS.lock();
    let suits = |&&(kind, slot): &&(WorldSpec, Slot)| {
        kind == spec && (spec.ranks > FEW_RANKS || !slot.is_locked())
    };
    if let Some(&(_, slot)) = slots.iter().find(suits) {
        return slot;
    }
    let slot = Box::leak(Box::default());
    slots.push((spec, slot));
    slot
}
