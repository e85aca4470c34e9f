//! Beam search, with the results of transformers'.

use std::collections::VecDeque;

use schwann_checkpoint::EarlyStopping;

use super::{Penalties, Rows, Sampler, Scores, Strategy, Task};
use crate::output::OutputProcessor;
use crate::scheduler::{Logits, Prediction, Scheduler, SequenceId};
use crate::{Chunk, DraftStats, Error, Finish, SamplingParams};

pub struct BeamSearch {
    beam_width: usize,
    outputs: usize,
    max_tokens: usize,
    length_penalty: f32,
    early_stopping: EarlyStopping,
    /// The penalties as they stand after the prompt.
    penalties: Option<Penalties>,
    output_processor: OutputProcessor,
    /// The running beams, all of one length, the likeliest first.
    beams: Vec<Beam>,
    /// The best finished hypotheses, the best first.
    finished: Vec<Hypothesis>,
}

struct Beam {
    sequence: SequenceId,
    tokens: Vec<u32>,
    logprob: f32,
    /// What the present step has given it.
    logits: Option<Logits>,
    /// Its best next tokens, each with the log-probability of the extended beam. They are kept here
    /// because the beams' logits may come in different steps.
    extensions: Option<Vec<(u32, f32)>>,
    failure: Option<Error>,
}

impl Beam {
    fn new(sequence: SequenceId, tokens: Vec<u32>, logprob: f32) -> Self {
        Self {
            sequence,
            tokens,
            logprob,
            logits: None,
            extensions: None,
            failure: None,
        }
    }

    /// Finds its `count` best extensions. `penalties` are as they stand after the prompt.
    fn find_extensions(
        &mut self,
        logits: &[f32],
        penalties: Option<&Penalties>,
        count: usize,
    ) -> Result<(), Error> {
        let log_sum = Scores::new(logits)?.log_sum_exp();
        let mut logprobs: Vec<_> = logits.iter().map(|logit| logit - log_sum).collect();
        if let Some(mut penalties) = penalties.cloned() {
            for &token in &self.tokens {
                penalties.record(token);
            }
            penalties.apply(&mut logprobs);
        }
        let mut best = Scores::new(&logprobs)?.top(count);
        for (_, logprob) in &mut best {
            *logprob += self.logprob;
        }
        self.extensions = Some(best);
        Ok(())
    }
}

struct Hypothesis {
    tokens: Vec<u32>,
    score: f32,
}

impl BeamSearch {
    pub fn new(
        beam_width: usize,
        params: &SamplingParams,
        penalties: Option<Penalties>,
        output_processor: OutputProcessor,
    ) -> Self {
        Self {
            beam_width,
            outputs: params.output_count(),
            max_tokens: params.max_tokens.unwrap_or(usize::MAX),
            length_penalty: params.length_penalty.unwrap_or(1.0),
            early_stopping: params.early_stopping,
            penalties,
            output_processor,
            beams: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn score(&self, logprob: f32, length: usize) -> f32 {
        logprob / (length as f32).powf(self.length_penalty)
    }

    /// The best score that `beam` is assumed to be able to reach, under the early stopping rule.
    fn best_attainable_score(&self, beam: &Beam, scheduler: &Scheduler) -> f32 {
        let length = beam.tokens.len();
        match self.early_stopping {
            EarlyStopping::AtOnce => f32::NEG_INFINITY,
            EarlyStopping::Never if self.length_penalty > 0.0 => self.score(
                beam.logprob,
                self.max_tokens
                    .min(length + 1 + scheduler.remaining_tokens(beam.sequence)),
            ),
            _ => self.score(beam.logprob, length),
        }
    }

    /// Replaces the beams by their best extensions, or by none if the search is over.
    fn extend(&mut self, scheduler: &mut Scheduler) {
        let parents = std::mem::take(&mut self.beams);
        let length = parents[0].tokens.len() + 1;
        let is_last =
            length == self.max_tokens || scheduler.remaining_tokens(parents[0].sequence) == 0;
        let mut candidates = Vec::new();
        for parent in &parents {
            for &(token, logprob) in parent.extensions.iter().flatten() {
                candidates.push((parent, token, logprob));
            }
        }
        candidates.sort_by(|(.., a), (.., b)| b.total_cmp(a));

        for (rank, (parent, token, logprob)) in candidates.into_iter().enumerate() {
            let tokens = || [&parent.tokens[..], &[token]].concat();
            let ends = is_last || self.output_processor.end_tokens.contains(&token);
            if ends && rank < self.beam_width {
                self.finished.push(Hypothesis {
                    tokens: tokens(),
                    score: self.score(logprob, length),
                });
            } else if !ends && self.beams.len() < self.beam_width {
                let sequence = scheduler.fork(parent.sequence);
                scheduler.push(sequence, token);
                self.beams.push(Beam::new(sequence, tokens(), logprob));
            }
        }
        for parent in &parents {
            scheduler.remove(parent.sequence);
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(self.beam_width);

        if let (Some(best), Some(worst)) =
            (self.beams.first(), self.finished.get(self.beam_width - 1))
            && self.best_attainable_score(best, scheduler) <= worst.score
        {
            for beam in self.beams.drain(..) {
                scheduler.remove(beam.sequence);
            }
        }
    }

    fn chunk(&self, output: usize, tokens: &[u32]) -> Result<Chunk, Error> {
        let mut output_processor = self.output_processor.clone();
        let mut chunk = Chunk {
            output,
            ..Chunk::default()
        };
        for (length, &token) in (1..).zip(tokens) {
            output_processor.push(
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
        self.beams.push(Beam::new(prompt, Vec::new(), 0.0));
    }

    fn sequences(&self) -> Vec<SequenceId> {
        self.beams.iter().map(|beam| beam.sequence).collect()
    }

    fn sampler(&self, _sequence: SequenceId) -> Option<&Sampler> {
        None
    }

    fn draft_limit(&self, _sequence: SequenceId) -> Option<(&Sampler, usize)> {
        None
    }

    fn receive(&mut self, sequence: SequenceId, mut rows: Rows, _scheduler: &mut Scheduler) {
        let Some(Prediction::Logits(logits)) = rows.predictions.pop() else {
            unreachable!("beam search has no sampler")
        };
        let beam = self.beams.iter_mut().find(|beam| beam.sequence == sequence);
        beam.expect("it receives only its own sequences").logits = Some(logits);
    }

    fn tasks(&mut self) -> Vec<Task<'_>> {
        // Enough to fill all beams even if the end tokens are among them.
        let count = self.beam_width + self.output_processor.end_tokens.len();
        let penalties = self.penalties.as_ref();
        let mut tasks: Vec<Task> = Vec::new();
        for beam in &mut self.beams {
            if let Some(logits) = beam.logits.take() {
                tasks.push(Box::new(move || {
                    beam.failure = beam.find_extensions(&logits, penalties, count).err();
                }));
            }
        }
        tasks
    }

    fn advance(
        &mut self,
        scheduler: &mut Scheduler,
        chunks: &mut VecDeque<Chunk>,
        _stats: &mut DraftStats,
    ) -> Result<(), Error> {
        if let Some(error) = self.beams.iter_mut().find_map(|beam| beam.failure.take()) {
            return Err(error);
        }
        if self.beams.iter().all(|beam| beam.extensions.is_some()) {
            self.extend(scheduler);
        }
        if self.beams.is_empty() {
            for (output, hypothesis) in self.finished.iter().take(self.outputs).enumerate() {
                chunks.push_back(self.chunk(output, &hypothesis.tokens)?);
            }
        }
        Ok(())
    }
}
