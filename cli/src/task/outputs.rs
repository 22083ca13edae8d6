//! The tensors that a task's call writes, and how they are spread over the ranks.

use std::ops::Index;

use allfuse::fixture::{Operand, Part};
use allfuse_reference::collectives::gather_columns;
use allfuse_reference::messages::Exchange;
use allfuse_reference::{Format, Outputs, QuantizedBytes, Quantizer, Tensor};
use serde::{Deserialize, Serialize};

use super::{Along, Task};

/// Fills outputs beforehand. The byte makes a NaN in every type, so a call that does nothing fails.
pub const UNWRITTEN: u8 = Quantizer::UNWRITTEN;

/// A tensor that a call writes.
#[derive(Clone, Copy)]
pub struct Output {
    pub operand: Operand,
    /// The tensor's name in `run`'s file and in messages.
    pub name: &'static str,
    pub holds: Holds,
    pub spread: Spread,
}

/// What an output's elements are.
#[derive(Clone, Copy)]
pub enum Holds {
    /// Elements of the input's type.
    Elements,
    Residual(Format),
    /// A u32 for each token.
    Indices,
    Quantized(Quantizer),
    Scales(Quantizer),
}

/// Which part of an output a rank gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Spread {
    /// Every rank gets the same rows, one for each token.
    Copied,
    /// Every rank gets the same rows: all of rank 0's, then all of rank 1's, and so on.
    Stacked,
    /// Each rank gets its share of the rows.
    Shares,
    /// Each rank gets its own columns of every row.
    Columns,
    /// The root gets all rows. The other ranks' tensors must stay as they were.
    Root,
    /// Each rank gets what its messages bring. Together those are as many rows as all ranks have.
    Sent,
}

impl Output {
    /// Whether every rank must get the same bits.
    pub fn is_copied(self) -> bool {
        matches!(self.spread, Spread::Copied | Spread::Stacked)
    }
}

/// The bytes of one rank's outputs, indexed by operand. Any other operand has none.
#[derive(Clone, Serialize, Deserialize)]
pub struct Written(Vec<Vec<u8>>);

impl FromIterator<(Operand, Vec<u8>)> for Written {
    fn from_iter<I: IntoIterator<Item = (Operand, Vec<u8>)>>(outputs: I) -> Self {
        let mut all = vec![Vec::new(); Operand::ALL.len()];
        outputs.into_iter().for_each(|(operand, bytes)| all[operand as usize] = bytes);
        Self(all)
    }
}

impl Index<Operand> for Written {
    type Output = [u8];

    fn index(&self, operand: Operand) -> &[u8] {
        &self.0[operand as usize]
    }
}

impl Task {
    pub fn outputs(&self) -> Vec<Output> {
        let (kind, has_norm) = (self.kind, self.norm.is_some());
        let name = match kind.part(Operand::Output) {
            _ if has_norm => "normed",
            Part::Gathered => "gathered",
            _ if kind.collective.exchange() == Some(Exchange::Gather) => "gathered",
            Part::OnePerRow => "value",
            _ if kind.moves_bytes() => "received",
            _ => "sum",
        };
        let has_streams = self.streams.is_some();
        let residual = (has_norm || has_streams).then(|| Holds::Residual(self.residual_format()));
        let candidates = [
            (self.residual_operand(), "residual", residual),
            (Operand::Columns, "index", kind.picks_column().then_some(Holds::Indices)),
            (Operand::Output, name, (has_norm || !has_streams).then_some(Holds::Elements)),
            (Operand::Quantized, "quantized", self.quantizer.map(Holds::Quantized)),
            (Operand::Scales, "scales", self.quantizer.map(Holds::Scales)),
        ];
        let output = |(operand, name, holds): (_, _, Option<_>)| {
            Some(Output { operand, name, holds: holds?, spread: self.spread(operand)? })
        };
        candidates.into_iter().filter_map(output).collect()
    }

    /// `None` if the collective refuses the operand.
    fn spread(&self, operand: Operand) -> Option<Spread> {
        Some(match self.kind.part(operand) {
            _ if self.kind.collective.exchange() == Some(Exchange::Scatter) => Spread::Shares,
            _ if self.kind.collective.exchange().is_some() => Spread::Sent,
            Part::Whole if self.splits_columns() && !self.kind.picks_column() => Spread::Columns,
            Part::Gathered if self.kind.along == Some(Along::Ranks) => Spread::Stacked,
            Part::Whole | Part::Gathered | Part::OnePerRow => Spread::Copied,
            Part::Share if self.kind.scatters_columns() => Spread::Columns,
            Part::Share => Spread::Shares,
            Part::OnRoot => Spread::Root,
            Part::BeforeGather | Part::Refused => return None,
        })
    }

    fn residual_operand(&self) -> Operand {
        if self.streams.is_some() { Operand::StreamsOut } else { Operand::ResidualOut }
    }

    pub(super) fn residual_format(&self) -> Format {
        let residual = self.norm.as_ref().and_then(|norm| norm.residual.as_ref());
        residual.map_or(self.format, Tensor::format)
    }

    /// Puts an output together from all ranks' parts. Where each has a copy, this is that of `rank`.
    pub fn whole(&self, output: Output, written: &[Written], rank: usize) -> Vec<u8> {
        let parts = Vec::from_iter(written.iter().map(|own| &own[output.operand]));
        match output.spread {
            Spread::Copied | Spread::Stacked => parts[rank].to_vec(),
            Spread::Shares | Spread::Sent => parts.concat(),
            Spread::Columns => gather_columns(self.tokens, &parts),
            Spread::Root => parts[self.kind.root.unwrap_or(0)].to_vec(),
        }
    }

    /// The outputs of a task with rows, in the form in which the reference judges them.
    pub fn as_fused(&self, written: &Written) -> (Outputs, QuantizedBytes) {
        let output = Some(self.tensor(&written[Operand::Output]));
        let residual = self.spread(self.residual_operand()).map(|_| {
            Tensor::from_bytes(self.residual_format(), written[self.residual_operand()].to_vec())
        });
        let (total, normed) = match (&self.norm, &self.streams) {
            (Some(_), _) => (residual, output),
            (None, Some(_)) => (residual, None),
            (None, None) => (output, None),
        };
        let (values, scales) =
            (written[Operand::Quantized].into(), written[Operand::Scales].into());
        (Outputs { total, normed }, QuantizedBytes { values, scales })
    }
}
