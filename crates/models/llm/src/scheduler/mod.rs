//! The scheduler: continuous batching with chunked prefill.
//!
//! Sequences join and leave between steps. Each belongs to a request, and requests share the
//! resources evenly, however many sequences each has. A step is planned (`schedule`) by sharing out
//! the prefill token budget (`prefill`) and then the decode slots (`decode`). Each sequence in the
//! plan gets its pages of the KV cache, from other sequences if need be (`preemption`). The plan
//! then becomes the input tensors of one run of the model (`inputs`).

mod decode;
mod error;
mod inputs;
mod preemption;
mod prefill;
mod request;
mod schedule;
mod sequence;

use std::collections::BTreeMap;
use std::ops::Deref;

use bytes::Bytes;
pub use error::SchedulerError;
use request::{Request, RequestKey};
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use sequence::Sequence;

use crate::kv_cache::{KvCache, KvCacheConfig, PageAllocator, PageCopy, PrefixId};

/// The prefill token budget of a step: enough to amortize a pass over the weights, and few enough
/// that the activations fit in L2.
const PREFILL_TOKENS: usize = 256;
/// The most sequences that a step decodes, and also the most that it prefills. Each has a row of
/// logits, and more would be no faster.
const MAX_SEQUENCES: usize = 128;

/// Runs the step graph on its named inputs and the tensors of the KV cache, and returns the logits
/// or an error message. The last argument lists the pages that were copied since the previous run,
/// which other ranks and devices must copy in their caches too.
pub type Forward = dyn Fn(Vec<(&'static str, Tensor)>, &mut [&mut [u8]], &[PageCopy]) -> Result<Tensor, String>
    + Send
    + Sync;

/// Names a sequence of a [`Scheduler`]. Older sequences have smaller ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// The logits of a sequence's next token.
#[derive(Clone)]
pub struct Logits(Bytes);

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

/// One sequence's part of a step.
struct Scheduled {
    id: SequenceId,
    /// How many of its uncomputed tokens go through the model.
    tokens: usize,
    /// How many of those, counted from the last, give logits.
    logit_rows: usize,
}

/// Owns a model, its KV cache and the sequences in that cache. A sequence's logits do not depend on
/// the other sequences of its batch.
pub struct Scheduler {
    model_config: ModelConfig,
    forward: Box<Forward>,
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

impl Scheduler {
    /// A scheduler without sequences. Fails if the memory of the KV cache cannot be reserved.
    pub fn new(
        model_config: ModelConfig,
        forward: Box<Forward>,
        cache: &KvCacheConfig,
    ) -> Result<Self, SchedulerError> {
        let page_count = cache.tokens.div_ceil(PAGE_SIZE);
        let kv_cache = KvCache::new(&cache.tensors, page_count)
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
        })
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
        let sequence = self
            .sequences
            .get_mut(&id)
            .expect("the sequence has not been removed");
        sequence.tokens.push(token);
        sequence.is_idle = false;
    }

    /// How many more tokens a sequence can take before it fills the context or the KV cache.
    pub fn remaining_tokens(&self, id: SequenceId) -> usize {
        let sequence = &self.sequences[&id];
        let encoder_pages = sequence.encoder_tokens.len().div_ceil(PAGE_SIZE);
        let cache_tokens = (self.allocator.capacity() - encoder_pages) * PAGE_SIZE;
        self.model_config.context_length.min(cache_tokens) - sequence.tokens.len()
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

    /// Plans a step and runs the model once. Returns the logits of each sequence whose tokens are
    /// now all computed. Such a sequence is idle until it [gets its next token](Self::push).
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Logits)>, SchedulerError> {
        let mut batch = Vec::new();
        for (id, tokens) in self.plan() {
            let reaches_end = tokens == self.sequences[&id].uncomputed();
            batch.push(Scheduled {
                id,
                tokens,
                logit_rows: usize::from(reaches_end),
            });
        }
        let Logits(mut rows) = self.run_model(&batch)?;
        let row_bytes = self.model_config.vocab_size * size_of::<f32>();
        let mut results = Vec::new();
        for scheduled in batch {
            if scheduled.logit_rows > 0 {
                results.push((scheduled.id, Logits(rows.split_to(row_bytes))));
            }
        }
        Ok(results)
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
        while let tokens @ 1.. = self.sequences[&id].uncomputed().min(PREFILL_TOKENS) {
            let chunk = Scheduled {
                id,
                tokens,
                logit_rows: tokens,
            };
            logits.extend_from_slice(&self.run_model(&[chunk])?);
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

    /// Runs the model on `batch`, whose sequences have their pages, and returns all its rows of
    /// logits.
    fn run_model(&mut self, batch: &[Scheduled]) -> Result<Logits, SchedulerError> {
        if batch.is_empty() {
            return Ok(Logits(Bytes::new()));
        }
        let inputs = self.inputs(batch);
        let page_copies = std::mem::take(&mut self.page_copies);
        let logits = (self.forward)(inputs, &mut self.kv_cache.tensors(), &page_copies)
            .map_err(SchedulerError::Run)?;

        let mismatch =
            || SchedulerError::Run("the model's logits do not match its vocabulary".into());
        let rows = batch.iter().map(|scheduled| scheduled.logit_rows).sum();
        if logits.shape() != [rows, self.model_config.vocab_size] {
            return Err(mismatch());
        }
        let logits = logits.aligned::<f32>().map_err(|_| mismatch())?;
        for scheduled in batch {
            let sequence = self
                .sequences
                .get_mut(&scheduled.id)
                .expect("the sequence has not been removed");
            sequence.advance(scheduled.tokens, &mut self.allocator);
        }
        Ok(Logits(logits.into_bytes()))
    }
}
