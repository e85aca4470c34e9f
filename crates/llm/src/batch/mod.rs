//! Decides which tokens go through a model together, and where their keys and values are kept.
//!
//! Sequences join and leave between steps. Each step takes one token of every sequence that is being continued, and a
//! chunk of the prompts. When pages run out, the youngest sequences give theirs back, and are read again later.

mod cache;
mod inputs;
mod pages;
mod sequence;

use std::collections::BTreeMap;
use std::ops::Deref;

use bytes::Bytes;
pub use cache::{Cache, StateSize};
use inputs::{Part, inputs};
use pages::{Pages, Prefix};
use schwann_ir::Tensor;
use schwann_models::{Card, PAGE};
use sequence::Sequence;

/// The prompt tokens in one step: enough to repay a pass over the weights, and few enough for the second cache.
const CHUNK: usize = 256;
/// In one step. Each has a row of logits, and more would be no faster.
const MAX_SEQUENCES: usize = 128;

/// Runs a model's graph on named inputs and on its cache, and gives the logits or says why not. It is told which pages have been
/// copied over which since the last run, for other ranks to do likewise.
pub type Forward =
    dyn Fn(Vec<(&'static str, Tensor)>, &mut [&mut [u8]], &[[usize; 2]]) -> Result<Tensor, String> + Send + Sync;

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

/// A model with its cache and the sequences in that. A sequence's logits do not depend on the others.
pub struct Batcher {
    card: Card,
    forward: Box<Forward>,
    cache: Cache,
    copied: Vec<[usize; 2]>,
    pages: Pages,
    shares_prefixes: bool,
    sequences: BTreeMap<SequenceId, Sequence>,
    started: u64,
}

impl Batcher {
    /// One without sequences.
    pub fn new(card: Card, forward: Box<Forward>, cache: &CacheSettings) -> Result<Self, BatchError> {
        let pages = cache.tokens.div_ceil(PAGE);
        Ok(Self {
            cache: Cache::new(&cache.states, pages).ok_or(BatchError::OutOfMemory(cache.tokens))?,
            copied: Vec::new(),
            pages: Pages::new(pages),
            // What a decoder caches depends on its source too.
            shares_prefixes: cache.shares_prefixes && card.decoder_start.is_none(),
            sequences: BTreeMap::new(),
            started: 0,
            card,
            forward,
        })
    }

    /// What the model is.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Starts a sequence. For an encoder-decoder the prompt is the source.
    pub fn add(&mut self, prompt: &[u32]) -> Result<SequenceId, BatchError> {
        let mut sequence = match self.card.decoder_start {
            Some(start) => self.checked(prompt, &[start])?,
            None => self.checked(&[], prompt)?,
        };
        sequence.prefix = self.shares_prefixes.then(Prefix::default);
        Ok(self.insert(sequence))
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
        let cached = (self.pages.capacity() - sequence.source.len().div_ceil(PAGE)) * PAGE;
        self.card.context_length.min(cached) - sequence.tokens.len()
    }

    /// A copy of a sequence, which shares the pages that have been written.
    pub fn fork(&mut self, id: SequenceId) -> SequenceId {
        let mut copy = self.sequences[&id].clone();
        copy.pages.truncate(copy.read.div_ceil(PAGE));
        if copy.read == 0 {
            copy.source_pages.clear();
        }
        copy.held().for_each(|page| self.pages.share(page));
        self.insert(copy)
    }

    /// Ends a sequence, in whatever state it is.
    pub fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.evict(&mut self.pages);
        }
    }

    /// One pass through the model. Gives the logits of each sequence whose tokens have now all been read; it then rests
    /// until it is [continued](Self::push).
    pub fn step(&mut self) -> Result<Vec<(SequenceId, Logits)>, BatchError> {
        let waiting: Vec<_> =
            self.sequences.iter().filter(|(_, sequence)| !sequence.is_resting).map(|(&id, _)| id).collect();
        let (mut chosen, mut budget) = (Vec::new(), CHUNK);
        for id in waiting {
            let is_prompt = self.sequences[&id].unread().len() > 1 || self.sequences[&id].read == 0;
            if chosen.len() == MAX_SEQUENCES || is_prompt && budget == 0 || !self.reserve(id, chosen.is_empty()) {
                continue;
            }
            let sequence = &self.sequences[&id];
            let count = sequence.unread().len().min(budget.max(1));
            if is_prompt {
                budget = budget.saturating_sub(count + sequence.source.len());
            }
            chosen.push((id, count, usize::from(count == sequence.unread().len())));
        }
        let (all, width) = (self.read(&chosen)?, self.card.vocabulary * size_of::<f32>());
        let finished = chosen.into_iter().filter(|&(.., wanted)| wanted > 0).zip(0..);
        Ok(finished.map(|((id, ..), row)| (id, Logits(all.slice(row * width..(row + 1) * width)))).collect())
    }

    /// The logits after each of `tokens`, row by row. `source` is for an encoder-decoder.
    pub fn logits(&mut self, source: &[u32], tokens: &[u32]) -> Result<Vec<f32>, BatchError> {
        let sequence = self.checked(source, tokens)?;
        let id = self.insert(sequence);
        self.reserve(id, true);
        let chunks = tokens.chunks(CHUNK).map(|chunk| self.read(&[(id, chunk.len(), chunk.len())]));
        let rows = chunks.map(|chunk| chunk.map(Logits)).collect::<Result<Vec<_>, _>>();
        self.remove(id);
        Ok(rows?.iter().map(Deref::deref).collect::<Vec<_>>().concat())
    }

    fn checked(&self, source: &[u32], tokens: &[u32]) -> Result<Sequence, BatchError> {
        let Card { vocabulary, context_length, decoder_start, .. } = self.card;
        let (longest, pages) =
            (source.len().max(tokens.len()), source.len().div_ceil(PAGE) + tokens.len().div_ceil(PAGE));
        if tokens.is_empty() || source.is_empty() && decoder_start.is_some() {
            Err(BatchError::Empty)
        } else if let Some(&token) = source.iter().chain(tokens).find(|&&token| token as usize >= vocabulary) {
            Err(BatchError::UnknownToken { token, vocabulary })
        } else if longest > context_length {
            Err(BatchError::BeyondContext { tokens: longest, limit: context_length })
        } else if pages > self.pages.capacity() {
            Err(BatchError::BeyondCache { tokens: pages * PAGE, limit: self.pages.capacity() * PAGE })
        } else {
            Ok(Sequence { tokens: tokens.to_vec(), source: source.to_vec(), ..Sequence::default() })
        }
    }

    fn insert(&mut self, sequence: Sequence) -> SequenceId {
        self.started += 1;
        self.sequences.insert(SequenceId(self.started), sequence);
        SequenceId(self.started)
    }

    fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.get_mut(&id).expect("the sequence has not been removed")
    }

    /// Gets pages for all tokens of a sequence, if need be from younger ones. The first of a step may take them from
    /// any, so that there is always progress.
    fn reserve(&mut self, id: SequenceId, is_first: bool) -> bool {
        let mut own = self.sequences.remove(&id).expect("the sequence has not been removed");
        let is_starting = own.pages.is_empty();
        if is_starting {
            own.reuse_prefix(&mut self.pages);
        }
        let mut others = self.sequences.iter_mut().rev().take_while(|(other, _)| is_first || **other > id);
        while own.missing(&self.pages) > self.pages.available()
            && let Some((_, other)) = others.next()
        {
            other.evict(&mut self.pages);
        }

        let fits = own.missing(&self.pages) <= self.pages.available();
        if fits {
            if let Some(index) = own.shared_page(&self.pages) {
                let (shared, copy) = (own.pages[index], self.pages.take());
                self.cache.copy_page([shared, copy]);
                self.copied.push([shared, copy]);
                self.pages.release(std::mem::replace(&mut own.pages[index], copy));
            }
            own.pages.resize_with(own.tokens.len().div_ceil(PAGE), || self.pages.take());
            own.source_pages.resize_with(own.source.len().div_ceil(PAGE), || self.pages.take());
        } else if is_starting {
            own.evict(&mut self.pages);
        }
        self.sequences.insert(id, own);
        fits
    }

    /// Reads `(sequence, count of tokens, count of those whose logits are wanted)`, and gives those logits, aligned for `f32`.
    fn read(&mut self, chosen: &[(SequenceId, usize, usize)]) -> Result<Bytes, BatchError> {
        if chosen.is_empty() {
            return Ok(Bytes::new());
        }
        let parts: Vec<Part> =
            chosen.iter().map(|&(id, count, wanted)| Part { sequence: &self.sequences[&id], count, wanted }).collect();
        let inputs = inputs(&parts, self.pages.capacity(), self.card.decoder_start.is_some());
        let logits = (self.forward)(inputs, &mut self.cache.states(), &std::mem::take(&mut self.copied));
        let shape = [parts.iter().map(|part| part.wanted).sum(), self.card.vocabulary];
        let logits = Some(logits.map_err(BatchError::Run)?).filter(|logits| logits.shape() == shape);
        let logits = logits.and_then(|logits| logits.aligned::<f32>().ok()).map(Tensor::into_bytes);
        let logits = logits.ok_or_else(|| BatchError::Run("the model's logits do not match its vocabulary".into()))?;
        for (id, count, _) in chosen {
            self.sequences.get_mut(id).expect("it was chosen").advance(*count, &mut self.pages);
        }
        Ok(logits)
    }
}
