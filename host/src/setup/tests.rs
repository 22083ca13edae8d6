use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::bootstrap::Threads;
use crate::platform::cpu::{CpuSharing, multicast_members};

#[test]
fn threads_see_one_another() {
    for (world_size, handles) in
        [(1, None), (3, None), (72, None), (72, Some(HandleKind::Descriptor))]
    {
        std::thread::scope(|scope| {
            for (rank, mut member) in Threads::group(world_size).into_iter().enumerate() {
                scope.spawn(move || {
                    let mut group = Group::new(&mut member, Duration::from_secs(20)).unwrap();
                    let word = |window: Window, rank: usize| {
                        (window.base + rank as u64 * window.stride) as *mut usize
                    };
                    let memory = SharedMemory::establish(
                        Arc::new(CpuSharing::new(true)),
                        &mut group,
                        100,
                        Policy { handles, broadcast: None },
                        // SAFETY: our own memory is mapped.
                        &|window| {
                            unsafe { word(window, rank).write(rank + 1) };
                            Ok(())
                        },
                        // SAFETY: all ranks' memory is mapped and initialised.
                        &|window| {
                            (0..world_size).for_each(|peer| {
                                assert_eq!(unsafe { word(window, peer).read() }, peer + 1)
                            });
                            Ok(())
                        },
                    )
                    .unwrap();
                    let members = memory.window().multicast.and_then(multicast_members);
                    let members = members.map(|(_, members)| members);
                    assert_eq!(
                        members.map(|members| members.len()),
                        (world_size > 1).then_some(world_size)
                    );
                });
            }
        });
    }
}
