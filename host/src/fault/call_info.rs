//! What identifies a call.

use std::fmt;

use allfuse_kernels::abi::stages::Stages;

use crate::collective::Flow;
use crate::{Collective, Op, Pattern, Plan, Shape};

/// A call as the ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallInfo {
    /// How many calls its rank had launched, captured or skipped before it, modulo 2^31.
    pub number: u32,
    /// With [`Config::issue_order`](crate::Config::issue_order), ranks compare this in place of the
    /// number: how many calls its rank had skipped when it ran, modulo 2^16. Otherwise 0.
    pub refusals: u32,
    /// Its [`label`](crate::Call::label).
    pub label: u32,
    /// Its kind.
    pub collective: Collective,
    /// The shape of its input. A flat count is rows of one element. In an all-gather or a broadcast
    /// `hidden` counts bytes and the type means nothing. In an argmax it is 0, as ranks may differ,
    /// and in a split norm it is the widest rank's.
    pub shape: Shape,
    /// Its operation, which is the sum if it takes none.
    pub op: Op,
    /// Its root, if it has one.
    pub root: Option<usize>,
    /// Whether it is a reduce-scatter along columns.
    pub is_along_columns: bool,
    /// Its stages.
    pub pattern: Pattern,
    /// How it was launched.
    pub plan: Plan,
    /// The page of registered memory that its peers read its input from, if they do.
    pub registered_page: Option<u32>,
    /// If it [shares its launch](crate::Communicator::launch_group): its index among those calls, and
    /// their number.
    pub member: Option<(usize, usize)>,
}

impl fmt::Display for CallInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, collective, op, pattern, plan, .. } = *self;
        let Shape { tokens, hidden, dtype } = self.shape;
        write!(f, "call {number} (")?;
        let is_of_rows = collective == Collective::AllReduce || pattern.0.contains(Stages::NORM);
        if collective != Collective::AllReduce {
            write!(f, "{collective}, ")?;
        }
        match (collective.definition().flow, collective.definition().moves_bytes) {
            _ if is_of_rows => write!(f, "{pattern}, {tokens} tokens, hidden {hidden}, {dtype}"),
            (_, true) if tokens != 1 => write!(f, "{tokens} rows of {hidden} bytes"),
            (_, true) => write!(f, "{hidden} bytes"),
            (Flow::Whole, _) => write!(f, "{op} of {tokens} {dtype}"),
            (Flow::Scattered | Flow::Gathered, _) => write!(f, "{op} of {}", self.shape),
            (Flow::Summarized, _) => write!(f, "{tokens} tokens, {dtype}"),
        }?;
        if let Some(root) = self.root {
            write!(f, ", root {root}")?;
        }
        if self.is_along_columns {
            f.write_str(", along columns")?;
        }
        write!(f, ", {plan}")?;
        if let Some(page) = self.registered_page {
            write!(f, ", registered page {page}")?;
        }
        if let Some((index, count)) = self.member {
            write!(f, ", member {index} of a group of {count}")?;
        }
        if self.label != 0 {
            write!(f, ", label {}", self.label)?;
        }
        if self.refusals != 0 {
            write!(f, ", after {} refused", self.refusals)?;
        }
        f.write_str(")")
    }
}
