//! How a test builds its fusion.

use allfuse_reference::{Experts, Format, Fusion, Norm, Quantizer, Streams, Tensor};
use fastrand::Rng;

/// Adds stages with random operands.
pub trait With {
    fn quantizer(self, quantizer: Quantizer) -> Self;
    fn int8_wire(self) -> Self;
    fn bias(self) -> Self;
    fn reduction(self, experts: usize) -> Self;
    /// Every fifth slot is skipped.
    fn finalize(self, top_k: usize) -> Self;
    /// Of the rows to finalize, the last third is padding that holds NaN.
    fn valid_rows(self) -> Self;
    fn gate(self) -> Self;
    fn each(self, change: impl Fn(&mut Experts)) -> Self;
    fn plain(self) -> Self;
    /// Adds a norm before the residual, with Gemma's weight bias.
    fn pre_norm(self) -> Self;
    fn multiplier(self) -> Self;
    fn residual_scale(self) -> Self;
    /// Hyper-connections take the place of the residual.
    fn streams(self, count: usize) -> Self;
    fn layer_norm(self) -> Self;
    fn layer_norm_with_bias(self) -> Self;
    fn round_before_weight(self) -> Self;
    /// Call this before adding the forms that have weights of their own.
    fn f32_weights(self) -> Self;
    fn f32_residual(self) -> Self;
    fn norm(self, change: impl FnOnce(&mut Norm)) -> Self;
}

impl With for Fusion {
    fn quantizer(self, quantizer: Quantizer) -> Self {
        Self { quantizer: Some(quantizer), ..self }
    }

    fn int8_wire(self) -> Self {
        Self { has_int8_wire: true, ..self }
    }

    fn bias(self) -> Self {
        let (format, hidden) = (self.problem.format(), self.problem.hidden);
        Self { bias: Some(Tensor::random(format, hidden, &mut Rng::with_seed(1))), ..self }
    }

    fn reduction(self, experts: usize) -> Self {
        let (problem, mut rng) = (&self.problem, Rng::with_seed(2));
        let (format, tokens, hidden) = (problem.format(), problem.tokens(), problem.hidden);
        let of_rank = |_| Experts::random(format, tokens, hidden, experts, &mut rng);
        Self { experts: problem.inputs.iter().map(of_rank).collect(), ..self }
    }

    fn finalize(self, top_k: usize) -> Self {
        let (fusion, mut rng) = (self.reduction(top_k), Rng::with_seed(3));
        let route = |(rank, experts): (usize, &Experts)| {
            let mut experts = experts.clone().shuffled(fusion.problem.hidden, &mut rng);
            experts.indices.iter_mut().flatten().skip(rank).step_by(5).for_each(|row| *row = -1);
            Experts { routed_scale: 0.7, ..experts }
        };
        Self { experts: fusion.experts.iter().enumerate().map(route).collect(), ..fusion }
    }

    fn valid_rows(self) -> Self {
        let hidden = self.problem.hidden;
        self.each(|experts| {
            let (rows, valid) = (&experts.rows, experts.rows.len() / hidden * 2 / 3);
            let value = |at| if at < valid * hidden { rows.value(at) } else { f32::NAN };
            experts.rows = Tensor::from_values(rows.format(), (0..rows.len()).map(value));
            experts.valid_rows = Some(valid as i32);
        })
    }

    fn gate(mut self) -> Self {
        let (format, tokens) = (self.problem.format(), self.problem.tokens());
        let mut rng = Rng::with_seed(4);
        for experts in &mut self.experts {
            experts.gate = Some(Tensor::random(format, tokens, &mut rng));
        }
        self
    }

    fn each(mut self, change: impl Fn(&mut Experts)) -> Self {
        self.experts.iter_mut().for_each(change);
        self
    }

    fn plain(self) -> Self {
        let streams = self.streams.map(|streams| Streams { pre: None, ..streams });
        Self { problem: self.problem.plain(), streams, ..self }
    }

    fn pre_norm(self) -> Self {
        self.norm(|norm| {
            (norm.forms.pre_weight, norm.weight_bias) = (Some(like(&norm.weight, 5)), 1.0);
        })
    }

    fn multiplier(self) -> Self {
        self.norm(|norm| norm.forms.multiplier = Some(0.22))
    }

    fn residual_scale(self) -> Self {
        self.norm(|norm| norm.forms.residual_scale = Some(-0.61))
    }

    fn streams(self, count: usize) -> Self {
        let (problem, mut rng) = (&self.problem, Rng::with_seed(9));
        let streams =
            Streams::random(problem.format(), problem.tokens(), problem.hidden, count, &mut rng);
        Self { streams: Some(streams), ..self.norm(|norm| norm.residual = None) }
    }

    fn layer_norm(self) -> Self {
        self.norm(|norm| norm.forms.is_layer_norm = true)
    }

    fn layer_norm_with_bias(self) -> Self {
        self.layer_norm().norm(|norm| norm.forms.bias = Some(like(&norm.weight, 6)))
    }

    fn round_before_weight(self) -> Self {
        self.norm(|norm| norm.forms.rounds_before_weight = true)
    }

    fn f32_weights(self) -> Self {
        self.norm(|norm| norm.weight = like(&norm.weight.to(Format::F32), 7))
    }

    fn f32_residual(self) -> Self {
        self.norm(|norm| {
            norm.residual = norm.residual.as_ref().map(|rows| like(&rows.to(Format::F32), 8));
        })
    }

    fn norm(mut self, change: impl FnOnce(&mut Norm)) -> Self {
        change(self.problem.norm.as_mut().expect("a fused call"));
        self
    }
}

/// Other random values, of this format and length.
fn like(tensor: &Tensor, seed: u64) -> Tensor {
    Tensor::random(tensor.format(), tensor.len(), &mut Rng::with_seed(seed))
}
