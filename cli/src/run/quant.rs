//! The flags that quantise `normed`.

use allfuse_reference::Quantizer;
use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::TypedValueParser;

use crate::options::{one_of, up_to};
use crate::task::{Numbers, Pattern};

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Also quantise `normed`, into `quantized` and `scales`
    #[arg(long, value_parser = quantizers())]
    quant: Option<Pattern>,
    /// The scale of fp8-static, or the global scale of nvfp4 [default: 1]
    #[arg(long, value_name = "S", allow_hyphen_values = true, value_parser = scale)]
    scale: Option<f32>,
    /// The number of elements that share a scale in fp8-group [default: 128]
    #[arg(long, value_name = "G", value_parser = up_to(allfuse::Shape::MAX_HIDDEN))]
    group_size: Option<usize>,
    /// Round the scales of fp8-group or fp8-group-columns up to powers of two
    #[arg(long)]
    power_of_two_scales: bool,
    /// Cap the largest magnitude of a token in fp8-token, so that larger values saturate
    #[arg(long, value_name = "B", allow_hyphen_values = true, value_parser = scale)]
    amax_bound: Option<f32>,
}

fn quantizers() -> impl TypedValueParser<Value = Pattern> {
    let mut patterns = Pattern::value_variants().to_vec();
    patterns.retain(|pattern| pattern.quantizer(Numbers::DEFAULT).is_some());
    one_of(&patterns)
}

fn scale(text: &str) -> Result<f32> {
    let scale: f32 = text.parse()?;
    ensure!(scale.is_normal() && scale > 0.0, "it must be positive, from 1.2e-38 to 3.4e38");
    Ok(scale)
}

impl Flags {
    /// The quantiser that the flags ask for. Refuses a number that it would not use.
    pub fn quantizer(&self) -> Result<Option<Quantizer>> {
        let numbers = Numbers {
            scale: self.scale.unwrap_or(Numbers::DEFAULT.scale),
            group_size: self.group_size.unwrap_or(Numbers::DEFAULT.group_size),
            power_of_two: self.power_of_two_scales,
            amax_bound: self.amax_bound,
            ..Numbers::DEFAULT
        };
        let quantizer = self.quant.and_then(|pattern| pattern.quantizer(numbers));
        let is = |pattern| self.quant == Some(pattern);
        let (has_bound, has_groups) =
            (is(Pattern::Fp8Token), self.quant.is_some_and(Pattern::has_groups));
        let has_scale = quantizer.and_then(Quantizer::given_scale).is_some() && !has_bound;
        ensure!(has_scale || self.scale.is_none(), "--scale is for --quant fp8-static or nvfp4");
        ensure!(has_groups || self.group_size.is_none(), "--group-size is for --quant fp8-group");
        ensure!(
            is(Pattern::Fp8Group) || is(Pattern::Fp8GroupColumns) || !self.power_of_two_scales,
            "--power-of-two-scales is for --quant fp8-group or fp8-group-columns"
        );
        ensure!(has_bound || self.amax_bound.is_none(), "--amax-bound is for --quant fp8-token");
        Ok(quantizer)
    }
}
