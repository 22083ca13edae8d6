//! The flags and values that several commands share.

use std::fmt::Display;
use std::time::Duration;

use allfuse::{Arch, Broadcast, Cache, Collective, Config, Strategy, TransportKind, Wire};
use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use itertools::chain;

use crate::device::DeviceChoice;

#[derive(clap::Args)]
pub struct Timeout {
    /// How long a rank waits for another before it gives up
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
}

/// The flags for what set-up would otherwise choose for itself.
#[derive(clap::Args)]
pub struct Demands {
    /// How a kernel sends the same data to all ranks: with one store that an NVSwitch copies, or with
    /// one for each peer. It never changes the results
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = auto_or(&[Broadcast::Multicast, Broadcast::Unicast]))]
    broadcast: OrAuto<Broadcast>,
    /// Where the shared workspace lies: on GPUs that can map one another's memory, or in pinned host
    /// memory. It never changes the results
    #[arg(long, default_value = "auto", value_parser = auto_or(TRANSPORTS))]
    transport: OrAuto<TransportKind>,
    /// How addends and sums travel. Only `int8` changes the results
    #[arg(long, value_enum, default_value_t)]
    pub wire: WireChoice,
    /// Use no newer instructions than this GPU has. It never changes the results [default: the
    /// oldest GPU's]
    #[arg(long, value_parser = one_of(Arch::ALL))]
    arch: Option<Arch>,
    /// The most SMs that a call may occupy. It never changes the results [default: all]
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX as usize))]
    pub max_sms: Option<usize>,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum WireChoice {
    /// Lossless where that should be faster, and else raw
    #[default]
    Auto,
    /// As they are
    Raw,
    /// bf16 in about 12 bits, with every bit kept
    Lossless,
    /// An all-reduce's addends as INT8, with a scale for each 32
    Int8,
}

impl Demands {
    /// Whether the all-reduces of rows have the INT8 wire.
    pub fn has_int8_wire(&self) -> bool {
        self.wire == WireChoice::Int8
    }

    /// Refuses the INT8 wire for any collective that lacks it.
    pub fn check_wire(&self, collectives: &[impl PartialEq<Collective> + Display]) -> Result<()> {
        let other = collectives.iter().find(|&collective| *collective != Collective::AllReduce);
        match other.filter(|_| self.has_int8_wire()) {
            Some(other) => {
                bail!("--wire int8 is for all-reduce's sum of rows of whole 16 bytes, not {other}")
            }
            None => Ok(()),
        }
    }

    /// Refuses the INT8 wire for an input that peers would read as it is.
    pub fn check_registered(&self, is_registered: bool) -> Result<()> {
        ensure!(
            !(is_registered && self.has_int8_wire()),
            "--wire int8 reads no --registered input"
        );
        Ok(())
    }

    pub fn apply(&self, config: Config) -> Config {
        let config = config.wire(match self.wire {
            WireChoice::Auto | WireChoice::Int8 => Wire::Auto,
            WireChoice::Raw => Wire::Raw,
            WireChoice::Lossless => Wire::Lossless,
        });
        let config = self.broadcast.into_iter().fold(config, Config::broadcast);
        let config = self.transport.into_iter().fold(config, Config::transport);
        let config = self.arch.into_iter().fold(config, Config::arch);
        self.max_sms.into_iter().fold(config, Config::max_sms)
    }
}

pub const CACHES: &[Cache] = &[Cache::Hot, Cache::Cold];
pub const STRATEGIES: &[Strategy] =
    &[Strategy::Auto, Strategy::OneShot, Strategy::TwoShot, Strategy::Pull];
pub const TRANSPORTS: &[TransportKind] = &[TransportKind::Peer, TransportKind::Host];

/// A value, or `None` for `auto`. Without the alias clap would take `None` for a flag that is absent.
pub type OrAuto<T> = Option<T>;

/// Parses `auto`, or one of `values` by the name that it displays.
pub fn auto_or<T>(values: &'static [T]) -> impl TypedValueParser<Value = OrAuto<T>>
where
    T: Copy + Display + Send + Sync,
{
    PossibleValuesParser::new(chain(["auto".into()], values.iter().map(T::to_string)))
        .map(|name| values.iter().copied().find(|value| value.to_string() == name))
}

/// Parses one of `values` by the name that it displays.
pub fn one_of<T>(values: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Copy + Display + Send + Sync + 'static,
{
    let values = values.to_vec();
    PossibleValuesParser::new(values.iter().map(T::to_string)).map(move |name| {
        *values.iter().find(|value| value.to_string() == name).expect("clap checked the name")
    })
}

/// Parses a count from 1 to `most`.
pub fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

pub fn world_size() -> RangedU64ValueParser<usize> {
    up_to(Config::MAX_WORLD_SIZE)
}

pub fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}
