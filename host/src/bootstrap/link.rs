//! A connection between two ranks of a rendezvous, which sends and receives without ever waiting.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use serde::{Deserialize, Serialize};

const MAGIC: [u8; 8] = *b"allfuse\0";
const MAX_HELLO_BYTES: usize = 32;

/// What ranks send. Never change it, or two versions could not report that they differ.
#[derive(Serialize, Deserialize)]
pub(super) enum Message<'a> {
    /// The first message of the rank that connected.
    Hello([u8; 8], Hello),
    /// The sender's part of an all-gather.
    Data(&'a [u8]),
    /// Why the sender gives up. Ranks pass this on, so that all name the rank that failed first.
    Abort(&'a str),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub world_size: usize,
}

/// Why no more data will come.
#[derive(Debug)]
pub(super) enum End {
    Abort(String),
    /// The connection closed, or carried bytes that are not messages.
    Lost,
}

#[derive(Debug)]
pub(super) struct Link {
    stream: UnixStream,
    unsent: VecDeque<u8>,
    unparsed: Vec<u8>,
    /// Who made the connection. An accepted link ends if its first message is anything else.
    pub hello: Option<Hello>,
    pub data: VecDeque<Vec<u8>>,
    pub end: Option<End>,
}

impl Link {
    pub(super) fn accepted(stream: UnixStream) -> Self {
        let (unsent, unparsed, data) = Default::default();
        Self { stream, unsent, unparsed, hello: None, data, end: None }
    }

    pub(super) fn connected(stream: UnixStream, hello: Hello) -> Self {
        let mut link = Self { hello: Some(hello), ..Self::accepted(stream) };
        link.send(&Message::Hello(MAGIC, hello));
        link
    }

    pub(super) fn send(&mut self, message: &Message) {
        self.unsent.extend(postcard::to_allocvec(message).expect("messages are plain data"));
        self.flush();
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// The events to poll for before [`pump`](Self::pump) can make progress.
    pub(super) fn interest(&self) -> Option<PollFd<'_>> {
        let writable = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        self.end.is_none().then(|| PollFd::new(&self.stream, PollFlags::IN | writable))
    }

    pub(super) fn pump(&mut self) {
        self.flush();
        if self.end.is_some() {
            return;
        }
        let mut chunk = [0; 16 << 10];
        match self.stream.read(&mut chunk) {
            Ok(bytes @ 1..) => {
                self.unparsed.extend_from_slice(&chunk[..bytes]);
                self.parse();
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => self.end = Some(End::Lost),
        }
    }

    fn flush(&mut self) {
        while !self.is_flushed() {
            match send(&self.stream, self.unsent.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(bytes) => drop(self.unsent.drain(..bytes)),
                Err(Errno::AGAIN) => return,
                // The next read reports the error, after any `Abort` that the peer sent first.
                Err(_) => self.unsent.clear(),
            }
        }
    }

    fn parse(&mut self) {
        let mut rest = &self.unparsed[..];
        while self.end.is_none() {
            let known = self.hello.is_some();
            match postcard::take_from_bytes(rest) {
                Ok((message, after)) => {
                    match message {
                        Message::Hello(MAGIC, hello) if !known => self.hello = Some(hello),
                        Message::Data(data) if known => self.data.push_back(data.to_vec()),
                        Message::Abort(cause) if known => self.end = Some(End::Abort(cause.into())),
                        _ => self.end = Some(End::Lost),
                    }
                    rest = after;
                }
                Err(postcard::Error::DeserializeUnexpectedEnd)
                    if known || rest.len() < MAX_HELLO_BYTES =>
                {
                    break;
                }
                Err(_) => self.end = Some(End::Lost),
            }
        }
        self.unparsed.drain(..self.unparsed.len() - rest.len());
    }
}
