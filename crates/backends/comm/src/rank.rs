//! One rank's end of a job.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::inbox::Inbox;
use crate::mpi::Network;
use crate::{Channel, Error, Message};

/// The channel of a rank's last message.
const GOODBYE: Channel = Channel(0);
/// The channel on which a rank says why it has given up its round.
const FAILURE: Channel = Channel(1);

/// How long a wait spins. Most waits end within this, and a wake-up would take longer.
const SPIN: Duration = Duration::from_micros(20);
/// Until this long a wait only yields its core, which bridges the work between two decode steps.
/// After that it sleeps.
const YIELD: Duration = Duration::from_millis(3);

const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub(crate) enum Transport {
    /// The inbox of each rank.
    Threads(Vec<Arc<Inbox>>),
    Mpi(Arc<Network>),
}

/// One rank's connection to the others of its job.
///
/// Work proceeds in *rounds*, which all ranks count alike. Messages that are left from a failed
/// round are dropped in the next.
pub struct Rank {
    index: usize,
    count: usize,
    inbox: Arc<Inbox>,
    transport: Transport,
    timeout: Duration,
    round: AtomicU64,
    /// The error after which the ranks may be out of step for good.
    pub(crate) breakdown: OnceLock<Error>,
}

impl Rank {
    /// Ranks for the threads of this process, which share their messages' memory.
    pub fn in_process(count: usize) -> Result<Vec<Self>, Error> {
        let inboxes: Vec<_> = (0..count).map(|_| Arc::new(Inbox::new(count))).collect();
        let timeout = crate::timeout()?;
        let rank = |index: usize| {
            Self::new(
                index,
                count,
                inboxes[index].clone(),
                Transport::Threads(inboxes.clone()),
                timeout,
            )
        };
        Ok((0..count).map(rank).collect())
    }

    pub(crate) fn new(
        index: usize,
        count: usize,
        inbox: Arc<Inbox>,
        transport: Transport,
        timeout: Duration,
    ) -> Self {
        Self {
            index,
            count,
            inbox,
            transport,
            timeout,
            round: AtomicU64::new(0),
            breakdown: OnceLock::new(),
        }
    }

    /// This rank's index, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of ranks in the job.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The other ranks.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.count).map(|step| (self.index + step) % self.count)
    }

    /// Runs `work` as a round of its own. If it fails, the ranks that wait for this one in that
    /// round fail too.
    pub fn round<T, E: ToString>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let outcome = work().inspect_err(|error| {
            let problem = error.to_string();
            for peer in self.others() {
                self.send(peer, FAILURE, problem.as_bytes().into());
            }
        });
        self.round.fetch_add(1, Ordering::Relaxed);
        outcome
    }

    /// Sends `message` without blocking. Only a receive finds out that a rank is gone.
    pub fn send(&self, to: usize, channel: Channel, message: Message) {
        let message = message.addressed(channel, self.round.load(Ordering::Relaxed));
        match &self.transport {
            Transport::Threads(inboxes) => inboxes[to].deliver(self.index, message),
            Transport::Mpi(network) => network.send(to, message),
        }
    }

    /// The next message of this round from one rank.
    pub fn receive(&self, from: usize, channel: Channel) -> Result<Message, Error> {
        self.wait(from, channel, self.timeout)
            .inspect_err(|error| self.record_breakdown(error))
    }

    /// Receives the next message of this round from one rank, and fails unless it has `len` bytes.
    pub fn receive_exactly(
        &self,
        from: usize,
        channel: Channel,
        len: usize,
    ) -> Result<Message, Error> {
        let message = self.receive(from, channel)?;
        if message.len() == len {
            return Ok(message);
        }
        let error = Error::Size {
            own: self.index,
            peer: from,
            found: message.len(),
            expected: len,
        };
        self.record_breakdown(&error);
        Err(error)
    }

    /// Receives the next message of this round from one rank, without a timeout. `None` if that
    /// rank ends first.
    pub fn listen(&self, from: usize, channel: Channel) -> Result<Option<Message>, Error> {
        match self.wait(from, channel, Duration::MAX) {
            Err(Error::Left { .. }) => Ok(None),
            outcome => outcome
                .map(Some)
                .inspect_err(|error| self.record_breakdown(error)),
        }
    }

    /// An all-gather of bytes: returns every rank's `own`, in the order of the ranks.
    pub fn exchange(&self, purpose: &str, own: &[u8]) -> Result<Vec<Message>, Error> {
        let channel = Channel::of(purpose);
        for peer in self.others() {
            self.send(peer, channel, own.into());
        }
        (0..self.count)
            .map(|peer| {
                if peer == self.index {
                    Ok(own.into())
                } else {
                    self.receive(peer, channel)
                }
            })
            .collect()
    }

    /// Tells the others that nothing more will come.
    pub fn leave(&self) {
        for peer in self.others() {
            self.send(peer, GOODBYE, Message::new(0));
        }
    }

    /// Waits for all other ranks to leave. Returns whether they did, without a breakdown.
    pub(crate) fn wait_for_others_to_leave(&self, has_failed: bool) -> bool {
        // After this rank has succeeded, another may still have long work of its own.
        let timeout = if has_failed {
            self.timeout
        } else {
            Duration::MAX
        };
        self.breakdown.get().is_none()
            && self
                .others()
                .all(|peer| self.wait(peer, GOODBYE, timeout).is_ok())
    }

    /// Exchanges `own` with all ranks, and returns the first whose bytes differ from this rank's.
    pub fn first_differing_rank(&self, purpose: &str, own: &[u8]) -> Result<Option<usize>, Error> {
        Ok(self
            .exchange(purpose, own)?
            .iter()
            .position(|theirs| **theirs != *own))
    }

    /// Waits until the ranks can no longer work together, which may be never.
    pub fn breakdown(&self) -> &Error {
        self.breakdown.wait()
    }

    fn record_breakdown(&self, error: &Error) {
        if !matches!(error, Error::Failed { .. }) {
            _ = self.breakdown.set(error.clone());
        }
    }

    fn wait(&self, from: usize, channel: Channel, timeout: Duration) -> Result<Message, Error> {
        if let Some(error) = self.breakdown.get() {
            return Err(error.clone());
        }
        let mut last = Instant::now();
        let mut waited = Duration::ZERO;
        let mut seen = None;
        loop {
            if let Transport::Mpi(network) = &self.transport {
                network.progress()?;
            }
            let arrivals = self.inbox.arrivals();
            if seen.replace(arrivals) != Some(arrivals)
                && let Some(outcome) = self.take(from, channel)
            {
                return outcome;
            }
            // Time for which the process was suspended is not held against the other rank.
            waited += std::mem::replace(&mut last, Instant::now())
                .elapsed()
                .min(LONGEST_SLEEP);
            match waited {
                waited if waited > timeout => {
                    return Err(Error::Silent {
                        own: self.index,
                        peer: from,
                        waited: timeout,
                    });
                }
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => thread::yield_now(),
                waited => match &self.transport {
                    Transport::Threads(_) => self.inbox.sleep(arrivals, timeout.min(LONGEST_SLEEP)),
                    // MPI moves only while it is called, and wakes nobody.
                    Transport::Mpi(network) if network.is_receiving() => thread::yield_now(),
                    Transport::Mpi(_) => self
                        .inbox
                        .sleep(arrivals, (waited / 32).min(Duration::from_millis(2))),
                },
            }
        }
    }

    fn take(&self, from: usize, channel: Channel) -> Option<Result<Message, Error>> {
        let queue = &mut self.inbox.queues.lock()[from];
        let round = self.round.load(Ordering::Relaxed);
        queue.retain(|message| message.round() >= round || message.channel() == GOODBYE);
        let ends = |message: &Message| {
            message.channel() == GOODBYE
                || channel != GOODBYE
                    && message.round() == round
                    && [channel, FAILURE].contains(&message.channel())
        };
        let place = queue.iter().position(ends)?;
        Some(match queue[place].channel() {
            own if own == channel => Ok(queue.remove(place)?),
            GOODBYE => Err(Error::Left {
                own: self.index,
                peer: from,
            }),
            _ => Err(Error::Failed {
                peer: from,
                problem: String::from_utf8_lossy(&queue[place]).into(),
            }),
        })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: Channel = Channel(7);

    fn pair() -> [Rank; 2] {
        Rank::in_process(2).unwrap().try_into().ok().unwrap()
    }

    #[test]
    fn channels_overtake_each_other_and_keep_their_own_order() {
        let [sender, receiver] = pair();
        for (channel, byte) in [(TEXT, 1), (Channel(8), 2), (TEXT, 3)] {
            sender.send(1, channel, [byte][..].into());
        }
        assert_eq!(
            [Channel(8), TEXT, TEXT].map(|channel| receiver.receive(0, channel).unwrap()[0]),
            [2, 1, 3]
        );
    }

    #[test]
    fn a_failed_round_fails_the_others_and_leaves_nothing_behind() {
        let [sender, receiver] = pair();
        _ = sender.round(|| {
            sender.send(1, TEXT, b"stale"[..].into());
            Err::<(), _>("bad input")
        });
        let failure = receiver
            .round(|| receiver.receive(0, Channel(8)))
            .err()
            .unwrap();
        assert_eq!(failure.to_string(), "rank 0 failed: bad input");
        sender.send(1, TEXT, b"fresh"[..].into());
        assert_eq!(*receiver.receive(0, TEXT).unwrap(), *b"fresh");
    }

    #[test]
    fn a_rank_that_leaves_hangs_or_sends_another_size_is_named() {
        let [gone, receiver] = pair();
        drop(gone);
        assert!(matches!(
            receiver.receive(0, TEXT),
            Err(Error::Left { peer: 0, .. })
        ));

        let [_silent, mut receiver] = pair();
        receiver.timeout = Duration::from_millis(10);
        assert!(matches!(
            receiver.receive(0, TEXT),
            Err(Error::Silent { peer: 0, .. })
        ));

        let [sender, receiver] = pair();
        sender.send(1, TEXT, Message::new(3));
        assert!(matches!(
            receiver.receive_exactly(0, TEXT, 4),
            Err(Error::Size {
                peer: 0,
                found: 3,
                ..
            })
        ));
        sender.send(1, TEXT, Message::new(4));
        assert!(
            receiver.receive(0, TEXT).is_err(),
            "the two stay out of step"
        );
    }
}
