//! The functions that only some sides need: forced settings, tuning, abort and reset.

use allfuse::harness::together;
use allfuse::{Arch, Cache, Communicator, Config, DType, TransportKind, TuneOptions, Wire};

use crate::{Devices, Group, Pattern, config_for, example, reported};

/// A user's tuning budget is shared among the powers of two up to 2048 tokens, so one shape gets
/// only its share here.
const TUNED_SHAPES: u32 = 12;

/// A setting that a side forces on its communicator. Mirrors `Demand` in the harness's sides.h.
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub enum Demand {
    /// Workspaces in host memory.
    HostTransport,
    /// Ampere's code.
    Sm80,
    /// Hopper's code.
    Sm90,
    /// Workspaces in host memory, and no compression.
    HostRaw,
    /// Workspaces in host memory, and the INT8 wire in every call.
    HostInt8,
    /// Copy engines.
    Copies,
    /// Workspaces in host memory, and copy engines.
    HostCopies,
}

/// As [`allfuse_connect`](crate::allfuse_connect), with one setting forced. Fails unless every rank
/// then has that setting, because a time would otherwise be reported under the wrong side's name.
///
/// # Safety
/// `patterns` points at `count` patterns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_connect_demanding(
    devices: &Devices,
    patterns: *const Pattern,
    count: usize,
    demand: Demand,
) -> Option<Box<Group>> {
    // SAFETY: the caller promises `count` patterns.
    let config = config_for(unsafe { std::slice::from_raw_parts(patterns, count) });
    let with_int8_wire = |config: Config, pattern: allfuse::Pattern| {
        config.pattern(DType::Bf16, pattern.int8_wire())
    };
    let mut group = devices.connect(&match demand {
        Demand::HostTransport => config.transport(TransportKind::Host),
        Demand::HostRaw => config.transport(TransportKind::Host).wire(Wire::Raw),
        Demand::HostInt8 => [allfuse::Pattern::all_reduce(), allfuse::Pattern::fused()]
            .into_iter()
            .fold(config.transport(TransportKind::Host), with_int8_wire),
        Demand::Copies => config.copy_engines(),
        Demand::HostCopies => config.copy_engines().transport(TransportKind::Host),
        Demand::Sm80 => config.arch(Arch::Sm80),
        Demand::Sm90 => config.arch(Arch::Sm90),
    })?;
    group.has_int8_wire = matches!(demand, Demand::HostInt8);
    let is_met = group.ranks.iter().all(|rank| match demand {
        Demand::HostTransport | Demand::HostRaw | Demand::HostInt8 => {
            rank.transport().kind == TransportKind::Host
        }
        Demand::Copies | Demand::HostCopies => rank.has_copy_engines(),
        Demand::Sm80 => rank.arch() == Arch::Sm80,
        Demand::Sm90 => rank.arch() == Arch::Sm90,
    });
    if !is_met {
        eprintln!("allfuse: set-up did not give what was demanded: {demand:?}");
        return None;
    }
    Some(group)
}

/// Tunes for one shape, replacing any earlier tuning.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_tune(
    group: &mut Group,
    pattern: Pattern,
    hidden: u32,
    tokens: u32,
    cold: bool,
) -> bool {
    let options = TuneOptions::new(hidden as usize, 1)
        .tokens([tokens as usize])
        .pattern(DType::Bf16, example(pattern).pattern())
        .cache(if cold { Cache::Cold } else { Cache::Hot })
        .budget(TuneOptions::DEFAULT_BUDGET / TUNED_SHAPES);
    reported(Communicator::tune_all(&mut group.ranks, &options)).is_some()
}

/// Aborts the first rank. Fails after a fault, because no call would then be waiting.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_abort(group: &Group) -> bool {
    let monitor = group.ranks[0].monitor();
    reported(monitor.status()).map(|()| monitor.abort()).is_some()
}

/// Resets every rank after an abort, so that the graphs that hold its calls can be replayed.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_reset(group: &mut Group) -> bool {
    reported(together(group.ranks.iter_mut(), |rank, mut own| rank.reset(&mut own))).is_some()
}
