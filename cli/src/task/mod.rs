//! One call of any collective, as every command makes it.
//!
//! A [`Task`] holds all ranks' inputs on the host. [`Staged`] puts one rank's part of it in device
//! memory and makes the call, and a [`Judge`] holds what was [`Written`] to the reference.

mod bands;
mod group;
mod judge;
mod kind;
mod messages;
mod name;
mod outputs;
mod staged;
mod stages;

use std::fmt::{self, Display};

use allfuse::fixture::{Flow, Operand, Part};
use allfuse::{Config, DType};
use allfuse_reference::collectives::gather_columns;
use allfuse_reference::{Experts, Format, Fusion, Norm, Problem, Quantizer, Streams, Tensor};
use fastrand::Rng;
use itertools::Itertools;
use safetensors::Dtype;

pub use self::bands::BandsFlag;
pub use self::group::GroupFlag;
pub use self::judge::Judge;
pub use self::kind::{Along, Flags, Kind, check_flag, either, fits_rows};
pub use self::name::Name;
pub use self::outputs::{Holds, Output, Spread, UNWRITTEN, Written};
pub use self::staged::{Staged, rotate, run_once, tile};
pub use self::stages::{MIXES, Numbers, Pattern};

/// The `max_hidden` of a communicator whose calls have no rows. Any `--max-sms` can hold it.
pub const LEAST_HIDDEN: usize = 8;

/// Every rank's inputs to one call.
pub struct Task {
    pub kind: Kind,
    /// The type of the inputs. A collective that only moves bytes ignores it.
    pub format: Format,
    /// In a reduction without a norm, a type that takes the place of `format`.
    pub other_type: Option<DType>,
    pub tokens: usize,
    /// The elements in a row of each rank, or the bytes if they are only moved.
    pub widths: Vec<usize>,
    /// Each rank's rows. With experts they give only the shape.
    pub inputs: Vec<Vec<u8>>,
    /// Each rank's experts, or none.
    pub experts: Vec<Experts>,
    pub has_int8_wire: bool,
    pub bias: Option<Tensor>,
    pub streams: Option<Streams>,
    /// In a split norm, each rank's gate, or none.
    pub gates: Vec<Tensor>,
    /// A split norm has every rank's weights, end to end.
    pub norm: Option<Norm>,
    pub quantizer: Option<Quantizer>,
    /// The elements between two rows, if the call has strides.
    pub gap: Option<usize>,
    /// In an argmax, the elements of padding after each row of each rank, or none.
    pub paddings: Vec<usize>,
    /// The bytes by which the input and the output miss their buffers' aligned starts.
    pub offset: usize,
    /// The number of bands, if the call is made in two halves.
    pub bands: Option<usize>,
}

impl Task {
    /// A task without stages, on random inputs.
    pub fn random(
        kind: Kind,
        format: Format,
        tokens: usize,
        widths: Vec<usize>,
        rng: &mut Rng,
    ) -> Self {
        let input = |&width: &usize| match kind.moves_bytes() {
            // Half the bytes are 0xFF, so that words of all ones, the sentinel, are common.
            true => (0..tokens * width).map(|_| rng.u16(..512).min(255) as u8).collect(),
            false => Tensor::random(format, tokens * width, rng).bytes().to_vec(),
        };
        let inputs = widths.iter().map(input).collect();
        Self::new(kind, format, tokens, widths, inputs)
    }

    /// The same on any type that the collective takes. Those that are no `Format` get any bits.
    pub fn random_of(
        kind: Kind,
        of: DType,
        tokens: usize,
        widths: Vec<usize>,
        rng: &mut Rng,
    ) -> Self {
        if kind.moves_bytes() || format_of(of).is_some() {
            return Self::random(kind, format_of(of).unwrap_or(Format::F32), tokens, widths, rng);
        }
        let input = |&width: &usize| (0..tokens * width * of.bytes()).map(|_| rng.u8(..)).collect();
        let inputs = widths.iter().map(input).collect();
        Self { other_type: Some(of), ..Self::new(kind, Format::F32, tokens, widths, inputs) }
    }

    /// A task without stages.
    pub fn new(
        kind: Kind,
        format: Format,
        tokens: usize,
        widths: Vec<usize>,
        inputs: Vec<Vec<u8>>,
    ) -> Self {
        let (experts, has_int8_wire, bias, norm, quantizer, gap, offset, bands) =
            Default::default();
        let (streams, gates, paddings) = Default::default();
        Self {
            streams,
            gates,
            paddings,
            kind,
            format,
            other_type: None,
            tokens,
            widths,
            inputs,
            experts,
            has_int8_wire,
            bias,
            norm,
            quantizer,
            gap,
            offset,
            bands,
        }
    }

    /// Adds a norm with random weights, and a residual if the collective takes one.
    pub fn add_norm(&mut self, rng: &mut Rng) {
        let (width, mut random) = (self.widths[0], |len| Tensor::random(self.format, len, rng));
        let has_residual = self.kind.part(Operand::ResidualIn) != Part::Refused;
        let residual = has_residual.then(|| random(self.tokens * width));
        let weight = random(if self.splits_columns() { self.widths.iter().sum() } else { width });
        self.norm = Some(Norm { residual, ..Norm::new(weight) });
    }

    pub fn dtype(&self) -> DType {
        self.other_type.unwrap_or(dtype(self.format))
    }

    pub fn ranks(&self) -> usize {
        self.inputs.len()
    }

    pub fn widest(&self) -> usize {
        self.widths.iter().copied().fold(0, usize::max)
    }

    pub fn has_equal_widths(&self) -> bool {
        self.widths.iter().all_equal()
    }

    /// Makes an argmax's columns from `vocabulary` on padding.
    pub fn limit_columns(&mut self, mut vocabulary: usize) {
        for (width, input) in self.widths.iter_mut().zip(&mut self.inputs) {
            let (kept, size) = (vocabulary.min(*width), self.format.bytes());
            *input = input
                .chunks((*width * size).max(1))
                .flat_map(|row| &row[..kept * size])
                .copied()
                .collect();
            self.paddings.push(*width - kept);
            (*width, vocabulary) = (kept, vocabulary - kept);
        }
    }

    /// Whether each rank has some of the columns, and not an addend of them all.
    pub fn splits_columns(&self) -> bool {
        self.kind.flow() == Flow::Summarized
    }

    /// Whether the call works on rows of whole packs, which `Config::max_hidden` bounds.
    pub fn has_rows(&self) -> bool {
        self.kind.is_all_reduce() || self.norm.is_some()
    }

    /// Whether peers could read the input in registered memory. They read it only as it is.
    pub fn can_be_registered(&self) -> bool {
        self.kind.is_all_reduce()
            && self.experts.is_empty()
            && self.gap.is_none()
            && !self.has_int8_wire
    }

    /// Reads bytes as elements of the inputs' type.
    pub fn tensor(&self, bytes: &[u8]) -> Tensor {
        Tensor::from_bytes(self.format, bytes.to_vec())
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        self.inputs.iter().map(|input| self.tensor(input)).collect()
    }

    /// The all-reduce of rows that has the same results as this task, which must have rows. Split
    /// columns are joined into the input of one rank.
    pub fn fusion(&self) -> Fusion {
        let (hidden, inputs) = match self.splits_columns() {
            true => {
                let joined = self.tensor(&gather_columns(self.tokens, &self.inputs));
                (self.widths.iter().sum(), vec![joined])
            }
            false => (self.widths[0], self.tensors()),
        };
        let problem = Problem { hidden, inputs, norm: self.norm.clone() };
        let (experts, bias) = (self.experts.clone(), self.bias.clone());
        Fusion {
            problem,
            experts,
            has_int8_wire: self.has_int8_wire,
            bias,
            streams: self.streams.clone(),
            quantizer: self.quantizer,
        }
    }

    /// Makes set-up load the kernels that this task needs.
    pub fn allow(&self, config: Config) -> Config {
        self.kind.collective.allow(config).pattern(dtype(self.format), self.pattern())
    }
}

impl Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, tokens, widths, .. } = self;
        let (collective, format, width) = (kind.collective, self.dtype(), widths[0]);
        if kind.is_all_reduce() {
            write!(f, "{format} [{tokens}, {width}]")?;
            self.bands.iter().try_for_each(|count| write!(f, " in {count} bands"))
        } else if kind.moves_bytes() {
            write!(f, "{kind}, {tokens} rows of {width} bytes")
        } else if kind.picks_column() || !self.has_equal_widths() {
            write!(f, "{kind}, {format}, {tokens} rows of widths {widths:?}")
        } else if self.norm.is_some() && kind.op.is_some() {
            write!(f, "{collective} with a norm, {format} [{tokens}, {width}]")
        } else {
            write!(f, "{kind}, {format} [{tokens}, {width}]")
        }
    }
}

/// The library's name for one of the reference's formats.
pub fn dtype(format: Format) -> DType {
    match format {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    }
}

/// The reference's format for a type, if it has one.
pub fn format_of(of: DType) -> Option<Format> {
    Format::ALL.into_iter().find(|&format| dtype(format) == of)
}

/// The name that a safetensors file has for one of the reference's formats.
pub fn file_type(format: Format) -> Dtype {
    match format {
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
        Format::F32 => Dtype::F32,
    }
}

/// The types beyond those formats, each after its name in a file.
pub const OTHER_TYPES: [(Dtype, DType); 9] = [
    (Dtype::F64, DType::F64),
    (Dtype::F8_E4M3, DType::E4m3),
    (Dtype::F8_E5M2, DType::E5m2),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I64, DType::I64),
    (Dtype::U64, DType::U64),
];
