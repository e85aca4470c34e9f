//! Greedy decoding and random sampling. The outputs of a prompt share its prefill, and are then
//! forked and sampled independently.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use super::{Penalties, Rows, Sampler, Strategy, Task, logprob};
use crate::output::OutputProcessor;
use crate::scheduler::{Prediction, Scheduler, SequenceId};
use crate::structured_output::Constraint;
use crate::{Chunk, DraftStats, Error, Finish, SamplingParams};

pub struct ParallelSampling {
    /// The sequence of the prompt, until its prefill has ended.
    prompt: Option<SequenceId>,
    /// The outputs that wait for the end of the prefill.
    unstarted: Vec<Output>,
    running: BTreeMap<SequenceId, Output>,
}

struct Output {
    index: usize,
    tokens_left: usize,
    logprobs: Option<usize>,
    sampler: Sampler,
    penalties: Option<Penalties>,
    constraint: Option<Constraint>,
    output_processor: OutputProcessor,
    /// What the present step has given it.
    rows: Option<Rows>,
    /// What it has made of those rows: a chunk for each token, and then perhaps an error.
    chunks: Vec<Chunk>,
    failure: Option<Error>,
}

impl ParallelSampling {
    pub fn new(
        params: &SamplingParams,
        penalties: Option<Penalties>,
        constraint: Option<&Constraint>,
        output_processor: OutputProcessor,
    ) -> Self {
        let mut sampler = Sampler::new(params);
        let outputs = (0..params.output_count()).map(|index| Output {
            index,
            tokens_left: params.max_tokens.unwrap_or(usize::MAX),
            logprobs: params.logprobs,
            sampler: sampler.split(),
            penalties: penalties.clone(),
            constraint: constraint.cloned(),
            output_processor: output_processor.clone(),
            rows: None,
            chunks: Vec::new(),
            failure: None,
        });
        Self {
            prompt: None,
            unstarted: outputs.collect(),
            running: BTreeMap::new(),
        }
    }
}

impl Strategy for ParallelSampling {
    fn start(&mut self, prompt: SequenceId) {
        self.prompt = Some(prompt);
    }

    fn sequences(&self) -> Vec<SequenceId> {
        self.running.keys().copied().chain(self.prompt).collect()
    }

    fn sampler(&self, sequence: SequenceId) -> Option<&Sampler> {
        let output = match &self.unstarted[..] {
            [only] => only,
            _ => self.running.get(&sequence)?,
        };
        let needs_logits =
            output.logprobs.is_some() || output.penalties.is_some() || output.constraint.is_some();
        (!needs_logits).then_some(&output.sampler)
    }

    fn draft_limit(&self, sequence: SequenceId) -> Option<(&Sampler, usize)> {
        let output = self.running.get(&sequence)?;
        Some((&output.sampler, output.tokens_left - 1))
    }

    fn receive(&mut self, sequence: SequenceId, rows: Rows, scheduler: &mut Scheduler) {
        let mut sequences = vec![sequence];
        if self.prompt.take().is_some() {
            sequences.resize_with(self.unstarted.len(), || scheduler.fork(sequence));
            self.running
                .extend(sequences.iter().copied().zip(self.unstarted.drain(..)));
        }
        for sequence in sequences {
            let output = self
                .running
                .get_mut(&sequence)
                .expect("it receives only its own sequences");
            output.rows = Some(rows.clone());
        }
    }

    fn tasks(&mut self) -> Vec<Task<'_>> {
        let mut tasks: Vec<Task> = Vec::new();
        for output in self.running.values_mut() {
            if let Some(rows) = output.rows.take() {
                tasks.push(Box::new(move || {
                    output.failure = output.verify(&rows).err();
                    output.rows = Some(rows);
                }));
            }
        }
        tasks
    }

    fn advance(
        &mut self,
        scheduler: &mut Scheduler,
        chunks: &mut VecDeque<Chunk>,
        stats: &mut DraftStats,
    ) -> Result<(), Error> {
        let mut ended = Vec::new();
        for (&sequence, output) in &mut self.running {
            let Some(rows) = output.rows.take() else {
                continue;
            };
            let own = std::mem::take(&mut output.chunks);
            let tokens: Vec<u32> = own.iter().map(|chunk| chunk.token_ids[0]).collect();
            let has_ended = own.iter().any(|chunk| chunk.finish.is_some());
            chunks.extend(own);
            if let Some(error) = output.failure.take() {
                return Err(error);
            }
            *stats += DraftStats {
                steps: 1,
                drafted_tokens: rows.draft.len(),
                accepted_tokens: tokens.len() - 1,
            };
            if has_ended {
                ended.push(sequence);
            } else {
                scheduler.extend(sequence, &tokens);
            }
        }
        for sequence in ended {
            self.running.remove(&sequence);
            scheduler.remove(sequence);
        }
        Ok(())
    }
}

impl Output {
    /// Takes a token from each row, until one differs from the draft: the rows after that follow a
    /// token that the output does not have.
    fn verify(&mut self, rows: &Rows) -> Result<(), Error> {
        for (index, prediction) in rows.predictions.iter().enumerate() {
            let chunk = self.advance(prediction, index < rows.room)?;
            let goes_on =
                chunk.finish.is_none() && rows.draft.get(index) == chunk.token_ids.first();
            self.chunks.push(chunk);
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    fn sample(&mut self, logits: &[f32]) -> Result<u32, Error> {
        let mut adjusted = Cow::Borrowed(logits);
        if let Some(penalties) = &self.penalties {
            penalties.apply(adjusted.to_mut());
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.apply(adjusted.to_mut())?;
        }
        self.sampler.sample(&adjusted)
    }

    /// Takes the next token, and returns it as a chunk. Without `has_room` the output ends here.
    fn advance(&mut self, prediction: &Prediction, has_room: bool) -> Result<Chunk, Error> {
        let token = match prediction {
            Prediction::Logits(logits) => self.sample(logits)?,
            Prediction::Sampled(sampled) => {
                self.sampler = sampled.sampler.clone();
                sampled.token
            }
        };

        self.tokens_left -= 1;
        if let Some(penalties) = &mut self.penalties {
            penalties.record(token);
        }
        let is_complete = match &mut self.constraint {
            Some(constraint) => constraint.advance(token)?,
            None => false,
        };
        let finish = if is_complete {
            Some(Finish::Stop)
        } else if self.tokens_left == 0 || !has_room {
            Some(Finish::Length)
        } else {
            None
        };

        let mut chunk = Chunk {
            output: self.index,
            ..Chunk::default()
        };
        if let (Some(top), Prediction::Logits(logits)) = (self.logprobs, prediction) {
            chunk.logprobs.push(logprob(logits, token, top)?);
        }
        self.output_processor.push(token, finish, &mut chunk)?;
        Ok(chunk)
    }
}
