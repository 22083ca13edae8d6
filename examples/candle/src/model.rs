//! One rank's share of a Llama: some of its attention heads, of its MLP's columns and of its logits.

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::{D, Device, Module, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::{Embedding, Linear, VarBuilder, ops, rotary_emb};
use candle_transformers::models::llama::Config;
use candle_transformers::utils::repeat_kv;

use crate::collectives::Collectives;
use crate::generation::Prediction;

/// Which share of the model a rank holds, and where.
pub struct Shard {
    pub rank: usize,
    pub world_size: usize,
    pub device: Device,
}

impl Shard {
    /// This rank's part of so many rows or columns. The ranks need not divide them.
    fn part(&self, len: usize) -> Range<usize> {
        len * self.rank / self.world_size..len * (self.rank + 1) / self.world_size
    }

    /// This rank's part of a `[outputs, inputs]` weight, cut along `dim`.
    fn linear(&self, weights: VarBuilder, shape: (usize, usize), dim: usize) -> Result<Linear> {
        let whole = weights.get(shape, "weight")?;
        let part = self.part(whole.dim(dim)?);
        let part = whole.narrow(dim, part.start, part.len())?.force_contiguous()?;
        Ok(Linear::new(part.to_device(&self.device)?, None))
    }

    /// A weight that every rank holds in full.
    fn whole(&self, weights: VarBuilder, shape: &[usize]) -> Result<Tensor> {
        Ok(weights.get(shape, "weight")?.to_device(&self.device)?)
    }
}

pub struct Llama {
    embedding: Embedding,
    first_norm: Tensor,
    layers: Vec<Layer>,
    /// The norm after each attention and each MLP: the input norm of whatever comes next.
    norms: Vec<Tensor>,
    head: Linear,
    /// The token that this rank's first logit is for.
    first_token: usize,
    frequencies: Vec<f32>,
    eps: f32,
}

struct Layer {
    attention: Attention,
    mlp: Mlp,
}

impl Llama {
    pub fn check_split(config: &Config, world_size: usize) -> Result<()> {
        let Config { num_key_value_heads: heads, intermediate_size: columns, .. } = config;
        ensure!(
            heads.is_multiple_of(world_size) && columns.is_multiple_of(world_size),
            "{world_size} ranks cannot share {heads} key heads and {columns} MLP columns equally"
        );
        ensure!(config.rope_scaling.is_none(), "this example has no `rope_scaling`");
        Ok(())
    }

    pub fn load(weights: &VarBuilder, config: &Config, shard: &Shard) -> Result<Self> {
        let hidden = config.hidden_size;
        let layer = |index| weights.pp(format!("model.layers.{index}"));
        let input_norm = |index| match index < config.num_hidden_layers {
            true => shard.whole(layer(index).pp("input_layernorm"), &[hidden]),
            false => shard.whole(weights.pp("model.norm"), &[hidden]),
        };
        let layers = (0..config.num_hidden_layers).map(|index| {
            Ok(Layer {
                attention: Attention::load(layer(index).pp("self_attn"), config, shard)?,
                mlp: Mlp::load(layer(index).pp("mlp"), config, shard)?,
            })
        });
        let norms = (0..config.num_hidden_layers).flat_map(|index| {
            [
                shard.whole(layer(index).pp("post_attention_layernorm"), &[hidden]),
                input_norm(index + 1),
            ]
        });
        let embedding =
            shard.whole(weights.pp("model.embed_tokens"), &[config.vocab_size, hidden])?;
        let head = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        let pairs = hidden / config.num_attention_heads / 2;
        let frequency = |pair| config.rope_theta.powf(pair as f32 / pairs as f32).recip();
        Ok(Self {
            embedding: Embedding::new(embedding, hidden),
            first_norm: input_norm(0)?,
            layers: layers.collect::<Result<_>>()?,
            norms: norms.collect::<Result<_>>()?,
            head: shard.linear(weights.pp(head), (config.vocab_size, hidden), 0)?,
            first_token: shard.part(config.vocab_size).start,
            frequencies: (0..pairs).map(frequency).collect(),
            eps: config.rms_norm_eps as f32,
        })
    }

    /// The token that follows `tokens`, the first of which is at position `start`. Position 0
    /// begins a new text.
    pub fn forward(
        &mut self,
        tokens: &[u32],
        start: usize,
        comm: &dyn Collectives,
    ) -> Result<Prediction> {
        if start == 0 {
            self.layers.iter_mut().for_each(|layer| layer.attention.past.reset());
        }
        let (device, eps) = (self.first_norm.device(), self.eps);
        let positions = Positions::new(start, tokens.len(), &self.frequencies, &self.first_norm)?;
        let residual = self.embedding.forward(&Tensor::new(tokens, device)?)?;
        let normed = ops::rms_norm(&residual, &self.first_norm, eps)?;
        let [_, x] = comm.run([residual, normed], &self.norms, eps, &mut |index, band, x| {
            let Layer { attention, mlp } = &mut self.layers[index / 2];
            if index % 2 == 0 { attention.forward(x, &positions.of(band)?) } else { mlp.forward(x) }
        })?;
        let last = x.narrow(0, tokens.len() - 1, 1)?;
        let (label, first_token) = (2 * self.layers.len() as u32, self.first_token);
        let logits = self.head.forward(&last)?.flatten_all()?;
        let token = comm.best_token(label, &logits, first_token)?;
        Ok(Prediction { token, logits, first_token })
    }
}

/// What attention needs to know of where the new tokens stand.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Positions {
    /// The tensors get the type and the device of `like`.
    fn new(start: usize, count: usize, frequencies: &[f32], like: &Tensor) -> Result<Self> {
        let (end, dtype, device) = (start + count, like.dtype(), like.device());
        let rotation = |part: fn(f32) -> f32| {
            let row = |at| frequencies.iter().map(move |frequency| part(at as f32 * frequency));
            Tensor::from_iter((start..end).flat_map(row), device)?
                .reshape((count, ()))?
                .to_dtype(dtype)
        };
        let row = |at| (0..end).map(move |key| if key > at { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter((start..end).flat_map(row), device)?.reshape((count, end))?;
        Ok(Self { cos: rotation(f32::cos)?, sin: rotation(f32::sin)?, mask: mask.to_dtype(dtype)? })
    }

    /// The positions of some of the tokens, which see none of the later ones.
    fn of(&self, band: Range<usize>) -> candle_core::Result<Self> {
        let (tokens, keys) = self.mask.dims2()?;
        let rows = |whole: &Tensor| whole.narrow(0, band.start, band.len());
        let mask = rows(&self.mask)?.narrow(1, 0, keys - tokens + band.end)?;
        Ok(Self { cos: rows(&self.cos)?, sin: rows(&self.sin)?, mask })
    }
}

struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    head_size: usize,
    /// The keys and values so far.
    past: ConcatKvCache,
}

impl Attention {
    fn load(weights: VarBuilder, config: &Config, shard: &Shard) -> Result<Self> {
        let hidden = config.hidden_size;
        let head_size = hidden / config.num_attention_heads;
        let key_shape = (config.num_key_value_heads * head_size, hidden);
        Ok(Self {
            query: shard.linear(weights.pp("q_proj"), (hidden, hidden), 0)?,
            key: shard.linear(weights.pp("k_proj"), key_shape, 0)?,
            value: shard.linear(weights.pp("v_proj"), key_shape, 0)?,
            output: shard.linear(weights.pp("o_proj"), (hidden, hidden), 1)?,
            head_size,
            past: ConcatKvCache::new(2),
        })
    }

    /// This rank's term of the sum.
    fn forward(&mut self, x: &Tensor, positions: &Positions) -> candle_core::Result<Tensor> {
        let tokens = x.dim(0)?;
        let heads = |projection: &Linear| {
            let heads = projection.forward(x)?.reshape((1, tokens, (), self.head_size))?;
            heads.transpose(1, 2)?.contiguous()
        };
        let rotate = |heads| rotary_emb::rope(&heads, &positions.cos, &positions.sin);
        let queries = rotate(heads(&self.query)?)?;
        let (new_keys, new_values) = (rotate(heads(&self.key)?)?, heads(&self.value)?);
        let (keys, values) = self.past.append(&new_keys, &new_values)?;

        let group = queries.dim(1)? / keys.dim(1)?;
        let scores = queries.matmul(&repeat_kv(keys, group)?.t()?)?;
        let scores = (scores / (self.head_size as f64).sqrt())?.broadcast_add(&positions.mask)?;
        let mixed = ops::softmax_last_dim(&scores)?.matmul(&repeat_kv(values, group)?)?;
        self.output.forward(&mixed.squeeze(0)?.transpose(0, 1)?.flatten_from(D::Minus2)?)
    }
}

struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn load(weights: VarBuilder, config: &Config, shard: &Shard) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            gate: shard.linear(weights.pp("gate_proj"), (inner, hidden), 0)?,
            up: shard.linear(weights.pp("up_proj"), (inner, hidden), 0)?,
            down: shard.linear(weights.pp("down_proj"), (hidden, inner), 1)?,
        })
    }

    /// This rank's term of the sum.
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.down.forward(&(self.gate.forward(x)?.silu()? * self.up.forward(x)?)?)
    }
}
