//! Where messages wait for their rank.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Message;

/// The messages that have arrived for one rank.
pub(crate) struct Inbox {
    /// For each sender, its messages in order.
    pub queues: Mutex<Vec<VecDeque<Message>>>,
    /// The number of messages delivered so far, on which a rank can spin without the lock.
    arrivals: AtomicU64,
    arrived: Condvar,
}

impl Inbox {
    pub fn new(ranks: usize) -> Self {
        let queues = Mutex::new((0..ranks).map(|_| VecDeque::new()).collect());
        Self {
            queues,
            arrivals: AtomicU64::new(0),
            arrived: Condvar::new(),
        }
    }

    pub fn deliver(&self, from: usize, message: Message) {
        let mut queues = self.queues.lock();
        queues[from].push_back(message);
        self.arrivals.fetch_add(1, Ordering::Release);
        self.arrived.notify_all();
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Acquire)
    }

    /// Sleeps until more than `seen` messages have arrived, but no longer than `timeout`.
    pub fn sleep(&self, seen: u64, timeout: Duration) {
        let mut queues = self.queues.lock();
        if self.arrivals() == seen {
            self.arrived.wait_for(&mut queues, timeout);
        }
    }
}
