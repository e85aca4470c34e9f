//! Reads and prepares documents on other threads while the model works, and hands them over in
//! order, in batches.
//!
//! The threads are not waited for when the consumer leaves early, since one may be blocked on
//! standard input.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use schwann::data::{Document, DocumentReader, Source};
use schwann::{ErrorKind, Input, Model};

use super::{Answer, Entry};

use crate::table;

/// The most of a batch. About as many again wait for the next.
const TEXTS: usize = 256;
const IMAGES: usize = 16;
/// How long a batch waits to be filled: too short for a person to notice.
const PATIENCE: Duration = Duration::from_millis(20);
/// How many of the model's threads one thread of preparation keeps busy.
const THREADS_PER_LANE: usize = 4;

/// How a document becomes an entry.
#[derive(Clone)]
pub struct Preparation {
    pub truncates: bool,
    /// Otherwise an entry keeps an excerpt, since hundreds of them wait at a time.
    pub keeps_whole_text: bool,
}

pub struct Pipeline {
    reader: Option<JoinHandle<()>>,
    /// Documents are dealt to them in turn, and collected in the same turn.
    lanes: Vec<Lane>,
    collected: usize,
    batch_size: usize,
}

struct Lane {
    prepared: Receiver<Entry<Input>>,
    thread: JoinHandle<()>,
}

impl Pipeline {
    pub fn start(
        model: &Arc<Model>,
        reader: DocumentReader,
        sources: Vec<Source>,
        preparation: &Preparation,
    ) -> Self {
        let batch_size = if model.reads_images() { IMAGES } else { TEXTS };
        let count = model.describe().threads.div_ceil(THREADS_PER_LANE);
        let lane = |_| {
            let (deal, dealt) = sync_channel(batch_size / IMAGES);
            let (hand_over, prepared) = sync_channel(batch_size.div_ceil(count));
            let model = model.clone();
            let preparation = preparation.clone();
            let thread = thread::spawn(move || {
                let _ = dealt.iter().try_for_each(|document| {
                    hand_over.send(prepare(&model, document, &preparation)).ok()
                });
            });
            (deal, Lane { prepared, thread })
        };
        let (deals, lanes): (Vec<_>, _) = (0..count).map(lane).unzip();
        let reader = thread::spawn(move || {
            let _ = reader
                .read(sources)
                .zip(deals.iter().cycle())
                .try_for_each(|(document, deal)| deal.send(document).ok());
        });
        Self {
            reader: Some(reader),
            lanes,
            collected: 0,
            batch_size,
        }
    }

    fn receive(&mut self, patience: Duration) -> Option<Entry<Input>> {
        let turn = self.collected.checked_rem(self.lanes.len())?;
        match self.lanes[turn].prepared.recv_timeout(patience) {
            Ok(entry) => {
                self.collected += 1;
                Some(entry)
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                // A thread that died must not pass for the end of the input.
                let lane = std::mem::take(&mut self.lanes).swap_remove(turn);
                for thread in [lane.thread].into_iter().chain(self.reader.take()) {
                    thread.join().unwrap_or_else(|panic| resume_unwind(panic));
                }
                None
            }
        }
    }
}

impl Iterator for Pipeline {
    type Item = Vec<Entry<Input>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut batch = vec![self.receive(Duration::MAX)?];
        let start = Instant::now();
        while batch.len() < self.batch_size
            && let Some(entry) = self.receive(PATIENCE.saturating_sub(start.elapsed()))
        {
            batch.push(entry);
        }
        Some(batch)
    }
}

fn prepare(model: &Model, document: Document, preparation: &Preparation) -> Entry<Input> {
    let Document {
        origin,
        input,
        blanks_before,
        ..
    } = document;
    let text = input.as_ref().ok().and_then(Input::text).map(|text| {
        if preparation.keeps_whole_text {
            text.into()
        } else {
            table::excerpt(text)
        }
    });
    let outcome = input
        .and_then(|input| model.prepare(input.truncate(preparation.truncates)))
        .map_err(Into::into);
    let is_truncated = outcome.as_ref().is_ok_and(Input::is_truncated);
    Entry {
        origin,
        text,
        blanks_before,
        is_truncated,
        outcome,
    }
}

/// Answers the entries that were prepared. An input that the model refuses fails alone.
pub fn answer(
    batch: Vec<Entry<Input>>,
    run: impl Fn(Vec<Input>) -> Result<Vec<Answer>, schwann::Error>,
) -> Result<Vec<Entry<Answer>>> {
    let inputs: Vec<_> = batch
        .iter()
        .filter_map(|entry| entry.outcome.as_ref().ok().cloned())
        .collect();
    let attempt = |inputs| match run(inputs) {
        Err(error) if error.kind() != ErrorKind::Input => Err(error),
        outcome => Ok(outcome),
    };
    let mut together = attempt(inputs)?.unwrap_or_default().into_iter();
    let answer = |Entry {
                      origin,
                      text,
                      blanks_before,
                      is_truncated,
                      outcome,
                  }| {
        let outcome = match outcome {
            Ok(input) => match together.next() {
                Some(answer) => Ok(answer),
                None => attempt(vec![input])?
                    .map(|mut answers| answers.remove(0))
                    .map_err(Into::into),
            },
            Err(error) => Err(error),
        };
        Ok(Entry {
            origin,
            text,
            blanks_before,
            is_truncated,
            outcome,
        })
    };
    batch.into_iter().map(answer).collect()
}
