//! A model's weights on the host: from the Hub, from a folder, or made up.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Config, LlamaConfig};
use rayon::prelude::*;
use tokenizers::Tokenizer;

const HUB: &str = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main";
const DOWNLOADS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/SmolLM2-135M-Instruct");

/// The shape of random weights.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Size {
    /// SmolLM2-135M with 3 layers and a small vocabulary
    Small,
    /// Llama 3.2 1B, for 1, 2, 4 or 8 ranks
    #[value(name = "1b")]
    Billion,
}

pub struct Checkpoint {
    pub config: Config,
    pub weights: VarBuilder<'static>,
    /// Random weights have no tokenizer.
    pub tokenizer: Option<Tokenizer>,
}

impl Checkpoint {
    /// Downloads the model, once, unless a folder is named.
    pub fn open(folder: Option<&Path>, dtype: DType) -> Result<Self> {
        let locate = |name: &str| match folder {
            Some(folder) => Ok(folder.join(name)),
            None => download(name).with_context(|| format!("downloading {HUB}/{name}")),
        };
        let config: LlamaConfig =
            parse(&locate("config.json")?, |bytes| Ok(serde_json::from_slice(bytes)?))?;
        let tokenizer = parse(&locate("tokenizer.json")?, |bytes| {
            Tokenizer::from_bytes(bytes).map_err(|error| anyhow!(error))
        })?;
        let tensors = parse(&locate("model.safetensors")?, |bytes| {
            let tensors = candle_core::safetensors::load_buffer(bytes, &Device::Cpu)?.into_iter();
            tensors.map(|(name, tensor)| Ok((name, tensor.to_dtype(dtype)?))).collect()
        })?;
        let weights = VarBuilder::from_tensors(tensors, dtype, &Device::Cpu);
        Ok(Self { config: config.into_config(false), weights, tokenizer: Some(tokenizer) })
    }

    /// Seeded weights.
    pub fn random(size: Size, dtype: DType) -> Result<Self> {
        let (hidden, inner, vocabulary, layers, heads, key_heads) = match size {
            Size::Small => (576, 1536, 512, 3, 9, 3),
            Size::Billion => (2048, 8192, 128_256, 16, 32, 8),
        };
        let keys = hidden / heads * key_heads;
        let config = Config {
            hidden_size: hidden,
            intermediate_size: inner,
            vocab_size: vocabulary,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: key_heads,
            tie_word_embeddings: true,
            ..Config::config_7b_v2(false)
        };
        let mut shapes = vec![
            ("model.embed_tokens".to_string(), vec![vocabulary, hidden]),
            ("model.norm".to_string(), vec![hidden]),
        ];
        for index in 0..config.num_hidden_layers {
            let layer = [
                ("input_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![hidden, hidden]),
                ("self_attn.k_proj", vec![keys, hidden]),
                ("self_attn.v_proj", vec![keys, hidden]),
                ("self_attn.o_proj", vec![hidden, hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("mlp.gate_proj", vec![inner, hidden]),
                ("mlp.up_proj", vec![inner, hidden]),
                ("mlp.down_proj", vec![hidden, inner]),
            ];
            shapes.extend(layer.map(|(name, dims)| (format!("model.layers.{index}.{name}"), dims)));
        }

        let tensors = shapes.into_par_iter().enumerate().map(|(seed, (name, dims))| {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            let (centre, spread) = if dims.len() == 1 { (1.0, 1.0) } else { (0.0, 0.2) };
            let values = (0..dims.iter().product()).map(|_| centre + spread * (rng.f32() - 0.5));
            Ok((
                name + ".weight",
                Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?.to_dtype(dtype)?,
            ))
        });
        let weights =
            VarBuilder::from_tensors(tensors.collect::<Result<_>>()?, dtype, &Device::Cpu);
        Ok(Self { config, weights, tokenizer: None })
    }

    /// The tokens of a chat in which the user has said `prompt`.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let chat = format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n");
        let Some(tokenizer) = &self.tokenizer else {
            return Ok(prompt.bytes().chain([0]).map(u32::from).collect());
        };
        Ok(tokenizer.encode(chat, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.decode(tokens, true).map_err(|error| anyhow!(error)),
            None => Ok(format!("{tokens:?}")),
        }
    }
}

fn download(name: &str) -> Result<PathBuf> {
    let path = Path::new(DOWNLOADS).join(name);
    if !path.exists() {
        eprintln!("downloading {name}");
        std::fs::create_dir_all(DOWNLOADS)?;
        let client = ureq::builder().timeout_read(Duration::from_secs(300)).build();
        let mut body = client.get(&format!("{HUB}/{name}")).call()?.into_reader();
        let mut partial = tempfile::NamedTempFile::new_in(DOWNLOADS)?;
        std::io::copy(&mut body, &mut partial)?;
        partial.persist(&path)?;
    }
    Ok(path)
}

fn parse<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let parsed = std::fs::read(path).map_err(Into::into).and_then(|bytes| parse(&bytes));
    parsed.with_context(|| format!("reading {}", path.display()))
}
