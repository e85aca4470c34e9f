//! Runs a generation on a thread of its own, which takes its turn in the model's continuous batching.

use std::collections::HashMap;

use schwann::{Chunk, Decoding, LLM, Prompt};
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::calls::{Call, CallFinder, Callable, MARKERS};
use crate::Failure;
use crate::catalog::Ticket;

/// When so many pieces are unread, the thread rests. It holds no lock then.
const MAX_UNREAD: usize = 64;

pub struct Order {
    pub prompts: Vec<Prompt>,
    pub decoding: Decoding,
    /// For each prompt.
    pub choices: usize,
    pub callable: Option<Callable>,
}

/// The next part of a choice, or all of it.
#[derive(Default)]
pub struct Piece {
    pub choice: usize,
    pub text: String,
    pub tokens: usize,
    /// If asked for: each token, and the likeliest in its place.
    pub logprobs: Vec<(Token, Vec<Token>)>,
    pub calls: Vec<Call>,
    pub finish: Option<&'static str>,
}

pub struct Token {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// Dropping it stops the work after the present step.
pub struct Generation {
    pub prompt_tokens: usize,
    pub choices: usize,
    unfinished: usize,
    events: Receiver<Result<Event, Failure>>,
}

enum Event {
    Accepted { prompt_tokens: usize },
    Piece(Piece),
}

impl Generation {
    /// Fails if a prompt or a setting cannot be used.
    pub async fn start(ticket: Ticket, order: Order) -> Result<Self, Failure> {
        let ((sender, mut events), choices) = (mpsc::channel(MAX_UNREAD), order.prompts.len() * order.choices);
        tokio::task::spawn_blocking(move || {
            if let Err(failure) = generate(ticket, order, &sender) {
                // It may be that the client has left.
                let _ = sender.blocking_send(Err(failure));
            }
        });
        match events.recv().await.transpose()? {
            Some(Event::Accepted { prompt_tokens }) => Ok(Self { prompt_tokens, choices, unfinished: choices, events }),
            _ => Err(Failure::bug()),
        }
    }

    /// Absent once all choices are finished and their place in the queue is free.
    pub async fn next(&mut self) -> Result<Option<Piece>, Failure> {
        match self.events.recv().await.transpose()? {
            Some(Event::Piece(piece)) => {
                self.unfinished -= usize::from(piece.finish.is_some());
                Ok(Some(piece))
            }
            None if self.unfinished == 0 => Ok(None),
            _ => Err(Failure::bug()),
        }
    }
}

impl Piece {
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens += next.tokens;
        self.logprobs.extend(next.logprobs);
        self.calls.extend(next.calls);
        self.finish = next.finish;
    }
}

fn generate(ticket: Ticket, order: Order, sender: &Sender<Result<Event, Failure>>) -> Result<(), Failure> {
    let (llm, metrics, watcher) = (ticket.llm()?, &ticket.model.metrics, sender.clone());
    // If the receiver is gone, the streams end with an error before they take another step.
    let send = |event| _ = sender.blocking_send(Ok(event));
    let decoding = order.decoding.cancel_when(move || watcher.is_closed());
    let streams = order.prompts.into_iter().map(|prompt| llm.stream(prompt, &decoding));
    let mut streams = streams.collect::<Result<Vec<_>, _>>()?;
    let mut reader = Reader::new(llm, order.callable)?;

    let prompt_tokens = streams.iter().map(schwann::Stream::prompt_tokens).sum();
    metrics.input_tokens.inc_by(prompt_tokens as u64);
    send(Event::Accepted { prompt_tokens });
    let mut is_running = true;
    while std::mem::take(&mut is_running) {
        for (place, stream) in streams.iter_mut().enumerate() {
            let Some(chunk) = stream.next().transpose()? else { continue };
            is_running = true;
            metrics.output_tokens.inc_by(chunk.token_ids.len() as u64);
            send(Event::Piece(reader.piece(place * order.choices + chunk.output, chunk)?));
        }
    }
    Ok(())
}

/// Makes pieces of chunks.
struct Reader<'a> {
    llm: &'a LLM,
    callable: Option<Callable>,
    /// The special tokens that mark calls, which a chunk's text lacks.
    markers: HashMap<u32, &'static str>,
    /// By choice.
    finders: HashMap<usize, CallFinder>,
}

impl<'a> Reader<'a> {
    fn new(llm: &'a LLM, callable: Option<Callable>) -> Result<Self, Failure> {
        let mut markers = HashMap::new();
        for marker in MARKERS.into_iter().filter(|_| callable.is_some()) {
            for token in llm.tokenize(marker)? {
                if llm.detokenize(&[token])?.is_empty() && llm.token_bytes(token)? == marker.as_bytes() {
                    markers.insert(token, marker);
                }
            }
        }
        Ok(Self { llm, callable, markers, finders: HashMap::new() })
    }

    fn piece(&mut self, choice: usize, chunk: Chunk) -> Result<Piece, Failure> {
        let token = |id, logprob| self.llm.token_bytes(id).map(|bytes| Token { bytes, logprob });
        let logprobs = chunk.token_ids.iter().zip(&chunk.logprobs).map(|(&id, own)| {
            let top = own.top.iter().map(|&(id, logprob)| token(id, logprob));
            Ok((token(id, own.logprob)?, top.collect::<Result<_, _>>()?))
        });
        let mut piece = Piece {
            choice,
            tokens: chunk.token_ids.len(),
            logprobs: logprobs.collect::<Result<_, Failure>>()?,
            finish: chunk.finish.map(schwann::Finish::name),
            text: chunk.text,
            calls: Vec::new(),
        };
        let Some(callable) = &self.callable else { return Ok(piece) };
        let finder = self.finders.entry(choice).or_insert_with(|| CallFinder::new(callable.clone()));
        piece.text.extend(chunk.token_ids.iter().filter_map(|token| self.markers.get(token).copied()));
        piece.text = finder.push(&piece.text);
        if let Some(finish) = chunk.finish {
            let (rest, calls) = finder.finish();
            if finish == schwann::Finish::Stop && !calls.is_empty() {
                piece.finish = Some("tool_calls");
            }
            piece.text += &rest;
            piece.calls = calls;
        }
        Ok(piece)
    }
}
