//! What a test's communicators are made to use, in place of the best that the machine has.

use std::env;
use std::fmt::Display;

use allfuse::{Arch, Config, TransportKind};

#[derive(Clone, Copy)]
pub struct Demands {
    arch: Option<Arch>,
    transport: Option<TransportKind>,
}

impl Demands {
    pub const NONE: Self = Self { arch: None, transport: None };
    pub const SM_80: Self = Self { arch: Some(Arch::Sm80), ..Self::NONE };
    pub const HOST_MEMORY: Self = Self { transport: Some(TransportKind::Host), ..Self::NONE };

    /// For a test of the paths that only peer access has.
    pub const PEER_ACCESS: Self = Self { transport: Some(TransportKind::Peer), ..Self::NONE };
    /// What multicast needs.
    pub const MULTICAST: Self = Self { arch: Some(Arch::Sm90), ..Self::PEER_ACCESS };

    /// Takes what is not demanded from `ALLFUSE_TEST_ARCH` and `ALLFUSE_TEST_TRANSPORT`.
    pub(super) fn or_from_environment(self) -> Self {
        let transports = [TransportKind::Peer, TransportKind::Host];
        Self {
            arch: self.arch.or_else(|| named_by("ALLFUSE_TEST_ARCH", Arch::ALL)),
            transport: self.transport.or_else(|| named_by("ALLFUSE_TEST_TRANSPORT", &transports)),
        }
    }

    pub(super) fn allow_multicast(self) -> bool {
        self.arch.is_none_or(|arch| arch >= Arch::Sm90)
            && self.transport != Some(TransportKind::Host)
    }

    pub(super) fn apply(self, config: Config) -> Config {
        self.transport
            .into_iter()
            .fold(self.arch.into_iter().fold(config, Config::arch), Config::transport)
    }
}

fn named_by<T: Copy + Display>(variable: &str, values: &[T]) -> Option<T> {
    let name = env::var(variable).ok()?;
    let value = values.iter().copied().find(|value| value.to_string() == name);
    Some(value.unwrap_or_else(|| panic!("{variable} cannot be {name}")))
}
