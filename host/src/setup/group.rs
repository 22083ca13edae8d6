//! Typed exchanges over a bootstrap, in which one rank's failure becomes everyone's.

use std::fmt::Display;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::barrier::ProcessBarrier;
use crate::bootstrap::{Bootstrap, BoxError, check_rank};
use crate::platform::sharing::{Identity, Sharing};
use crate::{Error, Result};

// Every version of this library must keep the frame size, the envelope and the first exchange as
// they are, so that any two versions can tell each other that they differ.

/// The size of every all-gather. A message is a length and a body, cut into such frames.
const FRAME_BYTES: usize = 256;
const LENGTH_BYTES: usize = size_of::<u16>();
const MAX_CAUSE_BYTES: usize = 4096;

/// The sender's step and rank, and its encoded value or the cause of its failure.
type Envelope<'a> = (&'a str, usize, Result<&'a [u8], &'a str>);

/// The ranks that are setting up together.
pub(crate) struct Group<'a> {
    bootstrap: &'a mut dyn Bootstrap,
    timeout: Duration,
    barrier: ProcessBarrier,
}

impl<'a> Group<'a> {
    /// Waits for the other ranks. `timeout` bounds this and every later exchange.
    ///
    /// Make no driver call just before this: its own exchanges have no [`ProcessBarrier`] yet.
    pub(crate) fn new(bootstrap: &'a mut dyn Bootstrap, timeout: Duration) -> Result<Self> {
        Self::of_version(env!("CARGO_PKG_VERSION"), bootstrap, timeout)
    }

    pub(super) fn of_version(
        version: &str,
        bootstrap: &'a mut dyn Bootstrap,
        timeout: Duration,
    ) -> Result<Self> {
        check_rank(bootstrap.rank(), bootstrap.world_size())?;
        let mut group = Self { bootstrap, timeout, barrier: ProcessBarrier::new()? };
        let versions = group.exchange("meeting the other ranks", Ok(version.to_owned()))?;
        unanimous("the version of allfuse", versions)?;
        let name = group.barrier.name;
        group.barrier.names = group.exchange("finding the ranks of its process", Ok(name))?;
        Ok(group)
    }

    pub(crate) fn rank(&self) -> usize {
        self.bootstrap.rank()
    }

    pub(crate) fn world_size(&self) -> usize {
        self.bootstrap.world_size()
    }

    /// How long each exchange waits for the other ranks.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Returns every rank's value, or on every rank the same [`Error::Setup`] if one failed.
    ///
    /// `step` completes the words "failed while".
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &'static str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        tracing::trace!(rank = self.rank(), step, ok = mine.is_ok());
        let broken = |cause| Error::Bootstrap { step, cause };
        let mine = encode(step, self.rank(), mine).map_err(|error| broken(error.into()))?;
        self.barrier.wait(self.timeout).map_err(broken)?;
        let messages = self.all_gather(&mine).map_err(broken)?;
        messages.iter().enumerate().map(|(rank, message)| decode(step, rank, message)).collect()
    }

    /// Returns this rank's own result once all ranks have succeeded.
    pub(crate) fn confirm<T>(&mut self, step: &'static str, mine: Result<T>) -> Result<T> {
        let mut kept = None;
        self.exchange(step, mine.map(|value| kept = Some(value)))?;
        kept.ok_or_else(|| garbled(step, self.rank()))
    }

    /// Fails on every rank, naming the setting and two values, unless all ranks have the same.
    pub(crate) fn agree(&mut self, settings: &[(&'static str, &dyn Display)]) -> Result<()> {
        let mine: Vec<_> = settings.iter().map(|(_, value)| value.to_string()).collect();
        let all = self.exchange("comparing settings", Ok(mine))?;
        settings.iter().enumerate().try_for_each(|(index, (setting, _))| {
            let values = all.iter().map(|values| values.get(index).cloned().unwrap_or_default());
            unanimous(setting, values)
        })
    }

    /// Every rank's host, process and GPU. Fails unless all ranks use the same back end.
    pub(crate) fn identities(&mut self, sharing: &dyn Sharing) -> Result<Vec<Identity>> {
        let all = self.exchange("identifying its device", sharing.identity())?;
        let back_end = |rank: &Identity| if rank.gpu.is_some() { "CUDA" } else { "CPU" }.to_owned();
        unanimous("the back end", all.iter().map(back_end))?;
        Ok(all)
    }

    /// How many ranks of this process, this one included, run on this rank's GPU.
    pub(crate) fn ranks_on_my_device(&mut self, sharing: &dyn Sharing) -> Result<usize> {
        let all = self.identities(sharing)?;
        let me = &all[self.rank()];
        Ok(all.iter().filter(|other| other.shares_process_and_gpu_with(me)).count().max(1))
    }

    /// Gathers messages of any length through all-gathers of one length.
    fn all_gather(&mut self, body: &[u8]) -> Result<Vec<Vec<u8>>, BoxError> {
        let mut mine = [&u16::try_from(body.len())?.to_le_bytes(), body].concat();
        let mut all = vec![Vec::new(); self.world_size()];
        let end = |message: &[u8]| {
            LENGTH_BYTES + usize::from(u16::from_le_bytes([message[0], message[1]]))
        };
        for sent in (0..).step_by(FRAME_BYTES) {
            mine.resize(mine.len().max(sent + FRAME_BYTES), 0);
            let frames = self.bootstrap.all_gather(&mine[sent..][..FRAME_BYTES], self.timeout)?;
            if frames.len() != all.len() * FRAME_BYTES {
                let (found, ranks) = (frames.len(), all.len());
                let cause =
                    format!("the all-gather returned {found} bytes, not {ranks} x {FRAME_BYTES}");
                return Err(cause.into());
            }
            for (message, frame) in all.iter_mut().zip(frames.chunks(FRAME_BYTES)) {
                message.extend_from_slice(frame);
            }
            if all.iter().all(|message| message.len() >= end(message)) {
                break;
            }
        }
        Ok(all.iter().map(|message| message[LENGTH_BYTES..end(message)].to_vec()).collect())
    }
}

fn encode<T: Serialize>(step: &str, rank: usize, mine: Result<T>) -> postcard::Result<Vec<u8>> {
    let (value, cause);
    let outcome = match mine {
        Ok(mine) => {
            value = postcard::to_allocvec(&mine)?;
            Ok(&value[..])
        }
        Err(error) => {
            cause = error.to_string();
            Err(&cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)])
        }
    };
    postcard::to_allocvec::<Envelope>(&(step, rank, outcome))
}

fn decode<T: DeserializeOwned>(step: &'static str, rank: usize, message: &[u8]) -> Result<T> {
    let (their_step, sender, outcome): Envelope =
        postcard::from_bytes(message).map_err(|_| garbled(step, rank))?;
    let broken = |cause: String| Err(Error::Bootstrap { step, cause: cause.into() });
    if sender != rank {
        return broken(format!("the all-gather has rank {sender}'s bytes in place {rank}"));
    }
    if their_step != step {
        return broken(format!("rank {rank} is out of step: it is {their_step}"));
    }
    let value = outcome.map_err(|cause| Error::Setup { rank, step, cause: cause.to_owned() })?;
    postcard::from_bytes(value).map_err(|_| garbled(step, rank))
}

fn garbled(step: &'static str, rank: usize) -> Error {
    let cause = format!("the all-gather returned bytes for rank {rank} that allfuse did not send");
    Error::Bootstrap { step, cause: cause.into() }
}

fn unanimous(setting: &'static str, values: impl IntoIterator<Item = String>) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let (_, expected) = values.next().unwrap_or_default();
    match values.find(|(_, value)| *value != expected) {
        Some((rank, found)) => Err(Error::Disagreement { setting, rank, expected, found }),
        None => Ok(()),
    }
}
