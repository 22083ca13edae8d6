//! One rank's part of a task, in device memory.

use std::borrow::Cow;
use std::collections::BTreeMap;

use allfuse::fixture::{Layout, Operand, Part, RankInfo, Recipe};
use allfuse::{Buffer, Call, DeviceAddress, Messages, Plan, Strategy};
use allfuse_reference::messages::Exchange;
use anyhow::{Context, Result, ensure};

use super::bands::Bands;
use super::{Task, UNWRITTEN, Written};
use crate::team::{Rank, Team};

/// Fills the gaps between strided rows. A call that writes a gap changes this byte, and one that
/// reads a gap gets a wrong number.
const GAP: u8 = 0x45;
/// The size of the block that is repeated to fill a long output.
const FILL_BYTES: usize = 1 << 20;

/// A buffer for each operand of one rank's call.
pub struct Staged {
    pub recipe: Recipe,
    pub tensors: BTreeMap<Operand, (Layout, Buffer<u8>)>,
    /// As [`Task::offset`].
    offset: usize,
    launch: Launch,
}

/// How the task is queued.
enum Launch {
    Whole,
    InBands(Bands),
    Messages(Messages),
}

impl Staged {
    pub fn new(rank: &Rank, task: &Task) -> Result<Self> {
        let upload = |block: &[u8], len| Ok(rank.stream.upload(&tile(block, len))?);
        Self::repeated(rank, task, task.tokens, upload)
    }

    /// Stages the task on each rank of a team, with the inputs in registered memory if asked.
    ///
    /// # Safety
    /// The result must be dropped before the team.
    pub unsafe fn on_team(team: &Team, task: &Task, is_registered: bool) -> Result<Vec<Self>> {
        let stage = |rank| {
            let mut staged = Self::new(rank, task)?;
            if is_registered {
                // SAFETY: the caller's promise.
                unsafe { rank.register(staged.input()) }?;
            }
            Ok(staged)
        };
        team.ranks.iter().map(stage).collect()
    }

    /// Repeats the task's rows until there are `tokens` of them. `upload` makes a buffer of the given
    /// size that repeats the given bytes.
    pub fn repeated(
        rank: &Rank,
        task: &Task,
        tokens: usize,
        upload: impl Fn(&[u8], usize) -> Result<Buffer<u8>>,
    ) -> Result<Self> {
        if let Some(exchange) = task.kind.collective.exchange() {
            return Self::of_messages(rank, task, exchange, tokens, upload);
        }
        let (index, width) = (rank.index(), task.widths[rank.index()]);
        let experts = task.experts.get(index).map(|own| own.repeated(task.tokens, width, tokens));
        let recipe = task.recipe(index, tokens, experts.as_ref());
        let (outputs, mut tensors) = (task.outputs(), BTreeMap::new());
        for &operand in Operand::ALL {
            let contents = task.contents(operand, index, experts.as_ref());
            if contents.is_none() && outputs.iter().all(|output| output.operand != operand) {
                continue;
            }
            // Every rank gets the root's tensors too, to show that the call leaves them alone.
            let part = task.kind.part(operand);
            let owner = if part == Part::OnRoot { recipe.root } else { index };
            let layout = recipe.layout(operand, RankInfo { rank: owner, world_size: task.ranks() });
            let layout = layout.with_context(|| format!("{} takes no {operand:?}", task.kind))?;
            let len = (layout.rows * layout.row_bytes) as usize;
            let mut block =
                contents.unwrap_or_else(|| vec![UNWRITTEN; len.clamp(1, FILL_BYTES)].into());
            if part == Part::Share {
                rotate(block.to_mut(), layout.offset as usize);
            }
            let offset = offset_of(operand, task.offset);
            let buffer = match layout.stride == layout.row_bytes {
                true => upload(&shifted(&block, offset), offset + len)?,
                false => rank.stream.upload(&insert_gaps(&tile(&block, len), layout))?,
            };
            tensors.insert(operand, (layout, buffer));
        }
        let bands = task.bands.map(|count| Bands::new(rank, &recipe, count)).transpose()?;
        let launch = bands.map_or(Launch::Whole, Launch::InBands);
        Ok(Self { recipe, tensors, offset: task.offset, launch })
    }

    fn of_messages(
        rank: &Rank,
        task: &Task,
        exchange: Exchange,
        tokens: usize,
        upload: impl Fn(&[u8], usize) -> Result<Buffer<u8>>,
    ) -> Result<Self> {
        let (index, root) = (rank.index(), task.kind.root.unwrap_or(0));
        let tensor = |operand, rows: usize, block: &[u8]| {
            let on_root = RankInfo { rank: root, world_size: task.ranks() };
            let layout =
                task.recipe(index, rows, None).layout(operand, on_root).expect("the root has both");
            let len = task.offset + layout.bytes() as usize;
            anyhow::Ok((layout, upload(&shifted(block, task.offset), len)?))
        };
        let received = exchange
            .parts(tokens, task.ranks(), root, index)
            .into_iter()
            .map(|(_, rows)| rows.len());
        let input = tensor(Operand::Input, tokens, &task.inputs[index])?;
        let output = tensor(Operand::Output, received.sum(), &vec![UNWRITTEN; FILL_BYTES])?;
        let addresses = [&input, &output].map(|(_, buffer)| buffer.address() + task.offset as u64);
        Ok(Self {
            recipe: task.recipe(index, tokens, None),
            tensors: [(Operand::Input, input), (Operand::Output, output)].into(),
            offset: task.offset,
            launch: Launch::Messages(task.messages(
                exchange,
                &rank.communicator,
                tokens,
                addresses,
            )),
        })
    }

    /// The rank's addend, or its experts' rows.
    pub fn input(&mut self) -> &mut Buffer<u8> {
        &mut self.tensors.get_mut(&Operand::Input).expect("every call has an input").1
    }

    /// The bytes of an operand's buffer that come before the tensor.
    pub fn offset(&self, operand: Operand) -> usize {
        offset_of(operand, self.offset)
    }

    /// The call on these tensors, which must outlive it.
    pub fn call(&self) -> Call {
        self.call_reading(None)
    }

    /// The call on these tensors, or with `input` in place of their own.
    pub fn call_reading(&self, input: Option<DeviceAddress>) -> Call {
        self.recipe.call(|operand| {
            let offset = self.offset(operand) as u64;
            let own = self.tensors.get(&operand).map(|(_, buffer)| buffer.address() + offset);
            input.filter(|_| operand == Operand::Input).or(own)
        })
    }

    /// Queues the call on the rank that staged it, with the options that `configure` sets.
    pub fn launch(&self, rank: &Rank, configure: impl Fn(Call) -> Call) -> allfuse::Result<()> {
        // SAFETY: the tensors have the call's shape, and dropping them waits for the stream.
        unsafe { self.launch_as(rank, &configure(self.call())) }
    }

    /// Queues `call` whole or in this task's bands, or else the task's messages.
    ///
    /// # Safety
    /// As for `Communicator::launch`, and the call must have this one's shape.
    pub unsafe fn launch_as(&self, rank: &Rank, call: &Call) -> allfuse::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.launch {
                Launch::Whole => rank.communicator.launch(call, rank.stream.raw()),
                Launch::InBands(bands) => bands.launch(rank, call),
                Launch::Messages(messages) => {
                    rank.communicator.transfer(messages, rank.stream.raw())
                }
            }
        }
    }

    /// The plan that `call` would be launched with. Messages have none.
    pub fn plan(&self, team: &Team, call: &Call) -> allfuse::Result<Option<Plan>> {
        match self.launch {
            Launch::Whole => team.communicator().plan(call).map(Some),
            Launch::InBands(_) => team.communicator().plan_of_halves(call).map(Some),
            Launch::Messages(_) => Ok(None),
        }
    }

    /// Makes the outputs, which must have no gaps, look unwritten again.
    pub fn wipe(&mut self) -> allfuse::Result<()> {
        let mut outputs = self.tensors.values_mut().filter(|(layout, _)| layout.is_output());
        outputs.try_for_each(|(_, buffer)| buffer.write(&vec![UNWRITTEN; buffer.len()]))
    }

    /// Reads the outputs, and fails if the call wrote between their rows.
    pub fn read(&self) -> Result<Written> {
        let outputs = self.tensors.iter().filter(|(_, (layout, _))| layout.is_output());
        outputs
            .map(|(&operand, tensor)| Ok((operand, read_rows(tensor, self.offset(operand))?)))
            .collect()
    }
}

/// Makes a task's call on every rank of a team, and returns its plan and the ranks' outputs.
pub fn run_once(
    team: &Team,
    task: &Task,
    strategy: Strategy,
    is_registered: bool,
) -> Result<(Option<Plan>, Vec<Written>)> {
    // SAFETY: the team outlives this function.
    let staged = unsafe { Staged::on_team(team, task, is_registered) }?;
    let plan = staged[0].plan(team, &staged[0].call().strategy(strategy))?;
    team.run(|index, rank| staged[index].launch(rank, |call| call.strategy(strategy)))?;
    Ok((plan, staged.iter().map(Staged::read).collect::<Result<_>>()?))
}

/// `len` bytes that repeat `block`.
pub fn tile(block: &[u8], len: usize) -> Vec<u8> {
    let mut bytes = block.repeat(len.div_ceil(block.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Turns the block that a tensor repeats into the block that it repeats from `offset` on.
pub fn rotate(block: &mut [u8], offset: usize) {
    block.rotate_left(offset.checked_rem(block.len()).unwrap_or(0));
}

/// The other operands of a call without a norm have another type, and so another alignment.
fn offset_of(operand: Operand, offset: usize) -> usize {
    if matches!(operand, Operand::Input | Operand::Output) { offset } else { 0 }
}

/// The block that a buffer repeats if the tensor that starts at `offset` in it repeats `block`.
fn shifted(block: &[u8], offset: usize) -> Cow<'_, [u8]> {
    match offset.checked_rem(block.len()).unwrap_or(0) {
        0 => block.into(),
        by => [&block[block.len() - by..], &block[..block.len() - by]].concat().into(),
    }
}

fn insert_gaps(bytes: &[u8], layout: Layout) -> Vec<u8> {
    let gap = vec![GAP; (layout.stride - layout.row_bytes) as usize];
    Vec::from_iter(bytes.chunks(layout.row_bytes as usize).flat_map(|row| [row, &gap])).concat()
}

/// Reads a tensor without its offset and its gaps.
fn read_rows((layout, buffer): &(Layout, Buffer<u8>), offset: usize) -> Result<Vec<u8>> {
    let mut bytes = buffer.read()?;
    let is_untouched = bytes.drain(..offset).all(|byte| byte == UNWRITTEN);
    ensure!(is_untouched, "the bytes before {} were written", layout.name);
    if layout.stride == layout.row_bytes {
        return Ok(bytes);
    }
    let mut rows = Vec::new();
    for (token, padded) in bytes.chunks(layout.stride as usize).enumerate() {
        let (row, gap) = padded.split_at(layout.row_bytes as usize);
        ensure!(gap.iter().all(|&byte| byte == GAP), "the gap after row {token} was written");
        rows.extend(row);
    }
    Ok(rows)
}
