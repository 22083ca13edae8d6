//! A *sketch* describes a call of any collective, for any group. This file has the sketches, and each rank's part in it.

use allfuse::{Call, Collective, Op, Plan, RmsNorm, Shape, Strides};
use allfuse_reference::collectives::{self as reference, SplitNorm, rows_of, share};
use allfuse_reference::{Format, Norm, Problem, Tensor};
use fastrand::Rng;

use super::part::{Memory, Part, Want};
use crate::rig::{Group, Job, dtype};

/// A variant for each constructor of `Call`, at least.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    FlatAllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterColumns,
    AllGather,
    AllGatherColumns,
    Broadcast,
    ReduceScatterNorm,
    ShardedNorm,
    SplitNorm,
    /// A split norm with a gate, whose ranks differ in width.
    GatedSplitNorm,
    Argmax,
}

impl Kind {
    pub const REDUCTIONS: [Self; 4] =
        [Self::FlatAllReduce, Self::Reduce, Self::ReduceScatter, Self::ReduceScatterColumns];
    pub const MOVES: [Self; 3] = [Self::AllGather, Self::AllGatherColumns, Self::Broadcast];
    pub const NORMS: [Self; 4] =
        [Self::ReduceScatterNorm, Self::ShardedNorm, Self::SplitNorm, Self::GatedSplitNorm];

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::REDUCTIONS.into_iter().chain(Self::MOVES).chain(Self::NORMS).chain([Self::Argmax])
    }

    pub fn collective(self) -> Collective {
        match self {
            Self::FlatAllReduce => Collective::FlatAllReduce,
            Self::Reduce => Collective::Reduce,
            Self::ReduceScatter | Self::ReduceScatterColumns | Self::ReduceScatterNorm => {
                Collective::ReduceScatter
            }
            Self::AllGather | Self::AllGatherColumns => Collective::AllGather,
            Self::Broadcast => Collective::Broadcast,
            Self::ShardedNorm => Collective::ShardedNorm,
            Self::SplitNorm | Self::GatedSplitNorm => Collective::SplitNorm,
            Self::Argmax => Collective::Argmax,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Values {
    Normal,
    /// Each element is one of these.
    Among(&'static [f32]),
    /// Every bit is set: a NaN, the index -1 and the all-reduce's sentinel.
    Ones,
    /// Normal values, but one in this many is replaced by random bits.
    Outliers(usize),
    /// Random bits, but each word has this low byte.
    LowByte(u8),
}

#[derive(Clone, Copy, Debug)]
pub struct Sketch {
    pub kind: Kind,
    pub format: Format,
    pub rows: usize,
    /// In elements, or in bytes for a move. A norm rounds it up to packs, and a scatter along
    /// columns to the ranks. In an argmax or a gated norm it is the widest rank's.
    pub width: usize,
    pub op: Op,
    pub root: usize,
    /// Whether input and output overlap as in NCCL's in-place form, if the collective has one.
    pub in_place: bool,
    /// Whether each tensor of each rank starts anywhere that its elements allow.
    pub skewed: bool,
    pub values: Values,
    pub plan: Option<Plan>,
    pub seed: u64,
}

impl Sketch {
    pub fn new(kind: Kind, rows: usize, width: usize) -> Self {
        Self {
            kind,
            format: Format::Bf16,
            rows,
            width,
            op: Op::Sum,
            root: 0,
            in_place: false,
            skewed: true,
            values: Values::Normal,
            plan: None,
            seed: (rows << 20 ^ width) as u64,
        }
    }

    pub fn parts(&self, group: &Group) -> Vec<Part> {
        let (ranks, rng) = (group.size(), &mut Rng::with_seed(self.seed));
        match self.kind {
            Kind::FlatAllReduce | Kind::Reduce | Kind::ReduceScatter => self.reduction(ranks, rng),
            Kind::ReduceScatterColumns => self.scatter_of_columns(ranks, rng),
            Kind::AllGather | Kind::AllGatherColumns => self.gather(ranks, rng),
            Kind::Broadcast => self.broadcast(ranks, rng),
            Kind::ReduceScatterNorm | Kind::ShardedNorm => self.shared_norm(group, rng),
            Kind::SplitNorm | Kind::GatedSplitNorm => self.split_norm(ranks, rng),
            Kind::Argmax => self.argmax(ranks, rng),
        }
    }

    fn reduction(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let Self { kind, rows, width, op, root, .. } = self;
        let (count, dtype) = (rows * width, dtype(self.format));
        let inputs: Vec<_> = (0..ranks).map(|_| self.tensor(count, rng)).collect();
        let total = reference::reduce(reference_op(op), &inputs);
        let part = |rank: usize| {
            let mut memory = Memory::new();
            let input = memory.put(inputs[rank].bytes(), self.skew(dtype.bytes(), rng));
            let own = if kind == Kind::ReduceScatter { share(rows, ranks, rank) } else { 0..rows };
            let over = self.in_place.then_some(input + (own.start * width * dtype.bytes()) as u64);
            let output = if kind == Kind::Reduce && rank != root {
                over.unwrap_or_else(|| memory.room(total.bytes().len(), 0))
            } else {
                let want = Want::Numbers(rows_of(&total, width, own));
                memory.output("sum", want, over, self.skew(dtype.bytes(), rng))
            };
            memory.called(move |at| match kind {
                Kind::FlatAllReduce => {
                    Call::flat_all_reduce(count, dtype, op, at + input, at + output)
                }
                Kind::Reduce => Call::reduce(count, dtype, op, root, at + input, at + output),
                _ => Call::reduce_scatter(self.shape(width), op, at + input, at + output),
            })
        };
        (0..ranks).map(part).collect()
    }

    fn scatter_of_columns(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let (width, size) = (self.width.next_multiple_of(ranks), self.format.bytes());
        let inputs: Vec<_> = (0..ranks).map(|_| self.tensor(self.rows * width, rng)).collect();
        let total = reference::reduce(reference_op(self.op), &inputs);
        let part = |rank: usize| {
            let mut memory = Memory::new();
            let input = memory.put(inputs[rank].bytes(), self.skew(size, rng));
            let own = reference::share_of_columns(total.bytes(), width * size, ranks, rank);
            let want = Want::Numbers(Tensor::from_bytes(self.format, own));
            let output = memory.output("sum", want, None, self.skew(size, rng));
            memory.called(move |at| {
                Call::reduce_scatter_columns(self.shape(width), self.op, at + input, at + output)
            })
        };
        (0..ranks).map(part).collect()
    }

    fn gather(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let (bytes, is_stacked) = (self.rows * self.width, self.kind == Kind::AllGather);
        let inputs: Vec<_> = (0..ranks).map(|_| self.bytes(bytes, rng)).collect();
        let gathered = reference::gather_columns(if is_stacked { 1 } else { self.rows }, &inputs);
        let part = |rank: usize| {
            let mut memory = Memory::new();
            let want = Want::Bytes(gathered.clone());
            let output = memory.output("gathered", want, None, self.skew(1, rng));
            let input = match self.in_place && is_stacked {
                true => memory.overwrite(output + (rank * bytes) as u64, &inputs[rank]),
                false => memory.put(&inputs[rank], self.skew(1, rng)),
            };
            memory.called(move |at| match is_stacked {
                true => Call::all_gather(bytes, at + input, at + output),
                false => Call::all_gather_columns(self.rows, self.width, at + input, at + output),
            })
        };
        (0..ranks).map(part).collect()
    }

    fn broadcast(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let (bytes, root) = (self.rows * self.width, self.root);
        let sent = self.bytes(bytes, rng);
        let part = |rank: usize| {
            let mut memory = Memory::new();
            let input = (rank == root).then(|| memory.put(&sent, self.skew(1, rng)));
            let (want, over) = (Want::Bytes(sent.clone()), input.filter(|_| self.in_place));
            let output = memory.output("received", want, over, self.skew(1, rng));
            memory.called(move |at| {
                Call::broadcast(bytes, root, input.map_or(0, |input| at + input), at + output)
            })
        };
        (0..ranks).map(part).collect()
    }

    /// The outputs must have the bits of the fused all-reduce, which is run here and held to the reference.
    fn shared_norm(self, group: &Group, rng: &mut Rng) -> Vec<Part> {
        let (ranks, rows, hidden) = (group.size(), self.rows, self.hidden());
        let inputs: Vec<_> = (0..ranks).map(|_| self.tensor(rows * hidden, rng)).collect();
        let residual = self.tensor(rows * hidden, rng);
        let norm = Norm { residual: Some(residual.clone()), ..self.norm(hidden, rng) };
        let problem = Problem { hidden, inputs: inputs.clone(), norm: Some(norm.clone()) };
        let fused = group.run(&Job::new(problem));
        let (total, normed) = (fused.total.unwrap(), fused.normed.unwrap());
        let part = |rank: usize| {
            let (mut memory, own) = (Memory::new(), share(rows, ranks, rank));
            let kept = if self.kind == Kind::ShardedNorm { 0..rows } else { own.clone() };
            let input = memory.put(inputs[rank].bytes(), 0);
            let weight = memory.put(norm.weight.bytes(), 0);
            let residual_in = memory.put(rows_of(&residual, hidden, own.clone()).bytes(), 0);
            let want = Want::Numbers(rows_of(&total, hidden, own));
            let residual_out =
                memory.output("residual", want, self.in_place.then_some(residual_in), 0);
            let over = input + (kept.start * hidden * self.format.bytes()) as u64;
            let want = Want::Numbers(rows_of(&normed, hidden, kept));
            let normed = memory.output("normed", want, self.in_place.then_some(over), 0);
            memory.called(move |at| {
                let norm = rms_norm(at + weight, at + normed);
                let norm = norm.residual_in(at + residual_in).residual_out(at + residual_out);
                match self.kind {
                    Kind::ShardedNorm => Call::sharded_norm(self.shape(hidden), at + input, norm),
                    _ => Call::reduce_scatter_norm(self.shape(hidden), at + input, norm),
                }
            })
        };
        (0..ranks).map(part).collect()
    }

    fn split_norm(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let (widest, is_gated) = (self.hidden(), self.kind == Kind::GatedSplitNorm);
        let widths = match is_gated {
            true => widths(ranks, widest, self.format.per_pack(), rng),
            false => vec![widest; ranks],
        };
        let norm = self.norm(widths.iter().sum(), rng);
        // Each rank draws from its own generator, so that a row does not depend on the later ones.
        let mut draw = || -> Vec<_> {
            widths.iter().map(|width| self.tensor(self.rows * width, &mut rng.fork())).collect()
        };
        let (inputs, gates) = (draw(), if is_gated { draw() } else { Vec::new() });
        let expected = SplitNorm::solve_gated(&inputs, &gates, &norm);
        let part = |rank: usize| {
            let (mut memory, width, first) =
                (Memory::new(), widths[rank], widths[..rank].iter().sum());
            let input = memory.put(inputs[rank].bytes(), 0);
            let gate = gates.get(rank).map(|gate| memory.put(gate.bytes(), 0));
            let weight = memory.put(rows_of(&norm.weight, 1, first..first + width).bytes(), 0);
            let want = Want::Normed(Box::new(expected.of_rank(rank).clone()));
            let normed = memory.output("normed", want, self.in_place.then_some(input), 0);
            memory.called(move |at| {
                let norm = rms_norm(at + weight, at + normed);
                let call = Call::split_norm(self.shape(width), at + input, norm);
                gate.map_or(call, |gate| call.norm_gate(at + gate).widest(widest))
            })
        };
        (0..ranks).map(part).collect()
    }

    fn argmax(self, ranks: usize, rng: &mut Rng) -> Vec<Part> {
        let widths = widths(ranks, self.width.max(1), 1, rng);
        let shards: Vec<_> =
            widths.iter().map(|width| self.tensor(self.rows * width, rng)).collect();
        let (columns, largest) = reference::argmax(self.rows, &shards);
        let part = |rank: usize| {
            let (mut memory, size) = (Memory::new(), self.format.bytes());
            let (shape, first) = (self.shape(widths[rank]), widths[..rank].iter().sum());
            // The padding holds filler, which would win if it were read.
            let (row, stride) = (shape.hidden * size, shape.hidden + self.skew(1, rng));
            let input = memory.room(self.rows * stride * size, self.skew(size, rng));
            for (index, bytes) in shards[rank].bytes().chunks(row.max(1)).enumerate() {
                memory.overwrite(input + (index * stride * size) as u64, bytes);
            }
            let want = Want::Bytes(bytemuck::cast_slice(&columns).to_vec());
            let indices = memory.output("indices", want, None, self.skew(4, rng));
            let want = Want::Numbers(largest.clone());
            let values = memory.output("values", want, None, self.skew(size, rng));
            memory.called(move |at| {
                let input = if row == 0 { 0 } else { at + input };
                let call = Call::argmax(shape, first, input, at + indices, at + values);
                call.strides(Strides::default().input(stride))
            })
        };
        (0..ranks).map(part).collect()
    }

    fn shape(&self, width: usize) -> Shape {
        Shape::new(self.rows, width, dtype(self.format))
    }

    fn hidden(&self) -> usize {
        self.width.max(1).next_multiple_of(self.format.per_pack())
    }

    fn skew(&self, element_bytes: usize, rng: &mut Rng) -> usize {
        if self.skewed { rng.usize(..16 / element_bytes) * element_bytes } else { 0 }
    }

    fn norm(&self, hidden: usize, rng: &mut Rng) -> Norm {
        let weight = Tensor::random(self.format, hidden, rng);
        Norm { eps: EPS, weight_bias: WEIGHT_BIAS, ..Norm::new(weight) }
    }

    fn tensor(&self, len: usize, rng: &mut Rng) -> Tensor {
        match self.values {
            Values::Normal => Tensor::random(self.format, len, rng),
            Values::Among(values) => {
                Tensor::from_values(self.format, (0..len).map(|_| *rng.choice(values).unwrap()))
            }
            Values::Ones => Tensor::from_bits(self.format, vec![u32::MAX; len]),
            Values::Outliers(one_in) => {
                let normal = Tensor::random(self.format, len, rng);
                let bits =
                    |at| if rng.usize(..one_in) == 0 { rng.u32(..) } else { normal.bits(at) };
                Tensor::from_bits(self.format, (0..len).map(bits))
            }
            Values::LowByte(low) => {
                let byte = |at| if at % 4 == 0 { low } else { rng.u8(..) };
                Tensor::from_bytes(self.format, (0..len * self.format.bytes()).map(byte).collect())
            }
        }
    }

    fn bytes(&self, len: usize, rng: &mut Rng) -> Vec<u8> {
        self.tensor(len.div_ceil(self.format.bytes()), rng).bytes()[..len].to_vec()
    }
}

/// Each rank's width, a multiple of `unit`. One rank has the widest, and some may have nothing.
fn widths(ranks: usize, widest: usize, unit: usize, rng: &mut Rng) -> Vec<usize> {
    let mut widths: Vec<_> = (0..ranks).map(|_| rng.usize(..=widest / unit) * unit).collect();
    widths[rng.usize(..ranks)] = widest;
    widths
}

/// Far from the defaults, so that a call that ignored them would be wrong.
const EPS: f32 = 0.125;
const WEIGHT_BIAS: f32 = 1.0;

fn rms_norm(weight: u64, normed: u64) -> RmsNorm {
    RmsNorm::new(weight, normed).eps(EPS).weight_bias(WEIGHT_BIAS)
}

pub fn reference_op(op: Op) -> reference::Op {
    match op {
        Op::Sum => reference::Op::Sum,
        Op::Mean => reference::Op::Mean,
        Op::Max => reference::Op::Max,
        Op::Min => reference::Op::Min,
        Op::Product => reference::Op::Product,
        _ => panic!("the reference has no {op}"),
    }
}
