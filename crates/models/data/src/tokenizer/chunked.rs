//! Tokenizes a long text in chunks, since the tokenizer takes over 100 bytes of memory for each
//! byte that it is given.
//!
//! No place is a safe cut for every tokenizer, so the chunks overlap. Two are joined at a seam in
//! the middle of their overlap, and only if both have the same tokens there. What a cut changes,
//! such as a split word or an added leading space, stays in the margins on either side of the seam,
//! whose tokens are dropped. So the result is that of tokenizing the whole text.

use std::ops::Range;

use tokenizers::{Result, Tokenizer};

/// The usual bytes in a chunk.
pub const CHUNK_BYTES: usize = 64 << 10;
/// The bytes in which two chunks must agree.
const SEAM_BYTES: usize = 512;
/// The bytes between a seam and either cut: more than the longest word that WordPiece reads.
const MARGIN_BYTES: usize = 768;
/// In a run of digits or of one character, the tokens depend on where a chunk starts. This many
/// starts are tried.
const MAX_STARTS: usize = 256;

struct Chunk {
    bytes: Range<usize>,
    tokens: Vec<Token>,
}

#[derive(PartialEq)]
struct Token {
    id: u32,
    /// The offset of its first byte in the whole text.
    start: usize,
}

/// The ids of `text`, without the special tokens around it. It may stop early once it has `enough`.
pub fn tokenize(tokenizer: &Tokenizer, text: &str, enough: usize) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let mut done = 0;
    let mut chunk = Chunk::new(tokenizer, text, 0..CHUNK_BYTES)?;
    while chunk.bytes.end < text.len() {
        let seam = chunk.bytes.end - MARGIN_BYTES - SEAM_BYTES..chunk.bytes.end - MARGIN_BYTES;
        let settled = chunk.within(done..seam.end);
        if ids.len() + settled.len() >= enough {
            ids.extend(settled.iter().map(|token| token.id));
            return Ok(ids);
        }
        match chunk.successor(tokenizer, text, &seam)? {
            Some(next) => {
                ids.extend(settled.iter().map(|token| token.id));
                done = seam.end;
                chunk = next;
            }
            None => {
                chunk = Chunk::new(
                    tokenizer,
                    text,
                    chunk.bytes.start..chunk.bytes.end + chunk.bytes.len(),
                )?
            }
        }
    }
    ids.extend(chunk.within(done..usize::MAX).iter().map(|token| token.id));
    Ok(ids)
}

impl Chunk {
    fn new(tokenizer: &Tokenizer, text: &str, bytes: Range<usize>) -> Result<Self> {
        let bytes = text.floor_char_boundary(bytes.start)..text.floor_char_boundary(bytes.end);
        let encoding = tokenizer.encode(&text[bytes.clone()], false)?;
        let mut tokens = Vec::with_capacity(encoding.len());
        let mut start = bytes.start;
        for (&id, &(offset, _)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            // A normalizer may reorder characters, and the starts must be sorted.
            start = start.max(bytes.start + offset);
            tokens.push(Token { id, start });
        }
        Ok(Self { bytes, tokens })
    }

    /// The tokens that start within `bytes`.
    fn within(&self, bytes: Range<usize>) -> &[Token] {
        let index = |offset: usize| self.tokens.partition_point(|token| token.start < offset);
        &self.tokens[index(bytes.start)..index(bytes.end)]
    }

    /// The next chunk, if there is one that has the same tokens in `seam`.
    fn successor(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        seam: &Range<usize>,
    ) -> Result<Option<Self>> {
        let agrees = |other: &Self| other.within(seam.clone()) == self.within(seam.clone());
        let starts = (0..=seam.start - MARGIN_BYTES)
            .rev()
            .filter(|&start| text.is_char_boundary(start));
        for start in starts.take(MAX_STARTS) {
            // The overlap alone is quick to try.
            if agrees(&Self::new(tokenizer, text, start..self.bytes.end)?) {
                return Ok(
                    Some(Self::new(tokenizer, text, start..start + CHUNK_BYTES)?).filter(agrees),
                );
            }
        }
        Ok(None)
    }
}
