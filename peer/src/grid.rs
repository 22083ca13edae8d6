//! The cells to time, and the sides that are timed in them.

use std::collections::BTreeSet;

pub use allfuse_peer::Pattern;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use crate::markdown::Entry;

/// The forms of the fused call are timed at this width, at decode sizes, in a layer.
pub const FORMS_HIDDEN: usize = 7168;
const MOST_DECODE_TOKENS: usize = 16;
/// The argmax is timed on Qwen's vocabulary, whatever the hidden sizes.
const VOCABULARY: usize = 151_936;
const MOST_ARGMAX_TOKENS: usize = 64;
const LEAST_LINK_TOKENS: usize = 2048;
/// More tokens would overflow the peers' 32-bit offsets into their workspaces.
const MOST_TOKENS: usize = 4096;
const MOST_BLOCK_TOKENS: u64 = 8192;

/// The flags that choose the cells. Their defaults give the whole grid.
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
    /// Token counts: up to 4096, or 8192 in a block
    #[arg(long, value_delimiter = ',', default_value = "1,4,16,64,256,2048")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_BLOCK_TOKENS))]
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
        let tokens = if self.decode { &[1, 4, 16] } else { &self.tokens[..] };
        let all = iproduct!(&self.pattern, &self.setting, &self.ranks, &self.hidden, tokens);
        let cells = all.map(|(&pattern, &setting, &ranks, &hidden, &tokens)| {
            let hidden = if pattern == Pattern::Argmax { VOCABULARY } else { hidden };
            Cell { pattern, setting, ranks, hidden, tokens }
        });
        cells.filter(Cell::is_timed).collect()
    }
}

/// One call in one setting, for which each side gets a time.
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
        if Setting::BLOCKS.contains(&self.setting) {
            return self.pattern == Pattern::Fused && self.tokens > 1;
        }
        if self.tokens > MOST_TOKENS {
            return false;
        }
        if self.pattern.is_collective() {
            let is_too_long = self.pattern == Pattern::Argmax && self.tokens > MOST_ARGMAX_TOKENS;
            return self.setting == Setting::Alone && !is_too_long;
        }
        !self.pattern.is_form()
            || (self.setting == Setting::Layer && self.hidden == FORMS_HIDDEN && self.is_decode())
    }

    /// The rank count, hidden size and token count, as entries of a table.
    pub fn sizes(&self) -> Vec<Entry> {
        let sizes = [("Ranks", self.ranks), ("Hidden", self.hidden), ("Tokens", self.tokens)];
        sizes.map(|(heading, size)| (heading, size.to_string())).into()
    }

    /// The pattern, the setting and the sizes, as entries of a table.
    pub fn entries(&self) -> Vec<Entry> {
        let names = [("Pattern", self.pattern.to_string()), ("Setting", self.setting.to_string())];
        [names.into(), self.sizes()].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Setting {
    /// Two GEMMs, which stream 64 MiB of weights. The time is what the call adds to them
    Layer,
    /// Calls back to back, with nothing between them
    Alone,
    /// The two GEMMs of an 8B Llama's MLP, with no call. The time is the whole block's
    Block,
    /// That block, with the call after its GEMMs
    BlockInTurn,
    /// That block, with the call in two bands that the GEMMs hide
    BlockInBands,
    /// A single call, with no rank late
    InStep,
    /// A single call, with one rank 3 ms late. The time is from that rank's start
    #[value(name = "late-3ms")]
    #[serde(rename = "late-3ms")]
    Late3Ms,
    /// As late-3ms, with the rank 30 ms late
    #[value(name = "late-30ms")]
    #[serde(rename = "late-30ms")]
    Late30Ms,
    /// The time of 20 empty kernels on another stream, while a call waits
    BesideKernels,
    /// The time of a copy of 16 MiB to the device, while a call waits
    BesideUpload,
    /// The time of a copy of 16 MiB from the device, while a call waits
    BesideDownload,
    /// The time from an abort to the end of a call that waits
    Abort,
}

impl Setting {
    /// The settings that time many calls in a row, with their titles. The others time one call.
    pub const REPEATED: [(Self, &str); 2] = [(Self::Layer, "in a layer"), (Self::Alone, "alone")];
    pub const BLOCKS: [Self; 3] = [Self::Block, Self::BlockInTurn, Self::BlockInBands];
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
    /// As nccl-plain, on registered windows
    NcclWindow,
    /// A kernel that only exchanges a flag, at 1 token
    FlagFloor,
    /// A kernel that only reads two tensors and writes two, from 2048 tokens
    MemoryFloor,
    /// allfuse through host memory, untuned
    Host,
    /// allfuse through host memory, tuned for each cell
    HostTuned,
    /// allfuse through host memory, untuned, with compression forbidden
    HostRaw,
    /// allfuse through host memory, untuned, with the INT8 wire
    HostInt8,
    /// A bare exchange through host memory: write, raise a flag, poll, read
    Flagged,
    /// A copy to host memory, from 2048 tokens
    LinkWrite,
    /// A copy from host memory, from 2048 tokens
    LinkRead,
    /// Copies to and from host memory at once, each by half of the ranks
    LinkBoth,
    /// llama.cpp's all-reduce through host memory, at 2 ranks. It does no norm
    Llama,
    /// allfuse with its sm_80 code forced, untuned
    Sm80,
    /// allfuse with its sm_90 code and PDL off, untuned
    Sm90,
    /// A layer's GEMMs without the call. The harness subtracts this time from the other sides'.
    #[value(skip)]
    Gemms,
}

impl Side {
    pub const PEERS: [Self; 3] = [Self::Sglang, Self::Flashinfer, Self::Nccl];
    pub const NCCL: [Self; 3] = [Self::Nccl, Self::NcclPlain, Self::NcclWindow];
    /// The sides that use this commit's allfuse, and not the baseline's.
    pub const CURRENT: [Self; 8] = [
        Self::Allfuse,
        Self::Tuned,
        Self::Host,
        Self::HostTuned,
        Self::HostRaw,
        Self::HostInt8,
        Self::Sm80,
        Self::Sm90,
    ];

    /// Whether this side has a column in the table of this pattern's times.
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
            Self::HostRaw | Self::HostInt8 => matches!(pattern, Pattern::Fused | Pattern::Plain),
            Self::Flagged | Self::Llama => pattern == Pattern::Fused,
            Self::Sglang => {
                use Pattern::*;
                matches!(pattern, Fused | MoeFinalize | PreNorm | HyperConnections)
            }
            Self::Flashinfer => !matches!(pattern, Pattern::Fp8Group | Pattern::Nvfp4),
            Self::Nccl => !pattern.is_form(),
            Self::FlagFloor | Self::MemoryFloor | Self::Gemms => false,
            Self::LinkWrite | Self::LinkRead | Self::LinkBoth => false,
        }
    }

    /// Whether this side should have a time in this cell.
    pub fn is_due_in(self, cell: Cell) -> bool {
        let is_fused_alone = (cell.pattern, cell.setting) == (Pattern::Fused, Setting::Alone);
        match self {
            Self::Allfuse | Self::Host => self.covers(cell.pattern),
            _ if Setting::BLOCKS.contains(&cell.setting) => false,
            Self::Baseline | Self::Nccl if cell.setting != Setting::Abort => {
                self.covers(cell.pattern)
            }
            // No other side is timed in the settings that have a single call.
            _ if cell.setting >= Setting::InStep => false,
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
            Self::HostRaw => "Raw wire",
            Self::HostInt8 => "INT8 wire",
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

// A value has one name: on the command line, in the CSV file and in the harness.
serde_plain::derive_display_from_serialize!(Setting);
serde_plain::derive_display_from_serialize!(Side);
