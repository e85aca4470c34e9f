//! Decides which tokens go through a model together, and where their keys and values are kept.
//!
//! Sequences join and leave between steps. Each belongs to a request, and requests share the tokens
//! of a step (`plan`) and the pages of the cache (`preemption`), however many sequences each has.

mod cache;
mod inputs;
mod pages;
mod plan;
mod preemption;
mod requests;
mod sequence;

use std::collections::BTreeMap;
use std::ops::Deref;

use bytes::Bytes;
pub use cache::{Cache, StateSize};
use inputs::{Part, inputs};
use pages::{Pages, Prefix};
use requests::{Request, RequestKey};
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use sequence::Sequence;

/// The prompt tokens in one step: enough to repay a pass over the weights, and few enough for the
/// second cache.
const CHUNK: usize = 256;
/// Decoded in one step, and as many in prefill. Each has a row of logits, and more would be no
/// faster.
const MAX_SEQUENCES: usize = 128;

/// Runs a model's graph on named inputs and on its cache, and gives the logits or says why not. It
/// is told which pages have been copied over which since the last run, for other ranks to do
/// likewise.
pub type Forward = dyn Fn(Vec<(&'static str, Tensor)>, &mut [&mut [u8]], &[[usize; 2]]) -> Result<Tensor, String>
    + Send
    + Sync;

/// The size and the use of a KV cache.
pub struct CacheSettings {
    /// For each state of the graph, its size.
    pub states: Vec<StateSize>,
    /// The most tokens, over all sequences.
    pub tokens: usize,
    /// Whether a prompt may use the pages of an earlier one that began like it.
    pub shares_prefixes: bool,
}

/// Why tokens cannot be read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BatchError {
    /// There are none.
    #[error("the prompt has no tokens; give at least one")]
    Empty,
    /// One is outside the vocabulary.
    #[error("token {token} does not exist; the model has tokens 0 to {}", vocabulary - 1)]
    UnknownToken {
        /// Its id.
        token: u32,
        /// The number of tokens.
        vocabulary: usize,
    },
    /// They exceed the context.
    #[error("the prompt has {tokens} tokens, but the model's context holds {limit}; shorten it")]
    BeyondContext {
        /// Their number.
        tokens: usize,
        /// The length of the context.
        limit: usize,
    },
    /// They exceed the cache.
    #[error(
        "the prompt needs room for {tokens} tokens, but the cache holds {limit}; shorten it, or raise `cache_tokens`"
    )]
    BeyondCache {
        /// Their number.
        tokens: usize,
        /// The size of the cache.
        limit: usize,
    },
    /// The system refused the memory.
    #[error("cannot reserve memory for a cache of {0} tokens; lower `cache_tokens`")]
    OutOfMemory(usize),
    /// The model failed.
    #[error("{0}")]
    Run(String),
}

/// Names a sequence of a [`Batcher`]. Older ones are smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

/// The scores of the next token.
#[derive(Clone)]
pub struct Logits(Bytes);

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

/// A model with its cache and the sequences in that. A sequence's logits do not depend on the
/// others.
pub struct Batcher {
    card: ModelConfig,
    forward: Box<Forward>,
    cache: Cache,
    copied: Vec<[usize; 2]>,
    pages: Pages,
    shares_prefixes: bool,
    sequences: BTreeMap<SequenceId, Sequence>,
    requests: BTreeMap<RequestKey, Request>,
    /// Numbers sequences and turns.
    clock: u64,
}

impl Batcher {
    /// One without sequences.
    pub fn new(
        card: ModelConfig,
        forward: Box<Forward>,
        cache: &CacheSettings,
    ) -> Result<Self, BatchError> {
        let pages = cache.tokens.div_ceil(PAGE_SIZE);
        Ok(Self {
            cache: Cache::new(&cache.states, pages).ok_or(BatchError::OutOfMemory(cache.tokens))?,
            copied: Vec::new(),
            pages: Pages::new(pages),
            // What a decoder caches depends on its source too.
            shares_prefixes: cache.shares_prefixes && card.decoder_start.is_none(),
            sequences: BTreeMap::new(),
            requests: BTreeMap::new(),
            clock: 0,
            card,
            forward,
        })
    }

    /// What the model is.
    pub fn card(&self) -> &ModelConfig {
        &self.card
    }

    /// Starts a sequence, as a request of its own. For an encoder-decoder the prompt is the source.
    pub fn add(&mut self, prompt: &[u32]) -> Result<SequenceId, BatchError> {
        self.add_request(&[prompt]).map(|ids| ids[0])
    }

    /// Starts a sequence for each prompt, or none if one is refused. They and their forks share one
    /// request's turns.
    pub fn add_request(&mut self, prompts: &[&[u32]]) -> Result<Vec<SequenceId>, BatchError> {
        let mut sequences = Vec::new();
        for prompt in prompts {
            let mut sequence = match self.card.decoder_start {
                Some(start) => self.checked(prompt, &[start])?,
                None => self.checked(&[], prompt)?,
            };
            sequence.prefix = self.shares_prefixes.then(Prefix::default);
            sequences.push(sequence);
        }
        let request = self.new_request();
        Ok(sequences
            .into_iter()
            .map(|sequence| {
                self.insert(Sequence {
                    request,
                    ..sequence
                })
            })
            .collect())
    }

    /// From now on a step decodes at most `count` sequences of the request that `id` belongs to,
    /// and at least one.
    pub fn limit_decodes(&mut self, id: SequenceId, count: usize) {
        self.request(self.sequences[&id].request).max_decodes = count.max(1);
    }

    /// Continues a sequence, which must have [room](Self::room), with a token of the vocabulary.
    pub fn push(&mut self, id: SequenceId, token: u32) {
        assert!(self.room(id) > 0, "the sequence has no room");
        let sequence = self.sequence(id);
        sequence.tokens.push(token);
        sequence.is_resting = false;
    }

    /// How many more tokens a sequence can take.
    pub fn room(&self, id: SequenceId) -> usize {
        let sequence = &self.sequences[&id];
        let cached =
            (self.pages.capacity() - sequence.source.len().div_ceil(PAGE_SIZE)) * PAGE_SIZE;
        self.card.context_length.min(cached) - sequence.tokens.len()
    }

    /// A copy of a sequence, which shares the pages that have been written.
    pub fn fork(&mut self, id: SequenceId) -> SequenceId {
        let mut copy = self.sequences[&id].clone();
        copy.pages.truncate(copy.read.div_ceil(PAGE_SIZE));
        if copy.read == 0 {
            copy.source_pages.clear();
        }
        for page in copy.held() {
            self.pages.share(page);
        }
        self.insert(copy)
    }

    /// Ends a sequence, in whatever state it is.
    pub fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.evict(&mut self.pages);
        }
    }

    /// One pass through the model. Gives the logits of each sequence whose tokens have now all been
    /// read; it then rests until it is [continued](Self::push).
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Logits)>, BatchError> {
        let mut chosen = Vec::new();
        for (id, count) in self.plan() {
            chosen.push((
                id,
                count,
                usize::from(count == self.sequences[&id].unread().len()),
            ));
        }
        let all = self.read(&chosen)?;
        let width = self.card.vocab_size * size_of::<f32>();
        let finished = chosen
            .into_iter()
            .filter(|&(.., wanted)| wanted > 0)
            .zip(0..);
        Ok(finished
            .map(|((id, ..), row)| (id, Logits(all.slice(row * width..(row + 1) * width))))
            .collect())
    }

    /// The logits after each of `tokens`, row by row. `source` is for an encoder-decoder.
    pub fn logits(&mut self, source: &[u32], tokens: &[u32]) -> Result<Vec<f32>, BatchError> {
        let sequence = self.checked(source, tokens)?;
        let request = self.new_request();
        let id = self.insert(Sequence {
            request,
            ..sequence
        });
        self.reserve_at_once(id);
        let chunks = tokens
            .chunks(CHUNK)
            .map(|chunk| self.read(&[(id, chunk.len(), chunk.len())]));
        let rows = chunks
            .map(|chunk| chunk.map(Logits))
            .collect::<Result<Vec<_>, _>>();
        self.remove(id);
        self.requests.remove(&request);
        Ok(rows?.iter().map(Deref::deref).collect::<Vec<_>>().concat())
    }

    fn checked(&self, source: &[u32], tokens: &[u32]) -> Result<Sequence, BatchError> {
        let ModelConfig {
            vocab_size: vocabulary,
            context_length,
            decoder_start,
            ..
        } = self.card;
        let longest = source.len().max(tokens.len());
        let pages = source.len().div_ceil(PAGE_SIZE) + tokens.len().div_ceil(PAGE_SIZE);
        if tokens.is_empty() || source.is_empty() && decoder_start.is_some() {
            Err(BatchError::Empty)
        } else if let Some(&token) = source
            .iter()
            .chain(tokens)
            .find(|&&token| token as usize >= vocabulary)
        {
            Err(BatchError::UnknownToken { token, vocabulary })
        } else if longest > context_length {
            Err(BatchError::BeyondContext {
                tokens: longest,
                limit: context_length,
            })
        } else if pages > self.pages.capacity() {
            Err(BatchError::BeyondCache {
                tokens: pages * PAGE_SIZE,
                limit: self.pages.capacity() * PAGE_SIZE,
            })
        } else {
            Ok(Sequence {
                tokens: tokens.to_vec(),
                source: source.to_vec(),
                ..Sequence::default()
            })
        }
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

    /// Reads `(sequence, count of tokens, count of those whose logits are wanted)`, and gives those
    /// logits, aligned for `f32`.
    fn read(&mut self, chosen: &[(SequenceId, usize, usize)]) -> Result<Bytes, BatchError> {
        if chosen.is_empty() {
            return Ok(Bytes::new());
        }
        let parts: Vec<Part> = chosen
            .iter()
            .map(|&(id, count, wanted)| Part {
                sequence: &self.sequences[&id],
                count,
                wanted,
            })
            .collect();
        let inputs = inputs(
            &parts,
            self.pages.capacity(),
            self.card.decoder_start.is_some(),
        );
        let logits = (self.forward)(
            inputs,
            &mut self.cache.states(),
            &std::mem::take(&mut self.copied),
        );
        let shape = [
            parts.iter().map(|part| part.wanted).sum(),
            self.card.vocab_size,
        ];
        let logits =
            Some(logits.map_err(BatchError::Run)?).filter(|logits| logits.shape() == shape);
        let logits = logits
            .and_then(|logits| logits.aligned::<f32>().ok())
            .map(Tensor::into_bytes);
        let logits = logits.ok_or_else(|| {
            BatchError::Run("the model's logits do not match its vocabulary".into())
        })?;
        for (id, count, _) in chosen {
            self.sequences
                .get_mut(id)
                .expect("it was chosen")
                .advance(*count, &mut self.pages);
        }
        Ok(logits)
    }
}
