//! The tensors of one cell of the grid, the graphs over them, and the check of their outputs.
//!
//! Long inputs repeat a block of random rows. A call on that block alone is held to the reference.
//! A row's bits depend on that row alone, so the timed calls must repeat that call's outputs.

use std::ops::Range;

use allfuse::fixture::Operand;
use allfuse::harness::each_on_a_thread;
use allfuse::{Buffer, Call, Graph, Strategy};
use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use super::timing::{Rig, Station};
use crate::task::{
    GroupFlag, Holds, Judge, Spread, Staged, Task, UNWRITTEN, Written, rotate, run_once, tile,
};
use crate::team::Rank;

/// The rows in a block. The number is prime, so that no thread gets the same row twice running.
pub const DISTINCT_ROWS: usize = 67;
/// The size of the buffer that is copied over an output to wipe it.
const WIPE_BYTES: usize = 1 << 20;

/// How much of each output is checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Whole,
    /// The last two blocks, which are written after every slot of the workspace has been reused.
    Tail,
}

/// Where the calls' inputs come from.
#[derive(Clone, Copy, clap::Args)]
pub struct Source {
    /// Before each call, run a kernel that writes its input, as in a layer. Times include it
    #[arg(long)]
    pub producer: bool,
    /// Keep the inputs in registered memory, where peers can read them without a copy
    #[arg(long)]
    pub registered: bool,
}

pub struct Workload<'a> {
    ranks: Vec<RankTensors<'a>>,
    /// Why the call on a block alone was wrong, if it was. No timed call then counts as right.
    mismatch: Option<String>,
}

struct RankTensors<'a> {
    station: &'a Station<'a>,
    /// Calls alternate between two inputs, so that data left over from the last call is wrong. Groups
    /// alternate between two halves of the sets.
    sets: Vec<(Staged, Vec<Repeating>)>,
    /// With `--producer`, the input that the producer kernel writes and the calls read.
    produced: Option<Buffer<u8>>,
    unwritten: Buffer<u8>,
    group: GroupFlag,
}

/// The right bytes of a long output. The output has equal parts, each of which repeats its block.
struct Repeating {
    operand: Operand,
    /// The bytes of the buffer that come before the output. If there are any, all of it is checked.
    offset: usize,
    blocks: Vec<Vec<u8>>,
}

impl<'a> Workload<'a> {
    /// Repeats the rows of each task until there are `tokens` of them.
    pub fn new(
        rig: &'a Rig,
        tasks: &[Task; 2],
        tokens: usize,
        source: Source,
        group: GroupFlag,
    ) -> Result<Self> {
        let (mut blocks, mut mismatch) = (Vec::new(), None);
        for task in tasks {
            let (_, written) = run_once(rig.team, task, Strategy::Auto, false)?;
            let mut judge = Judge::new(task)?;
            let mut ranks = written.iter().cloned().enumerate();
            let wrong = ranks.try_for_each(|(rank, own)| judge.check_alike(rank, own)).err();
            mismatch = mismatch.or(wrong.map(|error| format!("{error:#}")));
            let quantized = quantized(task, &written[0], tokens);
            blocks.push((task, written, quantized));
        }
        let ranks = each_on_a_thread(&rig.stations, |station| {
            let (rank, mut sets) = (station.rank, Vec::new());
            let size = group.size.unwrap_or(1);
            for (task, written, quantized) in
                (0..2 * size).map(|set| &blocks[(set % size + set / size) % 2])
            {
                let repeat = |block: &[u8], len| station.repeat(block, len);
                let mut staged = Staged::repeated(rank, task, tokens, repeat)?;
                let right = right_outputs(task, written, quantized, &staged, tokens, rank.index());
                staged.tensors.retain(|&operand, (layout, _)| {
                    !layout.is_output() || right.iter().any(|right| right.operand == operand)
                });
                sets.push((staged, right));
            }
            let input_bytes = sets[0].0.input().len();
            let mut produced =
                source.producer.then(|| rank.stream.zeros(input_bytes)).transpose()?;
            let inputs = match &mut produced {
                Some(produced) => vec![produced],
                None => sets.iter_mut().map(|(staged, _)| staged.input()).collect(),
            };
            for input in inputs.into_iter().filter(|_| source.registered) {
                // SAFETY: the workload borrows the team, so its buffers go before the communicator.
                unsafe { rank.register(input) }?;
            }
            let unwritten = rank.stream.upload(&vec![UNWRITTEN; WIPE_BYTES])?;
            anyhow::Ok(RankTensors { station, sets, produced, unwritten, group })
        })?;
        Ok(Self { ranks, mismatch })
    }

    /// One of the calls, to plan with.
    pub fn call(&self) -> Call {
        self.ranks[0].call(&self.ranks[0].sets[0].0)
    }

    /// Wipes the outputs that will be checked, and captures each rank's graph. `configure` sets the
    /// options of each call.
    pub fn capture(
        &mut self,
        calls: usize,
        configure: impl Fn(Call) -> Call + Sync,
        coverage: Coverage,
    ) -> Result<Vec<Graph>> {
        each_on_a_thread(&mut self.ranks, |own| {
            own.wipe(coverage)?;
            let mut sets = own.sets.iter().cycle().take(calls);
            let launches = || match own.group.size {
                None => sets.try_for_each(|(staged, _)| own.launch(staged, &configure)),
                Some(size) => {
                    let mut groups = own.sets.chunks(size).cycle().take(calls);
                    groups.try_for_each(|sets| own.launch_group(sets, &configure))
                }
            };
            Ok(own.station.rank.stream.capture(launches)?)
        })
    }

    pub fn verify(&self, coverage: Coverage) -> Result<()> {
        self.mismatch.clone().map_or(Ok(()), |mismatch| Err(anyhow!(mismatch)))?;
        each_on_a_thread(&self.ranks, |own| own.verify(coverage)).map(drop)
    }
}

impl RankTensors<'_> {
    fn call(&self, staged: &Staged) -> Call {
        staged.call_reading(self.produced.as_ref().map(Buffer::address))
    }

    /// Queues what is timed: any flush, any producer, and the call.
    fn launch(&self, staged: &Staged, configure: impl Fn(Call) -> Call) -> allfuse::Result<()> {
        let (rank, (_, input)) = (self.station.rank, &staged.tensors[&Operand::Input]);
        self.station.flush()?;
        self.produced.iter().try_for_each(|produced| self.station.fill(produced, 0, input))?;
        // SAFETY: the tensors have the call's shape, and dropping them waits for the stream.
        unsafe { staged.launch_as(rank, &configure(self.call(staged))) }
    }

    fn launch_group(
        &self,
        sets: &[(Staged, Vec<Repeating>)],
        configure: impl Fn(Call) -> Call,
    ) -> allfuse::Result<()> {
        let Rank { communicator, stream } = self.station.rank;
        let calls = Vec::from_iter(sets.iter().map(|(staged, _)| configure(staged.call())));
        self.station.flush()?;
        // SAFETY: the tensors have their calls' shapes, and dropping them waits for the stream.
        unsafe { communicator.launch_group(&calls, stream.raw()) }
    }

    fn wipe(&mut self, coverage: Coverage) -> allfuse::Result<()> {
        for (staged, outputs) in &mut self.sets {
            for right in outputs {
                let (_, buffer) = staged.tensors.get_mut(&right.operand).expect("a staged output");
                let len = buffer.len();
                match right.first_checked(len, coverage) {
                    _ if !Station::can_copy(len) => buffer.write(&vec![UNWRITTEN; len])?,
                    start => self.station.fill(buffer, start, &self.unwritten)?,
                }
            }
        }
        Ok(())
    }

    fn verify(&self, coverage: Coverage) -> Result<()> {
        let rank = self.station.rank.index();
        for (staged, outputs) in &self.sets {
            for right in outputs {
                let (layout, buffer) = &staged.tensors[&right.operand];
                let start = right.first_checked(buffer.len(), coverage);
                let found = self.station.read(buffer, start)?;
                let (before, output) = found.split_at(right.offset);
                let is_right =
                    before.iter().all(|&byte| byte == UNWRITTEN) && right.matches(output, start);
                ensure!(is_right, "rank {rank} has wrong bits in {}", layout.name);
            }
        }
        Ok(())
    }
}

impl Repeating {
    /// The offset from which an output of `len` bytes is checked.
    fn first_checked(&self, len: usize, coverage: Coverage) -> usize {
        let start = len.saturating_sub(2 * self.blocks[0].len());
        let can_copy = Station::can_copy(start) && Station::can_copy(len);
        if coverage == Coverage::Tail && can_copy && self.offset == 0 { start } else { 0 }
    }

    /// Whether `found` is the output from the offset `start` to its end.
    fn matches(&self, found: &[u8], start: usize) -> bool {
        let part_bytes = (start + found.len()) / self.blocks.len();
        self.blocks.iter().enumerate().all(|(index, block)| {
            let (offset, mut block) = (index * part_bytes, block.clone());
            let [first, end] = [offset, offset + part_bytes].map(|byte| byte.saturating_sub(start));
            rotate(&mut block, start.saturating_sub(offset));
            found[first..end].chunks(block.len().max(1)).all(|chunk| block.starts_with(chunk))
        })
    }
}

/// What the task's quantiser must write for `tokens` rows. Its scales do not simply repeat, so the
/// reference quantises the repeated `normed`.
fn quantized(task: &Task, written: &Written, tokens: usize) -> Option<Written> {
    let (quantizer, hidden) = (task.quantizer?, task.widths[0]);
    let normed = tile(&written[Operand::Output], tokens * hidden * task.format.bytes());
    let bytes = quantizer.apply(&task.tensor(&normed), hidden);
    Some(Written::from_iter([(Operand::Quantized, bytes.values), (Operand::Scales, bytes.scales)]))
}

/// What a rank's timed calls must write, given what all ranks have `written` for the block alone.
/// With a quantiser they write no `normed`.
fn right_outputs(
    task: &Task,
    written: &[Written],
    quantized: &Option<Written>,
    staged: &Staged,
    tokens: usize,
    rank: usize,
) -> Vec<Repeating> {
    if let Some(exchange) = task.kind.collective.exchange() {
        let parts = exchange.parts(tokens, task.ranks(), task.kind.root.unwrap_or(0), rank);
        let block = |(sender, rows): (usize, Range<usize>)| {
            let mut block = task.inputs[sender].clone();
            rotate(&mut block, rows.start * task.widths[0]);
            block
        };
        let blocks = parts.into_iter().map(block).pad_using(1, |_| Vec::new()).collect();
        return vec![Repeating { operand: Operand::Output, offset: task.offset, blocks }];
    }
    let right = task.outputs().into_iter().filter_map(|output| {
        let (operand, own) = (output.operand, &written[rank][output.operand]);
        let blocks = match (output.holds, quantized, output.spread) {
            (Holds::Elements, Some(_), _) => return None,
            (Holds::Quantized(_) | Holds::Scales(_), Some(all), _) => vec![all[operand].to_vec()],
            (.., Spread::Copied | Spread::Columns | Spread::Root | Spread::Sent) => {
                vec![own.to_vec()]
            }
            (.., Spread::Stacked) => own.chunks(own.len() / task.ranks()).map(Vec::from).collect(),
            (.., Spread::Shares) => {
                let mut block = task.whole(output, written, rank);
                rotate(&mut block, staged.tensors[&operand].0.offset as usize);
                vec![block]
            }
        };
        Some(Repeating { operand, offset: staged.offset(operand), blocks })
    });
    right.collect()
}
