//! The table of running requests. A step of the scheduler advances all of them: each prediction
//! goes to the strategy that owns its sequence, and the chunks that result wait here until they
//! are reported.
//!
//! A step is planned, given drafts, run, sampled in parallel, and then applied to the sequences.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::sampling::{Rows, Strategy, Task};
use crate::scheduler::{Prediction, Scheduler, SchedulerError, SequenceId};
use crate::speculation::{Draft, DraftRequest, Drafter};
use crate::{Chunk, DraftStats, EngineOptions, Error, ThreadPool};

/// How long sampling may take for one request in one step. The token mask of a hard schema takes
/// over 10 ms for each output, and all requests wait for it, so such a request gets fewer decode
/// slots.
const SAMPLING_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

pub struct RequestTable {
    pub scheduler: Scheduler,
    /// Of all requests so far.
    pub draft_stats: DraftStats,
    drafter: Option<Box<dyn Drafter>>,
    thread_pool: Option<ThreadPool>,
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
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
    draft_stats: DraftStats,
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
    /// Of the steps that gave the chunks.
    pub draft_stats: DraftStats,
    /// Set if nothing follows the chunks. The request has then been removed.
    pub end: Option<Result<(), Error>>,
}

impl RequestTable {
    pub fn new(scheduler: Scheduler, options: EngineOptions) -> Self {
        Self {
            scheduler,
            draft_stats: DraftStats::default(),
            drafter: options.drafter,
            thread_pool: options.thread_pool,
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
            draft_stats: DraftStats::default(),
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
                let draft_stats = std::mem::take(&mut request.draft_stats);
                receive(
                    id,
                    Progress {
                        chunks,
                        draft_stats,
                        end,
                    },
                );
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
        let all_rows = match self.run_model() {
            Ok(all_rows) => all_rows,
            Err(error) => {
                for id in self.requests.keys().copied().collect::<Vec<_>>() {
                    self.abort(id, error.clone().into());
                }
                return;
            }
        };
        let mut predictions = all_rows.values().flat_map(|rows| &rows.predictions);
        let has_logits = predictions.any(|prediction| matches!(prediction, Prediction::Logits(_)));
        let mut owners = BTreeSet::new();
        for (sequence, rows) in all_rows {
            let owner = self.owners[&sequence];
            owners.insert(owner);
            let strategy = strategy_mut(&mut self.requests, owner);
            strategy.receive(sequence, rows, &mut self.scheduler);
        }
        let costs = self.sample(has_logits);
        for owner in owners {
            self.advance(owner);
        }
        self.limit_decodes(costs);
    }

    /// Plans a step, adds drafts to it and runs it.
    fn run_model(&mut self) -> Result<BTreeMap<SequenceId, Rows>, SchedulerError> {
        let plan = self.scheduler.plan();
        let mut all_rows = BTreeMap::new();
        for &sequence in plan.keys() {
            let rows = Rows {
                room: self.scheduler.remaining_tokens(sequence),
                ..Rows::default()
            };
            all_rows.insert(sequence, rows);
        }
        let mut drafts = self.propose(plan.keys().copied())?;
        for (sequence, rows) in &mut all_rows {
            if let Some(draft) = drafts.remove(sequence) {
                let count = self.scheduler.add_draft(*sequence, draft.tokens());
                rows.draft = draft.tokens()[..count].into();
            }
        }

        let drafted = |sequence| all_rows[&sequence].draft.len();
        let sampler_of = |sequence| {
            let strategy = strategy(&self.requests, self.owners[&sequence]);
            strategy.sampler(sequence).cloned()
        };
        for (sequence, prediction) in self.scheduler.run(plan, drafted, sampler_of)? {
            let rows = all_rows.get_mut(&sequence).expect("it was planned");
            rows.predictions.push(prediction);
        }
        all_rows.retain(|_, rows| !rows.predictions.is_empty());
        Ok(all_rows)
    }

    /// Asks the drafter for the drafts of those `planned` sequences that can use one.
    fn propose(
        &mut self,
        planned: impl Iterator<Item = SequenceId>,
    ) -> Result<HashMap<SequenceId, Draft>, SchedulerError> {
        let Some(drafter) = &mut self.drafter else {
            return Ok(HashMap::new());
        };
        let decoding: Vec<_> = planned
            .filter(|&sequence| self.scheduler.is_decoding(sequence))
            .collect();
        let mut requests = Vec::new();
        for &sequence in &decoding {
            let strategy = strategy(&self.requests, self.owners[&sequence]);
            let Some((sampler, limit)) = strategy.draft_limit(sequence) else {
                continue;
            };
            let limit = limit.min(self.scheduler.remaining_tokens(sequence));
            let draft = Draft::new(limit, decoding.len());
            if draft.is_worth_extending(1.0, 0.0) {
                let (encoder_tokens, tokens) = self.scheduler.tokens(sequence);
                requests.push(DraftRequest {
                    sequence,
                    encoder_tokens,
                    tokens,
                    sampler,
                    draft,
                });
            }
        }
        drafter.propose(&mut requests)?;
        Ok(requests
            .into_iter()
            .map(|request| (request.sequence, request.draft))
            .collect())
    }

    /// Runs the tasks of all strategies. Without logits a device has chosen the tokens, and what is
    /// left is less work than waking a thread.
    fn sample(&mut self, has_logits: bool) -> HashMap<RequestId, SamplingCost> {
        let mut tasks = Vec::new();
        let mut times = Vec::new();
        for (&id, request) in &mut self.requests {
            for strategy in request.strategies.values_mut() {
                tasks.extend(strategy.tasks());
            }
            times.resize(tasks.len(), (id, Duration::ZERO));
        }
        let mut timed: Vec<Task> = Vec::new();
        for (task, (_, time)) in tasks.into_iter().zip(&mut times) {
            timed.push(Box::new(move || {
                let start = Instant::now();
                task();
                *time = start.elapsed();
            }));
        }
        match &self.thread_pool {
            Some(pool) if has_logits && timed.len() > 1 => (pool.run)(timed),
            _ => {
                for task in timed {
                    task();
                }
            }
        }

        let mut costs = HashMap::<RequestId, SamplingCost>::new();
        for (id, time) in times {
            let cost = costs.entry(id).or_default();
            cost.time += time;
            cost.sequences += 1;
        }
        costs
    }

    /// Gives each request no more decode slots than it can sample in [`SAMPLING_TIME`].
    fn limit_decodes(&mut self, costs: HashMap<RequestId, SamplingCost>) {
        let threads = self.thread_pool.as_ref().map_or(1, |pool| pool.threads);
        for (id, SamplingCost { time, sequences }) in costs {
            let strategy = self.requests[&id].strategies.values().next();
            if let Some(sequence) = strategy.and_then(|strategy| strategy.sequences().pop()) {
                let affordable = SAMPLING_TIME.div_duration_f64(time / sequences) * threads as f64;
                self.scheduler
                    .set_max_decodes(sequence, affordable as usize);
            }
        }
    }

    /// Lets a strategy apply what its tasks have sampled.
    fn advance(&mut self, owner: Owner) {
        let request = self
            .requests
            .get_mut(&owner.request)
            .expect("a request lasts as long as its sequences");
        // The request may have failed on another prompt of this step.
        let Some(strategy) = request.strategies.get_mut(&owner.prompt) else {
            return;
        };
        let before = strategy.sequences();
        let earlier = request.chunks.len();
        let mut stats = DraftStats::default();
        let outcome = strategy.advance(&mut self.scheduler, &mut request.chunks, &mut stats);
        request.draft_stats += stats;
        self.draft_stats += stats;
        for chunk in request.chunks.range_mut(earlier..) {
            chunk.output += owner.prompt * request.outputs_per_prompt;
        }
        let after = BTreeSet::from_iter(strategy.sequences());
        if after.is_empty() && outcome.is_ok() {
            request.strategies.remove(&owner.prompt);
        }
        for sequence in before {
            if !after.contains(&sequence) {
                self.forget(sequence);
            }
        }
        for sequence in after {
            self.owners.insert(sequence, owner);
        }
        if let Err(error) = outcome {
            self.abort(owner.request, error);
        }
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
                self.forget(sequence);
                self.scheduler.remove(sequence);
            }
        }
    }

    fn forget(&mut self, sequence: SequenceId) {
        self.owners.remove(&sequence);
        if let Some(drafter) = &mut self.drafter {
            drafter.remove(sequence);
        }
    }
}

fn strategy(requests: &HashMap<RequestId, Request>, owner: Owner) -> &dyn Strategy {
    &*requests[&owner.request].strategies[&owner.prompt]
}

fn strategy_mut(requests: &mut HashMap<RequestId, Request>, owner: Owner) -> &mut dyn Strategy {
    let request = requests.get_mut(&owner.request);
    let strategy = request.and_then(|request| request.strategies.get_mut(&owner.prompt));
    &mut **strategy.expect("a strategy lasts as long as its sequences")
}
