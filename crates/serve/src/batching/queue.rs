//! Runs the jobs of different clients together. Nothing waits for company: a run takes what came during the last.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::oneshot;

use crate::Failure;

/// A way to run several jobs at once, so that each gets the answer that it would get alone.
pub trait Work: Send + Sync + 'static {
    type Job: Send;
    type Answer: Send;

    /// Whether `next` may share a run with `batch`, which is not empty.
    fn fits(&self, batch: &[Self::Job], next: &Self::Job) -> bool;

    /// One answer for each job.
    fn run(&self, batch: &[Self::Job]) -> Result<Vec<Self::Answer>, Failure>;
}

type Reply<W> = oneshot::Sender<Result<<W as Work>::Answer, Failure>>;
type Batch<W> = (Vec<<W as Work>::Job>, Vec<Reply<W>>);

pub struct Queue<W: Work> {
    pub work: W,
    line: Mutex<Line<W>>,
    batch_sizes: Histogram,
}

struct Line<W: Work> {
    waiting: VecDeque<(W::Job, Reply<W>)>,
    /// Whether a thread is working it off.
    is_served: bool,
}

impl<W: Work> Queue<W> {
    pub fn new(work: W, batch_sizes: Histogram) -> Arc<Self> {
        Arc::new(Self { work, line: Mutex::new(Line { waiting: VecDeque::new(), is_served: false }), batch_sizes })
    }

    /// If the future is dropped before the job's run begins, there is none.
    pub fn submit(self: &Arc<Self>, job: W::Job) -> impl Future<Output = Result<W::Answer, Failure>> + use<W> {
        let ((reply, answer), mut line) = (oneshot::channel(), self.line());
        line.waiting.push_back((job, reply));
        if !std::mem::replace(&mut line.is_served, true) {
            let queue = self.clone();
            tokio::task::spawn_blocking(move || queue.work_off());
        }
        async { answer.await.unwrap_or_else(|_| Err(Failure::bug())) }
    }

    fn work_off(&self) {
        while let Some((batch, replies)) = self.next_batch() {
            self.answer(&batch, replies);
        }
    }

    /// The oldest job, and all that fit in with it.
    fn next_batch(&self) -> Option<Batch<W>> {
        let (mut line, mut batch, mut replies) = (self.line(), Vec::new(), Vec::new());
        for (job, reply) in std::mem::take(&mut line.waiting) {
            if batch.is_empty() || self.work.fits(&batch, &job) {
                batch.push(job);
                replies.push(reply);
            } else {
                line.waiting.push_back((job, reply));
            }
        }
        line.is_served = !batch.is_empty();
        line.is_served.then_some((batch, replies))
    }

    fn answer(&self, batch: &[W::Job], replies: Vec<Reply<W>>) {
        if replies.iter().all(Reply::<W>::is_closed) {
            return;
        }
        self.batch_sizes.observe(batch.len() as f64);
        // Sending fails only to a client that has left.
        match catch_unwind(AssertUnwindSafe(|| self.work.run(batch))).unwrap_or_else(|_| Err(Failure::bug())) {
            Ok(answers) => replies.into_iter().zip(answers).for_each(|(reply, answer)| _ = reply.send(Ok(answer))),
            Err(failure) if batch.len() == 1 => {
                replies.into_iter().for_each(|reply| _ = reply.send(Err(failure.clone())))
            }
            // Alone, only the job that is at fault fails.
            Err(_) => batch.chunks(1).zip(replies).for_each(|(job, reply)| self.answer(job, vec![reply])),
        }
    }

    /// Without the jobs whose clients have left.
    fn line(&self) -> MutexGuard<'_, Line<W>> {
        let mut line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        line.waiting.retain(|(_, reply)| !reply.is_closed());
        line
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use super::*;

    /// Negates up to three numbers of one parity, and fails on a zero. It tells of each run, and waits to be heard.
    struct Negation(SyncSender<Vec<i32>>);

    impl Work for Negation {
        type Job = i32;
        type Answer = i32;

        fn fits(&self, batch: &[i32], next: &i32) -> bool {
            batch.len() < 3 && batch[0] % 2 == next % 2
        }

        fn run(&self, batch: &[i32]) -> Result<Vec<i32>, Failure> {
            self.0.send(batch.into()).unwrap();
            if batch.contains(&0) { Err(Failure::invalid("zero")) } else { Ok(batch.iter().map(|n| -n).collect()) }
        }
    }

    /// A queue that is in the middle of a run on a lone 1.
    fn busy_queue() -> (Arc<Queue<Negation>>, Receiver<Vec<i32>>, impl Sized) {
        let ((tell, runs), sizes) = (sync_channel(0), Histogram::new([1.0]));
        let queue = Queue::new(Negation(tell), sizes);
        let first = queue.submit(1);
        while !queue.line().waiting.is_empty() {
            std::thread::yield_now();
        }
        (queue, runs, first)
    }

    #[tokio::test]
    async fn jobs_that_came_during_a_run_share_the_next_if_they_fit() {
        let (queue, runs, _first) = busy_queue();
        let answers = [2, 3, 4, 6, 8].map(|job| (job, queue.submit(job)));
        assert_eq!(runs.iter().take(4).collect::<Vec<_>>(), [&[1][..], &[2, 4, 6], &[3], &[8]]);
        for (job, answer) in answers {
            assert_eq!(answer.await.unwrap(), -job);
        }
    }

    #[tokio::test]
    async fn a_job_that_spoils_a_run_fails_alone() {
        let (queue, runs, _first) = busy_queue();
        let [before, bad, after] = [2, 0, 4].map(|job| queue.submit(job));
        assert_eq!(runs.iter().take(5).collect::<Vec<_>>(), [&[1][..], &[2, 0, 4], &[2], &[0], &[4]]);
        assert_eq!((before.await.unwrap(), after.await.unwrap()), (-2, -4));
        assert_eq!(bad.await.unwrap_err().message, "zero");
    }

    #[tokio::test]
    async fn the_job_of_a_client_that_left_is_not_run() {
        let (queue, runs, _first) = busy_queue();
        let [left, stayed] = [2, 4].map(|job| queue.submit(job));
        drop(left);
        assert_eq!(runs.iter().take(2).collect::<Vec<_>>(), [[1], [4]]);
        assert_eq!(stayed.await.unwrap(), -4);
    }
}
