//! allfuse's public API behind C functions, so that the harness can time it beside its peers.
//!
//! A function that fails prints why, and returns null or false. Nothing is ever freed.

mod call;
pub mod control;
pub mod halves;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::time::Duration;

use allfuse::{Backend, Communicator, Config, DType, Device, Result, Stream};
use allfuse_peer::Pattern;

use crate::call::example;
pub use crate::call::{HarnessCall, Pdl};

/// The calls' timeout is longer than the harness waits for a replay, so a hang is reported as a
/// hang and not as some other failure.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Each rank's part of the GPU, and its stream.
pub struct Devices {
    devices: Vec<Device>,
    streams: Vec<Stream>,
}

impl Devices {
    fn new(backend: Backend, ranks: usize) -> Result<Self> {
        let devices = Device::for_ranks(backend, ranks)?;
        Ok(Self { streams: devices.iter().map(Device::stream).collect::<Result<_>>()?, devices })
    }

    fn connect(&self, config: &Config) -> Option<Box<Group>> {
        let ranks = reported(Communicator::connect_all(config, &self.devices))?;
        // After a failed self-test the library falls back to host memory, which must not be timed.
        let declined = &ranks[0].transport().declined;
        if let Some(reason) = declined.iter().find(|reason| reason.contains("self-test")) {
            eprintln!("allfuse: {reason}");
            return None;
        }
        Some(Box::new(Group { ranks, has_int8_wire: false }))
    }
}

/// The ranks of one communicator.
pub struct Group {
    ranks: Vec<Communicator>,
    has_int8_wire: bool,
}

/// Splits the GPU, and writes a stream for each rank.
///
/// # Safety
/// `streams` has room for `ranks` pointers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_open(
    ranks: usize,
    streams: *mut *mut c_void,
) -> Option<Box<Devices>> {
    let devices = reported(Devices::new(Backend::Cuda, ranks))?;
    for (rank, stream) in devices.streams.iter().enumerate() {
        // SAFETY: the caller promises room for a stream for each rank.
        unsafe { streams.add(rank).write(stream.raw().as_ptr()) };
    }
    Some(Box::new(devices))
}

/// Connects the ranks with the default settings, for calls of these patterns.
///
/// # Safety
/// `patterns` points at `count` patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_connect(
    devices: &Devices,
    patterns: *const Pattern,
    count: usize,
) -> Option<Box<Group>> {
    // SAFETY: the caller promises `count` patterns.
    devices.connect(&config_for(unsafe { std::slice::from_raw_parts(patterns, count) }))
}

/// The default settings, with the kernels of these patterns.
fn config_for(patterns: &[Pattern]) -> Config {
    let calls = patterns.iter().copied().map(example);
    calls.fold(Config::new(DType::Bf16).timeout(TIMEOUT), |config, call| {
        config.collective(call.collective()).pattern(DType::Bf16, call.pattern())
    })
}

/// Launches one rank's call.
///
/// # Safety
/// As for [`Communicator::launch`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_launch(group: &Group, call: &HarnessCall) -> bool {
    let (communicator, ours) =
        (&group.ranks[call.rank as usize], call.in_library(group.ranks.len()));
    let ours = if group.has_int8_wire { ours.int8_wire() } else { ours };
    // SAFETY: this function has the same requirements as `launch`.
    reported(unsafe { communicator.launch(&ours, call.stream()) }).is_some()
}

/// Prints an error, since only null or false can be returned to the harness.
fn reported<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("allfuse: {error}")).ok()
}
