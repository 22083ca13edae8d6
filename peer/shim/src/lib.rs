//! allfuse's public API behind C functions, so that the harness can time it beside its peers.
//!
//! A function that fails prints why, and returns null or false. Nothing is ever freed.

#[cfg(feature = "current")]
mod abort;
mod call;
#[cfg(feature = "current")]
mod collectives;
#[cfg(feature = "current")]
mod demand;
#[cfg(feature = "current")]
mod forms;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::time::Duration;

use allfuse::{Backend, Communicator, Config, DType, Device, Result, Stream};

pub use crate::call::{HarnessCall, Pattern, Pdl};
#[cfg(feature = "current")]
pub use crate::demand::Demand;

/// Longer than the harness waits for a replay, so that it reports a hang as one.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Each rank's part of the GPU.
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
        // The fallback to host memory would be timed in place of a broken kernel.
        let declined = &ranks[0].transport().declined;
        if let Some(reason) = declined.iter().find(|reason| reason.contains("self-test")) {
            eprintln!("allfuse: {reason}");
            return None;
        }
        Some(Box::new(Group(ranks)))
    }
}

/// The ranks of one communicator.
pub struct Group(Vec<Communicator>);

/// Splits the GPU, and writes a stream for each rank.
///
/// # Safety
/// `streams` has room for that many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_open(
    ranks: usize,
    streams: *mut *mut c_void,
) -> Option<Box<Devices>> {
    let devices = reported(Devices::new(Backend::Cuda, ranks))?;
    for (rank, stream) in devices.streams.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { streams.add(rank).write(stream.raw().as_ptr()) };
    }
    Some(Box::new(devices))
}

/// Connects the ranks with the default settings, for calls of these patterns.
///
/// # Safety
/// `patterns` points at `count` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_connect(
    devices: &Devices,
    patterns: *const Pattern,
    count: usize,
) -> Option<Box<Group>> {
    // SAFETY: the caller's promise.
    let patterns = unsafe { std::slice::from_raw_parts(patterns, count) };
    devices.connect(&config_for(patterns))
}

/// As [`allfuse_connect`], with one setting changed. It fails unless every rank then has it.
///
/// # Safety
/// `patterns` points at `count` of them.
#[cfg(feature = "current")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_connect_demanding(
    devices: &Devices,
    patterns: *const Pattern,
    count: usize,
    demand: Demand,
) -> Option<Box<Group>> {
    // SAFETY: the caller's promise.
    let patterns = unsafe { std::slice::from_raw_parts(patterns, count) };
    let group = devices.connect(&demand.added_to(config_for(patterns)))?;
    if !group.0.iter().all(|rank| demand.is_met_by(rank)) {
        eprintln!("allfuse: set-up did not give what was demanded: {demand:?}");
        return None;
    }
    Some(group)
}

fn config_for(patterns: &[Pattern]) -> Config {
    let allow = |config: Config, one: &Pattern| config.pattern(DType::Bf16, one.in_library());
    let config = Config::new(DType::Bf16).timeout(TIMEOUT);
    #[cfg(feature = "current")]
    let config = collectives::allow(config, patterns);
    patterns.iter().fold(config, allow)
}

/// Tunes for one shape, in place of any earlier tuning.
#[cfg(feature = "current")]
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_tune(
    group: &mut Group,
    pattern: Pattern,
    hidden: u32,
    tokens: u32,
    cold: bool,
) -> bool {
    use allfuse::{Cache, TuneOptions};

    /// A user's budget is shared among the powers of two up to 2048 tokens.
    const SHAPES: u32 = 12;
    let options = TuneOptions::new(hidden as usize, 1)
        .tokens([tokens as usize])
        .pattern(DType::Bf16, pattern.in_library())
        .cache(if cold { Cache::Cold } else { Cache::Hot })
        .budget(TuneOptions::DEFAULT_BUDGET / SHAPES);
    reported(Communicator::tune_all(&mut group.0, &options)).is_some()
}

/// Launches one rank's call.
///
/// # Safety
/// As for [`Communicator::launch`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_launch(group: &Group, call: &HarnessCall) -> bool {
    let communicator = &group.0[call.rank as usize];
    #[cfg(feature = "current")]
    let ours = call.on(communicator);
    #[cfg(not(feature = "current"))]
    let ours = call.in_library();
    // SAFETY: the caller's promise.
    reported(unsafe { communicator.launch(&ours, call.stream()) }).is_some()
}

fn reported<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("allfuse: {error}")).ok()
}
