//! A rank's tensors on its device, beside what they held at first.
//!
//! Each allocation, copy and free waits for the stream, which costs more than a small call. So small
//! tensors share a buffer.

use std::collections::BTreeMap;
use std::ops::Range;

use allfuse::{Buffer, DeviceAddress};
use itertools::Itertools;

use super::Rank;

/// A NaN in every type, and the index -1. It fills guards, so reading one spoils the result.
pub const POISON: u8 = 0xff;
/// More than the 32 packs that a warp accesses at once. This size also leaves tensors aligned to 16 bytes and no more.
pub const GUARD_BYTES: usize = 33 * 16;
const SMALL_BYTES: usize = 64 << 10;
/// That of a buffer, which each part of one has too.
const ALIGNMENT: usize = 256;

/// The memory that a tensor needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    Any,
    /// An allocation that it fills, so that a memory checker sees an overrun.
    Own,
    Registered,
}

/// A *part* is a tensor with its guards. Each has a key.
pub struct Buffers<K> {
    /// Each part's buffer, and its bytes there.
    parts: BTreeMap<K, (usize, Range<usize>)>,
    images: Vec<(Home, Vec<u8>)>,
    buffers: Vec<Buffer<u8>>,
}

/// What the buffers held when they were read.
pub struct Download(Vec<Vec<u8>>);

impl<K: Ord + Copy> Buffers<K> {
    /// Lays the parts out on the host. [`Self::upload`] must follow.
    pub fn new(contents: impl IntoIterator<Item = (K, Home, Vec<u8>)>) -> Self {
        let (mut parts, mut images, mut shared) = (BTreeMap::new(), Vec::new(), Vec::new());
        let (small, others): (Vec<_>, _) = contents
            .into_iter()
            .partition(|(_, home, bytes)| *home == Home::Any && bytes.len() <= SMALL_BYTES);
        for (key, home, bytes) in others {
            parts.insert(key, (images.len(), 0..bytes.len()));
            images.push((home, bytes));
        }
        for (key, _, bytes) in small {
            parts.insert(key, (images.len(), shared.len()..shared.len() + bytes.len()));
            shared.extend_from_slice(&bytes);
            shared.extend_from_slice(&[POISON; ALIGNMENT][bytes.len() % ALIGNMENT..]);
        }
        images.extend((!shared.is_empty()).then_some((Home::Any, shared)));
        Self { parts, images, buffers: Vec::new() }
    }

    pub fn upload(&mut self, rank: &Rank) {
        let upload = |(home, image): &(Home, Vec<u8>)| match home {
            Home::Any | Home::Own => rank.stream.upload(image).unwrap(),
            Home::Registered => {
                let mut buffer = rank.allocate(image.len()).unwrap();
                buffer.write(image).unwrap();
                buffer
            }
        };
        self.buffers = self.images.iter().map(upload).collect();
    }

    /// Takes the contents of parts that have the same sizes, and keeps its addresses.
    pub fn reload(&mut self, other: Self) {
        self.images = other.images;
        self.restore(other.parts.into_keys());
    }

    /// Gives these parts their first contents again, and any that share their buffers.
    pub fn restore(&mut self, keys: impl IntoIterator<Item = K>) {
        for index in keys.into_iter().map(|key| self.parts[&key].0).unique() {
            self.buffers[index].write(&self.images[index].1).unwrap();
        }
    }

    /// Fills a part with NaN, if there is one with this key.
    pub fn poison(&mut self, key: K) {
        let Some((index, range)) = self.parts.get(&key).cloned() else { return };
        let mut bytes = self.buffers[index].read().unwrap();
        bytes[range].fill(POISON);
        self.buffers[index].write(&bytes).unwrap();
    }

    pub fn address(&self, key: K) -> DeviceAddress {
        let (index, range) = &self.parts[&key];
        self.buffers[*index].address() + range.start as u64
    }

    pub fn bytes(&self, key: K) -> usize {
        self.parts[&key].1.len()
    }

    pub fn download(&self) -> Download {
        Download(self.buffers.iter().map(|buffer| buffer.read().unwrap()).collect())
    }

    /// Returns these ranges of a part, end to end, and excuses them from [`Self::stray_write`].
    pub fn take_output(
        &self,
        found: &mut Download,
        key: K,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Vec<u8> {
        let (index, part) = self.parts[&key].clone();
        let (found, image) = (&mut found.0[index][part.clone()], &self.images[index].1[part]);
        let mut output = Vec::new();
        for range in ranges {
            output.extend_from_slice(&found[range.clone()]);
            found[range.clone()].copy_from_slice(&image[range]);
        }
        output
    }

    /// The part at or before a byte that has changed, other than in the outputs that were taken.
    pub fn stray_write(&self, found: &Download) -> Option<K> {
        let index = (0..found.0.len()).find(|&index| found.0[index] != self.images[index].1)?;
        let offset = found.0[index].iter().zip_eq(&self.images[index].1).position(|(a, b)| a != b);
        let earlier =
            self.parts.iter().filter(|(_, part)| part.0 == index && Some(part.1.start) <= offset);
        Some(*earlier.max_by_key(|(_, part)| part.1.start).expect("a part starts each buffer").0)
    }
}
