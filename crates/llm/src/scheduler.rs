//! The requests that share a batcher. A step advances all of them, and each keeps its chunks until they are fetched.

use std::collections::{HashMap, VecDeque};

use crate::batch::{Batcher, SequenceId};
use crate::strategy::Strategy;
use crate::{Chunk, Error};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

pub struct Scheduler {
    pub batcher: Batcher,
    requests: HashMap<RequestId, Request>,
    /// Has exactly the sequences of the batcher.
    owners: HashMap<SequenceId, RequestId>,
    submitted: u64,
    steps: u64,
    /// Found set only after a panic, when logits may have been lost and waiting for them would never end.
    is_mid_step: bool,
}

struct Request {
    /// Absent once it is done or has failed.
    strategy: Option<Box<dyn Strategy>>,
    chunks: VecDeque<Chunk>,
    failure: Option<Error>,
    /// How many steps had been taken when it was last asked about.
    steps_seen: u64,
}

/// What has come of a request since it was last asked about.
pub struct Progress {
    pub chunks: VecDeque<Chunk>,
    /// Set if nothing follows the chunks.
    pub end: Option<Result<(), Error>>,
}

impl Scheduler {
    pub fn new(batcher: Batcher) -> Self {
        Self { batcher, requests: HashMap::new(), owners: HashMap::new(), submitted: 0, steps: 0, is_mid_step: false }
    }

    /// The request stays until it is removed.
    pub fn submit(&mut self, prompt: &[u32], mut strategy: Box<dyn Strategy>) -> Result<RequestId, Error> {
        let (sequence, id) = (self.batcher.add(prompt)?, RequestId(self.submitted));
        self.submitted += 1;
        strategy.start(sequence);
        self.owners.insert(sequence, id);
        self.requests.insert(
            id,
            Request { strategy: Some(strategy), chunks: VecDeque::new(), failure: None, steps_seen: self.steps },
        );
        Ok(id)
    }

    /// Takes a step unless there is already something to tell, or another caller has taken one since this one last
    /// asked. Otherwise whoever waits for the lock would wait a step for each caller ahead that has no tokens yet.
    pub fn poll(&mut self, id: RequestId) -> Progress {
        let request = &self.requests[&id];
        if request.chunks.is_empty() && request.strategy.is_some() && request.steps_seen == self.steps {
            if self.is_mid_step {
                return Progress { chunks: VecDeque::new(), end: Some(Err(Error::Broken)) };
            }
            self.is_mid_step = true;
            self.step();
            self.is_mid_step = false;
            self.steps += 1;
        }
        let request = self.requests.get_mut(&id).expect("it has not been removed");
        request.steps_seen = self.steps;
        let end = request.strategy.is_none().then(|| request.failure.take().map_or(Ok(()), Err));
        Progress { chunks: std::mem::take(&mut request.chunks), end }
    }

    /// Frees its sequences.
    pub fn remove(&mut self, id: RequestId) {
        self.abort(id, Error::Cancelled);
        self.requests.remove(&id);
    }

    fn step(&mut self) {
        match self.batcher.step() {
            Ok(results) => results.iter().for_each(|(sequence, logits)| self.advance(*sequence, logits)),
            Err(error) => {
                let (error, ids) = (Error::from(error), self.requests.keys().copied().collect::<Vec<_>>());
                ids.into_iter().for_each(|id| self.abort(id, error.clone()));
            }
        }
    }

    fn advance(&mut self, sequence: SequenceId, logits: &[f32]) {
        // Its request may have failed on another sequence of this step.
        let Some(&id) = self.owners.get(&sequence) else { return };
        let Some(Request { strategy: slot, chunks, .. }) = self.requests.get_mut(&id) else { return };
        let Some(strategy) = slot else { return };
        for sequence in strategy.sequences() {
            self.owners.remove(&sequence);
        }
        if let Err(error) = strategy.advance(sequence, logits, &mut self.batcher, chunks) {
            return self.abort(id, error);
        }
        let sequences = strategy.sequences();
        if sequences.is_empty() {
            *slot = None;
        }
        self.owners.extend(sequences.into_iter().map(|sequence| (sequence, id)));
    }

    /// Does nothing to a request that has ended.
    fn abort(&mut self, id: RequestId, error: Error) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let Some(strategy) = request.strategy.take() else { return };
        request.failure = Some(error);
        for sequence in strategy.sequences() {
            self.owners.remove(&sequence);
            self.batcher.remove(sequence);
        }
    }
}
