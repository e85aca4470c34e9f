//! One rank's end of a job.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::inbox::Inbox;
use crate::mpi::Network;
use crate::{Channel, Error, Message};

/// The last message of a rank.
const GOODBYE: Channel = Channel(0);
/// Says why a rank has given up its round.
const FAILURE: Channel = Channel(1);

/// Most waits are over within this, and a wake-up would take longer.
const SPIN: Duration = Duration::from_micros(20);
/// Up to here a rank only lets others have its core. That bridges the work between two steps of a
/// language model.
const YIELD: Duration = Duration::from_millis(3);

const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub(crate) enum Route {
    /// The inbox of each rank.
    Threads(Vec<Arc<Inbox>>),
    Mpi(Arc<Network>),
}

/// Work goes on in *rounds*, which all ranks count alike. What is left of a round that failed is
/// dropped in the next.
pub struct Rank {
    index: usize,
    count: usize,
    inbox: Arc<Inbox>,
    route: Route,
    timeout: Duration,
    round: AtomicU64,
    /// After this the ranks may be out of step for good.
    pub(crate) breakdown: OnceLock<Error>,
}

impl Rank {
    /// Ranks for the threads of this process, which share their messages' memory.
    pub fn in_process(count: usize) -> Result<Vec<Self>, Error> {
        let inboxes: Vec<_> = (0..count).map(|_| Arc::new(Inbox::new(count))).collect();
        let timeout = crate::timeout()?;
        let rank = |index: usize| {
            Self::new(
                [index, count],
                inboxes[index].clone(),
                Route::Threads(inboxes.clone()),
                timeout,
            )
        };
        Ok((0..count).map(rank).collect())
    }

    pub(crate) fn new(
        [index, count]: [usize; 2],
        inbox: Arc<Inbox>,
        route: Route,
        timeout: Duration,
    ) -> Self {
        Self {
            index,
            count,
            inbox,
            route,
            timeout,
            round: AtomicU64::new(0),
            breakdown: OnceLock::new(),
        }
    }

    /// From 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The ranks of the job.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The other ranks.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.count).map(|step| (self.index + step) % self.count)
    }

    /// Does `work` as a round of its own. If that fails, ranks that wait for this one in it fail
    /// too.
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

    /// Returns at once. Only a receive finds out that a rank is gone.
    pub fn send(&self, to: usize, channel: Channel, message: Message) {
        let message = message.addressed(channel, self.round.load(Ordering::Relaxed));
        match &self.route {
            Route::Threads(inboxes) => inboxes[to].deliver(self.index, message),
            Route::Mpi(network) => network.send(to, message),
        }
    }

    /// The next message of this round from one rank.
    pub fn receive(&self, from: usize, channel: Channel) -> Result<Message, Error> {
        self.wait(from, channel, self.timeout)
            .inspect_err(|error| self.note(error))
    }

    /// As [`Self::receive`], for a message of `len` bytes.
    pub fn receive_exactly(
        &self,
        from: usize,
        channel: Channel,
        len: usize,
    ) -> Result<Message, Error> {
        let message = self.receive(from, channel)?;
        let misfit = Error::Size {
            own: self.index,
            peer: from,
            found: message.len(),
            expected: len,
        };
        if message.len() == len {
            Ok(message)
        } else {
            Err(misfit).inspect_err(|error| self.note(error))
        }
    }

    /// As [`Self::receive`], however long it takes. There is none if that rank ends first.
    pub fn listen(&self, from: usize, channel: Channel) -> Result<Option<Message>, Error> {
        match self.wait(from, channel, Duration::MAX) {
            Err(Error::Left { .. }) => Ok(None),
            outcome => outcome.map(Some).inspect_err(|error| self.note(error)),
        }
    }

    /// What each rank gives as its `own`, once all have.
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

    /// Waits for all others to leave, and tells whether they did and all went well.
    pub(crate) fn outlast(&self, has_failed: bool) -> bool {
        // After a good end, another rank may well have long work of its own.
        let patience = if has_failed {
            self.timeout
        } else {
            Duration::MAX
        };
        self.breakdown.get().is_none()
            && self
                .others()
                .all(|peer| self.wait(peer, GOODBYE, patience).is_ok())
    }

    /// The first rank whose `own` differs from this one's, once all have given theirs.
    pub fn dissenter(&self, purpose: &str, own: &[u8]) -> Result<Option<usize>, Error> {
        Ok(self
            .exchange(purpose, own)?
            .iter()
            .position(|theirs| **theirs != *own))
    }

    /// Waits until the ranks can no longer work together, which may be never.
    pub fn breakdown(&self) -> &Error {
        self.breakdown.wait()
    }

    fn note(&self, error: &Error) {
        if !matches!(error, Error::Failed { .. }) {
            _ = self.breakdown.set(error.clone());
        }
    }

    fn wait(&self, from: usize, channel: Channel, patience: Duration) -> Result<Message, Error> {
        self.breakdown.get().cloned().map_or(Ok(()), Err)?;
        let mut last = Instant::now();
        let mut waited = Duration::ZERO;
        let mut seen = None;
        loop {
            if let Route::Mpi(network) = &self.route {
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
                waited if waited > patience => {
                    return Err(Error::Silent {
                        own: self.index,
                        peer: from,
                        waited: patience,
                    });
                }
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => thread::yield_now(),
                waited => match &self.route {
                    Route::Threads(_) => self.inbox.sleep(arrivals, patience.min(LONGEST_SLEEP)),
                    // MPI moves only while it is called, and wakes nobody.
                    Route::Mpi(network) if network.is_receiving() => thread::yield_now(),
                    Route::Mpi(_) => self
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
