//! The collectives other than the fused all-reduce. Each takes every rank's input, in rank order.
//!
//! A scattered or sharded norm is [`Fusion::solve`](crate::Fusion::solve), cut by [`share`].

use std::ops::Range;

pub use crate::mismatch::{check_bytes, check_exact};
use crate::sigmoid::sigmoid;
pub use crate::tensor::rows_of;
use crate::{Expected, Format, Mismatch, Norm, Outputs, Tensor};

/// How a reduction combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The sum in f32 with ranks ascending, rounded once.
    Sum,
    /// The f32 sum over the number of ranks. A sum that would overflow continues divided by 128.
    Mean,
    /// The largest value. A NaN is passed on, and +0 is above -0.
    Max,
    /// The least value. A NaN is passed on, and -0 is below +0.
    Min,
    /// The product in f32 with ranks ascending, rounded once.
    Product,
}

/// Combines the inputs element by element.
pub fn reduce(op: Op, inputs: &[Tensor]) -> Tensor {
    let result = |index| combine(op, inputs.iter().map(|input| input.value(index)).collect());
    assert!(inputs.iter().all(|input| input.len() == inputs[0].len()), "tensors differ in length");
    Tensor::from_values(inputs[0].format(), (0..inputs[0].len()).map(result))
}

/// Combines one element of every rank.
pub(crate) fn combine(op: Op, values: Vec<f32>) -> f32 {
    let values = values.into_iter();
    let nan = values.clone().find(|value| value.is_nan());
    let combined = match op {
        Op::Sum => values.reduce(|sum, value| sum + value),
        Op::Mean => Some(mean(values.collect())),
        Op::Max => nan.or(values.max_by(f32::total_cmp)),
        Op::Min => nan.or(values.min_by(f32::total_cmp)),
        Op::Product => values.reduce(|product, value| product * value),
    };
    combined.expect("there is a rank")
}

fn mean(values: Vec<f32>) -> f32 {
    let (mut sum, mut unit) = (-0.0_f32, 1.0);
    for &value in &values {
        if unit == 1.0 && (sum + value).is_infinite() {
            (sum, unit) = (sum / 128.0, 128.0);
        }
        sum += value / unit;
    }
    let mean = sum / values.len() as f32 * unit;
    if sum.is_finite() { mean.clamp(f32::MIN, f32::MAX) } else { mean }
}

/// The rows that `rank` keeps, which may be none. A flat count is rows of one element.
pub fn share(rows: usize, ranks: usize, rank: usize) -> Range<usize> {
    let most = rows.div_ceil(ranks);
    (rank * most).min(rows)..((rank + 1) * most).min(rows)
}

/// The columns that `rank` keeps, of rows that are cut into `ranks` equal parts.
pub fn share_of_columns(bytes: &[u8], row_bytes: usize, ranks: usize, rank: usize) -> Vec<u8> {
    bytes.chunks((row_bytes / ranks).max(1)).skip(rank).step_by(ranks).flatten().copied().collect()
}

/// The inputs end to end.
pub fn gather(inputs: &[impl AsRef<[u8]>]) -> Vec<u8> {
    gather_columns(1, inputs)
}

/// Joins the inputs side by side: each of the `rows` is that row of every input. The inputs may differ in width.
pub fn gather_columns(rows: usize, inputs: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut gathered = Vec::new();
    for row in 0..rows {
        for input in inputs.iter().map(AsRef::as_ref) {
            let row_bytes = input.len() / rows;
            gathered.extend_from_slice(&input[row * row_bytes..][..row_bytes]);
        }
    }
    gathered
}

/// The column and the element of each row's largest, where the shards lie side by side and may
/// differ in width. The lowest column wins a tie, the zeros tie, and the first NaN beats any number.
pub fn argmax(rows: usize, shards: &[Tensor]) -> (Vec<u32>, Tensor) {
    let whole = join(rows, shards);
    let width = whole.len() / rows.max(1);
    assert!(width > 0 || rows == 0, "no shard has a column");
    let best = |row: usize| {
        let value = |column: usize| whole.value(row * width + column);
        let first_nan = (0..width).find(|&column| value(column).is_nan());
        let keep_larger = |best, column| if value(column) > value(best) { column } else { best };
        first_nan.unwrap_or_else(|| (0..width).fold(0, keep_larger))
    };
    let columns: Vec<usize> = (0..rows).map(best).collect();
    let bits = columns.iter().enumerate().map(|(row, column)| whole.bits(row * width + column));
    let values = Tensor::from_bits(whole.format(), bits);
    (columns.into_iter().map(|column| column as u32).collect(), values)
}

/// The right outputs of an RMSNorm whose columns are spread over the ranks.
#[derive(Clone, Debug)]
pub struct SplitNorm {
    whole: Expected,
    ranks: Vec<Expected>,
}

impl SplitNorm {
    /// Solves the norm of all columns. The inputs may differ in width. `norm` has every rank's weights
    /// end to end, and no residual.
    pub fn solve(inputs: &[Tensor], norm: &Norm) -> Self {
        Self::solve_gated(inputs, &[], norm)
    }

    /// The same for `input * (gate * sigmoid(gate))` in f32, with a gate for each rank or for none.
    pub fn solve_gated(inputs: &[Tensor], gates: &[Tensor], norm: &Norm) -> Self {
        assert!(norm.residual.is_none(), "a split norm has no residual");
        let (hidden, format) = (norm.weight.len(), inputs[0].format());
        let rows = inputs.iter().map(Tensor::len).sum::<usize>() / hidden;
        let mut total = join(rows, inputs);
        if !gates.is_empty() {
            let (gates, gate) = (join(rows, gates), |(x, z): (f32, f32)| x * (z * sigmoid(z)));
            total = Tensor::from_values(Format::F32, total.values().zip(gates.values()).map(gate));
        }
        let expect = |hidden, total, normed| Expected {
            hidden,
            format,
            total,
            normed: Some(normed),
            pre_norm: None,
            collapsed: None,
        };
        let (normed, mut end) = (norm.apply(&total, format), 0);
        let of_rank = |input: &Tensor| {
            let own = end..end + input.len() / rows.max(1);
            end = own.end;
            let normed = normed.chunks(hidden).flat_map(|row| &row[own.clone()]).copied();
            expect(own.len(), input.clone(), normed.collect())
        };
        Self { ranks: inputs.iter().map(of_rank).collect(), whole: expect(hidden, total, normed) }
    }

    /// The right outputs with all ranks' columns side by side.
    pub fn whole(&self) -> &Expected {
        &self.whole
    }

    /// What `rank` must get. Its `total` is that rank's input.
    pub fn of_rank(&self, rank: usize) -> &Expected {
        &self.ranks[rank]
    }

    /// Holds the columns of `rank` to the tolerance of any norm.
    pub fn check(&self, rank: usize, normed: &Tensor) -> Result<(), Mismatch> {
        self.ranks[rank].check(&Outputs { total: None, normed: Some(normed.clone()) })
    }
}

/// The shards side by side.
fn join(rows: usize, shards: &[Tensor]) -> Tensor {
    let bytes: Vec<_> = shards.iter().map(Tensor::bytes).collect();
    Tensor::from_bytes(shards[0].format(), gather_columns(rows, &bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    const NAN: f32 = f32::NAN;

    fn bf16(values: &[f32]) -> Tensor {
        Tensor::from_values(Format::Bf16, values.iter().copied())
    }

    #[test]
    fn each_operation_follows_its_rule() {
        let inputs = [bf16(&[1.0, -0.0, 0.0, NAN, 1.0]), bf16(&[4.0, 0.0, -0.0, 1.0, -NAN])];
        for (op, exact) in [
            (Op::Sum, [5.0, 0.0, 0.0, NAN, NAN]),
            (Op::Mean, [2.5, 0.0, 0.0, NAN, NAN]),
            (Op::Max, [4.0, 0.0, 0.0, NAN, NAN]),
            (Op::Min, [1.0, -0.0, -0.0, NAN, NAN]),
        ] {
            check_exact("sum", &reduce(op, &inputs), &bf16(&exact)).unwrap();
        }
        assert!(check_exact("sum", &bf16(&[0.0]), &bf16(&[-0.0])).is_err());
    }

    #[test]
    fn the_last_shares_are_short_or_empty() {
        assert_eq!([0, 1, 2, 3].map(|rank| share(5, 4, rank)), [0..2, 2..4, 4..5, 5..5]);
    }

    #[test]
    fn a_gather_stacks_or_joins() {
        assert_eq!(gather(&[[1, 2], [3, 4]]), [1, 2, 3, 4]);
        assert_eq!(gather_columns(2, &[[1, 2], [3, 4]]), [1, 3, 2, 4]);
        assert_eq!(share_of_columns(&[1, 3, 2, 4], 2, 2, 1), [3, 4]);
    }

    #[test]
    fn argmax_takes_the_first_nan_or_the_lowest_of_the_largest() {
        let shards = [bf16(&[1.0, -0.0, 9.0]), bf16(&[]), bf16(&[2.0, 2.0, 0.0, -1.0, NAN, NAN])];
        assert_eq!(argmax(3, &shards), (vec![1, 0, 1], bf16(&[2.0, -0.0, NAN])));
    }

    #[test]
    fn a_split_norm_takes_the_mean_square_of_all_columns() {
        let norm = Norm { eps: 11.0, ..Norm::new(bf16(&[2.0, 3.0])) };
        let expected = SplitNorm::solve(&[bf16(&[3.0, 1.0]), bf16(&[-1.0, 3.0])], &norm);
        expected.check(0, &bf16(&[1.5, 0.5])).unwrap();
        expected.check(1, &bf16(&[-0.75, 2.25])).unwrap();
        assert!(expected.check(1, &bf16(&[1.5, 0.5])).is_err());
    }

    /// The sigmoid of 64 is 1, and that of -128 is 0.
    #[test]
    fn a_gate_comes_before_the_norm_of_unequal_widths() {
        let norm = Norm { eps: 0.0, ..Norm::new(bf16(&[1.0, 1.0, 1.0, 3.0])) };
        let inputs = [bf16(&[5.0, 5.0, 5.0]), bf16(&[]), bf16(&[2.0])];
        let gates = [bf16(&[0.0, -128.0, 0.0]), bf16(&[]), bf16(&[64.0])];
        let expected = SplitNorm::solve_gated(&inputs, &gates, &norm);
        expected.check(0, &bf16(&[0.0; 3])).unwrap();
        expected.check(2, &bf16(&[6.0])).unwrap();
    }
}
