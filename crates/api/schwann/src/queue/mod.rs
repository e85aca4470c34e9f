//! Runs the jobs of different callers together. Nothing waits for company: a run takes what came
//! during the last.
//!
//! Threads exist only while there are jobs, and answers come as futures that need no particular
//! executor.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, process, thread};

use futures_channel::oneshot;

/// A way to run several jobs at once, so that each gets the answer that it would get alone.
pub trait Work: Send + Sync + 'static {
    /// What a caller submits.
    type Job: Send;
    /// What it gets back.
    type Answer: Send;
    /// What it gets instead.
    type Failure: Send;

    /// Whether `next` may share a run with `batch`, which is not empty.
    fn fits(&self, batch: &[Self::Job], next: &Self::Job) -> bool;

    /// One answer for each job. It may fail as soon as it `is_abandoned` by all their callers.
    fn run(
        &self,
        batch: &[Self::Job],
        is_abandoned: &(dyn Fn() -> bool + Sync),
    ) -> Result<Vec<Self::Answer>, Self::Failure>;

    /// What a panic in a run becomes.
    fn bug() -> Self::Failure;
}

type Outcome<W> = Result<<W as Work>::Answer, <W as Work>::Failure>;
type Reply<W> = oneshot::Sender<Outcome<W>>;
type Batch<W> = (Vec<<W as Work>::Job>, Vec<Reply<W>>);

/// The jobs that wait for some work.
pub struct Queue<W: Work> {
    work: W,
    /// The most runs at once.
    width: usize,
    line: Mutex<Line<W>>,
}

struct Line<W: Work> {
    waiting: VecDeque<(W::Job, Reply<W>)>,
    /// The threads that are working it off, and their process: they do not survive a fork.
    servers: usize,
    process: u32,
}

impl<W: Work> Queue<W> {
    /// A queue that has up to `width` runs under way.
    pub fn new(work: W, width: usize) -> Arc<Self> {
        let line = Line {
            waiting: VecDeque::new(),
            servers: 0,
            process: process::id(),
        };
        Arc::new(Self {
            work,
            width,
            line: Mutex::new(line),
        })
    }

    /// Queues `job` at once. If the future is dropped before the job's run begins, there is none.
    pub fn submit(
        self: &Arc<Self>,
        job: W::Job,
    ) -> impl Future<Output = Outcome<W>> + Send + use<W> {
        let (reply, answer) = oneshot::channel();
        let mut line = self.line();
        line.waiting.push_back((job, reply));
        if line.servers < self.width {
            line.servers += 1;
            drop(line);
            let queue = self.clone();
            if thread::Builder::new()
                .name("schwann".into())
                .spawn(move || queue.work_off())
                .is_err()
            {
                self.work_off();
            }
        }
        async { answer.await.unwrap_or_else(|_| Err(W::bug())) }
    }

    fn work_off(&self) {
        while let Some((batch, replies)) = self.next_batch() {
            self.answer(&batch, replies);
        }
    }

    /// The oldest job, and those behind it that fit in with it.
    fn next_batch(&self) -> Option<Batch<W>> {
        /// Passing over more would cost a long line time for each of its jobs.
        const MAX_PASSED: usize = 256;
        let mut line = self.line();
        let mut batch = Vec::new();
        let mut replies = Vec::new();
        let mut passed = Vec::new();
        while passed.len() < MAX_PASSED
            && let Some((job, reply)) = line.waiting.pop_front()
        {
            if reply.is_canceled() {
                continue;
            }
            if batch.is_empty() || self.work.fits(&batch, &job) {
                batch.push(job);
                replies.push(reply);
            } else {
                passed.push((job, reply));
            }
        }
        for entry in passed.into_iter().rev() {
            line.waiting.push_front(entry);
        }
        line.servers -= usize::from(batch.is_empty());
        (!batch.is_empty()).then_some((batch, replies))
    }

    fn answer(&self, batch: &[W::Job], mut replies: Vec<Reply<W>>) {
        let is_abandoned = || replies.iter().all(Reply::<W>::is_canceled);
        if is_abandoned() {
            return;
        }
        // Sending fails only to a caller that has left.
        match catch_unwind(AssertUnwindSafe(|| self.work.run(batch, &is_abandoned)))
            .unwrap_or_else(|_| Err(W::bug()))
        {
            Ok(answers) => {
                for (reply, answer) in replies.into_iter().zip(answers) {
                    _ = reply.send(Ok(answer));
                }
            }
            Err(failure) if batch.len() == 1 => _ = replies.remove(0).send(Err(failure)),
            // Alone, only the job that is at fault fails.
            Err(_) => {
                for (job, reply) in batch.chunks(1).zip(replies) {
                    self.answer(job, vec![reply]);
                }
            }
        }
    }

    fn line(&self) -> MutexGuard<'_, Line<W>> {
        let mut line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        if mem::replace(&mut line.process, process::id()) != line.process {
            line.servers = 0;
        }
        // Before it grows, so that the jobs of callers who have left never add up.
        if line.waiting.len() == line.waiting.capacity() {
            line.waiting.retain(|(_, reply)| !reply.is_canceled());
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use pollster::block_on;

    use super::*;

    /// Negates up to three numbers of one parity, and fails on a zero. It tells of each run, and
    /// waits to be heard.
    struct Negation(SyncSender<Vec<i32>>);

    impl Work for Negation {
        type Job = i32;
        type Answer = i32;
        type Failure = &'static str;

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

        fn bug() -> &'static str {
            "bug"
        }
    }

    /// A queue that is in the middle of a run on a lone 1.
    fn busy_queue() -> (Arc<Queue<Negation>>, Receiver<Vec<i32>>, impl Sized) {
        let (tell, runs) = sync_channel(0);
        let queue = Queue::new(Negation(tell), 1);
        let first = queue.submit(1);
        while !queue.line().waiting.is_empty() {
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
}
