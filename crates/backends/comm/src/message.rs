//! Messages, whose memory is used again. The allocator would give it to the system, and fault it in
//! for each step.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Channel;

/// The channel and the round come first.
const HEADER: usize = 16;
/// The memory of messages that have been read, and since when; the latest last.
static SPARES: Mutex<Vec<(Vec<u8>, Instant)>> = Mutex::new(Vec::new());
const LEAST_SPARE: usize = 64 << 10;
/// Work that comes back more rarely does not notice the faults.
const IDLE: Duration = Duration::from_secs(60);

/// Some bytes on their way.
pub struct Message {
    memory: Vec<u8>,
    end: usize,
}

impl Message {
    /// `len` bytes, with any contents.
    pub fn new(len: usize) -> Self {
        Self::with_header(HEADER + len)
    }

    pub(crate) fn with_header(len: usize) -> Self {
        let end = len.max(HEADER);
        if end < LEAST_SPARE {
            return Self {
                memory: vec![0; end],
                end,
            };
        }
        // Few sizes, so that a spare fits. Pages that are never written cost nothing.
        let room = end.next_multiple_of(end.next_power_of_two() / 8);
        let mut spares = SPARES.lock();
        let spare = spares
            .iter()
            .rposition(|(memory, _)| memory.len() == room)
            .map(|place| spares.remove(place).0);
        drop(spares);
        Self {
            memory: spare.unwrap_or_else(|| vec![0; room]),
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
        if self.end >= LEAST_SPARE {
            let mut spares = SPARES.lock();
            let now = Instant::now();
            spares.retain(|&(_, since)| now - since < IDLE);
            spares.push((std::mem::take(&mut self.memory), now));
        }
    }
}
