//! Greedy decoding, by any model.

use anyhow::{Context, Result, ensure};
use candle_transformers::models::llama::{Config, LlamaEosToks};

/// Rounding in another order moves an f32 logit by far less; a wrong sum, by far more.
const LOGIT_TOLERANCE: f32 = 2e-3;

pub struct Generation {
    pub tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Generation {
    /// `forward` takes new tokens and the position of the first, and returns the next's logits.
    pub fn greedy(
        config: &Config,
        prompt: &[u32],
        most: usize,
        mut forward: impl FnMut(&[u32], usize) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let stops = match &config.eos_token_id {
            Some(LlamaEosToks::Single(token)) => std::slice::from_ref(token),
            Some(LlamaEosToks::Multiple(tokens)) => tokens,
            None => &[],
        };
        let (mut text, mut seen, mut all_logits) = (prompt.to_vec(), 0, Vec::new());
        for _ in 0..most {
            let logits = forward(&text[seen..], seen)?;
            let best = (0..).zip(&logits).max_by(|a, b| a.1.total_cmp(b.1));
            let (token, _) = best.context("the vocabulary is empty")?;
            seen = text.len();
            text.push(token);
            all_logits.extend(logits);
            if stops.contains(&token) {
                break;
            }
        }
        Ok(Self { tokens: text.split_off(prompt.len()), logits: all_logits })
    }

    /// Demands the same tokens and close logits. Returns the largest difference between those.
    pub fn compare(&self, expected: &Self) -> Result<f32> {
        let (found, tokens) = (&self.tokens, &expected.tokens);
        ensure!(found == tokens, "the tokens are {found:?}, not {tokens:?}");
        let differences = self.logits.iter().zip(&expected.logits).map(|(a, b)| (a - b).abs());
        let worst = differences.max_by(f32::total_cmp).unwrap_or(0.0);
        ensure!(worst <= LOGIT_TOLERANCE, "a logit is off by {worst}");
        Ok(worst)
    }
}
