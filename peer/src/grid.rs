//! The cells to time, and the sides that are timed in them.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use serde::{Deserialize, Serialize};

/// The forms of the fused call are timed at this width, at decode sizes, in a layer.
pub const FORMS_HIDDEN: usize = 7168;
/// The headings above [`Cell::sizes`].
pub const SIZES: [&str; 3] = ["Ranks", "Hidden", "Tokens"];
const MOST_DECODE_TOKENS: usize = 16;
/// The argmax is timed on Qwen's vocabulary, whatever the hidden sizes.
const VOCABULARY: usize = 151_936;
const MOST_ARGMAX_TOKENS: usize = 64;
const LEAST_LINK_TOKENS: usize = 2048;
/// The peers' offsets into their workspaces have 32 bits.
const MOST_TOKENS: u64 = 4096;

/// The defaults are the whole grid.
#[derive(clap::Args)]
pub struct Grid {
    /// Rank counts
    #[arg(long, value_delimiter = ',', default_value = "2,4,8")]
    #[arg(value_parser = number_among(["2", "4", "8"]))]
    ranks: Vec<usize>,
    /// Hidden sizes. SGLang's kernels are compiled for each
    #[arg(long, value_delimiter = ',', default_value = "4096,7168,8192")]
    #[arg(value_parser = number_among(["4096", "7168", "8192"]))]
    hidden: Vec<usize>,
    /// Token counts, up to 4096
    #[arg(long, value_delimiter = ',', default_value = "1,4,16,64,256,2048")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_TOKENS))]
    tokens: Vec<usize>,
    /// Short for --tokens 1,4,16
    #[arg(long, conflicts_with = "tokens")]
    decode: bool,
    /// What comes before each call, or what a late rank does to it
    #[arg(long, value_delimiter = ',', default_value = "layer,alone")]
    setting: Vec<Setting>,
    /// What a call computes. The forms of the fused call are timed only in a layer, at hidden 7168,
    /// up to 16 tokens. The other collectives are timed only alone, and argmax on 151,936 columns,
    /// up to 64 tokens
    #[arg(long, value_delimiter = ',')]
    #[arg(
        default_value = "fused,fp8-static,fp8-token,fp8-group,fp8-group-packed,nvfp4,moe-finalize"
    )]
    pattern: Vec<Pattern>,
}

fn number_among(numbers: [&'static str; 3]) -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(numbers).try_map(|number| number.parse::<usize>())
}

impl Grid {
    pub fn cells(&self) -> BTreeSet<Cell> {
        let token_counts = if self.decode { &[1, 4, 16] } else { &self.tokens[..] };
        let mut cells = BTreeSet::new();
        for &pattern in &self.pattern {
            for &setting in &self.setting {
                for &ranks in &self.ranks {
                    for &hidden in &self.hidden {
                        let hidden = if pattern == Pattern::Argmax { VOCABULARY } else { hidden };
                        let cell = |&tokens| Cell { pattern, setting, ranks, hidden, tokens };
                        cells.extend(token_counts.iter().map(cell).filter(Cell::is_timed));
                    }
                }
            }
        }
        cells
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub pattern: Pattern,
    pub setting: Setting,
    pub ranks: usize,
    pub hidden: usize,
    pub tokens: usize,
}

impl Cell {
    pub fn is_decode(&self) -> bool {
        self.tokens <= MOST_DECODE_TOKENS
    }

    fn is_timed(&self) -> bool {
        if self.pattern.is_collective() {
            let is_too_long = self.pattern == Pattern::Argmax && self.tokens > MOST_ARGMAX_TOKENS;
            return self.setting == Setting::Alone && !is_too_long;
        }
        !self.pattern.is_form()
            || (self.setting == Setting::Layer && self.hidden == FORMS_HIDDEN && self.is_decode())
    }

    /// Ranks, hidden size and tokens.
    pub fn sizes(&self) -> [String; 3] {
        [self.ranks, self.hidden, self.tokens].map(|size| size.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Setting {
    /// Two GEMMs, which stream 64 MiB of weights. The time is what the call adds to them
    Layer,
    /// The call before it
    Alone,
    /// A single call, with no rank late
    InStep,
    /// A single call, with one rank 3 ms late. The time is from that rank's start
    #[value(name = "late-3ms")]
    #[serde(rename = "late-3ms")]
    Late3Ms,
    /// The same, 30 ms late
    #[value(name = "late-30ms")]
    #[serde(rename = "late-30ms")]
    Late30Ms,
    /// The time of 20 empty kernels on another stream, while a call waits
    BesideKernels,
    /// The same for a copy of 16 MiB to the device
    BesideUpload,
    /// The same for a copy from it
    BesideDownload,
    /// The time from an abort to the end of a call that waits
    Abort,
}

impl Setting {
    /// Those that time many calls in a row, with their titles.
    pub const REPEATED: [(Self, &str); 2] = [(Self::Layer, "in a layer"), (Self::Alone, "alone")];

    fn has_single_call(self) -> bool {
        self >= Self::InStep
    }
}

/// As `allfuse bench` names those that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    Fused,
    Plain,
    Fp8Static,
    Fp8Token,
    Fp8Group,
    Fp8GroupPacked,
    Nvfp4,
    MoeFinalize,
    ValidRows,
    SharedGate,
    F32Weights,
    F32Residual,
    PreNorm,
    Multiplier,
    LayerNorm,
    RoundBeforeWeight,
    Bias,
    Strides,
    Fp8TokenBounded,
    Fp8GroupColumns,
    Fp8GroupPowerOfTwo,
    Nvfp4Swizzled,
    #[value(name = "nvfp4-8x4")]
    #[serde(rename = "nvfp4-8x4")]
    Nvfp4Swizzled8x4,
    Mxfp8,
    Mxfp8Swizzled,
    Mxfp4,
    Mxfp4Swizzled,
    Int8Token,
    AllGather,
    ReduceScatter,
    Broadcast,
    ShardedNorm,
    Argmax,
}

impl Pattern {
    /// Whether it is the fused call with a stage added.
    pub fn is_form(self) -> bool {
        !matches!(self, Self::Fused | Self::Plain) && !self.is_collective()
    }

    /// Whether it is a form that is held to a [target](crate::forms).
    pub fn is_model_form(self) -> bool {
        self.is_form() && self > Self::MoeFinalize
    }

    /// Whether it is another collective than the all-reduce.
    pub fn is_collective(self) -> bool {
        use Pattern::*;
        matches!(self, AllGather | ReduceScatter | Broadcast | ShardedNorm | Argmax)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    /// The plan that a user gets without tuning
    Allfuse,
    /// allfuse tuned for each cell: cold for a layer, hot for calls alone
    Tuned,
    /// The build of `cargo xtask peer --baseline`, untuned
    Baseline,
    Sglang,
    Flashinfer,
    Nccl,
    /// NCCL's other collectives, on plain buffers. For argmax, its all-gather of the logits
    NcclPlain,
    /// The same on registered windows
    NcclWindow,
    /// A kernel that only exchanges a flag, at 1 token
    FlagFloor,
    /// A kernel that only reads two tensors and writes two, from 2048 tokens
    MemoryFloor,
    /// allfuse through host memory, untuned
    Host,
    /// The same, tuned for each cell
    HostTuned,
    /// A bare exchange through host memory: write, raise a flag, poll, read
    Flagged,
    /// A copy to host memory, from 2048 tokens
    LinkWrite,
    /// A copy from it
    LinkRead,
    /// Both at once, by half of the ranks each
    LinkBoth,
    /// llama.cpp's all-reduce through host memory, at 2 ranks. It does no norm
    Llama,
    /// allfuse with its sm_80 code forced, untuned
    Sm80,
    /// allfuse with its sm_90 code and PDL off, untuned
    Sm90,
    /// A layer without its call.
    #[value(skip)]
    Gemms,
}

impl Side {
    pub const PEERS: [Self; 3] = [Self::Sglang, Self::Flashinfer, Self::Nccl];
    pub const NCCL: [Self; 3] = [Self::Nccl, Self::NcclPlain, Self::NcclWindow];
    /// Those that make a communicator with today's library.
    pub const CURRENT: [Self; 6] =
        [Self::Allfuse, Self::Tuned, Self::Host, Self::HostTuned, Self::Sm80, Self::Sm90];

    /// Whether it has a column among this pattern's times.
    pub fn covers(self, pattern: Pattern) -> bool {
        match self {
            Self::Allfuse => true,
            Self::NcclPlain | Self::NcclWindow => {
                pattern.is_collective() && pattern != Pattern::ShardedNorm
            }
            _ if pattern.is_collective() => false,
            Self::Baseline | Self::Flashinfer if pattern.is_model_form() => false,
            Self::Tuned | Self::Baseline => true,
            Self::Host | Self::HostTuned | Self::Sm80 | Self::Sm90 => true,
            Self::Flagged | Self::Llama => pattern == Pattern::Fused,
            Self::Sglang => {
                matches!(pattern, Pattern::Fused | Pattern::MoeFinalize | Pattern::PreNorm)
            }
            Self::Flashinfer => !matches!(pattern, Pattern::Fp8Group | Pattern::Nvfp4),
            Self::Nccl => !pattern.is_form(),
            Self::FlagFloor | Self::MemoryFloor | Self::Gemms => false,
            Self::LinkWrite | Self::LinkRead | Self::LinkBoth => false,
        }
    }

    /// Whether this cell should have a time from it.
    pub fn is_due_in(self, cell: Cell) -> bool {
        let is_fused_alone = (cell.pattern, cell.setting) == (Pattern::Fused, Setting::Alone);
        match self {
            Self::Allfuse | Self::Host => self.covers(cell.pattern),
            Self::Baseline | Self::Nccl if cell.setting != Setting::Abort => {
                self.covers(cell.pattern)
            }
            _ if cell.setting.has_single_call() => false,
            Self::Flagged => is_fused_alone,
            Self::Llama => is_fused_alone && cell.ranks == 2,
            Self::LinkWrite | Self::LinkRead | Self::LinkBoth => {
                is_fused_alone && cell.tokens >= LEAST_LINK_TOKENS
            }
            _ => self.covers(cell.pattern),
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Allfuse => "allfuse",
            Self::Tuned => "Tuned",
            Self::Baseline => "Baseline",
            Self::Sglang => "SGLang",
            Self::Flashinfer => "FlashInfer",
            Self::Nccl => "NCCL",
            Self::NcclPlain => "NCCL, plain",
            Self::NcclWindow => "NCCL, windows",
            Self::FlagFloor => "Flag floor",
            Self::MemoryFloor => "Memory floor",
            Self::Host => "allfuse, host",
            Self::HostTuned => "Tuned, host",
            Self::Flagged => "Bare exchange",
            Self::LinkWrite => "To the host",
            Self::LinkRead => "From the host",
            Self::LinkBoth => "Both ways",
            Self::Llama => "llama.cpp",
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90, PDL off",
            Self::Gemms => "GEMMs",
        }
    }
}

/// The name on the command line, in the CSV file and in the harness.
macro_rules! display_name {
    ($($kind:ty),*) => {$(
        impl Display for $kind {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_name!(Setting, Pattern, Side);
