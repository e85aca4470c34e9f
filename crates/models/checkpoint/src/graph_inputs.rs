//! The inputs of the graphs that are built from checkpoints: the contract between
//! `schwann-architectures`, which declares them, and the crates that feed them. Stored graphs have
//! these names and [`PAGE_SIZE`] built in, so neither may change.
//!
//! An encoder of texts takes [`INPUT_IDS`], [`ATTENTION_MASK`] and perhaps [`TOKEN_TYPE_IDS`], as
//! in transformers.
//!
//! A language model is a *step graph* with a paged KV cache. One run takes `T` new tokens of `S`
//! sequences, packed along one axis, so prefill and decode share a batch. Its inputs are:
//!
//! | Input | Type | Meaning |
//! |---|---|---|
//! | `tokens`, `positions` | `int64[T]` | Each new token, and its position in its sequence. |
//! | `slots` | `int64[T]` | Where its key and value go: `page * PAGE_SIZE + offset`. |
//! | `page_table` | `int64[S, W]` | The pages of each sequence. |
//! | `query_offsets` | `int64[S + 1]` | The cumulative counts of new tokens. |
//! | `key_offsets` | `int64[S + 1]` | The cumulative lengths of the sequences. |
//! | `wanted` | `int64[R]` | The indices of the new tokens to give logits for. |
//! | `pages` | `bool[0, P]` | Has no data. Its shape gives the number of pages. |
//! | `cache.L.keys`, `cache.L.values` | `[KV heads, P * PAGE_SIZE, head dim]` | The KV cache of layer `L`. |
//!
//! An encoder-decoder also takes the [`ENCODER`] inputs.
//!
//! The outputs are `logits`, `float32[R, vocab size]`, and then the updated KV cache.

/// The token ids of a batch of texts, as `[batch, length]`.
pub const INPUT_IDS: &str = "input_ids";
/// One for a token, and zero for padding.
pub const ATTENTION_MASK: &str = "attention_mask";
/// Which text of a pair each token is from.
pub const TOKEN_TYPE_IDS: &str = "token_type_ids";

/// The number of tokens in a page of the KV cache: vLLM's block size.
pub const PAGE_SIZE: usize = 16;

/// The indices of the new tokens that a step gives logits for.
pub const LOGIT_ROWS: &str = "wanted";
/// An empty tensor whose second dimension is the number of pages in the KV cache.
pub const PAGE_COUNT: &str = "pages";

/// The names of the inputs that describe a packed batch of sequences.
pub struct SequenceInputs {
    /// The id of each new token.
    pub tokens: &'static str,
    /// The position of each new token in its sequence.
    pub positions: &'static str,
    /// The slot in the KV cache of each new token: vLLM's slot mapping.
    pub slots: &'static str,
    /// The cumulative counts of new tokens: FlashAttention's `cu_seqlens_q`.
    pub query_offsets: &'static str,
    /// The cumulative lengths, cached tokens included: FlashAttention's `cu_seqlens_k`.
    pub key_offsets: &'static str,
    /// The pages of each sequence: vLLM's block table.
    pub page_table: &'static str,
}

/// The inputs for the tokens of the decoder, which every language model has.
pub const DECODER: SequenceInputs = SequenceInputs {
    tokens: "tokens",
    positions: "positions",
    slots: "slots",
    query_offsets: "query_offsets",
    key_offsets: "key_offsets",
    page_table: "page_table",
};

/// The inputs for the encoder of an encoder-decoder. A sequence's encoder tokens are all new in its
/// first step. Later steps only find their cross-attention keys and values through the page table.
pub const ENCODER: SequenceInputs = SequenceInputs {
    tokens: "source_tokens",
    positions: "source_positions",
    slots: "source_slots",
    query_offsets: "source_offsets",
    key_offsets: "memory_offsets",
    page_table: "memory_table",
};
