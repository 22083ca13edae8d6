//! Stand-in tensors, and calls of any pattern on them.

use allfuse_kernels::abi::stages::Stages;

use super::cells::{Cell, LARGEST_TENSOR_BYTES, TOP_K, widening};
use crate::call::Operand;
use crate::harness::Flush;
use crate::plan::Module;
use crate::{Buffer, Call, Communicator, DeviceAddress, Result, Stream};

/// The word that fills the tensors. It is positive and finite in every element type, so it also serves as
/// a weight or a scale, and as a count it is above every index.
const VALUE: u32 = 0x3C00_3C00;
const ALIGNMENT: usize = 512;

/// Calls alternate between two sets of tensors, as a model's calls do not reuse one another's.
#[derive(Clone, Copy)]
enum Role {
    Input,
    Residual,
    Total,
    Normed,
}

const TENSORS: usize = 2 * (Role::Normed as usize + 1);
/// What `Communicator::tune` says that it borrows.
const MOST_BYTES: usize = TENSORS * LARGEST_TENSOR_BYTES;
const _: () = assert!(Flush::MOST_BYTES <= MOST_BYTES);

pub(super) struct Tensors {
    arena: Buffer<u8>,
    /// Every slot of a token names that token's row.
    indices: Buffer<i32>,
}

impl Tensors {
    /// A flush gets `flush_bytes` after the tensors. Where there is no room it reads some of them,
    /// which are then too large to stay in the cache anyway.
    pub(super) fn new(stream: &Stream, cells: &[Cell], flush_bytes: usize) -> Result<Self> {
        let tensor_bytes = TENSORS * cells.iter().map(stride).fold(0, usize::max);
        let arena = Buffer::filled(stream, (tensor_bytes + flush_bytes).min(MOST_BYTES), VALUE)?;
        let routed =
            cells.iter().filter(|cell| cell.bucket.module.pattern.0.contains(Stages::MOE_FINALIZE));
        let slots = TOP_K * routed.map(|cell| cell.shape.tokens).max().unwrap_or(0);
        let indices: Vec<_> = (0..slots).map(|slot| (slot / TOP_K) as i32).collect();
        Ok(Self { arena, indices: stream.upload(&indices)? })
    }

    /// The address of the last `bytes`, for a flush to read.
    pub(super) fn last(&self, bytes: usize) -> DeviceAddress {
        self.arena.address() + (self.arena.len() - bytes) as u64
    }

    /// The cell's call on each set. Registered memory is only read, whatever it holds.
    pub(super) fn calls(&self, communicator: &Communicator, cell: &Cell) -> [Call; 2] {
        let (recipe, rank) = (cell.recipe(communicator.world_size()), communicator.rank_info());
        let registered = communicator.registered_pair(bytes(cell));
        [0, 1].map(|set| {
            let at = |role: Role, set: usize| {
                self.arena.address() + ((2 * role as usize + set) * stride(cell)) as u64
            };
            recipe.call(|operand| {
                recipe.layout(operand, rank).filter(|_| operand.is_typical_with(recipe.stages))?;
                Some(match operand {
                    Operand::Input if cell.bucket.registered => registered[set],
                    // The two experts' rows are the two sets' inputs, which lie side by side.
                    Operand::Input if recipe.stages.contains(Stages::MOE_REDUCTION) => {
                        at(Role::Input, 0)
                    }
                    Operand::Input => at(Role::Input, set),
                    Operand::ExpertIndices => self.indices.address(),
                    Operand::ResidualOut | Operand::StreamsOut => at(Role::Total, set),
                    Operand::Columns if Module::of(&recipe).scans_rows() => at(Role::Total, set),
                    Operand::Columns => return None,
                    Operand::Output | Operand::Quantized => at(Role::Normed, set),
                    // The quantised values take at most the first half of the tensor.
                    Operand::Scales => at(Role::Normed, set) + stride(cell) as u64 / 2,
                    // Whatever is only read may share a tensor.
                    _ => at(Role::Residual, set),
                })
            })
        })
    }
}

fn bytes(cell: &Cell) -> usize {
    cell.shape.tokens * cell.shape.row_bytes()
}

fn stride(cell: &Cell) -> usize {
    (bytes(cell) * widening(cell.bucket.module.pattern)).next_multiple_of(ALIGNMENT)
}
