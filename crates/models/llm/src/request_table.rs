//! The table of running requests. A step of the scheduler advances all of them: each row of logits
//! goes to the strategy that owns its sequence, and the chunks that result wait here until the
//! request is polled.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::sampling::Strategy;
use crate::scheduler::{Scheduler, SequenceId};
use crate::{Chunk, Error};

/// How long sampling may take for one request in one step. The token mask of a hard schema takes
/// over 10 ms for each output, and all requests wait for it, so such a request gets fewer decode
/// slots.
const SAMPLING_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

pub struct RequestTable {
    pub scheduler: Scheduler,
    requests: HashMap<RequestId, Request>,
    /// The owner of each sequence in the scheduler.
    owners: HashMap<SequenceId, Owner>,
    submitted: u64,
    steps: u64,
    /// Set during a step, so a caller finds it set only after a panic. Logits may then have been
    /// lost, and waiting for them would never end.
    is_mid_step: bool,
}

/// A prompt, and the way to choose the tokens after it.
pub struct Submission {
    pub tokens: Vec<u32>,
    pub strategy: Box<dyn Strategy>,
}

/// The request that a sequence belongs to, and the index of its prompt there.
#[derive(Clone, Copy)]
struct Owner {
    request: RequestId,
    prompt: usize,
}

struct Request {
    /// The strategy of each unfinished prompt, by the prompt's index. Empty once the request has
    /// ended or failed.
    strategies: BTreeMap<usize, Box<dyn Strategy>>,
    outputs_per_prompt: usize,
    chunks: VecDeque<Chunk>,
    failure: Option<Error>,
    /// How many steps had run when the request was last polled.
    steps_seen: u64,
}

/// What a request has spent on sampling in one step.
#[derive(Default)]
struct SamplingCost {
    time: Duration,
    sequences: u32,
}

/// What a request has produced since it was last polled.
pub struct Progress {
    pub chunks: VecDeque<Chunk>,
    /// Set if nothing follows the chunks. The request has then been removed.
    pub end: Option<Result<(), Error>>,
}

impl RequestTable {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            requests: HashMap::new(),
            owners: HashMap::new(),
            submitted: 0,
            steps: 0,
            is_mid_step: false,
        }
    }

    /// Adds a request. It stays until it is removed, or until a poll has reported its end.
    pub fn submit(
        &mut self,
        prompts: Vec<Submission>,
        outputs_per_prompt: usize,
    ) -> Result<RequestId, Error> {
        let tokens: Vec<_> = prompts.iter().map(|prompt| &prompt.tokens[..]).collect();
        let sequences = self.scheduler.add_request(&tokens)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        let mut strategies = BTreeMap::new();
        for (prompt, submission) in prompts.into_iter().enumerate() {
            let mut strategy = submission.strategy;
            strategy.start(sequences[prompt]);
            strategies.insert(prompt, strategy);
            self.owners.insert(
                sequences[prompt],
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

    /// Takes the new chunks of a request. Runs a step first, unless there is something to report or
    /// another caller has run a step since this request was last polled. Without that exception, a
    /// caller that waits for the lock would wait one step for each caller ahead of it that has no
    /// tokens yet.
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

    /// Cancels a request and frees its sequences.
    pub fn remove(&mut self, id: RequestId) {
        self.abort(id, Error::Cancelled);
        self.requests.remove(&id);
    }

    fn step(&mut self) {
        let results = match self.scheduler.step() {
            Ok(results) => results,
            Err(error) => {
                for id in self.requests.keys().copied().collect::<Vec<_>>() {
                    self.abort(id, error.clone().into());
                }
                return;
            }
        };
        let mut spent = HashMap::<RequestId, SamplingCost>::new();
        for (sequence, logits) in results {
            // Its request may have failed on another sequence of this step.
            let Some(&owner) = self.owners.get(&sequence) else {
                continue;
            };
            let start = Instant::now();
            let outputs = self.advance(owner, sequence, &logits);
            let cost = spent.entry(owner.request).or_default();
            cost.time += start.elapsed();
            cost.sequences += outputs.max(1) as u32;
        }
        for (id, SamplingCost { time, sequences }) in spent {
            let strategy = self.requests[&id].strategies.values().next();
            if let Some(sequence) = strategy.and_then(|strategy| strategy.sequences().pop()) {
                let affordable = SAMPLING_TIME.div_duration_f64(time / sequences) as usize;
                self.scheduler.set_max_decodes(sequence, affordable);
            }
        }
    }

    /// Hands the logits of `sequence` to its strategy. Returns the number of new chunks.
    fn advance(&mut self, owner: Owner, sequence: SequenceId, logits: &[f32]) -> usize {
        let request = self
            .requests
            .get_mut(&owner.request)
            .expect("a request lasts as long as its sequences");
        let strategy = request
            .strategies
            .get_mut(&owner.prompt)
            .expect("a strategy lasts as long as its sequences");
        for sequence in strategy.sequences() {
            self.owners.remove(&sequence);
        }
        let earlier = request.chunks.len();
        let outcome = strategy.advance(sequence, logits, &mut self.scheduler, &mut request.chunks);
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

    /// Ends a request with `error`, unless it has ended already.
    fn abort(&mut self, id: RequestId, error: Error) {
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        if request.strategies.is_empty() {
            return;
        }
        request.failure = Some(error);
        for strategy in std::mem::take(&mut request.strategies).into_values() {
            for sequence in strategy.sequences() {
                self.owners.remove(&sequence);
                self.scheduler.remove(sequence);
            }
        }
    }
}
