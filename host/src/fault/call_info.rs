//! What identifies a call, and the header in which ranks compare it.

use std::fmt;

use allfuse_kernels::abi::fault::Header;
use allfuse_kernels::hardware::Pack;

use crate::plan::Place;
use crate::{Call, Collective, DType, Op, Pattern, Plan, Shape};

/// A call as the ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallInfo {
    /// How many calls its rank had launched, captured or skipped before it, modulo 2^31.
    pub number: u32,
    /// With [`Config::issue_order`](crate::Config::issue_order), ranks compare this in place of the
    /// number: how many calls its rank had skipped when it ran. Otherwise 0.
    pub refusals: u32,
    /// Its [`label`](Call::label).
    pub label: u32,
    /// Its kind.
    pub collective: Collective,
    /// The shape of its input. A flat count is rows of one element. In an all-gather or a broadcast
    /// `hidden` counts bytes and the type means nothing. In an argmax it is 0, as ranks may differ.
    pub shape: Shape,
    /// Its operation, which is the sum if it takes none.
    pub op: Op,
    /// Its root, if it has one.
    pub root: Option<usize>,
    /// Its stages.
    pub pattern: Pattern,
    /// How it was launched.
    pub plan: Plan,
    /// The page of registered memory that its peers read its input from, if they do.
    pub registered_page: Option<u32>,
}

// No word of a header uses its top bit, which is the handshake's flag.
const NUMBER_MASK: u32 = u32::MAX >> 1;
const TOKEN_BITS: u32 = 31;
/// Of a plain call's width, which can be that of a flat tensor.
const HIDDEN_BITS: u32 = 20;
/// Any other pattern has rows of at most `MAX_HIDDEN`, in steps of this many elements.
const HIDDEN_STEP: u32 = 4;
const WIDTHS: u32 = Shape::MAX_HIDDEN as u32 / HIDDEN_STEP + 1;

/// A pattern and a width, in 29 bits.
fn encode_row(pattern: Pattern, hidden: u32) -> u32 {
    match pattern.number() {
        0 => hidden,
        number => (1 << HIDDEN_BITS) + number * WIDTHS + hidden / HIDDEN_STEP,
    }
}

fn decode_row(row: u32) -> Option<(Pattern, u32)> {
    match row.checked_sub(1 << HIDDEN_BITS) {
        None => Some((Pattern::all_reduce(), row)),
        Some(row) => Some((Pattern::from_number(row / WIDTHS)?, row % WIDTHS * HIDDEN_STEP)),
    }
}

impl CallInfo {
    pub(crate) fn new(number: u32, call: &Call, plan: Plan, registered: Option<Place>) -> Self {
        let (number, registered_page) = (number & NUMBER_MASK, registered.map(|place| place.page));
        Self {
            number,
            refusals: 0,
            label: call.label,
            collective: call.collective,
            shape: Shape {
                hidden: if call.collective == Collective::Argmax { 0 } else { call.shape.hidden },
                ..call.shape
            },
            op: call.op,
            root: call.collective.has_root().then_some(call.root),
            pattern: call.pattern(),
            plan,
            registered_page,
        }
    }

    /// All but the label and the refusals. The second part is zero for an all-reduce of rows, whose kernels leave it out.
    pub(crate) fn encode(self) -> (Pack, [u32; 2]) {
        let Shape { tokens, hidden, dtype } = self.shape;
        let split = |size: usize, bits: u32| ((size >> bits) as u32, (size % (1 << bits)) as u32);
        let (more_tokens, tokens) = split(tokens, TOKEN_BITS);
        let (more_hidden, hidden) = split(hidden, HIDDEN_BITS);
        let row = encode_row(self.pattern, hidden) << 2 | dtype as u32;
        let page = self.registered_page.map_or(0, |page| page + 1);
        let root = self.root.unwrap_or(0) as u32;
        let kind =
            self.collective as u32 | (self.op as u32) << 4 | root << 6 | (more_tokens % 4) << 13;
        let call = Pack([self.number, tokens, row, self.plan.to_bits() | page << Plan::BITS]);
        (call, [kind, more_tokens >> 2 | more_hidden << 1])
    }

    pub(super) fn from_header(header: Header) -> Option<Self> {
        let call = Self::decode(header.call(), header.spans(), header.label())?;
        Some(Self { refusals: header.refusals(), ..call })
    }

    fn decode(
        Pack([number, tokens, row, plan]): Pack,
        [kind, sizes]: [u32; 2],
        label: u32,
    ) -> Option<Self> {
        let tokens = (((sizes % 2) << 2 | kind >> 13) as usize) << TOKEN_BITS | tokens as usize;
        let (pattern, hidden) = decode_row(row >> 2)?;
        let hidden = ((sizes >> 1) as usize) << HIDDEN_BITS | hidden as usize;
        let collective = *Collective::ALL.get(kind as usize % 16)?;
        Some(Self {
            number,
            refusals: 0,
            label,
            collective,
            shape: Shape::new(tokens, hidden, *DType::ALL.get(row as usize % 4)?),
            op: Op::ALL[(kind >> 4) as usize % 4],
            root: collective.has_root().then_some((kind >> 6) as usize % 128),
            pattern,
            plan: Plan::from_bits(plan)?,
            registered_page: (plan >> Plan::BITS).checked_sub(1),
        })
    }
}

impl fmt::Display for CallInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        let Self { number, collective, op, pattern, plan, .. } = *self;
        let Shape { tokens, hidden, dtype } = self.shape;
        write!(f, "call {number} (")?;
        if collective != AllReduce {
            write!(f, "{collective}, ")?;
        }
        match collective {
            AllGather if tokens != 1 => write!(f, "{tokens} rows of {hidden} bytes"),
            AllGather | Broadcast => write!(f, "{hidden} bytes"),
            FlatAllReduce | Reduce => write!(f, "{op} of {tokens} {dtype}"),
            ReduceScatter if pattern == Pattern::all_reduce() => {
                write!(f, "{op} of {}", self.shape)
            }
            Argmax => write!(f, "{tokens} tokens, {dtype}"),
            _ => write!(f, "{pattern}, {tokens} tokens, hidden {hidden}, {dtype}"),
        }?;
        if let Some(root) = self.root {
            write!(f, ", root {root}")?;
        }
        write!(f, ", {plan}")?;
        if let Some(page) = self.registered_page {
            write!(f, ", registered page {page}")?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_fits_in_a_header_beside_any_width() {
        for pattern in (0..).map_while(Pattern::from_number) {
            for hidden in [HIDDEN_STEP, Shape::MAX_HIDDEN as u32] {
                let row = encode_row(pattern, hidden);
                assert_eq!((row >> 29, decode_row(row)), (0, Some((pattern, hidden))));
            }
        }
    }

    #[test]
    fn the_largest_calls_fit_in_a_header() {
        let (most, plan) = ((1 << 34) - 1, Plan::from_bits(0).unwrap());
        for call in [
            Call::reduce(most, DType::F32, Op::Min, 71, 0, 0),
            Call::reduce_scatter(Shape::new(5 << 31, 3, DType::F16), Op::Mean, 0, 0),
            Call::broadcast(most, 64, 0, 0),
            Call::argmax(Shape::new(Shape::MAX_TOKENS, 9, DType::Bf16), 0, 0, 0, 0),
        ] {
            let info = CallInfo::new(7, &call.label(9), plan, None);
            let (call, more) = info.encode();
            assert!(call.0.iter().all(|&it| it < 1 << 31) && more.iter().all(|&it| it < 1 << 15));
            assert_eq!(CallInfo::decode(call, more, 9), Some(info));
        }
    }
}
