//! Beam search, with the results of transformers'.

use std::collections::VecDeque;

use schwann_checkpoint::EarlyStopping;

use crate::batch::{Batcher, SequenceId};
use crate::sampling::{Penalties, Scores};
use crate::strategy::Strategy;
use crate::transcript::Transcript;
use crate::{Chunk, Error, Finish, SamplingParams};

pub struct BeamSearch {
    width: usize,
    outputs: usize,
    max_tokens: usize,
    length_penalty: f32,
    early_stopping: EarlyStopping,
    /// As they are after the prompt.
    penalties: Option<Penalties>,
    transcript: Transcript,
    /// All of one length, the likeliest first.
    beams: Vec<Beam>,
    /// The best so far, the best first.
    finished: Vec<Hypothesis>,
}

struct Beam {
    sequence: SequenceId,
    tokens: Vec<u32>,
    logprob: f32,
    /// Its best next tokens with the log-probabilities of the longer beams. The beams' logits may
    /// come in different steps.
    extensions: Option<Vec<(u32, f32)>>,
}

struct Hypothesis {
    tokens: Vec<u32>,
    score: f32,
}

impl BeamSearch {
    pub fn new(
        width: usize,
        params: &SamplingParams,
        penalties: Option<Penalties>,
        transcript: Transcript,
    ) -> Self {
        Self {
            width,
            outputs: params.output_count(),
            max_tokens: params.max_tokens.unwrap_or(usize::MAX),
            length_penalty: params.length_penalty.unwrap_or(1.0),
            early_stopping: params.early_stopping,
            penalties,
            transcript,
            beams: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn extensions(&self, beam: &Beam, logits: &[f32]) -> Result<Vec<(u32, f32)>, Error> {
        let log_sum = Scores::new(logits)?.log_sum();
        let mut logprobs: Vec<_> = logits.iter().map(|logit| logit - log_sum).collect();
        if let Some(mut penalties) = self.penalties.clone() {
            for &token in beam.tokens.iter() {
                penalties.record(token);
            }
            penalties.apply(&mut logprobs);
        }
        // Enough to fill all beams even if the end tokens are among them.
        let best = Scores::new(&logprobs)?.top(self.width + self.transcript.end_tokens.len());
        Ok(best
            .into_iter()
            .map(|(token, logprob)| (token, beam.logprob + logprob))
            .collect())
    }

    fn score(&self, logprob: f32, length: usize) -> f32 {
        logprob / (length as f32).powf(self.length_penalty)
    }

    /// The score that `beam` is taken to be able to reach.
    fn best_hope(&self, beam: &Beam, batcher: &Batcher) -> f32 {
        let length = beam.tokens.len();
        match self.early_stopping {
            EarlyStopping::AtOnce => f32::NEG_INFINITY,
            EarlyStopping::Never if self.length_penalty > 0.0 => self.score(
                beam.logprob,
                self.max_tokens
                    .min(length + 1 + batcher.room(beam.sequence)),
            ),
            _ => self.score(beam.logprob, length),
        }
    }

    /// Replaces the beams by their best extensions, or by none if the search is over.
    fn extend(&mut self, batcher: &mut Batcher) {
        let parents = std::mem::take(&mut self.beams);
        let length = parents[0].tokens.len() + 1;
        let is_last = length == self.max_tokens || batcher.room(parents[0].sequence) == 0;
        let mut candidates = Vec::new();
        for parent in &parents {
            candidates.extend(
                parent
                    .extensions
                    .iter()
                    .flatten()
                    .map(|&(token, logprob)| (parent, token, logprob)),
            );
        }
        candidates.sort_by(|a, b| b.2.total_cmp(&a.2));

        for (rank, (parent, token, logprob)) in candidates.into_iter().enumerate() {
            let tokens = || [&parent.tokens[..], &[token]].concat();
            let ends = is_last || self.transcript.end_tokens.contains(&token);
            if ends && rank < self.width {
                self.finished.push(Hypothesis {
                    tokens: tokens(),
                    score: self.score(logprob, length),
                });
            } else if !ends && self.beams.len() < self.width {
                let sequence = batcher.fork(parent.sequence);
                batcher.push(sequence, token);
                self.beams.push(Beam {
                    sequence,
                    tokens: tokens(),
                    logprob,
                    extensions: None,
                });
            }
        }
        for parent in parents.iter() {
            batcher.remove(parent.sequence);
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(self.width);

        if let (Some(best), Some(worst)) = (self.beams.first(), self.finished.get(self.width - 1))
            && self.best_hope(best, batcher) <= worst.score
        {
            for beam in self.beams.drain(..) {
                batcher.remove(beam.sequence);
            }
        }
    }

    fn chunk(&self, output: usize, tokens: &[u32]) -> Result<Chunk, Error> {
        let mut transcript = self.transcript.clone();
        let mut chunk = Chunk {
            output,
            ..Chunk::default()
        };
        for (length, &token) in (1..).zip(tokens) {
            transcript.push(
                token,
                (length == tokens.len()).then_some(Finish::Length),
                &mut chunk,
            )?;
        }
        Ok(chunk)
    }
}

impl Strategy for BeamSearch {
    fn start(&mut self, prompt: SequenceId) {
        self.beams.push(Beam {
            sequence: prompt,
            tokens: Vec::new(),
            logprob: 0.0,
            extensions: None,
        });
    }

    fn sequences(&self) -> Vec<SequenceId> {
        self.beams.iter().map(|beam| beam.sequence).collect()
    }

    fn advance(
        &mut self,
        sequence: SequenceId,
        logits: &[f32],
        batcher: &mut Batcher,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<(), Error> {
        let place = self.beams.iter().position(|beam| beam.sequence == sequence);
        let place = place.expect("only its own sequences are advanced");
        self.beams[place].extensions = Some(self.extensions(&self.beams[place], logits)?);
        if self.beams.iter().all(|beam| beam.extensions.is_some()) {
            self.extend(batcher);
        }
        if self.beams.is_empty() {
            for (output, hypothesis) in self.finished.iter().take(self.outputs).enumerate() {
                chunks.push_back(self.chunk(output, &hypothesis.tokens)?);
            }
        }
        Ok(())
    }
}
