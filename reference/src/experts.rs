//! The end of a mixture of experts on one rank.

use fastrand::Rng;

use crate::sigmoid::sigmoid;
use crate::{Format, Tensor};

/// The experts' rows, and how they make up each token.
#[derive(Clone, Debug)]
pub struct Experts {
    /// The experts' outputs: rows in any order for MoE finalize, or `[slots, tokens, hidden]` for MoE reduction.
    pub rows: Tensor,
    /// The number of rows that make up a token.
    pub slots: usize,
    /// For MoE finalize, `[tokens, slots]` row numbers, where -1 skips a slot.
    pub indices: Option<Vec<i32>>,
    /// A weight for each slot: `[tokens, slots]` with indices, and `[slots, tokens]` without.
    pub weights: Option<Tensor>,
    /// Multiplies the weighted sum.
    pub routed_scale: f32,
    /// The shared expert, `[tokens, hidden]`, which is added last.
    pub shared: Option<Tensor>,
    /// A gate for each token, whose sigmoid weighs the shared expert.
    pub gate: Option<Tensor>,
    /// For MoE finalize, the indices from this value on are padding.
    pub valid_rows: Option<i32>,
}

impl Experts {
    /// An MoE reduction with random rows, f32 weights and a shared expert.
    pub fn random(
        format: Format,
        tokens: usize,
        hidden: usize,
        slots: usize,
        rng: &mut Rng,
    ) -> Self {
        Self {
            rows: Tensor::random(format, slots * tokens * hidden, rng),
            slots,
            indices: None,
            weights: Some(Tensor::random(Format::F32, slots * tokens, rng)),
            routed_scale: 1.0,
            shared: Some(Tensor::random(format, tokens * hidden, rng)),
            gate: None,
            valid_rows: None,
        }
    }

    /// Turns a reduction into an MoE finalize whose indices name every row once, in a random order.
    pub fn shuffled(self, hidden: usize, rng: &mut Rng) -> Self {
        let mut indices: Vec<_> = (0..(self.rows.len() / hidden) as i32).collect();
        rng.shuffle(&mut indices);
        Self { indices: Some(indices), ..self }
    }

    /// The rank's addend.
    pub fn combine(&self, tokens: usize, hidden: usize) -> Tensor {
        let mut values = Vec::new();
        for token in 0..tokens {
            let mut totals = vec![0.0; hidden];
            for (row, index) in (0..self.slots).filter_map(|slot| self.find(tokens, token, slot)) {
                let weight = self.weights.as_ref().map_or(1.0, |weights| weights.value(index));
                if weight == 0.0 {
                    continue;
                }
                for (column, total) in totals.iter_mut().enumerate() {
                    *total = self.rows.value(row * hidden + column).mul_add(weight, *total);
                }
            }
            let format = self.rows.format();
            let gate = self.gate.as_ref().map(|gates| format.round(sigmoid(gates.value(token))));
            let gated = |shared: f32| gate.map_or(shared, |gate| format.round(gate * shared));
            values.extend((token * hidden..).zip(totals).map(
                |(index, total)| match &self.shared {
                    Some(shared) => total.mul_add(self.routed_scale, gated(shared.value(index))),
                    None => total * self.routed_scale,
                },
            ));
        }
        Tensor::from_values(self.rows.format(), values)
    }

    /// Stretches experts for `tokens` tokens to `to` tokens. The values repeat, in rows of their own.
    pub fn repeated(&self, tokens: usize, hidden: usize, to: usize) -> Self {
        if to == tokens {
            return self.clone();
        }
        let (repeats, slots) = (to.div_ceil(tokens), self.slots);
        // Repeats each of the tensor's equal parts.
        let stretch = |tensor: &Tensor, parts: usize| {
            let bytes = tensor.bytes();
            let parts = bytes.chunks((bytes.len() / parts.max(1)).max(1));
            let parts = parts.map(|part| part.repeat(repeats)[..part.len() / tokens * to].to_vec());
            Tensor::from_bytes(tensor.format(), parts.collect::<Vec<_>>().concat())
        };
        let shared = self.shared.as_ref().map(|shared| stretch(shared, 1));
        let gate = self.gate.as_ref().map(|gate| stretch(gate, 1));
        // A reduction's weights, like its rows, lie slot by slot.
        let parts = if self.indices.is_some() { 1 } else { slots };
        let weights = self.weights.as_ref().map(|weights| stretch(weights, parts));
        let Some(indices) = &self.indices else {
            let rows = stretch(&self.rows, slots);
            return Self { rows, weights, shared, gate, indices: None, ..*self };
        };
        let rows = (self.rows.len() / hidden) as i32;
        let moved = |copy| {
            indices.iter().map(move |&row| if self.skips(row) { -1 } else { row + copy * rows })
        };
        Self {
            rows: Tensor::from_bytes(self.rows.format(), self.rows.bytes().repeat(repeats)),
            indices: Some((0..repeats as i32).flat_map(moved).take(to * slots).collect()),
            weights,
            shared,
            gate,
            valid_rows: self.valid_rows.map(|_| repeats as i32 * rows),
            ..*self
        }
    }

    fn skips(&self, index: i32) -> bool {
        index < 0 || self.valid_rows.is_some_and(|valid| index >= valid)
    }

    /// A slot's row and the index of its weight, unless it is skipped.
    fn find(&self, tokens: usize, token: usize, slot: usize) -> Option<(usize, usize)> {
        match &self.indices {
            Some(indices) => {
                let index = token * self.slots + slot;
                (!self.skips(indices[index])).then_some((indices[index] as usize, index))
            }
            None => Some((slot * tokens + token, slot * tokens + token)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bf16(values: &[f32]) -> Tensor {
        Tensor::from_values(Format::Bf16, values.iter().copied())
    }

    #[test]
    fn both_forms_follow_their_formulas_and_can_be_repeated() {
        let reduction = Experts {
            rows: bf16(&[1.0, 2.0, 4.0, 8.0]),
            slots: 2,
            indices: None,
            weights: Some(bf16(&[1.0, 2.0, 3.0, 4.0])),
            routed_scale: 1.0,
            shared: Some(bf16(&[0.5, -0.5])),
            gate: None,
            valid_rows: None,
        };
        assert_eq!(reduction.repeated(2, 1, 3).combine(3, 1), bf16(&[13.5, 35.5, 13.5]));
        let finalize = Experts { indices: Some(vec![3, 0, -1, 1]), routed_scale: 2.0, ..reduction };
        assert_eq!(finalize.repeated(2, 1, 3).combine(3, 1), bf16(&[20.5, 15.5, 20.5]));
        let padded = Experts { valid_rows: Some(3), gate: Some(bf16(&[0.0, 99.0])), ..finalize };
        assert_eq!(padded.repeated(2, 1, 3).combine(3, 1), bf16(&[4.25, 15.5, 4.25]));
    }
}
