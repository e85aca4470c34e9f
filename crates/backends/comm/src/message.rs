//! Messages, with a pool of their buffers. The allocator would return large ones to the system, and
//! each step would fault their pages in again.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Channel;

/// The bytes before the payload, which hold the channel and the round.
const HEADER: usize = 16;
/// The buffers of dropped messages and when each was dropped, the latest last.
static POOL: Mutex<Vec<(Vec<u8>, Instant)>> = Mutex::new(Vec::new());
const MIN_POOLED: usize = 64 << 10;
/// A buffer that is unused for this long is freed. Work that recurs more rarely does not notice the
/// page faults.
const IDLE: Duration = Duration::from_secs(60);

/// The bytes that one rank sends to another.
pub struct Message {
    memory: Vec<u8>,
    end: usize,
}

impl Message {
    /// A message of `len` bytes, with unspecified contents.
    pub fn new(len: usize) -> Self {
        Self::with_header(HEADER + len)
    }

    pub(crate) fn with_header(len: usize) -> Self {
        let end = len.max(HEADER);
        if end < MIN_POOLED {
            return Self {
                memory: vec![0; end],
                end,
            };
        }
        // Few sizes, so that a pooled buffer fits. Pages that are never written cost nothing.
        let capacity = end.next_multiple_of(end.next_power_of_two() / 8);
        let mut pool = POOL.lock();
        let pooled = pool
            .iter()
            .rposition(|(memory, _)| memory.len() == capacity)
            .map(|place| pool.remove(place).0);
        drop(pool);
        Self {
            memory: pooled.unwrap_or_else(|| vec![0; capacity]),
            end,
        }
    }

    pub(crate) fn addressed(mut self, channel: Channel, round: u64) -> Self {
        self.memory[..HEADER]
            .copy_from_slice([channel.0, round].map(u64::to_le_bytes).as_flattened());
        self
    }

    pub(crate) fn channel(&self) -> Channel {
        Channel(u64::from_le_bytes(self.memory.as_chunks().0[0]))
    }

    pub(crate) fn round(&self) -> u64 {
        u64::from_le_bytes(self.memory.as_chunks().0[1])
    }

    pub(crate) fn whole(&mut self) -> &mut [u8] {
        &mut self.memory[..self.end]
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
        &self.memory[HEADER..self.end]
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[HEADER..self.end]
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Message {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if self.end >= MIN_POOLED {
            let mut pool = POOL.lock();
            let now = Instant::now();
            pool.retain(|&(_, since)| now - since < IDLE);
            pool.push((std::mem::take(&mut self.memory), now));
        }
    }
}
