//! Hyper-connections: several residual streams for each token.

use fastrand::Rng;

use crate::{Format, Tensor};

/// The operands of hyper-connections, the same on every rank. The coefficients are f32.
#[derive(Clone, Debug)]
pub struct Streams {
    /// The number of streams of a token.
    pub count: usize,
    /// [tokens, count, hidden]
    pub residual: Tensor,
    /// [tokens, count]
    pub post: Tensor,
    /// [tokens, count, count]: a row for each old stream.
    pub comb: Tensor,
    /// [tokens, count], if a norm follows.
    pub pre: Option<Tensor>,
}

impl Streams {
    /// Random streams and coefficients, with `pre`.
    pub fn random(
        format: Format,
        tokens: usize,
        hidden: usize,
        count: usize,
        rng: &mut Rng,
    ) -> Self {
        let residual = Tensor::random(format, tokens * count * hidden, rng);
        let mut random =
            |len| Tensor::from_values(Format::F32, (0..len).map(|_| 2.0 * rng.f32() - 0.5));
        let (post, comb) = (random(tokens * count), random(tokens * count * count));
        Self { count, residual, post, comb, pre: Some(random(tokens * count)) }
    }

    /// The new streams.
    pub(crate) fn after(&self, sum: &Tensor, hidden: usize) -> Tensor {
        let element = |index: usize| {
            let (row, column) = (index / hidden, index % hidden);
            let (token, stream) = (row / self.count, row % self.count);
            let terms = self.rows_of(token).map(|old| {
                self.comb.value(old * self.count + stream)
                    * self.residual.value(old * hidden + column)
            });
            terms.fold(self.post.value(row) * sum.value(token * hidden + column), |a, b| a + b)
        };
        Tensor::from_values(sum.format(), (0..self.residual.len()).map(element))
    }

    /// The row that `pre` makes of each token's `streams`, or no rows without `pre`.
    pub(crate) fn collapse(&self, streams: &Tensor, hidden: usize) -> Tensor {
        let elements = self.pre.iter().flat_map(|pre| {
            (0..streams.len() / self.count).map(|index| {
                let term = |row| pre.value(row) * streams.value(row * hidden + index % hidden);
                self.rows_of(index / hidden).map(term).fold(-0.0, |a, b| a + b)
            })
        });
        Tensor::from_values(streams.format(), elements)
    }

    fn rows_of(&self, token: usize) -> impl Iterator<Item = usize> {
        token * self.count..(token + 1) * self.count
    }
}

#[test]
fn a_row_of_comb_spreads_one_old_stream() {
    let of = |format, values: &[f32]| Tensor::from_values(format, values.iter().copied());
    let streams = Streams {
        count: 2,
        residual: of(Format::Bf16, &[1.0, 10.0]),
        post: of(Format::F32, &[0.5, 2.0]),
        comb: of(Format::F32, &[1.0, 3.0, 0.0, -1.0]),
        pre: Some(of(Format::F32, &[2.0, 4.0])),
    };
    let new = streams.after(&of(Format::Bf16, &[4.0]), 1);
    assert_eq!(new, of(Format::Bf16, &[3.0, 1.0]));
    assert_eq!(streams.collapse(&new, 1), of(Format::Bf16, &[10.0]));
}
