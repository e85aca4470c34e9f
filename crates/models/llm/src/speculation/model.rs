//! Drafts with a smaller model that has the same vocabulary.
//!
//! The draft model has a scheduler and a KV cache of its own, with a sequence that follows each of
//! the target model's. It catches up only when it is asked for a draft, so it costs nothing while
//! the batch is too large for drafts.

use std::collections::HashMap;

use schwann_checkpoint::ModelConfig;

use super::acceptance::{AcceptanceRate, outcomes};
use super::draft::MAX_DRAFT_TOKENS;
use super::{DraftRequest, Drafter, NgramDrafter};
use crate::sampling::logprob;
use crate::tokenizer::have_same_vocabulary;
use crate::{Error, Prediction, Sampler, Scheduler, SchedulerError, SequenceId};

/// Tokens are classed by their probability under the draft model. Each class has its lowest
/// probability, and the prior of the chance that such a token is accepted.
const CLASSES: [(f32, f32); 5] = [
    (0.0, 0.3),
    (0.2, 0.45),
    (0.4, 0.6),
    (0.6, 0.75),
    (0.85, 0.93),
];
/// The prior of the chance of a token that has not been drafted yet.
const PRIOR: f32 = 0.7;
/// While drafts do not pay, one token is drafted after every so many, to notice when they would.
const PROBE_INTERVAL: usize = 24;
/// N-gram lookup is free, so its draft is kept if so many tokens are expected to be accepted.
const GOOD_LOOKUP: f32 = 2.0;
/// A draft model is taken to cost no more than this, so that any gets a trial.
const MAX_COST: f32 = 0.5;

/// Drafts with a model, except where n-gram lookup is confident.
pub struct ModelDrafter {
    scheduler: Scheduler,
    /// The time of one of its steps, relative to the target model's.
    cost: f32,
    /// The tokens that both models have. Either may pad its vocabulary.
    vocab_size: usize,
    lookup: NgramDrafter,
    /// By the target model's sequence. `None` once the draft model cannot hold it.
    followers: HashMap<SequenceId, Option<Follower>>,
}

/// The draft model's side of one sequence.
struct Follower {
    /// In the draft model's scheduler.
    sequence: SequenceId,
    /// How many of the target sequence's tokens it has been given.
    position: usize,
    /// The tokens that were last drafted after those, and the class of each.
    drafted: Vec<u32>,
    classes: Vec<usize>,
    rate: AcceptanceRate,
    class_rates: [AcceptanceRate; CLASSES.len()],
}

/// A sequence that waits for logits of the draft model.
struct Drafting {
    /// The index of its request.
    request: usize,
    /// A copy of the target's sampler. With the same random numbers, two similar distributions
    /// tend to give the same token.
    sampler: Sampler,
}

impl ModelDrafter {
    /// Drafts for the model of `target` with that of `scheduler`, whose steps take `cost` times as
    /// long. Fails unless the two can read each other's tokens.
    pub fn new(scheduler: Scheduler, target: &ModelConfig, cost: f32) -> Result<Self, Error> {
        let own = scheduler.model_config();
        if own.decoder_start != target.decoder_start {
            return Err(Error::DraftModel("one of the two is an encoder-decoder"));
        }
        if !have_same_vocabulary(own, target)? {
            return Err(Error::DraftModel("its vocabulary is not the model's"));
        }
        Ok(Self {
            vocab_size: own.vocab_size.min(target.vocab_size),
            scheduler,
            cost: cost.min(MAX_COST),
            lookup: NgramDrafter::default(),
            followers: HashMap::new(),
        })
    }

    /// Whether the draft model should run for `request`.
    fn should_draft(&mut self, request: &DraftRequest) -> bool {
        let empty = request.draft.emptied();
        if request.draft.expected() >= GOOD_LOOKUP || !empty.is_worth_extending(PRIOR, self.cost) {
            return false;
        }
        match self.followers.get_mut(&request.sequence) {
            None => true,
            Some(None) => false,
            Some(Some(follower)) => {
                let new_tokens = &request.tokens[follower.position..];
                if new_tokens.is_empty() {
                    return false;
                }
                follower.learn(new_tokens);
                empty.is_worth_extending(follower.rate.get(), self.cost)
                    || new_tokens.len() >= PROBE_INTERVAL
            }
        }
    }

    /// Gives the draft model the tokens of `request` that it lacks, and returns its sequence.
    fn catch_up(&mut self, request: &DraftRequest) -> Option<SequenceId> {
        let entry = self.followers.entry(request.sequence);
        let slot = entry.or_insert_with(|| Follower::start(request, &mut self.scheduler));
        let follower = slot.as_mut()?;
        let sequence = follower.sequence;
        let new_tokens = &request.tokens[follower.position..];
        let are_known = new_tokens
            .iter()
            .all(|&token| (token as usize) < self.vocab_size);
        if !are_known || request.tokens.len() > self.scheduler.max_length(sequence) {
            self.scheduler.remove(sequence);
            *slot = None;
            return None;
        }
        if !new_tokens.is_empty() {
            self.scheduler.extend(sequence, new_tokens);
        }
        follower.position = request.tokens.len();
        Some(sequence)
    }

    /// Drafts one token from `logits`, and returns whether another should follow.
    fn draft_token(
        &mut self,
        request: &mut DraftRequest,
        sampler: &mut Sampler,
        logits: &[f32],
    ) -> bool {
        let Some(Some(follower)) = self.followers.get_mut(&request.sequence) else {
            return false;
        };
        // Logits that are not finite only cost the draft.
        let Ok((token, class)) = sample(sampler, &logits[..self.vocab_size]) else {
            return false;
        };
        follower.drafted.push(token);
        follower.classes.push(class);
        let goes_on = request
            .draft
            .offer(token, follower.class_rates[class].get())
            && request
                .draft
                .is_worth_extending(follower.rate.get(), self.cost)
            && self.scheduler.remaining_tokens(follower.sequence) > 0;
        if goes_on {
            self.scheduler.push_draft(follower.sequence, token);
        }
        goes_on
    }
}

impl Drafter for ModelDrafter {
    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<(), SchedulerError> {
        self.lookup.propose(requests)?;
        let mut waiting = HashMap::new();
        for (index, request) in requests.iter_mut().enumerate() {
            if self.should_draft(request)
                && let Some(sequence) = self.catch_up(request)
            {
                request.draft = request.draft.emptied();
                let drafting = Drafting {
                    request: index,
                    sampler: request.sampler.clone(),
                };
                waiting.insert(sequence, drafting);
            }
        }

        // The limit spreads the prefill of a long prompt over several steps of the target model.
        for _ in 0..MAX_DRAFT_TOKENS {
            if waiting.is_empty() {
                break;
            }
            for (sequence, prediction) in self.scheduler.step(|_| None)? {
                if let Prediction::Logits(logits) = prediction
                    && let Some(Drafting { request, sampler }) = waiting.get_mut(&sequence)
                    && !self.draft_token(&mut requests[*request], sampler, &logits)
                {
                    waiting.remove(&sequence);
                }
            }
        }
        Ok(())
    }

    fn remove(&mut self, sequence: SequenceId) {
        self.lookup.remove(sequence);
        if let Some(Some(follower)) = self.followers.remove(&sequence) {
            self.scheduler.remove(follower.sequence);
        }
    }
}

impl Follower {
    /// `None` if the draft model refuses the prompt, as it does one beyond its own context.
    fn start(request: &DraftRequest, scheduler: &mut Scheduler) -> Option<Self> {
        // The decoder of an encoder-decoder begins with its start token alone.
        let (prompt, position) = match request.encoder_tokens {
            [] => (request.tokens, request.tokens.len()),
            encoder_tokens => (encoder_tokens, 1),
        };
        Some(Self {
            sequence: scheduler.add_request(&[prompt]).ok()?[0],
            position,
            drafted: Vec::new(),
            classes: Vec::new(),
            rate: AcceptanceRate::new(PRIOR),
            class_rates: CLASSES.map(|(_, prior)| AcceptanceRate::new(prior)),
        })
    }

    /// Compares the last draft with the tokens that the target model has chosen since.
    fn learn(&mut self, new_tokens: &[u32]) {
        for (&class, is_right) in self.classes.iter().zip(outcomes(&self.drafted, new_tokens)) {
            self.rate.record(is_right);
            self.class_rates[class].record(is_right);
        }
        self.drafted.clear();
        self.classes.clear();
    }
}

/// The next token, and its class.
fn sample(sampler: &mut Sampler, logits: &[f32]) -> Result<(u32, usize), Error> {
    let token = sampler.sample(logits)?;
    let probability = logprob(logits, token, 0)?.logprob.exp();
    let class = CLASSES[1..].partition_point(|&(lowest, _)| lowest <= probability);
    Ok((token, class))
}
