//! The numbers that calls sum, on which the time of a compressed wire depends.

use anyhow::Result;
use safetensors::SafeTensors;

const SAMPLE: &[u8] = include_bytes!("../../samples/smollm2-layer11.safetensors");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Inputs {
    /// Roughly normal numbers
    Normal,
    /// The real activations of the project's sample, repeated
    Real,
    /// Random bits, of finite numbers below 2. They do not compress
    Random,
}

impl Inputs {
    /// The bytes of the bf16 elements to repeat, or `None` if the harness draws its own.
    pub fn bytes(self) -> Result<Option<Vec<u8>>> {
        const TOP_BIT_OF_EXPONENT: u16 = 1 << 14;
        let mut rng = fastrand::Rng::with_seed(0);
        let random = |_| (rng.u16(..) & !TOP_BIT_OF_EXPONENT).to_le_bytes();
        Ok(match self {
            Self::Normal => None,
            Self::Real => Some(SafeTensors::deserialize(SAMPLE)?.tensor("input")?.data().to_vec()),
            Self::Random => Some((0..1 << 20).flat_map(random).collect()),
        })
    }
}
