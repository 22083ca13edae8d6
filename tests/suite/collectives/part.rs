//! One rank's part in a call: its tensors between guards, and what the call must write there.

use std::ops::Range;

use allfuse::{Call, DeviceAddress};
use allfuse_reference::collectives::{check_bytes, check_exact};
use allfuse_reference::{Expected, Mismatch, Outputs, Tensor};

/// Fills guards and unwritten outputs. It is a huge number in every type, so reading it spoils a
/// result, and it is not what a fault leaves.
const FILLER: u8 = 0x7b;
/// More than the 32 packs that a warp accesses at once, so that an overrun lands in the guard.
const GUARD_BYTES: usize = 33 * 16;

/// What an output must hold.
pub enum Want {
    Bytes(Vec<u8>),
    Numbers(Tensor),
    Normed(Box<Expected>),
}

impl Want {
    fn bytes(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Numbers(tensor) => tensor.bytes().len(),
            Self::Normed(near) => near.total.bytes().len(),
        }
    }

    pub fn check(&self, name: &str, found: &[u8]) -> Result<(), Mismatch> {
        let like = |tensor: &Tensor| Tensor::from_bytes(tensor.format(), found.to_vec());
        match self {
            Self::Bytes(exact) => check_bytes(name, found, exact),
            Self::Numbers(exact) => check_exact(name, &like(exact), exact),
            Self::Normed(near) => {
                near.check(&Outputs { total: None, normed: Some(like(&near.total)) })
            }
        }
    }

    /// Whether `found` is what a fault leaves in this output.
    pub fn is_spoiled(&self, found: &[u8]) -> bool {
        let format = match self {
            Self::Bytes(_) => return found.iter().all(|&byte| byte == 0xff),
            Self::Numbers(tensor) => tensor.format(),
            Self::Normed(near) => near.total.format(),
        };
        Tensor::from_bytes(format, found.to_vec()).values().all(f32::is_nan)
    }
}

pub struct Output {
    pub name: &'static str,
    pub place: Range<usize>,
    pub want: Want,
}

/// A rank's memory before the call. Tensors are known by their offsets in it.
pub struct Memory {
    pub image: Vec<u8>,
    pub outputs: Vec<Output>,
}

impl Memory {
    pub fn new() -> Self {
        Self { image: vec![FILLER; GUARD_BYTES], outputs: Vec::new() }
    }

    /// Adds a tensor that starts `skew` bytes into a pack.
    pub fn put(&mut self, bytes: &[u8], skew: usize) -> u64 {
        let start = self.room(bytes.len(), skew);
        self.overwrite(start, bytes)
    }

    /// Adds a tensor that holds only filler.
    pub fn room(&mut self, bytes: usize, skew: usize) -> u64 {
        let start = self.image.len() + skew;
        self.image.resize((start + bytes).next_multiple_of(16) + GUARD_BYTES, FILLER);
        start as u64
    }

    pub fn overwrite(&mut self, start: u64, bytes: &[u8]) -> u64 {
        self.image[start as usize..][..bytes.len()].copy_from_slice(bytes);
        start
    }

    /// Adds an output, which lies `over` part of another tensor or else has room of its own.
    pub fn output(
        &mut self,
        name: &'static str,
        want: Want,
        over: Option<u64>,
        skew: usize,
    ) -> u64 {
        let start = over.unwrap_or_else(|| self.room(want.bytes(), skew));
        let place = start as usize..start as usize + want.bytes();
        self.outputs.push(Output { name, place, want });
        start
    }

    /// `call` is given the address of this memory.
    pub fn called(self, call: impl Fn(DeviceAddress) -> Call + 'static) -> Part {
        Part { memory: self, call: Box::new(call) }
    }
}

pub struct Part {
    pub memory: Memory,
    pub call: Box<dyn Fn(DeviceAddress) -> Call>,
}
