//! Messages, and where they wait for their rank.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Channel;

/// The channel and the round come first.
const HEADER: usize = 16;
/// The memory of large messages that have been read. The allocator would give it to the system, and fault it in again.
static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
const LEAST_SPARE: usize = 64 << 10;
const MOST_SPARE: usize = 256 << 20;

/// Some bytes on their way.
pub struct Message(Vec<u8>);

impl Message {
    /// `len` bytes, with any contents.
    pub fn new(len: usize) -> Self {
        Self::with_header(HEADER + len)
    }

    pub(crate) fn with_header(len: usize) -> Self {
        let spare = || {
            let mut spares = SPARES.lock();
            spares.iter().rposition(|spare| spare.len() == len).map(|place| spares.remove(place))
        };
        Self((len >= LEAST_SPARE).then(spare).flatten().unwrap_or_else(|| vec![0; len.max(HEADER)]))
    }

    pub(crate) fn addressed(mut self, channel: Channel, round: u64) -> Self {
        self.0[..HEADER].copy_from_slice([channel.0, round].map(u64::to_le_bytes).as_flattened());
        self
    }

    pub(crate) fn channel(&self) -> Channel {
        Channel(u64::from_le_bytes(self.0.as_chunks().0[0]))
    }

    pub(crate) fn round(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[1])
    }

    pub(crate) fn whole(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl From<&[u8]> for Message {
    fn from(bytes: &[u8]) -> Self {
        let mut message = Self::new(bytes.len());
        message.copy_from_slice(bytes);
        message
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[HEADER..]
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0[HEADER..]
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if self.0.len() >= LEAST_SPARE {
            let mut spares = SPARES.lock();
            spares.push(std::mem::take(&mut self.0));
            while spares.len() > 64 || spares.iter().map(Vec::len).sum::<usize>() > MOST_SPARE {
                spares.remove(0);
            }
        }
    }
}

/// What has arrived for one rank.
pub(crate) struct Inbox {
    /// For each sender, in order.
    pub queues: Mutex<Vec<VecDeque<Message>>>,
    /// Lets a rank spin without the lock.
    arrivals: AtomicU64,
    has_news: Condvar,
}

impl Inbox {
    pub fn new(ranks: usize) -> Self {
        let queues = Mutex::new((0..ranks).map(|_| VecDeque::new()).collect());
        Self { queues, arrivals: AtomicU64::new(0), has_news: Condvar::new() }
    }

    pub fn deliver(&self, from: usize, message: Message) {
        let mut queues = self.queues.lock();
        queues[from].push_back(message);
        self.arrivals.fetch_add(1, Ordering::Release);
        self.has_news.notify_all();
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Acquire)
    }

    /// Sleeps until more than `seen` have arrived, but no longer than `most`.
    pub fn sleep(&self, seen: u64, most: Duration) {
        let mut queues = self.queues.lock();
        if self.arrivals() == seen {
            self.has_news.wait_for(&mut queues, most);
        }
    }
}
