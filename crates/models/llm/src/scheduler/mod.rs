//! The scheduler: continuous batching with chunked prefill.
//!
//! Sequences join and leave between steps. Each belongs to a request, and requests share the
//! resources evenly, however many sequences each has. A step is planned (`schedule`) by sharing out
//! the prefill token budget (`prefill`) and then the decode slots (`decode`). Each sequence in the
//! plan gets its pages of the KV cache, from other sequences if need be (`preemption`). The plan
//! then becomes the input tensors of one run of the model (`inputs`, `forward`), whose sizes are
//! rounded up on a device (`padding`). A sequence may end in draft tokens (`speculation`).

mod decode;
mod error;
mod forward;
mod inputs;
mod padding;
mod preemption;
mod prefill;
mod request;
mod schedule;
mod sequence;
mod speculation;

use std::collections::BTreeMap;

pub use error::SchedulerError;
pub use forward::{Logits, Prediction};
use request::{Request, RequestKey};
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use sequence::Sequence;

use crate::kv_cache::{KvCache, KvCacheConfig, PageAllocator, PageCopy, PrefixId};
use crate::sampling::Sampler;

/// Runs the step graph on its named inputs and the tensors of the KV cache, and returns its
/// outputs, the logits first, or an error message. The last argument lists the pages that were
/// copied since the previous run, which other ranks and devices must copy in their caches too.
pub type Forward = dyn Fn(Vec<(&'static str, Tensor)>, &mut [&mut [u8]], &[PageCopy]) -> Result<Vec<Tensor>, String>
    + Send
    + Sync;

/// Names a sequence of a [`Scheduler`]. Older sequences have smaller ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// How a model runs on a device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceConfig {
    /// The prefill token budget of a step.
    pub prefill_tokens: usize,
    /// Whether the graph has the [sampling head](crate::with_sampling_head).
    pub has_sampling_head: bool,
}

/// One sequence's part of a step.
struct Scheduled {
    id: SequenceId,
    /// How many of its uncomputed tokens go through the model.
    tokens: usize,
    /// How many of those, counted from the last, give logits.
    logit_rows: usize,
    /// Lets the sampling head choose the next token from the only row of logits.
    sampler: Option<Sampler>,
}

/// Owns a model, its KV cache and the sequences in that cache. A sequence's logits do not depend on
/// the other sequences of its batch.
pub struct Scheduler {
    model_config: ModelConfig,
    forward: Box<Forward>,
    device: Option<DeviceConfig>,
    /// The threads that run the model on a CPU.
    threads: usize,
    kv_cache: KvCache,
    /// The copies made in `kv_cache` since the model last ran.
    page_copies: Vec<PageCopy>,
    allocator: PageAllocator,
    prefix_caching: bool,
    sequences: BTreeMap<SequenceId, Sequence>,
    requests: BTreeMap<RequestKey, Request>,
    /// A logical clock, which gives ids and orders the round-robin queues.
    clock: u64,
}

/// The pages after those of the allocator. On a device there is one, for the dummy sequences.
fn scratch_pages(device: Option<DeviceConfig>) -> usize {
    usize::from(device.is_some())
}

impl Scheduler {
    /// A scheduler without sequences. Fails if the memory of the KV cache cannot be reserved.
    pub fn new(
        model_config: ModelConfig,
        forward: Box<Forward>,
        cache: &KvCacheConfig,
        device: Option<DeviceConfig>,
    ) -> Result<Self, SchedulerError> {
        let page_count = cache.tokens.div_ceil(PAGE_SIZE);
        let kv_cache = KvCache::new(&cache.tensors, page_count + scratch_pages(device))
            .ok_or(SchedulerError::OutOfMemory(cache.tokens))?;
        Ok(Self {
            kv_cache,
            page_copies: Vec::new(),
            allocator: PageAllocator::new(page_count),
            // In an encoder-decoder, keys and values depend on the encoder's input too.
            prefix_caching: cache.prefix_caching && model_config.decoder_start.is_none(),
            sequences: BTreeMap::new(),
            requests: BTreeMap::new(),
            clock: 0,
            model_config,
            forward,
            device,
            threads: 1,
        })
    }

    /// Sizes the steps on a CPU for a model that runs on so many threads.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The config of the model.
    pub fn model_config(&self) -> &ModelConfig {
        &self.model_config
    }

    /// Starts a request with a sequence for each prompt, or with none if a prompt is refused. These
    /// sequences and their forks together get one request's share of each step. In an
    /// encoder-decoder the prompt goes to the encoder.
    pub fn add_request(&mut self, prompts: &[&[u32]]) -> Result<Vec<SequenceId>, SchedulerError> {
        let mut sequences = Vec::new();
        for prompt in prompts {
            let mut sequence = match self.model_config.decoder_start {
                Some(start) => self.new_sequence(prompt, &[start])?,
                None => self.new_sequence(&[], prompt)?,
            };
            sequence.prefix = self.prefix_caching.then(PrefixId::default);
            sequences.push(sequence);
        }
        let request = self.new_request();
        let mut ids = Vec::new();
        for mut sequence in sequences {
            sequence.request = request;
            ids.push(self.insert(sequence));
        }
        Ok(ids)
    }

    /// From now on a step decodes at most `count` sequences of the request that `id` belongs to. A
    /// count of zero is taken as one.
    pub fn set_max_decodes(&mut self, id: SequenceId, count: usize) {
        self.request(self.sequences[&id].request).max_decodes = count.max(1);
    }

    /// Appends a token of the vocabulary to a sequence, which must have
    /// [room](Self::remaining_tokens) for it.
    pub fn push(&mut self, id: SequenceId, token: u32) {
        assert!(self.remaining_tokens(id) > 0, "the sequence has no room");
        self.extend(id, &[token]);
    }

    /// How many more tokens a sequence can take before it fills the context or the KV cache.
    pub fn remaining_tokens(&self, id: SequenceId) -> usize {
        self.max_length(id) - self.sequences[&id].tokens.len()
    }

    /// The length at which a sequence fills the context or the KV cache.
    pub(crate) fn max_length(&self, id: SequenceId) -> usize {
        let encoder_pages = self.sequences[&id].encoder_tokens.len().div_ceil(PAGE_SIZE);
        let cache_tokens = (self.allocator.capacity() - encoder_pages) * PAGE_SIZE;
        self.model_config.context_length.min(cache_tokens)
    }

    /// A copy of a sequence, which shares the pages of its computed tokens, copy-on-write.
    pub fn fork(&mut self, id: SequenceId) -> SequenceId {
        let mut copy = self.sequences[&id].clone();
        copy.page_table.truncate(copy.computed.div_ceil(PAGE_SIZE));
        if copy.computed == 0 {
            copy.encoder_page_table.clear();
        }
        for page in copy.pages() {
            self.allocator.share(page);
        }
        self.insert(copy)
    }

    /// Ends a sequence, in whatever state it is, and releases its pages.
    pub fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.release_pages(&mut self.allocator);
        }
    }

    /// Plans a step and runs the model once. Returns a prediction for each sequence whose tokens
    /// are now all computed. Such a sequence is idle until it [gets its next token](Self::push).
    ///
    /// A device may sample the token of a sequence for which `sampler_of` gives a sampler.
    pub fn step(
        &mut self,
        sampler_of: impl Fn(SequenceId) -> Option<Sampler>,
    ) -> Result<Vec<(SequenceId, Prediction)>, SchedulerError> {
        let plan = self.plan();
        self.run(plan, |_| 0, sampler_of)
    }

    /// Runs the step that [`Self::plan`] has given. `drafted` tells how many draft tokens have been
    /// [added](Self::add_draft) to a sequence since. Each gives one more prediction.
    pub(crate) fn run(
        &mut self,
        plan: BTreeMap<SequenceId, usize>,
        drafted: impl Fn(SequenceId) -> usize,
        sampler_of: impl Fn(SequenceId) -> Option<Sampler>,
    ) -> Result<Vec<(SequenceId, Prediction)>, SchedulerError> {
        let mut batch = Vec::new();
        for (id, tokens) in plan {
            let sequence = &self.sequences[&id];
            let verified = drafted(id);
            let reaches_end = tokens + verified == sequence.uncomputed();
            // The head would need the random numbers of each row before it has sampled the last.
            let may_sample =
                reaches_end && verified == 0 && self.has_sampling_head() && !sequence.needs_logits;
            batch.push(Scheduled {
                id,
                tokens: tokens + verified,
                logit_rows: usize::from(reaches_end) + verified,
                sampler: may_sample.then(|| sampler_of(id)).flatten(),
            });
        }
        self.run_model(batch)
    }

    /// The logits after each of `tokens`, row by row, computed at once and outside any step.
    /// `encoder_tokens` is empty unless the model is an encoder-decoder.
    pub fn logits(
        &mut self,
        encoder_tokens: &[u32],
        tokens: &[u32],
    ) -> Result<Vec<f32>, SchedulerError> {
        let mut sequence = self.new_sequence(encoder_tokens, tokens)?;
        let request = self.new_request();
        sequence.request = request;
        let id = self.insert(sequence);
        self.reserve_at_once(id);
        let logits = self.prefill_with_logits(id);
        self.remove(id);
        self.requests.remove(&request);
        logits
    }

    /// Prefills all of a sequence that has its pages, and returns the logits after each token.
    fn prefill_with_logits(&mut self, id: SequenceId) -> Result<Vec<f32>, SchedulerError> {
        let mut logits = Vec::new();
        while let tokens @ 1.. = self.sequences[&id].uncomputed().min(self.prefill_tokens()) {
            let chunk = Scheduled {
                id,
                tokens,
                logit_rows: tokens,
                sampler: None,
            };
            for (_, prediction) in self.run_model(vec![chunk])? {
                if let Prediction::Logits(row) = prediction {
                    logits.extend_from_slice(&row);
                }
            }
        }
        Ok(logits)
    }

    /// Fails unless the tokens are valid, and fit both the context and an empty KV cache.
    fn new_sequence(
        &self,
        encoder_tokens: &[u32],
        tokens: &[u32],
    ) -> Result<Sequence, SchedulerError> {
        let ModelConfig {
            vocab_size,
            context_length,
            decoder_start,
            ..
        } = self.model_config;
        if tokens.is_empty() || encoder_tokens.is_empty() && decoder_start.is_some() {
            return Err(SchedulerError::Empty);
        }
        for &token in encoder_tokens.iter().chain(tokens) {
            if token as usize >= vocab_size {
                return Err(SchedulerError::UnknownToken { token, vocab_size });
            }
        }
        let longest = encoder_tokens.len().max(tokens.len());
        if longest > context_length {
            return Err(SchedulerError::BeyondContext {
                tokens: longest,
                limit: context_length,
            });
        }
        let sequence = Sequence {
            tokens: tokens.to_vec(),
            encoder_tokens: encoder_tokens.to_vec(),
            ..Sequence::default()
        };
        if sequence.pages_needed() > self.allocator.capacity() {
            return Err(SchedulerError::BeyondCache {
                tokens: sequence.pages_needed() * PAGE_SIZE,
                limit: self.allocator.capacity() * PAGE_SIZE,
            });
        }
        Ok(sequence)
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn new_request(&mut self) -> RequestKey {
        let now = self.tick();
        self.requests.insert(RequestKey(now), Request::new(now));
        RequestKey(now)
    }

    fn insert(&mut self, sequence: Sequence) -> SequenceId {
        let id = SequenceId(self.tick());
        self.sequences.insert(id, sequence);
        id
    }

    fn request(&mut self, key: RequestKey) -> &mut Request {
        self.requests
            .get_mut(&key)
            .expect("a request lasts as long as its sequences")
    }

    fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences
            .get_mut(&id)
            .expect("the sequence has not been removed")
    }

    /// The prefill token budget of a step. On a few cores it is enough to amortize a pass over the
    /// weights, and few enough that the activations fit in L2. More cores have more L2, and need
    /// more work between two barriers.
    fn prefill_tokens(&self) -> usize {
        match self.device {
            Some(device) => device.prefill_tokens,
            None => (32 * self.threads.next_power_of_two()).clamp(256, 2048),
        }
    }

    /// The most sequences that a step decodes, and also the most that it prefills. Each has a row
    /// of logits, and more would be no faster.
    fn max_sequences(&self) -> usize {
        match self.device {
            Some(_) => 128,
            None => (8 * self.threads.next_power_of_two()).clamp(128, 512),
        }
    }

    fn has_sampling_head(&self) -> bool {
        self.device.is_some_and(|device| device.has_sampling_head)
    }
}
