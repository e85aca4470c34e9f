//! One request, as its caller sees it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::params::Cancellation;
use crate::request_table::{Progress, Submission};
use crate::shared_table::{SharedTable, Ticket};
use crate::{Chunk, Completion, DraftStats, Error, SamplingParams};

/// The chunks of a request's outputs, which are numbered prompt by prompt. Waiting for one runs the
/// model, for all other streams too. Dropping it cancels.
pub struct Stream {
    requests: Arc<SharedTable>,
    /// `None` once the request has left the table.
    request: Option<Ticket>,
    /// The length of each prompt.
    prompt_tokens: Vec<usize>,
    outputs_per_prompt: usize,
    cancellation: Option<Cancellation>,
    ready: VecDeque<Result<Chunk, Error>>,
    draft_stats: DraftStats,
}

impl Stream {
    /// Adds `prompts` to the table as one request, or fails if one of them does not fit.
    pub(crate) fn submit(
        requests: &Arc<SharedTable>,
        prompts: Vec<Submission>,
        params: &SamplingParams,
    ) -> Result<Self, Error> {
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).collect();
        let outputs_per_prompt = params.output_count();
        let request = requests.submit(prompts, outputs_per_prompt)?;
        Ok(Self {
            requests: requests.clone(),
            request: Some(request),
            prompt_tokens,
            outputs_per_prompt,
            cancellation: params.cancellation.clone(),
            ready: VecDeque::new(),
            draft_stats: DraftStats::default(),
        })
    }

    /// The length of the prompt, or of all prompts together.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens.iter().sum()
    }

    /// What speculative decoding has achieved for this request so far.
    pub fn draft_stats(&self) -> DraftStats {
        self.draft_stats
    }

    /// Waits for all chunks and joins them.
    pub fn complete(self) -> Result<Completion, Error> {
        let prompt_tokens = self.prompt_tokens();
        Ok(Completion::join(
            self.collect::<Result<_, _>>()?,
            prompt_tokens,
        ))
    }

    /// Waits for all chunks and joins those of each prompt.
    pub fn complete_each(mut self) -> Result<Vec<Completion>, Error> {
        let outputs = self.outputs_per_prompt;
        let mut chunks = vec![Vec::new(); self.prompt_tokens.len()];
        for chunk in &mut self {
            let chunk = chunk?;
            chunks[chunk.output / outputs].push(Chunk {
                output: chunk.output % outputs,
                ..chunk
            });
        }
        Ok(chunks
            .into_iter()
            .zip(&self.prompt_tokens)
            .map(|(own, &tokens)| Completion::join(own, tokens))
            .collect())
    }

    fn close(&mut self) {
        if let Some(request) = self.request.take() {
            self.requests.remove(request);
        }
    }
}

impl Iterator for Stream {
    type Item = Result<Chunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let request = self.request.as_mut()?;
            // Called without the lock, since the callback may take a lock of the caller's.
            if self
                .cancellation
                .as_ref()
                .is_some_and(|Cancellation(is_cancelled)| is_cancelled())
            {
                self.close();
                return Some(Err(Error::Cancelled));
            }
            let progress = self
                .requests
                .poll(request)
                .unwrap_or_else(|error| Progress {
                    end: Some(Err(error)),
                    ..Progress::default()
                });
            self.draft_stats += progress.draft_stats;
            self.ready.extend(progress.chunks.into_iter().map(Ok));
            if let Some(outcome) = progress.end {
                self.ready.extend(outcome.err().map(Err));
                self.request = None;
            }
        }
        self.ready.pop_front()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}
