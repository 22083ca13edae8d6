//! A safetensors file, of which only the header and the wanted tensors are read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::tensor::{Metadata, TensorInfo};

use super::names;

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A file or a pipe whose header has been read.
pub struct Dump {
    file: File,
    header: Metadata,
    can_seek: bool,
}

impl Dump {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let (header, status) = (read_header(&file)?, file.metadata()?);
        if status.is_file() {
            check_length(&header, status.len().saturating_sub(file.stream_position()?))?;
        }
        Ok(Self { file, header, can_seek: status.is_file() })
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort_unstable();
        names
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    /// Reads the bytes of these tensors in one pass through the file, since a pipe cannot go back.
    pub fn read(mut self, wanted: &[&str]) -> Result<BTreeMap<String, Vec<u8>>> {
        let (mut tensors, mut position) = (BTreeMap::new(), 0);
        for name in self.header.offset_keys().into_iter().filter(|name| wanted.contains(&&**name)) {
            let (start, end) = self.info(&name).expect("a name from the header").data_offsets;
            position += self.skip(start as u64 - position)?;
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(end - start).with_context(|| {
                format!("no memory for the {} bytes of tensor {}", end - start, names::quote(&name))
            })?;
            position += (&self.file).take((end - start) as u64).read_to_end(&mut bytes)? as u64;
            if position < end as u64 {
                check_length(&self.header, position)?;
            }
            tensors.insert(name, bytes);
        }
        if !self.can_seek {
            let length = position + self.skip(u64::MAX)?;
            check_length(&self.header, length)?;
        }
        Ok(tensors)
    }

    /// Skips up to this many bytes, and returns how many there were.
    fn skip(&mut self, bytes: u64) -> Result<u64> {
        if self.can_seek {
            self.file.seek(SeekFrom::Current(bytes.try_into()?))?;
            return Ok(bytes);
        }
        Ok(io::copy(&mut (&self.file).take(bytes), &mut io::sink())?)
    }
}

fn read_header(file: &File) -> Result<Metadata> {
    let read = |most| {
        let mut bytes = Vec::new();
        file.take(most).read_to_end(&mut bytes).map(|_| bytes)
    };
    let length = read(8)?.try_into().map(u64::from_le_bytes).map_err(|bytes: Vec<u8>| {
        anyhow!("the file is truncated: {} bytes cannot hold a header", bytes.len())
    })?;
    ensure!(length <= MAX_HEADER_BYTES, "not a safetensors file");
    let header = read(length)?;
    match header.first() {
        _ if header.len() as u64 == length => serde_json::from_slice(&header)
            .context("not a valid safetensors file: invalid JSON in its header"),
        None | Some(b'{') => bail!("the file is truncated inside its header"),
        Some(_) => bail!("not a safetensors file"),
    }
}

/// Checks that the tensors take exactly the `bytes` that follow the header.
fn check_length(header: &Metadata, bytes: u64) -> Result<()> {
    let mut cut_short = header.offset_keys();
    cut_short
        .retain(|name| header.info(name).is_some_and(|info| info.data_offsets.1 as u64 > bytes));
    let difference = bytes.abs_diff(header.data_len() as u64);
    ensure!(
        cut_short.is_empty(),
        "the file is truncated by {difference} bytes, which cuts off tensor {}",
        names::list(&cut_short)
    );
    ensure!(
        difference == 0,
        "not a valid safetensors file: {difference} bytes follow its last tensor"
    );
    Ok(())
}
