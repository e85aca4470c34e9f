//! The one stream on which a card works for schwann, and the memory that its work takes turns with.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{hint, thread};

use parking_lot::Mutex;
use schwann_runtime::{Cancellation, RunError};

use crate::device::Gpu;
use crate::kernels::COUNTERS;
use crate::memory::with_headroom;
use crate::nvidia::{Context, DeviceMemory, Error, Event, Stream};
use crate::staging::{Mailbox, Staging};

/// A [`Queue`] that threads take turns with.
pub(crate) struct SharedQueue {
    queue: Mutex<Queue>,
    /// The end of the last turn's work.
    done: Event,
}

/// What one run or transfer has to itself.
pub(crate) struct Queue {
    context: Arc<Context>,
    pub stream: Stream,
    pub staging: Staging,
    pub mailbox: Mailbox,
    /// The temporaries of the segment that is running.
    arena: Option<DeviceMemory>,
    counters: DeviceMemory,
    /// The point on a caller's stream that a turn follows.
    handover: Event,
}

impl SharedQueue {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let queue = Queue {
            context: context.clone(),
            stream: Stream::new(context)?,
            staging: Staging::new(context)?,
            mailbox: Mailbox::new(context)?,
            arena: None,
            counters: DeviceMemory::new(context, COUNTERS * size_of::<u32>())?,
            handover: Event::new(context, false)?,
        };
        let Queue {
            stream, counters, ..
        } = &queue;
        let done = Event::new(context, false)?;
        // SAFETY: the counters are freed only after `done`.
        unsafe { stream.zero(counters.address(), counters.len()) }?;
        stream.record(&done)?;
        Ok(Self {
            queue: Mutex::new(queue),
            done,
        })
    }

    /// Lets `work` have the queue. What it adds follows the work on the streams of the `callers`,
    /// and precedes what they add later.
    ///
    /// # Safety
    /// Each of `callers` must be a stream of this card.
    pub unsafe fn take_turn<T>(
        &self,
        callers: &[usize],
        cancellation: &Cancellation,
        work: impl FnOnce(&mut Queue) -> Result<T, RunError>,
    ) -> Result<T, RunError> {
        let mut queue = loop {
            cancellation.check()?;
            if let Some(queue) = self.queue.try_lock_for(Duration::from_millis(1)) {
                break queue;
            }
            // This fails in a forked child, where the thread that has the turn does not exist.
            self.done.is_done()?;
        };
        // SAFETY: the caller vouches for the handles.
        let borrow = |&handle: &usize| unsafe { Stream::borrowed(&queue.context, handle) };
        let callers: Vec<Stream> = callers.iter().map(borrow).collect();
        for caller in &callers {
            if caller.is_capturing()? {
                return Err(Error::CallerCaptures.into());
            }
            caller.record(&queue.handover)?;
            queue.stream.wait_for(&queue.handover)?;
        }
        let outcome = work(&mut queue);
        queue.stream.record(&self.done)?;
        for caller in &callers {
            caller.wait_for(&self.done)?;
        }
        outcome
    }

    /// Waits for the work of all turns that have ended.
    pub fn settle(&self) -> Result<(), Error> {
        self.done.synchronize()
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        _ = self.settle();
    }
}

impl Queue {
    /// The address of the arena, after it has grown to at least `len` bytes.
    pub fn arena(&mut self, len: usize, gpu: &Gpu) -> Result<u64, Error> {
        if let Some(arena) = self.arena.as_ref().filter(|arena| arena.len() >= len) {
            return Ok(arena.address());
        }
        self.stream.synchronize()?;
        self.arena = None;
        let arena = gpu
            .allocate(with_headroom(len))
            .or_else(|_| gpu.allocate(len))?;
        Ok(self.arena.insert(arena).address())
    }

    /// The address of [`COUNTERS`] words, which each kernel leaves at zero.
    pub fn counters(&self) -> u64 {
        self.counters.address()
    }

    /// Waits until the stream is idle, or until the run is cancelled.
    pub fn wait(&self, cancellation: &Cancellation) -> Result<(), RunError> {
        /// After so long, waking a little late costs under a percent.
        const SPIN: Duration = Duration::from_millis(20);
        const NAP: Duration = Duration::from_micros(50);
        let start = Instant::now();
        while !self.stream.is_idle()? {
            cancellation.check()?;
            if start.elapsed() < SPIN {
                hint::spin_loop();
            } else {
                thread::sleep(NAP);
            }
        }
        Ok(())
    }
}
