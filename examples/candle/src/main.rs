//! SmolLM2-135M-Instruct, tensor-parallel on candle, with allfuse at every sum and at the argmax.

mod checkpoint;
mod collectives;
mod generation;
mod model;
#[cfg(feature = "nccl")]
mod nccl;
mod ranks;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama as unsharded;
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use checkpoint::{Checkpoint, Size};
use generation::{Generation, Prediction};
use model::Llama;
use ranks::Library;

/// Answers a prompt with SmolLM2-135M-Instruct, split over ranks that are threads.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "Why is the sky blue?")]
    prompt: String,
    /// A folder with config.json, tokenizer.json and model.safetensors [default: download them]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// Use seeded random weights of this size
    #[arg(long, value_name = "SIZE", conflicts_with = "model")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "small")]
    random_weights: Option<Size>,
    /// The type of the weights and activations. candle has no bf16 GEMM on the CPU
    #[arg(long, default_value = "f32")]
    #[arg(value_parser = PossibleValuesParser::new(["f32", "f16", "bf16"]).try_map(|name| name.parse::<DType>()))]
    dtype: DType,
    /// Who makes the sums. The feature `nccl` adds NCCL
    #[arg(long, value_enum, default_value_t = Library::Allfuse)]
    collectives: Library,
    /// Exchange through host memory, as GPUs without peer access do. A long prompt then runs in bands
    #[arg(long)]
    host_memory: bool,
    /// How often to generate, each timed by itself. On a GPU the first also loads the kernels
    #[arg(long, default_value = "1")]
    rounds: NonZero<usize>,
    /// The number of ranks. It must divide the model's key heads
    #[arg(long, default_value_t = 3)]
    ranks: usize,
    /// The most tokens to generate
    #[arg(long, default_value_t = 16)]
    tokens: usize,
    /// Fail unless candle-transformers' unsharded Llama, on the CPU, gives the same tokens
    #[arg(long)]
    check: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(!args.check || args.dtype == DType::F32, "--check needs --dtype f32");
    let checkpoint = match args.random_weights {
        Some(size) => Checkpoint::random(size, args.dtype)?,
        None => Checkpoint::open(args.model.as_deref(), args.dtype)?,
    };
    Llama::check_split(&checkpoint.config, args.ranks)?;
    let vocabulary = checkpoint.config.vocab_size;
    ensure!(
        args.collectives == Library::Allfuse || vocabulary.is_multiple_of(args.ranks),
        "NCCL gathers equal parts, and {} ranks do not divide {vocabulary} logits",
        args.ranks
    );
    let prompt = checkpoint.encode(&args.prompt)?;
    let room = checkpoint.config.max_position_embeddings;
    ensure!(prompt.len().saturating_add(args.tokens) <= room, "the model takes {room} tokens");

    let ranks = generate_sharded(&checkpoint, &prompt, &args)?;
    println!("{}", checkpoint.decode(&ranks[0].tokens)?);

    if args.check {
        let expected = generate_unsharded(&checkpoint, &prompt, args.tokens)?;
        for (rank, found) in ranks.iter().enumerate() {
            let worst =
                found.compare(&expected).with_context(|| format!("rank {rank} is wrong"))?;
            let count = found.tokens.len();
            println!(
                "rank {rank}: the same {count} tokens as unsharded; logits within {worst:.0e}"
            );
        }
    }
    Ok(())
}

fn generate_sharded(
    checkpoint: &Checkpoint,
    prompt: &[u32],
    args: &Args,
) -> Result<Vec<Generation>> {
    let Checkpoint { config, weights, .. } = checkpoint;
    let settings = ranks::config(args.dtype, args.host_memory);
    ranks::on_each(args.ranks, args.collectives, &settings, |shard, comm| {
        let mut model = Llama::load(weights, config, shard)?;
        let mut generate = || {
            let forward = |tokens: &[u32], start| model.forward(tokens, start, comm);
            let generation = Generation::greedy(config, prompt, args.tokens, forward)?;
            if let (0, Some(speed)) = (shard.rank, generation.tokens_a_second()) {
                eprintln!("{:?}: {speed:.1} tokens a second, after the first", args.collectives);
            }
            Ok(generation)
        };
        (1..args.rounds.get()).try_for_each(|_| generate().map(drop))?;
        generate()
    })
}

fn generate_unsharded(checkpoint: &Checkpoint, prompt: &[u32], most: usize) -> Result<Generation> {
    let Checkpoint { config, weights, .. } = checkpoint;
    let model = unsharded::Llama::load(weights.clone(), config)?;
    let mut cache = unsharded::Cache::new(true, weights.dtype(), config, &Device::Cpu)?;
    Generation::greedy(config, prompt, most, |tokens, start| {
        let tokens = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        let logits = model.forward(&tokens, start, &mut cache)?.flatten_all()?;
        Ok(Prediction { token: logits.argmax(0)?.to_scalar()?, logits, first_token: 0 })
    })
}
