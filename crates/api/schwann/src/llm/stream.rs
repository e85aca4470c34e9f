//! An answer in the making.

use std::fmt;

use super::failed;
use super::{Chunk, Completion, DraftStats};
use crate::Error;

/// The chunks of an answer. Waiting for one runs the model, for its other streams too. Dropping it
/// stops its work.
pub struct Stream(pub(super) schwann_llm::Stream);

impl Stream {
    /// The length of the prompt, or of all prompts together.
    pub fn prompt_tokens(&self) -> usize {
        self.0.prompt_tokens()
    }

    /// What [speculative decoding](crate::Options::draft) has achieved for this answer so far.
    pub fn draft_stats(&self) -> DraftStats {
        self.0.draft_stats()
    }

    pub(super) fn complete(self) -> Result<Completion, Error> {
        Ok(self.0.complete().map_err(failed)?)
    }
}

impl Iterator for Stream {
    type Item = Result<Chunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map_err(|failure| failed(failure).into()))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("prompt_tokens", &self.prompt_tokens())
            .finish_non_exhaustive()
    }
}
