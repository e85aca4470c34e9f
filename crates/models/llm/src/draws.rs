//! Outputs that each take one token at a time, with no regard for one another.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use crate::batch::{Batcher, SequenceId};
use crate::sampling::{self, Penalties, Sampler};
use crate::schema::Constraint;
use crate::strategy::Strategy;
use crate::transcript::Transcript;
use crate::{Chunk, Error, Finish, SamplingParams};

pub struct Draws {
    /// The sequence of the prompt, until it has been read.
    prompt: Option<SequenceId>,
    /// The outputs that wait for that.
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
    transcript: Transcript,
}

impl Draws {
    pub fn new(
        params: &SamplingParams,
        penalties: Option<Penalties>,
        constraint: Option<&Constraint>,
        transcript: Transcript,
    ) -> Self {
        let mut sampler = Sampler::new(params);
        let outputs = (0..params.output_count()).map(|index| Output {
            index,
            tokens_left: params.max_tokens.unwrap_or(usize::MAX),
            logprobs: params.logprobs,
            sampler: sampler.split(),
            penalties: penalties.clone(),
            constraint: constraint.cloned(),
            transcript: transcript.clone(),
        });
        Self {
            prompt: None,
            unstarted: outputs.collect(),
            running: BTreeMap::new(),
        }
    }
}

impl Strategy for Draws {
    fn start(&mut self, prompt: SequenceId) {
        self.prompt = Some(prompt);
    }

    fn sequences(&self) -> Vec<SequenceId> {
        self.running.keys().copied().chain(self.prompt).collect()
    }

    fn advance(
        &mut self,
        sequence: SequenceId,
        logits: &[f32],
        batcher: &mut Batcher,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<(), Error> {
        let mut sequences = vec![sequence];
        if self.prompt.take().is_some() {
            sequences.resize_with(self.unstarted.len(), || batcher.fork(sequence));
            self.running
                .extend(sequences.iter().copied().zip(self.unstarted.drain(..)));
        }
        for sequence in sequences {
            let output = self
                .running
                .get_mut(&sequence)
                .expect("only its own sequences are advanced");
            let chunk = output.draw(logits, batcher.room(sequence) > 0)?;
            if chunk.finish.is_some() {
                self.running.remove(&sequence);
                batcher.remove(sequence);
            } else {
                batcher.push(sequence, chunk.token_ids[0]);
            }
            chunks.push_back(chunk);
        }
        Ok(())
    }
}

impl Output {
    /// A chunk of one token.
    fn draw(&mut self, logits: &[f32], has_room: bool) -> Result<Chunk, Error> {
        let mut adjusted = Cow::Borrowed(logits);
        if let Some(penalties) = &self.penalties {
            penalties.apply(adjusted.to_mut());
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.apply(adjusted.to_mut())?;
        }
        let token = self.sampler.choose(&adjusted)?;

        self.tokens_left -= 1;
        for penalties in self.penalties.iter_mut() {
            penalties.record(token);
        }
        let is_complete = self
            .constraint
            .as_mut()
            .map_or(Ok(false), |constraint| constraint.advance(token))?;
        let is_full = self.tokens_left == 0 || !has_room;
        let last = is_complete
            .then_some(Finish::Stop)
            .or(is_full.then_some(Finish::Length));

        let mut chunk = Chunk {
            output: self.index,
            ..Chunk::default()
        };
        chunk.logprobs.extend(
            self.logprobs
                .map(|top| sampling::logprob(logits, token, top))
                .transpose()?,
        );
        self.transcript.push(token, last, &mut chunk)?;
        Ok(chunk)
    }
}
