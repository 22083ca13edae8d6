//! A random call of any collective.

use std::fmt::{self, Display};

use allfuse::fixture::{Flow, Stages};
use allfuse::{Call, Config, DType, HyperConnections, Op, Plan, Release, Strategy};
use allfuse_reference::Format;
use anyhow::Result;
use fastrand::Rng;
use itertools::iproduct;

use crate::options::STRATEGIES;
use crate::task::{Along, Flags, Kind, MIXES, Name, Numbers, Pattern, Staged, Task};
use crate::team::Team;

/// The type whose fused all-reduces may have strides.
const STRIDED: Format = Format::Bf16;
/// The one mix that is for the split norm alone.
const GATED: (Format, &[Pattern]) =
    (Format::Bf16, &[Pattern::NormGate, Pattern::RoundBeforeWeight]);
/// A row with stages is a multiple of this many elements: one MX group, or two of NVFP4's.
const GROUP: usize = 32;
/// An argmax gives a row a whole block, however short the row is. That costs about this many packs.
const BLOCK_PACKS: usize = 512;

/// The largest call that may be drawn.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub ranks: usize,
    /// The most 16-byte packs in a rank's input.
    pub packs: usize,
    /// The most elements in a row of a norm, or of an all-reduce of rows.
    pub hidden: usize,
}

/// Makes set-up load the kernels for every combination of stages that may be drawn.
pub fn allow_stages(config: Config, has_int8_wire: bool) -> Config {
    let basic = iproduct!(Format::ALL, [Pattern::Plain, Pattern::Fused]);
    let basic = basic.map(|(format, pattern)| Task::example(format, &[pattern]));
    let mixes = MIXES.iter().map(|&(format, mix)| Task::example(format, mix));
    let strided = Task { gap: Some(0), ..Task::example(STRIDED, &[]) };
    let tasks = basic.chain(mixes).chain([strided, Task::example(GATED.0, GATED.1)]);
    tasks.fold(config, |config, task| Task { has_int8_wire, ..task }.allow(config))
}

pub struct Case {
    pub task: Task,
    is_registered: bool,
    strategy: Strategy,
    /// The index of a plan to force, modulo the number of plans that the call has.
    plan_index: Option<usize>,
    release: Release,
    pdl: bool,
}

impl Case {
    /// Draws call number `number`, and the options that `flags` leaves open. Every third all-reduce
    /// takes the next mix of stages, so that a short check covers them all.
    pub fn draw(
        number: usize,
        collective: Name,
        flags: Flags,
        bounds: Bounds,
        rng: &mut Rng,
    ) -> Self {
        let kind = flags.kind(collective);
        let may_have_norm = kind.takes(Stages::NORM) && kind.allows_stages();
        let task = if kind.is_all_reduce() {
            let mix = (number % 3 == 2).then(|| MIXES[number / 3 % MIXES.len()]);
            let mut task = with_rows(kind, mix, bounds, rng);
            task.norm.take_if(|_| mix.is_none() && rng.u8(..4) == 0);
            let may_have_gaps = task.format == STRIDED && mix.is_none() && task.norm.is_some();
            task.gap = (may_have_gaps && rng.bool()).then(|| rng.usize(..4) * STRIDED.per_pack());
            task
        } else if !kind.takes(Stages::NONE) || may_have_norm && rng.bool() {
            let mut mixes = [MIXES, &[GATED]].concat();
            mixes.retain(|&(format, mix)| kind.takes(Task::example(format, mix).stages()));
            with_rows(kind, rng.choice(mixes).filter(|_| rng.bool()), bounds, rng)
        } else {
            let dtype = if kind.takes_any_type() { any_type(rng) } else { any(DType::ALL, rng) };
            flat(with_any_options(collective, flags, bounds, rng), dtype, bounds, rng)
        };
        // Only the all-reduce of rows has every strategy, so the others force a plan instead.
        let (strategy, plan_index) = match kind.is_all_reduce() {
            true => (any(STRATEGIES, rng), None),
            false if collective.exchange().is_some() => (Strategy::Auto, None),
            false => (Strategy::Auto, rng.bool().then(|| rng.usize(..1000))),
        };
        let is_registered = number % 2 == 1 && task.can_be_registered();
        let (release, pdl) = (any(&[Release::Early, Release::Late], rng), rng.u8(..4) != 0);
        Self { task, is_registered, strategy, plan_index, release, pdl }
    }

    /// A call without a norm or a plan of its own.
    pub fn of_group(
        collective: Name,
        dtype: DType,
        flags: Flags,
        bounds: Bounds,
        rng: &mut Rng,
    ) -> Self {
        let task = flat(with_any_options(collective, flags, bounds, rng), dtype, bounds, rng);
        let (release, pdl) = (any(&[Release::Early, Release::Late], rng), rng.u8(..4) != 0);
        Self {
            task,
            is_registered: false,
            strategy: Strategy::Auto,
            plan_index: None,
            release,
            pdl,
        }
    }

    /// This all-reduce with the INT8 wire, which reads no input in registered memory.
    pub fn over_int8_wire(self) -> Self {
        Self { task: Task { has_int8_wire: true, ..self.task }, is_registered: false, ..self }
    }

    /// This all-reduce in two halves, which take no strategy.
    pub fn in_bands(self, count: usize) -> Self {
        Self { task: Task { bands: Some(count), ..self.task }, strategy: Strategy::Auto, ..self }
    }

    /// Puts the tensors of the team's ranks in device memory, and finds the plan to force, if any.
    ///
    /// # Safety
    /// The result must be dropped before the team.
    pub unsafe fn stage(&self, team: &Team) -> Result<(Vec<Staged>, Option<Plan>)> {
        // SAFETY: the caller's promise.
        let staged = unsafe { Staged::on_team(team, &self.task, self.is_registered) }?;
        let Some(index) = self.plan_index else { return Ok((staged, None)) };
        let plans = team.communicator().plans(&staged[0].call())?;
        Ok((staged, plans.get(index % plans.len().max(1)).copied()))
    }

    /// Sets the drawn options, and the plan that [`Self::stage`] found.
    pub fn configure(&self, call: Call, plan: Option<Plan>) -> Call {
        let call = call.strategy(self.strategy).pdl(self.pdl).release(self.release);
        plan.map_or(call, |plan| call.plan(plan))
    }
}

/// Any type, but more often one that every collective takes.
pub fn any_type(rng: &mut Rng) -> DType {
    any(if rng.bool() { DType::ALL } else { DType::REDUCIBLE }, rng)
}

/// Draws the options that `flags` leaves open.
fn with_any_options(collective: Name, flags: Flags, bounds: Bounds, rng: &mut Rng) -> Kind {
    let drawn = Flags {
        op: flags.op.or(Some(any(Op::ALL, rng))),
        root: flags.root.or(Some(rng.usize(..bounds.ranks))),
        along: flags.along.or(Some(any(&[Along::Ranks, Along::Columns], rng))),
    };
    drawn.kind(collective)
}

/// A task without a norm, on rows of any width.
fn flat(kind: Kind, dtype: DType, Bounds { ranks, packs, .. }: Bounds, rng: &mut Rng) -> Task {
    let per_pack = if kind.moves_bytes() { 16 } else { 16 / dtype.bytes() };
    let width = any_magnitude(packs * per_pack, rng);
    let width = if rng.bool() { width } else { width.next_multiple_of(per_pack) };
    let width = width.next_multiple_of(if kind.scatters_columns() { ranks } else { 1 });
    let (mut most_tokens, mut widths) = (packs / width.div_ceil(per_pack), vec![width; ranks]);
    if kind.picks_column() {
        widths[1..].fill_with(|| rng.usize(..=width));
        rng.shuffle(&mut widths);
        most_tokens = most_tokens.min(packs.div_ceil(BLOCK_PACKS));
    }
    let columns = widths.iter().sum();
    let mut task = Task::random_of(kind, dtype, any_tokens(most_tokens, rng), widths, rng);
    if kind.picks_column() && rng.bool() {
        task.limit_columns(rng.usize(1..=columns));
    }
    task
}

/// A task with a norm and the stages of `mix`, with random numbers.
fn with_rows(kind: Kind, mix: Option<(Format, &[Pattern])>, bounds: Bounds, rng: &mut Rng) -> Task {
    let (format, patterns) = mix.unwrap_or_else(|| (any(&Format::ALL, rng), &[]));
    let per_pack = format.per_pack();
    let packs = any_magnitude(bounds.packs.min(bounds.hidden / per_pack), rng);
    let hidden = (packs * per_pack).next_multiple_of(if mix.is_some() { GROUP } else { 1 });
    let has_experts = patterns.iter().any(|pattern| pattern.has_experts());
    let top_k = if has_experts { rng.usize(1..=10) } else { 1 };
    let tokens = any_tokens(bounds.packs * per_pack / hidden, rng).div_ceil(top_k);
    let mut widths = vec![hidden; bounds.ranks];
    if kind.flow() == Flow::Summarized && rng.bool() {
        widths[1..].fill_with(|| rng.usize(..=hidden / per_pack) * per_pack);
        rng.shuffle(&mut widths);
    }
    let mut task = Task::random(kind, format, tokens, widths, rng);
    task.add_norm(rng);

    let group_sizes = (0..=hidden).step_by(per_pack).filter(|&size| hidden.is_multiple_of(size));
    let group_size = any(&Vec::from_iter(group_sizes), rng);
    let scale = (12.0 * rng.f32() - 8.0).exp2();
    let (power_of_two, amax_bound) = (rng.bool(), rng.bool().then_some(scale));
    let numbers = Numbers {
        scale,
        group_size,
        power_of_two,
        amax_bound,
        top_k,
        streams: rng.usize(1..=HyperConnections::MAX_STREAMS),
    };
    patterns.iter().for_each(|&pattern| task.follow(pattern, numbers, rng));
    if let Some(norm) = &mut task.norm {
        norm.residual.take_if(|_| !patterns.contains(&Pattern::F32Residual) && rng.u8(..4) == 0);
        norm.forms.bias.take_if(|_| rng.bool());
        norm.eps = if rng.bool() { 1e-6 } else { norm.eps };
        norm.weight_bias = rng.bool().into();
    }
    task
}

impl Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { task, strategy, release, .. } = self;
        write!(f, "{task}, {}, ", task.pattern())?;
        match self.plan_index {
            Some(_) => write!(f, "a forced plan, ")?,
            None => write!(f, "{strategy}, ")?,
        }
        f.write_str(if self.is_registered { "registered, " } else { "" })?;
        write!(f, "PDL {}, release {release:?}", if self.pdl { "on" } else { "off" })
    }
}

fn any<T: Copy>(choices: &[T], rng: &mut Rng) -> T {
    choices[rng.usize(..choices.len())]
}

/// A number from 1 to `most`, as likely to have few digits as many.
fn any_magnitude(most: usize, rng: &mut Rng) -> usize {
    let bound = most >> rng.u32(..=most.ilog2());
    rng.usize(1..=bound)
}

/// A number of tokens up to `most`, and now and then zero.
fn any_tokens(most: usize, rng: &mut Rng) -> usize {
    if rng.u8(..16) == 0 { 0 } else { any_magnitude(most.max(1), rng) }
}
