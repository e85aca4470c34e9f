//! Output processing: turns the tokens of one output into text, and finds where the output ends.

mod detokenizer;
mod stop;

use std::sync::Arc;

pub use detokenizer::{Detokenizer, detokenize};
pub use stop::StopFilter;

use crate::{Chunk, Error, Finish};

#[derive(Clone)]
pub struct OutputProcessor {
    /// The EOS tokens. Empty if they are ignored.
    pub end_tokens: Arc<[u32]>,
    /// Absent if the model has no tokenizer.
    pub detokenizer: Option<Detokenizer>,
    pub stop_filter: StopFilter,
}

impl OutputProcessor {
    /// Adds `token` and the text that it releases to `chunk`. If `finish` is set, the output ends
    /// here in any case.
    pub fn push(
        &mut self,
        token: u32,
        finish: Option<Finish>,
        chunk: &mut Chunk,
    ) -> Result<(), Error> {
        let is_end = self.end_tokens.contains(&token);
        chunk.token_ids.push(token);
        chunk.finish = if is_end { Some(Finish::Stop) } else { finish };
        let Some(detokenizer) = &mut self.detokenizer else {
            return Ok(());
        };
        let mut piece = if is_end {
            String::new()
        } else {
            detokenizer.push(token)?
        };
        if chunk.finish.is_some() {
            piece += &detokenizer.pending_text()?;
        }
        let (text, is_stopped) = self.stop_filter.push(&piece);
        chunk.text += &text;
        if is_stopped {
            chunk.finish = Some(Finish::Stop);
        } else if chunk.finish.is_some() {
            chunk.text += self.stop_filter.held();
        }
        Ok(())
    }
}
