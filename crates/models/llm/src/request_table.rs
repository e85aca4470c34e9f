//! The table of running requests. A step of the scheduler advances all of them: each prediction
//! goes to the strategy that owns its sequence, and the chunks that result wait here until they
//! are reported.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::sampling::Strategy;
use crate::scheduler::{Prediction, Scheduler, SequenceId};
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
}

/// What a request has spent on sampling in one step.
#[derive(Default)]
struct SamplingCost {
    time: Duration,
    sequences: u32,
}

/// What a request has produced since it was last reported.
#[derive(Default)]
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
            is_mid_step: false,
        }
    }

    /// Adds a request. It stays until it is removed, or until its end has been reported.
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
        };
        self.requests.insert(id, request);
        Ok(id)
    }

    /// Runs a step, which request `id` waits for. After a panic it ends that request instead.
    pub fn step_for(&mut self, id: RequestId) {
        if self.is_mid_step {
            self.abort(id, Error::Broken);
        } else {
            self.is_mid_step = true;
            self.step();
            self.is_mid_step = false;
        }
    }

    /// Gives `receive` the progress of each request that has made any.
    pub fn report(&mut self, mut receive: impl FnMut(RequestId, Progress)) {
        self.requests.retain(|&id, request| {
            let has_ended = request.strategies.is_empty();
            if has_ended || !request.chunks.is_empty() {
                let chunks = std::mem::take(&mut request.chunks);
                let end = has_ended.then(|| request.failure.take().map_or(Ok(()), Err));
                receive(id, Progress { chunks, end });
            }
            !has_ended
        });
    }

    /// Cancels a request and frees its sequences.
    pub fn remove(&mut self, id: RequestId) {
        self.abort(id, Error::Cancelled);
        self.requests.remove(&id);
    }

    fn step(&mut self) {
        let sampler_of = |sequence| {
            let owner = self.owners.get(&sequence)?;
            let strategy = &self.requests[&owner.request].strategies[&owner.prompt];
            strategy.sampler(sequence).cloned()
        };
        let results = match self.scheduler.step(sampler_of) {
            Ok(results) => results,
            Err(error) => {
                for id in self.requests.keys().copied().collect::<Vec<_>>() {
                    self.abort(id, error.clone().into());
                }
                return;
            }
        };
        let mut spent = HashMap::<RequestId, SamplingCost>::new();
        for (sequence, prediction) in results {
            // Its request may have failed on another sequence of this step.
            let Some(&owner) = self.owners.get(&sequence) else {
                continue;
            };
            let start = Instant::now();
            let outputs = self.advance(owner, sequence, &prediction);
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

    /// Hands the prediction for `sequence` to its strategy. Returns the number of new chunks.
    fn advance(&mut self, owner: Owner, sequence: SequenceId, prediction: &Prediction) -> usize {
        let request = self
            .requests
            .get_mut(&owner.request)
            .expect("a request lasts as long as its sequences");
        let strategy = request
            .strategies
            .get_mut(&owner.prompt)
            .expect("a strategy lasts as long as its sequences");
        let before = strategy.sequences();
        let earlier = request.chunks.len();
        let outcome = strategy.advance(
            sequence,
            prediction,
            &mut self.scheduler,
            &mut request.chunks,
        );
        for chunk in request.chunks.range_mut(earlier..) {
            chunk.output += owner.prompt * request.outputs_per_prompt;
        }
        let new_chunks = request.chunks.len() - earlier;
        let sequences = strategy.sequences();
        if sequences != before {
            for sequence in &before {
                self.owners.remove(sequence);
            }
            self.owners
                .extend(sequences.iter().map(|&sequence| (sequence, owner)));
        }
        match outcome {
            Err(error) => self.abort(owner.request, error),
            Ok(()) if sequences.is_empty() => _ = request.strategies.remove(&owner.prompt),
            Ok(()) => {}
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
