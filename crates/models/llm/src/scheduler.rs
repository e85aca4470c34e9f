//! The requests that share a batcher. A step advances all of them, and each keeps its chunks until
//! they are fetched.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::batch::{Batcher, SequenceId};
use crate::strategy::Strategy;
use crate::{Chunk, Error};

/// How long sampling may take for one request in one step. The mask of a hard schema takes over 10
/// ms for each output, and everyone waits for it, so such a request gets fewer decode slots.
const SAMPLING_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

pub struct Scheduler {
    pub batcher: Batcher,
    requests: HashMap<RequestId, Request>,
    /// Has exactly the sequences of the batcher.
    owners: HashMap<SequenceId, Owner>,
    submitted: u64,
    steps: u64,
    /// Found set only after a panic, when logits may have been lost and waiting for them would
    /// never end.
    is_mid_step: bool,
}

/// A prompt, and the way to choose the tokens after it.
pub struct Submission {
    pub tokens: Vec<u32>,
    pub strategy: Box<dyn Strategy>,
}

#[derive(Clone, Copy)]
struct Owner {
    request: RequestId,
    prompt: usize,
}

struct Request {
    /// Those of the prompts that are not done, by their index. Empty once the request has ended or
    /// failed.
    strategies: BTreeMap<usize, Box<dyn Strategy>>,
    outputs_per_prompt: usize,
    chunks: VecDeque<Chunk>,
    failure: Option<Error>,
    /// How many steps had been taken when it was last asked about.
    steps_seen: u64,
}

/// What a request has spent on sampling in one step.
#[derive(Default)]
struct Sampling {
    time: Duration,
    sequences: u32,
}

/// What has come of a request since it was last asked about.
pub struct Progress {
    pub chunks: VecDeque<Chunk>,
    /// Set if nothing follows the chunks. The request has then been removed.
    pub end: Option<Result<(), Error>>,
}

impl Scheduler {
    pub fn new(batcher: Batcher) -> Self {
        Self {
            batcher,
            requests: HashMap::new(),
            owners: HashMap::new(),
            submitted: 0,
            steps: 0,
            is_mid_step: false,
        }
    }

    /// The request stays until it is removed, or until a poll has told its end.
    pub fn submit(
        &mut self,
        prompts: Vec<Submission>,
        outputs_per_prompt: usize,
    ) -> Result<RequestId, Error> {
        let tokens: Vec<_> = prompts.iter().map(|prompt| &prompt.tokens[..]).collect();
        let sequences = self.batcher.add_request(&tokens)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        let mut strategies = BTreeMap::new();
        for (prompt, (Submission { mut strategy, .. }, sequence)) in
            prompts.into_iter().zip(sequences).enumerate()
        {
            strategy.start(sequence);
            strategies.insert(prompt, strategy);
            self.owners.insert(
                sequence,
                Owner {
                    request: id,
                    prompt,
                },
            );
        }
        let request = Request {
            strategies,
            outputs_per_prompt,
            chunks: VecDeque::new(),
            failure: None,
            steps_seen: self.steps,
        };
        self.requests.insert(id, request);
        Ok(id)
    }

    /// Takes a step unless there is already something to tell, or another caller has taken one
    /// since this one last asked. Otherwise whoever waits for the lock would wait a step for each
    /// caller ahead that has no tokens yet.
    pub fn poll(&mut self, id: RequestId) -> Progress {
        let request = &self.requests[&id];
        if request.chunks.is_empty()
            && !request.strategies.is_empty()
            && request.steps_seen == self.steps
        {
            if self.is_mid_step {
                self.abort(id, Error::Broken);
            } else {
                self.is_mid_step = true;
                self.step();
                self.is_mid_step = false;
                self.steps += 1;
            }
        }
        let request = self.requests.get_mut(&id).expect("it has not been removed");
        request.steps_seen = self.steps;
        let chunks = std::mem::take(&mut request.chunks);
        let end = request
            .strategies
            .is_empty()
            .then(|| request.failure.take().map_or(Ok(()), Err));
        // Coming back to remove it would cost the caller the wait for another step.
        if end.is_some() {
            self.requests.remove(&id);
        }
        Progress { chunks, end }
    }

    /// Frees its sequences.
    pub fn remove(&mut self, id: RequestId) {
        self.abort(id, Error::Cancelled);
        self.requests.remove(&id);
    }

    fn step(&mut self) {
        let results = match self.batcher.step() {
            Ok(results) => results,
            Err(error) => {
                for id in self.requests.keys().copied().collect::<Vec<_>>() {
                    self.abort(id, error.clone().into());
                }
                return;
            }
        };
        let mut spent = HashMap::<RequestId, Sampling>::new();
        for (sequence, logits) in results {
            // Its request may have failed on another sequence of this step.
            let Some(&owner) = self.owners.get(&sequence) else {
                continue;
            };
            let start = Instant::now();
            let outputs = self.advance(owner, sequence, &logits);
            let sampling = spent.entry(owner.request).or_default();
            sampling.time += start.elapsed();
            sampling.sequences += outputs.max(1) as u32;
        }
        for (id, Sampling { time, sequences }) in spent {
            let strategy = self.requests[&id].strategies.values().next();
            if let Some(sequence) = strategy.and_then(|strategy| strategy.sequences().pop()) {
                self.batcher.limit_decodes(
                    sequence,
                    SAMPLING_TIME.div_duration_f64(time / sequences) as usize,
                );
            }
        }
    }

    /// Gives the number of new chunks.
    fn advance(&mut self, owner: Owner, sequence: SequenceId, logits: &[f32]) -> usize {
        let request = self
            .requests
            .get_mut(&owner.request)
            .expect("a request lasts as long as its sequences");
        let strategy = request
            .strategies
            .get_mut(&owner.prompt)
            .expect("so does a strategy");
        for sequence in strategy.sequences() {
            self.owners.remove(&sequence);
        }
        let earlier = request.chunks.len();
        let outcome = strategy.advance(sequence, logits, &mut self.batcher, &mut request.chunks);
        for chunk in request.chunks.range_mut(earlier..) {
            chunk.output += owner.prompt * request.outputs_per_prompt;
        }
        let new_chunks = request.chunks.len() - earlier;
        let sequences = strategy.sequences();
        match outcome {
            Err(error) => self.abort(owner.request, error),
            Ok(()) if sequences.is_empty() => _ = request.strategies.remove(&owner.prompt),
            Ok(()) => self
                .owners
                .extend(sequences.into_iter().map(|sequence| (sequence, owner))),
        }
        new_chunks
    }

    /// Does nothing to a request that has ended.
    fn abort(&mut self, id: RequestId, error: Error) {
        let Some(request) = self
            .requests
            .get_mut(&id)
            .filter(|request| !request.strategies.is_empty())
        else {
            return;
        };
        request.failure = Some(error);
        for sequence in std::mem::take(&mut request.strategies)
            .values()
            .flat_map(|strategy| strategy.sequences())
        {
            self.owners.remove(&sequence);
            self.batcher.remove(sequence);
        }
    }
}
