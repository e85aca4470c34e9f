//! Dynamic batching: runs the jobs of different callers together.
//!
//! No job waits for others to arrive: a batch takes what came during the previous one. If a batch
//! fails, its jobs are retried alone, so that only the job at fault fails. Threads exist only while
//! there are jobs, and results come as futures that need no particular executor.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, process, thread};

use futures_channel::oneshot;

/// Runs several jobs at once, so that each gets the output that it would get alone.
pub(crate) trait BatchRunner: Send + Sync + 'static {
    type Job: Send;
    type Output: Send;
    type Error: Send;

    /// Whether `next` may join `batch`, which is not empty.
    fn fits(&self, batch: &[Self::Job], next: &Self::Job) -> bool;

    /// One output for each job. It may fail as soon as `is_abandoned` says that all their callers
    /// have left.
    fn run(
        &self,
        batch: &[Self::Job],
        is_abandoned: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Self::Output>, Self::Error>;

    /// The error that a panic in a run becomes.
    fn panicked() -> Self::Error;
}

type Outcome<R> = Result<<R as BatchRunner>::Output, <R as BatchRunner>::Error>;
type Reply<R> = oneshot::Sender<Outcome<R>>;

/// The jobs that wait for a [`BatchRunner`].
pub(crate) struct Queue<R: BatchRunner> {
    pub runner: R,
    /// The most batches that the queue's own threads run at once.
    concurrency: usize,
    state: Mutex<QueueState<R>>,
}

struct QueueState<R: BatchRunner> {
    waiting: VecDeque<(R::Job, Reply<R>)>,
    /// The threads that are running batches. Each looks at `waiting` before it stops.
    running: usize,
    /// The process of those threads, since they do not survive a fork.
    process_id: u32,
}

struct Batch<R: BatchRunner> {
    jobs: Vec<R::Job>,
    replies: Vec<Reply<R>>,
}

impl<R: BatchRunner> Queue<R> {
    pub(crate) fn new(runner: R, concurrency: usize) -> Arc<Self> {
        let state = QueueState {
            waiting: VecDeque::new(),
            running: 0,
            process_id: process::id(),
        };
        Arc::new(Self {
            runner,
            concurrency,
            state: Mutex::new(state),
        })
    }

    /// Queues `job` at once. If the future is dropped before the job's batch begins, it is not run.
    pub(crate) fn submit(
        self: &Arc<Self>,
        job: R::Job,
    ) -> impl Future<Output = Outcome<R>> + Send + use<R> {
        let (reply, outcome) = oneshot::channel();
        let mut state = self.state();
        state.waiting.push_back((job, reply));
        if state.running < self.concurrency {
            state.running += 1;
            drop(state);
            self.spawn_worker();
        }
        async { outcome.await.unwrap_or_else(|_| Err(R::panicked())) }
    }

    /// Runs `job` on this thread if fewer than `concurrency` batches are under way, which saves a
    /// lone caller the start of a thread. Otherwise queues it and waits.
    #[cfg(any(test, feature = "tasks"))]
    pub(crate) fn run_blocking(self: &Arc<Self>, job: R::Job, concurrency: usize) -> Outcome<R> {
        let mut state = self.state();
        if state.running >= concurrency {
            drop(state);
            return pollster::block_on(self.submit(job));
        }
        state.running += 1;
        drop(state);

        let outputs = catch_unwind(AssertUnwindSafe(|| self.runner.run(&[job], &|| false)));
        let mut state = self.state();
        if state.waiting.is_empty() {
            state.running -= 1;
            drop(state);
        } else {
            drop(state);
            self.spawn_worker();
        }
        Ok(outputs
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?
            .remove(0))
    }

    /// Starts a thread that `running` already counts. If the system refuses, this thread stands in.
    fn spawn_worker(self: &Arc<Self>) {
        let queue = self.clone();
        let builder = thread::Builder::new().name("schwann".into());
        if builder.spawn(move || queue.drain()).is_err() {
            self.drain();
        }
    }

    fn drain(&self) {
        while let Some(batch) = self.next_batch() {
            self.run_and_reply(&batch.jobs, batch.replies);
        }
    }

    /// The oldest job, and those behind it that fit in with it. If there is none, this thread stops
    /// counting as running.
    fn next_batch(&self) -> Option<Batch<R>> {
        /// Skipping more would make a long queue cost time for each of its jobs.
        const MAX_SKIPPED: usize = 256;
        let mut state = self.state();
        let mut jobs = Vec::new();
        let mut replies = Vec::new();
        let mut skipped = Vec::new();
        while skipped.len() < MAX_SKIPPED
            && let Some((job, reply)) = state.waiting.pop_front()
        {
            if reply.is_canceled() {
                continue;
            }
            if jobs.is_empty() || self.runner.fits(&jobs, &job) {
                jobs.push(job);
                replies.push(reply);
            } else {
                skipped.push((job, reply));
            }
        }
        for entry in skipped.into_iter().rev() {
            state.waiting.push_front(entry);
        }
        if jobs.is_empty() {
            state.running -= 1;
            return None;
        }
        Some(Batch { jobs, replies })
    }

    fn run_and_reply(&self, jobs: &[R::Job], mut replies: Vec<Reply<R>>) {
        let is_abandoned = || replies.iter().all(Reply::<R>::is_canceled);
        if is_abandoned() {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| self.runner.run(jobs, &is_abandoned)));
        // Sending fails only to a caller that has left.
        match outcome.unwrap_or_else(|_| Err(R::panicked())) {
            Ok(outputs) => {
                for (reply, output) in replies.into_iter().zip(outputs) {
                    _ = reply.send(Ok(output));
                }
            }
            Err(error) if jobs.len() == 1 => _ = replies.remove(0).send(Err(error)),
            Err(_) => {
                for (job, reply) in jobs.chunks(1).zip(replies) {
                    self.run_and_reply(job, vec![reply]);
                }
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, QueueState<R>> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if mem::replace(&mut state.process_id, process::id()) != state.process_id {
            state.running = 0;
        }
        // Before the queue grows, so that the jobs of callers who have left never add up.
        if state.waiting.len() == state.waiting.capacity() {
            state.waiting.retain(|(_, reply)| !reply.is_canceled());
        }
        state
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use pollster::block_on;

    use super::*;

    /// Negates up to three numbers of one parity, and fails on a zero. It reports each batch, and
    /// blocks until the test has received it.
    struct Negation(SyncSender<Vec<i32>>);

    impl BatchRunner for Negation {
        type Job = i32;
        type Output = i32;
        type Error = &'static str;

        fn fits(&self, batch: &[i32], next: &i32) -> bool {
            batch.len() < 3 && batch[0] % 2 == next % 2
        }

        fn run(
            &self,
            batch: &[i32],
            _: &(dyn Fn() -> bool + Sync),
        ) -> Result<Vec<i32>, &'static str> {
            self.0.send(batch.into()).unwrap();
            if batch.contains(&0) {
                Err("zero")
            } else {
                Ok(batch.iter().map(|n| -n).collect())
            }
        }

        fn panicked() -> &'static str {
            "bug"
        }
    }

    /// A queue that is in the middle of a run on a lone 1.
    fn busy_queue() -> (Arc<Queue<Negation>>, Receiver<Vec<i32>>, impl Sized) {
        let (tell, runs) = sync_channel(0);
        let queue = Queue::new(Negation(tell), 1);
        let first = queue.submit(1);
        while !queue.state().waiting.is_empty() {
            std::thread::yield_now();
        }
        (queue, runs, first)
    }

    #[test]
    fn jobs_that_came_during_a_run_share_the_next_if_they_fit() {
        let (queue, runs, _first) = busy_queue();
        let answers = [2, 3, 4, 6, 8].map(|job| (job, queue.submit(job)));
        assert_eq!(
            runs.iter().take(4).collect::<Vec<_>>(),
            [&[1][..], &[2, 4, 6], &[3], &[8]]
        );
        for (job, answer) in answers {
            assert_eq!(block_on(answer).unwrap(), -job);
        }
    }

    #[test]
    fn a_job_that_spoils_a_run_fails_alone() {
        let (queue, runs, _first) = busy_queue();
        let [before, bad, after] = [2, 0, 4].map(|job| queue.submit(job));
        assert_eq!(
            runs.iter().take(5).collect::<Vec<_>>(),
            [&[1][..], &[2, 0, 4], &[2], &[0], &[4]]
        );
        assert_eq!(
            (block_on(before).unwrap(), block_on(after).unwrap()),
            (-2, -4)
        );
        assert_eq!(block_on(bad).unwrap_err(), "zero");
    }

    #[test]
    fn the_job_of_a_client_that_left_is_not_run() {
        let (queue, runs, _first) = busy_queue();
        let [left, stayed] = [2, 4].map(|job| queue.submit(job));
        drop(left);
        assert_eq!(runs.iter().take(2).collect::<Vec<_>>(), [[1], [4]]);
        assert_eq!(block_on(stayed).unwrap(), -4);
    }

    #[test]
    fn a_blocking_caller_runs_its_own_job_and_hands_over_those_that_came_meanwhile() {
        let (tell, runs) = sync_channel(0);
        let queue = Queue::new(Negation(tell), 1);
        thread::scope(|scope| {
            let caller = scope.spawn(|| queue.run_blocking(1, 1));
            while queue.state().running == 0 {
                thread::yield_now();
            }
            let [two, four] = [2, 4].map(|job| queue.submit(job));
            assert_eq!(runs.iter().take(2).collect::<Vec<_>>(), [&[1][..], &[2, 4]]);
            assert_eq!(caller.join().unwrap(), Ok(-1));
            assert_eq!((block_on(two), block_on(four)), (Ok(-2), Ok(-4)));
        });
    }
}
