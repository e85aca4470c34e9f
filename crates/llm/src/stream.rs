//! One request, as its caller sees it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::FairMutex;

use crate::decoding::Cancellation;
use crate::scheduler::{Progress, RequestId, Scheduler};
use crate::{Chunk, Completion, Error};

/// The chunks of a prompt's outputs. Waiting for one runs the model, for all other streams too. Dropping it cancels.
pub struct Stream {
    scheduler: Arc<FairMutex<Scheduler>>,
    /// Absent once it has been removed.
    request: Option<RequestId>,
    prompt_tokens: usize,
    cancellation: Option<Cancellation>,
    ready: VecDeque<Result<Chunk, Error>>,
}

impl Stream {
    pub(crate) fn new(
        scheduler: Arc<FairMutex<Scheduler>>,
        request: RequestId,
        prompt_tokens: usize,
        cancellation: Option<Cancellation>,
    ) -> Self {
        Self { scheduler, request: Some(request), prompt_tokens, cancellation, ready: VecDeque::new() }
    }

    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Waits for all chunks and joins them.
    pub fn complete(self) -> Result<Completion, Error> {
        let prompt_tokens = self.prompt_tokens;
        Ok(Completion::join(self.collect::<Result<_, _>>()?, prompt_tokens))
    }

    fn close(&mut self) {
        if let Some(request) = self.request.take() {
            self.scheduler.lock().remove(request);
        }
    }
}

impl Iterator for Stream {
    type Item = Result<Chunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let request = self.request?;
            // Asked without the lock, since the answer may need one of the caller's.
            let Progress { chunks, end } = match &self.cancellation {
                Some(Cancellation(is_cancelled)) if is_cancelled() => {
                    Progress { chunks: VecDeque::new(), end: Some(Err(Error::Cancelled)) }
                }
                _ => self.scheduler.lock().poll(request),
            };
            self.ready.extend(chunks.into_iter().map(Ok));
            if let Some(outcome) = end {
                self.ready.extend(outcome.err().map(Err));
                self.close();
            }
        }
        self.ready.pop_front()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}
