//! The values of `--collective`.

use allfuse::fixture::{Definition, Flow, Part, Stages, definition};
use allfuse::{Collective, Config, Strategy};
use allfuse_reference::messages::Exchange;
use anyhow::{Result, ensure};
use strum::VariantArray;

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Name {
    #[strum(transparent)]
    Collective(Collective),
    #[strum(transparent)]
    Messages(Exchange),
}

/// Messages only move bytes, take no stage, and have no kernel of the table.
const MESSAGES: Definition = Definition {
    flow: Flow::Whole,
    moves_bytes: true,
    has_root: false,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |_| Part::Whole,
    is_run_by: |_, _| false,
};

impl Name {
    /// The all-reduce of rows, and then all the others.
    pub fn all() -> Vec<Self> {
        let collectives = Collective::ALL.iter().copied().map(Self::Collective);
        collectives.chain(Exchange::VARIANTS.iter().copied().map(Self::Messages)).collect()
    }

    pub fn collective(self) -> Option<Collective> {
        if let Self::Collective(collective) = self { Some(collective) } else { None }
    }

    pub fn exchange(self) -> Option<Exchange> {
        if let Self::Messages(exchange) = self { Some(exchange) } else { None }
    }

    /// Makes set-up load its kernels.
    pub fn allow(self, config: Config) -> Config {
        match self {
            Self::Collective(collective) => config.collective(collective),
            Self::Messages(_) => config.messages(),
        }
    }

    /// Refuses a strategy for messages. The library refuses one that a collective lacks.
    pub fn check_strategies(self, strategies: &[Strategy]) -> Result<()> {
        let is_automatic = strategies.iter().all(|&strategy| strategy == Strategy::Auto);
        ensure!(is_automatic || self.exchange().is_none(), "{self} takes no --strategy");
        Ok(())
    }

    pub fn definition(self) -> &'static Definition {
        match self {
            Self::Collective(collective) => definition(collective),
            Self::Messages(Exchange::SendReceive | Exchange::AllToAll) => &MESSAGES,
            Self::Messages(Exchange::Gather | Exchange::Scatter) => {
                &Definition { has_root: true, ..MESSAGES }
            }
        }
    }
}

impl From<Collective> for Name {
    fn from(collective: Collective) -> Self {
        Self::Collective(collective)
    }
}

impl PartialEq<Collective> for Name {
    fn eq(&self, other: &Collective) -> bool {
        self.collective() == Some(*other)
    }
}
