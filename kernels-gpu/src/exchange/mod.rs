//! How packs reach other ranks. Each exchange is a type whose methods are an algorithm's steps.
//!
//! | Exchange | Who stores where | How a reader knows that packs have come |
//! |---|---|---|
//! | [`Slots`] | The sender, in each receiver's memory | It polls them |
//! | [`Staging`] | The sender, in its own memory | A handshake announces them, and it polls them |
//! | [`Ring`] | The sender, in its own memory | A fence and a handshake, some rounds earlier |
//! | [`Flagged`] | The sender, in its own or in host memory | A fence and a handshake, just before |
//! | [`copies`] | The copy engines, in the receiver's scratch | Its kernel starts after them |
//! | [`Link`] | The sender, in its one receiver's memory | It polls the first run, whose words have flags |

mod copies;
mod exact;
mod flagged;
mod lamport;
mod lamport_buffer;
mod link;
mod mean;
mod owners;
mod posting;
mod reduce;
mod ring;
mod slices;
mod staging;
mod wire;

pub(crate) use copies::{inspect_copies, stage, sum_of_copies};
pub(crate) use flagged::Flagged;
pub(crate) use lamport::Slots;
pub(crate) use lamport_buffer::clear_beside_the_call;
pub(crate) use link::Link;
pub(crate) use owners::for_owned_runs;
pub(crate) use ring::Ring;
pub(crate) use staging::Staging;
pub(crate) use wire::round_addends;
