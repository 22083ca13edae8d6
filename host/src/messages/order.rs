//! How a rank's messages are ordered, and cut into launches if they are too many for one.

use std::collections::BTreeMap;

use allfuse_kernels::abi::messages::{Direction, Message};

use super::{End, Messages};
use crate::{Error, Result};

/// The messages of each launch, at most `most` of them. Their warps have yet to be dealt.
///
/// A *step* is the `n`th send to the rank some distance ahead, with the `n`th receive from the rank as far
/// behind. If its ends are in matching transfers, a message has the same step in both, and no step is cut.
/// So the earliest unfinished step is running on both ends, wherever each rank cuts its launches.
pub(crate) fn launches(messages: &Messages, most: usize) -> Result<Vec<Vec<Message>>> {
    let (rank, ranks) = (messages.rank.rank, messages.rank.world_size);
    let mut steps = BTreeMap::<(usize, usize), [Option<End>; 2]>::new();
    let mut counts = vec![[0; 2]; ranks];
    for &end in &messages.ends {
        let is_send = end.direction == Direction::Send;
        let distance =
            if is_send { ranks + end.peer - rank } else { ranks + rank - end.peer } % ranks;
        let count = &mut counts[distance][end.direction as usize];
        steps.entry((*count, distance)).or_default()[end.direction as usize] = Some(end);
        *count += 1;
    }
    let mut launches = Vec::<Vec<_>>::new();
    for ((_, distance), ends) in steps {
        let step =
            if distance == 0 { [copy(ends)?, None] } else { ends.map(|end| end.map(of_end)) };
        match launches.last_mut().filter(|launch| launch.len() + step.len() <= most) {
            Some(launch) => launch.extend(step.into_iter().flatten()),
            None => launches.push(step.into_iter().flatten().collect()),
        }
    }
    launches.retain(|launch| !launch.is_empty());
    Ok(launches)
}

fn of_end(End { direction, peer, address, bytes }: End) -> Message {
    let (peer, bytes) = (peer as u8, bytes as u64);
    Message { from: address, to: address, bytes, direction, peer, ..Message::default() }
}

/// A message to the rank itself, or `None` if it is in place.
fn copy(ends: [Option<End>; 2]) -> Result<Option<Message>> {
    let reason = match ends {
        [Some(send), Some(receive)] if send.bytes == receive.bytes => {
            let copy = Message { direction: Direction::Copy, to: receive.address, ..of_end(send) };
            return Ok((copy.from != copy.to).then_some(copy));
        }
        [Some(send), Some(receive)] => {
            format!("a rank sends {} bytes to itself, but expects {}", send.bytes, receive.bytes)
        }
        _ => "a message of a rank to itself needs its send and its receive together".into(),
    };
    Err(Error::UnsupportedMessages { reason })
}
