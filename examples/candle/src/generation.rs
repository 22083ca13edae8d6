//! Greedy decoding, by any model.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_transformers::models::llama::{Config, LlamaEosToks};

/// Rounding in another order moves an f32 logit by far less; a wrong sum, by far more.
const LOGIT_TOLERANCE: f32 = 2e-3;

/// What a model, or one rank of it, makes of a text.
pub struct Prediction {
    pub token: u32,
    /// The logits of the tokens from `first_token` on. They leave their device only to be compared.
    pub logits: Tensor,
    pub first_token: usize,
}

pub struct Generation {
    pub tokens: Vec<u32>,
    steps: Vec<Prediction>,
    /// When each token reached the host.
    times: Vec<Instant>,
}

impl Generation {
    /// `forward` takes new tokens and the position of the first, and predicts the next.
    pub fn greedy(
        config: &Config,
        prompt: &[u32],
        most: usize,
        mut forward: impl FnMut(&[u32], usize) -> Result<Prediction>,
    ) -> Result<Self> {
        let stops = match &config.eos_token_id {
            Some(LlamaEosToks::Single(token)) => std::slice::from_ref(token),
            Some(LlamaEosToks::Multiple(tokens)) => tokens,
            None => &[],
        };
        let (mut text, mut seen, mut steps) = (prompt.to_vec(), 0, Vec::new());
        let mut times = Vec::new();
        for _ in 0..most {
            let step = forward(&text[seen..], seen)?;
            times.push(Instant::now());
            let token = step.token;
            seen = text.len();
            text.push(token);
            steps.push(step);
            if stops.contains(&token) {
                break;
            }
        }
        Ok(Self { tokens: text.split_off(prompt.len()), steps, times })
    }

    /// The rate of decoding, which leaves out the prompt's step.
    pub fn tokens_a_second(&self) -> Option<f64> {
        let [first, .., last] = self.times[..] else { return None };
        Some((self.times.len() - 1) as f64 / (last - first).as_secs_f64())
    }

    /// Demands the tokens of an unsharded model, and close logits. Returns their largest difference.
    pub fn compare(&self, expected: &Self) -> Result<f32> {
        let (found, tokens) = (&self.tokens, &expected.tokens);
        ensure!(found == tokens, "the tokens are {found:?}, not {tokens:?}");
        let mut differences = Vec::new();
        for (step, whole) in self.steps.iter().zip(&expected.steps) {
            let (part, whole) = (step.logits.to_vec1::<f32>()?, whole.logits.to_vec1::<f32>()?);
            differences
                .extend(part.iter().zip(&whole[step.first_token..]).map(|(a, b)| (a - b).abs()));
        }
        let worst = differences.into_iter().max_by(f32::total_cmp).unwrap_or(0.0);
        ensure!(worst <= LOGIT_TOLERANCE, "a logit is off by {worst}");
        Ok(worst)
    }
}
